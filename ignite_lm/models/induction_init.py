"""An initialisation under which an LFM2 copies from its context before any training.

A text repeats its names and phrases, but a small model is slow to find the circuit that makes use of it:
the induction head (Olsson and others, 2022). Here a convolution writes each token's predecessor beside it,
and the attention after it looks for places whose predecessor is the present token, and predicts what stood
there. The weights all stay stock parameters, and all of them train.
"""

from typing import Any

import torch
from torch import nn

# Slow rotations leave part of a head to match by content at any distance.
ARCHITECTURE = {"conv_bias": True, "rope_parameters": {"rope_type": "default", "rope_theta": 1e6}}
_SHARPNESS = 1.4
_REACH = 200  # tokens


@torch.no_grad()
def start_copying(model: Any) -> None:
    config, layers = model.config, model.base_model.layers
    width, conv, attention = config.hidden_size, layers[0].conv, layers[1].self_attn
    # Matrices that read have the size of any others, and those that write undo it and match the embeddings.
    gain = config.initializer_range * width**0.5
    read, write, match, value = (nn.init.orthogonal_(torch.empty(width, width)) for _ in range(4))
    for layer in layers[::2]:
        layer.conv.in_proj.bias[: 2 * width] = 1  # open gates make a convolution linear at first
        layer.conv.conv.bias.zero_()

    conv.in_proj.weight[: 2 * width] /= 2
    conv.in_proj.weight[2 * width :] = gain * read
    conv.conv.weight.zero_()[:, 0, -2] = 1
    conv.out_proj.weight.copy_(write / width**0.5)

    attention.q_proj.weight.copy_(gain * match)
    attention.k_proj.weight.copy_(gain * match @ (write @ read).T)
    attention.v_proj.weight.copy_(gain * value)
    attention.out_proj.weight.copy_(value.T / width**0.5)
    pairs = attention.head_dim // 2
    radians = _REACH * config.rope_parameters["rope_theta"] ** -(torch.arange(pairs).repeat(2) / pairs)
    for norm in (attention.q_layernorm, attention.k_layernorm):
        norm.weight.copy_(torch.where(radians < 1, _SHARPNESS, _SHARPNESS / 2))
