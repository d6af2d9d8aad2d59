"""A student's loss against a teacher's predictions, a few hundred rows of logits at a time."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from ignite_lm.engine.objectives.cross_entropy import chunk_rows


class Logits(NamedTuple):
    """What gives them: `head` turns any rows of `inputs` [positions, width] into theirs."""

    inputs: Tensor
    head: Callable[[Tensor], Tensor]


def divergence(student: Tensor, teacher: Tensor, temperature: float) -> Tensor:
    """The summed KL divergence between [rows, classes] of logits. The teacher may lack the last classes.

    It is scaled by the temperature's square, which keeps the gradient's size.
    """
    ours, theirs = ((each.float() / temperature).log_softmax(-1) for each in (student, teacher))
    ours = ours[..., : theirs.shape[-1]]
    return functional.kl_div(ours, theirs, reduction="sum", log_target=True) * temperature**2


def chunked_losses(
    student: Logits, teacher: Logits, targets: Tensor, vocabulary: int, temperature: float
) -> Tensor:
    """The summed NLL and divergence. Either model may have rows past the tokenizer's `vocabulary`."""

    def score(ours: Tensor, theirs: Tensor, wanted: Tensor) -> Tensor:
        logits = student.head(ours).float()
        nll = functional.cross_entropy(logits, wanted, reduction="sum")
        return torch.stack([nll, divergence(logits, teacher.head(theirs)[:, :vocabulary], temperature)])

    size = chunk_rows(targets.device, vocabulary)
    chunks = zip(*(each.split(size) for each in (student.inputs, teacher.inputs, targets)), strict=True)
    # The backward pass computes each chunk's logits again, so none is kept.
    losses = [checkpoint(score, *chunk, use_reentrant=False, preserve_rng_state=False) for chunk in chunks]
    return torch.stack(losses).sum(0)
