"""Summed cross-entropy through an output layer, a few hundred rows of logits at a time.

F.linear_cross_entropy is not used: its chunked path ignores autocast, sums in half precision and has
no soft cap.
"""

import contextlib
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from ignite_lm.data.batches import IGNORE
from ignite_lm.engine.objectives.shapes import ALIGNMENT, round_up, row_multiple
from ignite_lm.models.patches import compiling
from ignite_lm.models.patches.autocast import autocast_dtype

# Called with each chunk's rows and their probabilities, up to a factor. It must not keep or change them.
ChunkCallback = Callable[[slice, Tensor], None]
# Logits in a chunk: on a CPU few enough to stay in its cache, on a GPU enough to fill it.
CHUNK = {"cpu": 1 << 21, "cuda": 1 << 27}
MIN_ROWS = 256
_HALF_SUMS = 8  # chunks whose gradients are added up in half precision, before that goes into fp32
_TINY = 1e-37  # a token's logged training loss stops at 85 nats; its gradient does not


def chunk_rows(device: torch.device, vocabulary: int) -> int:
    return max(MIN_ROWS, CHUNK.get(device.type, 1 << 25) // vocabulary)


class _Problem(NamedTuple):
    """What is not a tensor. `rows` and `vocabulary` are the sizes without padding."""

    rows: int
    vocabulary: int
    aligned: bool
    cap: float | None
    dtype: torch.dtype
    on_chunk: ChunkCallback | None

    def chunks(self, hidden: Tensor) -> list[tuple[slice, int]]:
        """Each with its real rows. They are of like size: a short one would read the matrix for little."""
        wanted = chunk_rows(hidden.device, self.vocabulary)
        size = max(1, math.ceil(len(hidden) / max(1, round(len(hidden) / wanted))))
        size += -size % (ALIGNMENT if self.aligned else row_multiple(hidden.device, self.dtype))
        starts = range(0, max(1, self.rows), size)
        return [(slice(start, start + size), min(size, self.rows - start)) for start in starts]

    def report(self, rows: slice, real: int, probs: Tensor) -> None:
        if self.on_chunk:
            self.on_chunk(slice(rows.start, rows.start + real), probs[:real, : self.vocabulary])


class _ProductSum:
    """The sum of `d_logits.T @ inputs` over chunks, in fp32."""

    def __init__(self, chunks: int, on_cpu: bool) -> None:
        self._left, self._transposed = chunks, on_cpu and chunks > 2
        self._recent: Tensor | None = None
        self.total: Tensor | None = None

    def add(self, d_logits: Tensor, inputs: Tensor) -> None:
        # On a CPU the wide form is the faster product, by enough to pay for turning it after a few.
        left, right = (inputs.T.contiguous(), d_logits) if self._transposed else (d_logits.T, inputs)
        recent = left @ right if self._recent is None else self._recent.addmm_(left, right)
        self._left -= 1
        self._recent = recent if self._left % _HALF_SUMS else None
        if self._recent is None:
            recent = recent.T.contiguous() if self._transposed else recent
            self.total = recent.float() if self.total is None else self.total.add_(recent)


def _log_probs(logits: Tensor, vocabulary: int, cap: float | None) -> Tensor:
    logits = torch.tanh(logits.float() / cap) * cap if cap else logits.float()
    if vocabulary < logits.shape[1]:
        padding = torch.arange(logits.shape[1], device=logits.device) >= vocabulary
        logits = logits.masked_fill(padding, -math.inf)
    return logits.log_softmax(-1)


@compiling.compilable(varying=2)
def _by_formula(
    logits: Tensor, targets: Tensor, vocabulary: int, cap: float | None, keep: bool
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Each row's loss, the logits' gradient, and if `keep` the probabilities. It compiles to one kernel."""
    log_probs = _log_probs(logits, vocabulary, cap)
    probs = log_probs.exp()
    d_logits = probs - (torch.arange(logits.shape[1], device=logits.device) == targets[:, None]).float()
    if cap:
        d_logits = d_logits * (1 - torch.tanh(logits.float() / cap).square())
    return -log_probs.gather(1, targets[:, None])[:, 0], d_logits.to(logits.dtype), probs if keep else None


def _in_place(
    logits: Tensor, targets: Tensor, problem: _Problem, rows: slice, real: int
) -> tuple[Tensor, Tensor]:
    """The same loss and gradient, in the fewest passes that eager mode can make."""
    if cap := problem.cap:
        # cap * tanh(x / cap), up to a constant that softmax drops. tanh is the slower by far.
        squashed = logits.float().mul_(2 / cap).sigmoid_()
        logits = squashed * (2 * cap)
    logits[:, problem.vocabulary :].fill_(-math.inf)
    # It works in fp32 inside. What it returns goes into a half-precision product anyway.
    probs = logits.softmax(-1, dtype=torch.float32 if problem.on_chunk else None)
    # Indexing, since scatter would copy a half-precision tensor twice.
    wanted = (torch.arange(len(probs), device=probs.device), targets)
    losses = probs[wanted].float().clamp_(min=_TINY).log_().neg_()
    problem.report(rows, real, probs)
    # p - 1 as minus the sum of the others, which keeps its precision as p nears 1.
    d_logits = probs.index_put_(wanted, probs.new_zeros(()))
    d_logits.index_put_(wanted, -d_logits.sum(1))
    return losses, torch.ops.aten.sigmoid_backward(d_logits, squashed).mul_(4) if cap else d_logits


def _loss_and_gradients(
    hidden: Tensor,  # [rows, width]
    weight: Tensor,  # [vocabulary, width]
    bias: Tensor | None,
    targets: Tensor,  # [rows]
    needed: tuple[bool, ...],
    problem: _Problem,
) -> tuple[Tensor, list[Any]]:
    dtype, chunks = problem.dtype, problem.chunks(hidden)
    inputs, matrix = hidden.to(dtype), weight.to(dtype)
    offset = None if bias is None else bias.to(dtype)
    total = torch.zeros((), device=hidden.device)
    d_hidden, d_weight, d_bias = torch.empty_like(hidden), _ProductSum(len(chunks), hidden.is_cpu), None
    for rows, real in chunks:
        logits = functional.linear(inputs[rows], matrix, offset)
        if compiling.is_active():
            keep = problem.on_chunk is not None
            losses, d_logits, probs = _by_formula(
                logits, targets[rows], problem.vocabulary, problem.cap, keep
            )
            if probs is not None:
                problem.report(rows, real, probs)
        else:
            losses, d_logits = _in_place(logits, targets[rows], problem, rows, real)
        total += losses[:real].sum()
        if needed[2]:
            summed = d_logits[:real].sum(0)
            d_bias = summed.float() if d_bias is None else d_bias.add_(summed)
        d_logits = d_logits.to(dtype)
        d_hidden[rows] = d_logits @ matrix
        if needed[1]:  # a padding row's input is zero, so it adds nothing
            d_weight.add(d_logits, inputs[rows])
        del logits, d_logits  # so that the next chunk takes their place
    return total, [d_hidden, d_weight.total, d_bias]


class _FusedForwardBackward(torch.autograd.Function):
    """Computes each chunk's gradient while its logits are at hand, so none is kept or recomputed."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, problem: _Problem
    ) -> Tensor:
        total, ctx.gradients = _loss_and_gradients(
            hidden, weight, bias, targets, ctx.needs_input_grad, problem
        )
        return total

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        gradients, ctx.gradients = ctx.gradients, None  # let autograd take them over without a copy
        return (*(g if g is None else g.mul_(upstream[0]) for g in gradients), None, None)


def _recomputed(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, problem: _Problem
) -> Tensor:
    """For evaluation, and for fp16, whose gradients need the loss scale that only the backward pass has."""

    def score(inputs: Tensor, matrix: Tensor, wanted: Tensor) -> tuple[Tensor, Tensor]:
        log_probs = _log_probs(functional.linear(inputs, matrix, bias), problem.vocabulary, problem.cap)
        return functional.nll_loss(log_probs[: len(wanted)], wanted, reduction="sum"), log_probs.detach()

    matrix, total = weight.to(problem.dtype), torch.zeros((), device=hidden.device)
    for rows, real in problem.chunks(hidden):
        arguments = (hidden[rows], matrix, targets[rows][:real])
        training = torch.is_grad_enabled()
        nll, log_probs = checkpoint(score, *arguments, use_reentrant=False) if training else score(*arguments)
        total = total + nll
        if problem.on_chunk:
            problem.report(rows, real, log_probs.exp())
    return total


def _padded(tensor: Tensor, size: int) -> Tensor:
    more = size - len(tensor)
    return functional.pad(tensor, (0, 0) * (tensor.ndim - 1) + (0, more)) if more else tensor


def chunked_nll(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    cap: float | None = None,
    on_chunk: ChunkCallback | None = None,
    aligned: bool = False,
) -> Tensor:
    """`aligned` pads the rows to one of a few sizes, and the vocabulary to a multiple of 64."""
    casts = autocast_dtype(hidden.device)
    dtype = casts or torch.float32
    problem = _Problem(len(hidden), len(weight), aligned, cap, dtype, on_chunk)
    if aligned:
        rows, columns = round_up(len(hidden), ALIGNMENT), len(weight) + -len(weight) % ALIGNMENT
        hidden, targets, weight = _padded(hidden, rows), _padded(targets, rows), _padded(weight, columns)
        bias = None if bias is None else _padded(bias, columns)
    else:
        rows = len(hidden) + -len(hidden) % row_multiple(hidden.device, dtype)
        hidden, targets = _padded(hidden, rows), _padded(targets, rows)
    if not torch.is_grad_enabled() or dtype == torch.float16:
        return _recomputed(hidden, weight, bias, targets, problem)
    with torch.autocast(hidden.device.type, enabled=False) if casts else contextlib.nullcontext():
        return _FusedForwardBackward.apply(hidden, weight, bias, targets, problem)


def chunked_cross_entropy(hidden: Tensor, layer: torch.nn.Linear, targets: Tensor) -> Tensor:
    """The summed cross-entropy of `layer(hidden)`, whose logits are never held whole.

    `hidden` is [..., width], and `targets` is [...], with -100 where nothing is scored.
    """
    scored = targets != IGNORE
    return chunked_nll(hidden[scored], layer.weight, layer.bias, targets[scored])
