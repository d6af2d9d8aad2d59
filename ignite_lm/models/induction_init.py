"""An initialisation under which an LFM2 copies from its context before any training.

A text repeats its names and phrases, but a small model is slow to find the circuit that makes use of it:
the induction head (Olsson and others, 2022). Here a convolution writes each token's predecessor beside it,
and the attention after it looks for places whose predecessor is the present token, and predicts what stood
there. The weights all stay stock parameters.

The convolution's gates must start open, and llama.cpp has no biases for them. So they read a constant: the
last columns of each token's embedding, which `hold_constant` keeps as large as the rest of the row.
"""

from typing import Any

import torch
from torch import Tensor, nn

from ignite_lm import shards

# Slow rotations leave part of a head to match by content at any distance.
ROTATIONS = {"rope_type": "default", "rope_theta": 1e6}
_SHARPNESS = 1.4
_REACH = 200  # tokens
_CONSTANT = 4  # columns


@torch.no_grad()
def hold_constant(embeddings: Tensor) -> None:
    """For after each update too, since training wears the constant away before the gates can do without."""
    rows = shards.local(embeddings)
    rows[:, -_CONSTANT:] = rows[:, :-_CONSTANT].norm(dim=1, keepdim=True) / _CONSTANT**0.5


def _open_gates(conv: Any, width: int) -> None:
    """This makes the convolution linear at first."""
    if conv.in_proj.bias is None:
        conv.in_proj.weight[:, -_CONSTANT:] = 0
        conv.in_proj.weight[: 2 * width, -_CONSTANT:] = (width / 2 * _CONSTANT) ** -0.5
    else:
        conv.in_proj.bias[: 2 * width] = 1
        conv.conv.bias.zero_()


@torch.no_grad()
def start_copying(model: Any) -> None:
    config, layers = model.config, model.base_model.layers
    width, conv, attention = config.hidden_size, layers[0].conv, layers[1].self_attn
    # Matrices that read have the size of any others, and those that write undo it and match the embeddings.
    gain = config.initializer_range * width**0.5
    read, write, match, value = (nn.init.orthogonal_(torch.empty(width, width)) for _ in range(4))
    if not config.conv_bias:
        hold_constant(model.get_input_embeddings().weight)
        model.base_model.embedding_norm.weight[-_CONSTANT:] = 0  # keeps it out of the logits
        rest = width - _CONSTANT
        for matrix in (read, write, match, value):  # the constant is no part of what is copied
            matrix.zero_()[:rest, :rest] = nn.init.orthogonal_(torch.empty(rest, rest))

    conv.in_proj.weight[: 2 * width] /= 2
    conv.in_proj.weight[2 * width :] = gain * read
    conv.conv.weight.zero_()[:, 0, -2] = 1
    conv.out_proj.weight.copy_(write / width**0.5)
    for layer in layers[::2]:
        _open_gates(layer.conv, width)

    attention.q_proj.weight.copy_(gain * match)
    attention.k_proj.weight.copy_(gain * match @ (write @ read).T)
    attention.v_proj.weight.copy_(gain * value)
    attention.out_proj.weight.copy_(value.T / width**0.5)
    if not config.conv_bias:  # the constant takes half of what each norm lets through
        conv.out_proj.weight *= 2**0.5
        attention.out_proj.weight *= 2
    pairs = attention.head_dim // 2
    radians = _REACH * config.rope_parameters["rope_theta"] ** -(torch.arange(pairs).repeat(2) / pairs)
    for norm in (attention.q_layernorm, attention.k_layernorm):
        norm.weight.copy_(torch.where(radians < 1, _SHARPNESS, _SHARPNESS / 2))
