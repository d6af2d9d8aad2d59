"""An optimizer step that clips and skips on the device, and torch's operations on lists of tensors.

Fused AdamW divides gradients by its attribute `grad_scale` and does nothing where `found_inf` is 1. Those
are meant for the loss scaler, and some devices' kernels ignore them.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ignite_lm import shards


@functools.cache
def has_fused_step(device: torch.device) -> bool:
    """Whether fused AdamW runs on `device` and obeys both attributes."""
    param = torch.nn.Parameter(torch.zeros(2, device=device))
    try:
        optimizer: Any = torch.optim.AdamW([param], lr=1.0, eps=1.0, weight_decay=0.0, fused=True)
        for skip in (1.0, 0.0):
            param.grad = torch.full_like(param, 4.0)
            optimizer.grad_scale, optimizer.found_inf = torch.tensor([4.0, skip], device=device)
            optimizer.step()
        # One step on a gradient of 1, which moves by lr / (1 + eps).
        return bool((param.detach() + 0.5).abs().max() < 1e-4)
    except (RuntimeError, TypeError, AssertionError):
        return False


def guarded_step(optimizer: Any, gradients: Sequence[Tensor], divisor: Tensor, skip: Tensor) -> None:
    """Step on `gradients / divisor`, unless `skip` is 1. Only an optimizer that is not fused reads `skip`."""
    if optimizer.defaults.get("fused"):
        optimizer.grad_scale, optimizer.found_inf = divisor, skip
        optimizer.step()
    elif not skip:
        for_each("div_", [shards.local(each) for each in gradients], divisor)
        optimizer.step()


def guards(optimizer: Any) -> dict[str, Tensor | None]:
    """What `guarded_step` left for a fused optimizer, under the names that torch's functional AdamW takes."""
    return {name: getattr(optimizer, name, None) for name in ("grad_scale", "found_inf")}


def for_each(method: str, tensors: Sequence[Tensor], other: Tensor | Sequence[Tensor]) -> None:
    """An in-place `method` on each tensor, in one kernel where torch has it."""
    if fused := getattr(torch, f"_foreach_{method}", None):
        fused(tensors, other)
        return
    others = [other] * len(tensors) if isinstance(other, Tensor) else other
    for tensor, operand in zip(tensors, others, strict=True):
        getattr(tensor, method)(operand)
