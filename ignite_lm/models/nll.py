"""Summed cross-entropy through an output layer, a few hundred rows of logits at a time.

F.linear_cross_entropy is not used: its chunked path ignores autocast, sums in half precision and has
no soft cap.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

# Called with each chunk's rows and log-probabilities, which it must not keep or change.
Peek = Callable[[slice, Tensor], None]
# Logits in a chunk: on a CPU few enough to stay in its cache, on a GPU enough to fill it.
CHUNK = {"cpu": 1 << 21, "cuda": 1 << 27}
MIN_ROWS = 256


def _chunks(hidden: Tensor, vocabulary: int) -> Iterator[slice]:
    rows = max(MIN_ROWS, CHUNK.get(hidden.device.type, 1 << 25) // vocabulary)
    return (slice(start, start + rows) for start in range(0, max(1, len(hidden)), rows))


def _log_probs(hidden: Tensor, weight: Tensor, bias: Tensor | None, cap: float | None) -> Tensor:
    logits = functional.linear(hidden, weight, bias).float()
    return (torch.tanh(logits / cap) * cap if cap else logits).log_softmax(-1)


class _GradientOnTheWay(torch.autograd.Function):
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
        peek: Peek | None,
    ) -> Tensor:
        inputs, matrix = hidden.to(dtype), weight.to(dtype)
        offset = None if bias is None else bias.to(dtype)
        total = torch.zeros((), device=hidden.device)
        d_hidden, d_weight, d_bias = torch.empty_like(hidden), None, None
        for rows in _chunks(hidden, len(weight)):
            logits = functional.linear(inputs[rows], matrix, offset)
            if cap:
                squashed = logits.float().div_(cap).tanh_()
                logits = squashed * cap
            log_probs, wanted = logits.log_softmax(-1, dtype=torch.float32), targets[rows, None]
            total -= log_probs.gather(1, wanted).sum()
            if peek:
                peek(rows, log_probs)
            d_logits = log_probs.exp_().scatter_add_(
                1, wanted, torch.full_like(wanted, -1, dtype=torch.float32)
            )
            if cap:
                d_logits.addcmul_(d_logits, squashed.square_(), value=-1)
            if ctx.needs_input_grad[2]:
                d_bias = d_logits.sum(0) if d_bias is None else d_bias.add_(d_logits.sum(0))
            d_logits = d_logits.to(dtype)
            d_hidden[rows] = d_logits @ matrix
            if ctx.needs_input_grad[1]:
                if d_weight is None:
                    d_weight = (d_logits.T @ inputs[rows]).float()
                elif dtype == torch.float32:
                    d_weight.addmm_(d_logits.T, inputs[rows])
                else:
                    d_weight.add_(d_logits.T @ inputs[rows])
        ctx.gradients = [d_hidden, d_weight, d_bias]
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
    peek: Peek | None = None,
) -> Tensor:
    device = hidden.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else torch.float32
    training = torch.is_grad_enabled()
    if training and dtype != torch.float16:
        with torch.autocast(device, enabled=False):
            return _GradientOnTheWay.apply(hidden, weight, bias, targets, cap, dtype, peek)

    # fp16 gradients need the loss scale, which only the backward pass has: recompute the logits there.
    matrix, total = weight.to(dtype), torch.zeros((), device=hidden.device)
    for rows in _chunks(hidden, len(weight)):
        arguments = (hidden[rows], matrix, bias, cap)

        def score(*arguments: Any, wanted: Tensor = targets[rows]) -> tuple[Tensor, Tensor]:
            log_probs = _log_probs(*arguments)
            return functional.nll_loss(log_probs, wanted, reduction="sum"), log_probs.detach()

        nll, log_probs = checkpoint(score, *arguments, use_reentrant=False) if training else score(*arguments)
        total = total + nll
        if peek:
            peek(rows, log_probs)
    return total
