"""The chunked cross-entropy for a CPU in fp32, where softmax over a chunk would wait for memory.

Logits are exponentiated a tile at a time, while they are in the cache. That needs a shift that is known
beforehand, so it is the target's logit and not the largest. Only the small matrices are normalised.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

ROWS, TILE = 512, 2048
_LOG2_E = math.log2(math.e)
_LARGEST_SUM = 1e30  # a target that is less likely than one in this many needs the usual softmax


class Overflow(ArithmeticError):
    pass


def _exponentials(
    inputs: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, out: Tensor
) -> Tensor:
    """Fill `out` [vocabulary, rows] with each token's odds against the target, and return their sums."""
    inputs, bias = inputs * _LOG2_E, None if bias is None else bias * _LOG2_E  # exp2 takes 0.6 of exp's time
    shift = -(inputs * weight[targets]).sum(1) - (0 if bias is None else bias[targets])
    sums = torch.zeros_like(shift)
    for start in range(0, len(weight), TILE):
        tile = slice(start, start + TILE)
        if bias is None:
            torch.addmm(shift, weight[tile], inputs.T, out=out[tile])
        else:
            torch.add(bias[tile, None], shift, out=out[tile]).addmm_(weight[tile], inputs.T)
        sums += out[tile].exp2_().sum(0)
    if not (sums.numpy() < _LARGEST_SUM).all():
        raise Overflow
    return sums


def loss_and_gradients(
    hidden: Tensor,  # [rows, width]
    weight: Tensor,  # [vocabulary, width]
    bias: Tensor | None,
    targets: Tensor,  # [rows]
    needed: tuple[bool, ...],
    on_chunk: Callable[[slice, Tensor], None] | None,
) -> tuple[Tensor, list[Any]]:
    """The summed loss, and its gradients for the first three arguments, where they are `needed`."""
    size = -(-len(hidden) // max(1, round(len(hidden) / ROWS)))
    buffer, total = hidden.new_empty(len(weight) * size), hidden.new_zeros(())
    d_hidden, d_weight, d_bias = torch.empty_like(hidden), None, None
    for start in range(0, len(hidden), size):
        rows = slice(start, start + size)
        inputs = hidden[rows]
        odds = buffer[: len(weight) * len(inputs)].view(len(weight), len(inputs))
        sums = _exponentials(inputs, weight, bias, targets[rows], odds)
        if on_chunk:
            on_chunk(rows, odds.T)
        wanted = (targets[rows], torch.arange(len(inputs)))
        total += (sums / odds[wanted]).log_().sum()
        odds[wanted] -= sums  # now the logits' gradient, times the sums
        torch.div(odds.T @ weight, sums[:, None], out=d_hidden[rows])
        if needed[1]:
            scaled = inputs / sums[:, None]
            d_weight = odds @ scaled if d_weight is None else d_weight.addmm_(odds, scaled)
        if needed[2]:
            d_bias = odds @ (1 / sums) if d_bias is None else d_bias.addmv_(odds, 1 / sums)
    return total, [d_hidden, d_weight, d_bias]
