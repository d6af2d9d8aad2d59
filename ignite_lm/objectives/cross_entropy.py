"""Summed cross-entropy through an output layer, a few hundred rows of logits at a time.

F.linear_cross_entropy is not used: its chunked path ignores autocast, sums in half precision and has
no soft cap.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

# Called with each chunk's rows and probabilities, which it must not keep or change.
ChunkCallback = Callable[[slice, Tensor], None]
# Logits in a chunk: on a CPU few enough to stay in its cache, on a GPU enough to fill it.
CHUNK = {"cpu": 1 << 21, "cuda": 1 << 27}
MIN_ROWS = 256
_HALF_SUMS = 8  # chunks whose gradients are added up in half precision, before that goes into fp32
_TINY = 1e-37  # a token's logged training loss stops at 85 nats; its gradient does not


def _chunks(hidden: Tensor, vocabulary: int) -> list[slice]:
    """Of like size: a short last one would read the whole matrix for a few rows."""
    wanted = max(MIN_ROWS, CHUNK.get(hidden.device.type, 1 << 25) // vocabulary)
    rows = max(1, math.ceil(len(hidden) / max(1, round(len(hidden) / wanted))))
    return [slice(start, start + rows) for start in range(0, max(1, len(hidden)), rows)]


class _ProductSum:
    """The sum of `d_logits.T @ inputs` over chunks, in fp32."""

    def __init__(self, chunks: int) -> None:
        self._left, self._transposed = chunks, chunks > 2
        self._recent: Tensor | None = None
        self.total: Tensor | None = None

    def add(self, d_logits: Tensor, inputs: Tensor) -> None:
        # The wide form is the faster product, by enough to pay for turning it once there are a few.
        left, right = (inputs.T.contiguous(), d_logits) if self._transposed else (d_logits.T, inputs)
        recent = left @ right if self._recent is None else self._recent.addmm_(left, right)
        self._left -= 1
        self._recent = recent if self._left % _HALF_SUMS else None
        if self._recent is None:
            recent = recent.T.contiguous() if self._transposed else recent
            self.total = recent.float() if self.total is None else self.total.add_(recent)


def _log_probs(hidden: Tensor, weight: Tensor, bias: Tensor | None, cap: float | None) -> Tensor:
    logits = functional.linear(hidden, weight, bias).float()
    return (torch.tanh(logits / cap) * cap if cap else logits).log_softmax(-1)


class _FusedForwardBackward(torch.autograd.Function):
    """Computes each chunk's gradient while its logits are at hand, so none is kept or recomputed."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,  # [rows, width]
        weight: Tensor,  # [vocabulary, width]
        bias: Tensor | None,
        targets: Tensor,  # [rows]
        cap: float | None,
        dtype: torch.dtype,
        on_chunk: ChunkCallback | None,
    ) -> Tensor:
        inputs, matrix = hidden.to(dtype), weight.to(dtype)
        offset = None if bias is None else bias.to(dtype)
        total = torch.zeros((), device=hidden.device)
        chunks = _chunks(hidden, len(weight))
        d_hidden, d_weight, d_bias = torch.empty_like(hidden), _ProductSum(len(chunks)), None
        for rows in chunks:
            logits = functional.linear(inputs[rows], matrix, offset)
            if cap:
                # cap * tanh(x / cap), up to a constant that softmax drops. tanh is the slower by far.
                squashed = logits.float().mul_(2 / cap).sigmoid_()
                logits = squashed * (2 * cap)
            # It works in fp32 inside. What it returns goes into a half-precision product anyway.
            probs = logits.softmax(-1, dtype=torch.float32 if on_chunk else None)
            # Indexing, since scatter would copy a half-precision tensor twice.
            wanted = (torch.arange(len(probs), device=probs.device), targets[rows])
            total -= probs[wanted].float().clamp_(min=_TINY).log_().sum()
            if on_chunk:
                on_chunk(rows, probs)
            # p - 1 as minus the sum of the others, which keeps its precision as p nears 1.
            d_logits = probs.index_put_(wanted, probs.new_zeros(()))
            d_logits.index_put_(wanted, -d_logits.sum(1))
            if cap:
                d_logits = torch.ops.aten.sigmoid_backward(d_logits, squashed).mul_(4)
            if ctx.needs_input_grad[2]:
                d_bias = d_logits.sum(0).float() if d_bias is None else d_bias.add_(d_logits.sum(0))
            d_logits = d_logits.to(dtype)
            d_hidden[rows] = d_logits @ matrix
            if ctx.needs_input_grad[1]:
                d_weight.add(d_logits, inputs[rows])
            del logits, probs, d_logits  # so that the next chunk takes their place
        ctx.gradients = [d_hidden, d_weight.total, d_bias]
        return total

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        gradients, ctx.gradients = ctx.gradients, None  # let autograd take them over without a copy
        return (*(g if g is None else g.mul_(upstream[0]) for g in gradients), None, None, None, None)


def chunked_nll(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    cap: float | None = None,
    on_chunk: ChunkCallback | None = None,
) -> Tensor:
    device = hidden.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else torch.float32
    training = torch.is_grad_enabled()
    if training and dtype != torch.float16:
        with torch.autocast(device, enabled=False):
            return _FusedForwardBackward.apply(hidden, weight, bias, targets, cap, dtype, on_chunk)

    # fp16 gradients need the loss scale, which only the backward pass has: recompute the logits there.
    matrix, total = weight.to(dtype), torch.zeros((), device=hidden.device)
    for rows in _chunks(hidden, len(weight)):
        arguments = (hidden[rows], matrix, bias, cap)

        def score(*arguments: Any, wanted: Tensor = targets[rows]) -> tuple[Tensor, Tensor]:
            log_probs = _log_probs(*arguments)
            return functional.nll_loss(log_probs, wanted, reduction="sum"), log_probs.detach()

        nll, log_probs = checkpoint(score, *arguments, use_reentrant=False) if training else score(*arguments)
        total = total + nll
        if on_chunk:
            on_chunk(rows, log_probs.exp())
    return total
