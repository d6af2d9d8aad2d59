"""An initialisation under which a BERT-like model's heads attend to neighbouring tokens from the start.

With learned positions a small model takes thousands of updates to find out which tokens are near, and
until then it learns little else. Here the positions start as waves in a few dimensions of their own, and a
head's query is its key turned by an offset. The weights all stay stock parameters, and all of them train.
"""

import math
from typing import Any

import torch
from torch import Tensor

from ignite_lm.errors import InputError

_FASTEST, _SLOWEST = 2.5, 0.02  # radians a token
_MOST_WAVES = 16
_SHARPNESS = 1.7


def _frequencies(count: int) -> Tensor:
    return torch.logspace(math.log10(_FASTEST), math.log10(_SLOWEST), count)


def _turn(frequencies: Tensor, offset: int) -> Tensor:
    """The matrix that takes a position's waves to those of `offset` tokens later."""
    cos, sin = (offset * frequencies).cos(), (offset * frequencies).sin()
    return torch.block_diag(*torch.stack([cos, -sin, sin, cos], 1).view(-1, 2, 2))


@torch.no_grad()
def attend_locally(*models: Any) -> None:
    """`models` share their embeddings, or are about to."""
    configs = [model.config for model in models]
    if configs[0].model_type not in ("bert", "electra"):
        raise InputError("--local-init is for --arch bert and electra. Drop it, or choose one of them.")
    width = models[0].get_input_embeddings().embedding_dim
    rooms = [min(c.hidden_size // c.num_attention_heads, c.hidden_size // 2) for c in configs]
    frequencies = _frequencies(min(_MOST_WAVES, width // 8, min(rooms) // 2))
    if size := 2 * len(frequencies):
        for model in models:
            _set_embeddings(model.base_model, frequencies, size)
            _set_heads(model.base_model, frequencies, size)


def _set_embeddings(body: Any, frequencies: Tensor, size: int) -> None:
    tokens, positions = body.embeddings.word_embeddings.weight, body.embeddings.position_embeddings.weight
    tokens.mul_(2)[:, :size] = 0  # or the first updates would wash the waves out
    body.embeddings.token_type_embeddings.weight.zero_()
    angles = torch.arange(len(positions))[:, None] * frequencies
    # As long as a token's embedding, so that each has half of the normalised sum.
    amplitude = tokens.norm(dim=1).mean() / math.sqrt(len(frequencies))
    positions.zero_()[:, :size] = amplitude * torch.stack([angles.cos(), angles.sin()], -1).flatten(1)
    if projection := getattr(body, "embeddings_project", None):
        projection.weight.normal_(0, tokens.shape[1] ** -0.5)[:, :size] = 0
        projection.weight[:size] = torch.eye(size, tokens.shape[1])


def _set_heads(body: Any, frequencies: Tensor, size: int) -> None:
    heads = body.config.num_attention_heads
    head_size = body.config.hidden_size // heads
    # The same scores at any size.
    gain = _SHARPNESS * (128 / body.config.hidden_size * math.sqrt(head_size / 32)) ** 0.5
    for depth, layer in enumerate(body.encoder.layer):
        attention = layer.attention.self
        # The last quarter of the heads start out looking everywhere, as a classifier's first token must.
        for head in range(heads - heads // 4):
            rows = slice(head * head_size, head * head_size + size)
            side = head if head < 2 else head + depth  # an odd head out changes sides from layer to layer
            attention.query.weight[rows, :size] = gain * _turn(
                frequencies, (1 + head // 2) * (-1) ** (side + 1)
            )
            attention.key.weight[rows, :size] = gain * torch.eye(size)
