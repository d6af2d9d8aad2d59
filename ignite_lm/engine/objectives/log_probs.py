"""Each target's log-probability through an output layer, a slice of the vocabulary at a time.

The chunked cross-entropy has its gradient ready in the forward pass, since all its tokens weigh the same.
Here the weights come with the backward pass, which computes the logits again.
"""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ignite_lm.engine.objectives.cross_entropy import CHUNK, MIN_ROWS
from ignite_lm.engine.objectives.shapes import row_multiple
from ignite_lm.models.patches.autocast import autocast_dtype


def _tiles(
    inputs: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, cap: float | None
) -> Iterator[tuple[slice, Tensor, Tensor, Tensor, Tensor]]:
    """Each slice with its matrix, its logits in fp32, the targets' places there, and which have one."""
    fitting = CHUNK.get(inputs.device.type, 1 << 25) // max(1, len(inputs))
    size = 1 << max(MIN_ROWS, fitting).bit_length() - 1
    for start in range(0, len(weight), size):
        tile = slice(start, start + size)
        matrix, offset = weight[tile].to(inputs.dtype), None if bias is None else bias[tile].to(inputs.dtype)
        logits = functional.linear(inputs, matrix, offset).float()
        wanted = targets[:, None] - start
        places = wanted.clamp(0, len(matrix) - 1)
        yield tile, matrix, logits.div_(cap).tanh_().mul_(cap) if cap else logits, places, places == wanted


class _LogProbs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, cap: float | None
    ) -> Tensor:
        picked = normaliser = torch.full((len(inputs), 1), -math.inf, device=inputs.device)
        for _, _, logits, places, inside in _tiles(inputs, weight, bias, targets, cap):
            picked, largest = logits.gather(1, places).where(inside, picked), logits.amax(1, keepdim=True)
            normaliser = normaliser.logaddexp(logits.sub_(largest).exp_().sum(1, True).log_().add_(largest))
        ctx.save_for_backward(inputs, weight, bias, targets, normaliser)
        ctx.cap = cap
        return (picked - normaliser)[:, 0]

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight, bias, targets, normaliser = ctx.saved_tensors
        d_inputs, scale = torch.zeros_like(inputs, dtype=torch.float32), -upstream[0][:, None]
        d_weight = torch.empty_like(weight) if ctx.needs_input_grad[1] else None
        d_bias = torch.empty_like(bias) if ctx.needs_input_grad[2] else None
        for tile, matrix, logits, places, inside in _tiles(inputs, weight, bias, targets, ctx.cap):
            factor = scale * (1 - (logits / ctx.cap).square()) if ctx.cap else scale
            d_logits = logits.sub_(normaliser).exp_().scatter_add_(1, places, -inside.float()).mul_(factor)
            if d_bias is not None:
                d_bias[tile] = d_logits.sum(0)
            d_logits = d_logits.to(inputs.dtype)
            if inputs.dtype == torch.float32:
                d_inputs.addmm_(d_logits, matrix)
            else:
                d_inputs += d_logits @ matrix
            if d_weight is not None:
                d_weight[tile] = d_logits.T @ inputs
        return d_inputs.to(inputs.dtype), d_weight, d_bias, None, None


def chunked_log_probs(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, cap: float | None = None
) -> Tensor:
    """[rows], from `hidden` [rows, width] and `weight` [vocabulary, width]."""
    casts = autocast_dtype(hidden.device)
    more = -len(hidden) % row_multiple(hidden.device, casts)
    inputs = functional.pad(hidden.to(casts or torch.float32), (0, 0, 0, more))
    with torch.autocast(hidden.device.type, enabled=False) if casts else contextlib.nullcontext():
        return _LogProbs.apply(inputs, weight, bias, functional.pad(targets, (0, more)), cap)[: len(hidden)]
