"""The two orders of forward and backward passes by which an update gets the global batch's gradient."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ignite_lm.engine.loss import Part
from ignite_lm.engine.parallel.strategies import Strategy


class Passes(NamedTuple):
    """Of one rank, by their number. Those from `real` on only keep the other ranks company."""

    total: int
    real: int
    # With whether the ranks then share their gradients, and whether the pass has been made before.
    forward: Callable[[int, bool, bool], AbstractContextManager[Part]]
    backward: Callable[[int, Tensor], None]  # inside `forward`


def summed(passes: Passes) -> Tensor:
    """For a loss that is a sum over the examples. It returns this rank's part of the logged values."""
    values = []
    for number in range(passes.total):
        with passes.forward(number, number == passes.total - 1, False) as part:
            passes.backward(number, part.total)
        values.append(part.values * (number < passes.real))
    return torch.stack(values).sum(0)


def replayed(
    passes: Passes, described: list[Any], compare: Callable[[Tensor, list[Any]], Part], strategy: Strategy
) -> Tensor:
    """For a loss over all the examples at once, in the memory of one micro-batch.

    Each micro-batch is encoded, and only the last keeps its graph. Every rank then takes the whole loss's
    gradient for its own rows, and runs the other micro-batches again, with the same dropout, to pass it on.
    """
    last, encoded = passes.total - 1, list[Any]()
    for number in range(last):
        with torch.no_grad(), passes.forward(number, False, False) as part:
            encoded.append(part.encoded)

    def backward(number: int, part: Any) -> Tensor:
        passes.backward(
            number, part.total + (part.encoded * gradients[number]).sum() + 0 * whole.total.detach()
        )
        return part.values * (number < passes.real)

    with passes.forward(last, not last, False) as part:
        encoded.append(part.encoded)
        sizes = [len(rows) for rows in encoded]
        own = torch.cat(encoded).detach()[: sum(sizes[: passes.real])]
        each = strategy.ranks.gather([len(own), described])
        first = sum(rows for rows, _ in each[: strategy.ranks.rank])
        every = own.new_zeros(sum(rows for rows, _ in each), own.shape[1])
        every[first : first + len(own)] = own
        every = strategy.summed(every).requires_grad_()
        whole = compare(every, [item for _, items in each for item in items])
        gradient = torch.autograd.grad(whole.total, every)[0][first : first + len(own)]
        gradients = torch.nn.functional.pad(gradient, (0, 0, 0, sum(sizes) - len(own))).split(sizes)
        values = [whole.values * strategy.ranks.is_main, backward(last, part)]
    for number in range(last):
        with passes.forward(number, number == last - 1, True) as part:
            values.append(backward(number, part))
    return torch.stack(values).sum(0)
