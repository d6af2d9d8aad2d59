"""Muon for the hidden matrices and AdamW for the rest, as one optimizer.

torch's Muon is not used: it takes no other parameters, cannot skip an update on the device, and computes
in bf16 even where that is emulated.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from ignite_lm import shards
from ignite_lm.models.patches.compiling import compilable
from ignite_lm.models.patches.fused_step import for_each, guards

_MOMENTUM = 0.95
_MOST_GATHERED = 1 << 23  # values
_NEWTON_SCHULZ, _ITERATIONS = (3.4445, -4.7750, 2.0315), 5


def orthogonalize(matrices: Tensor) -> Tensor:
    """Push the singular values of each of [count, rows, columns] towards 1."""
    tall = matrices.shape[1] > matrices.shape[2]
    x = matrices.mT if tall else matrices
    x = x / x.norm(dim=(1, 2), keepdim=True).clamp(min=1e-12)
    a, b, c = _NEWTON_SCHULZ
    for _ in range(_ITERATIONS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.mT if tall else x


def orthogonalizing_flops(*shape: int) -> int:
    short, long = sorted(shape)
    return _ITERATIONS * 2 * short**2 * (2 * long + short)


@compilable()
def _directions(
    gradients: Tensor, momenta: Tensor, good: Tensor, dtype: torch.dtype, sharded: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The new momenta and the updates, for stacks of matrices. `good` is 0 in a skipped update."""
    gradients = gradients.nan_to_num(0, 0, 0)
    momenta = momenta.lerp(gradients, (1 - _MOMENTUM) * good)
    ahead = gradients.mul_(good).lerp_(momenta, _MOMENTUM).to(dtype)
    updates = (
        orthogonalize(ahead) if sharded is None else shards.on_whole_matrices(orthogonalize, ahead, sharded)
    )
    return momenta, updates.float()


def _local(tensors: Iterable[Tensor]) -> list[Tensor]:
    return [shards.local(tensor) for tensor in tensors]


def _stacks(params: list[Any]) -> Iterator[list[Any]]:
    """Matrices of one shape go together, and of sharded ones only a few for each rank to make whole."""
    by_shape = defaultdict(list)
    for param in params:
        by_shape[param.shape].append(param)
    for shape, alike in by_shape.items():
        size = len(alike)
        if shards.is_sharded(alike[0]):
            size = max(1, _MOST_GATHERED // shape.numel()) * alike[0].device_mesh.size(-1)
        yield from (alike[start : start + size] for start in range(0, len(alike), size))


class Muon(torch.optim.Optimizer):
    """Like fused AdamW, it divides gradients by `grad_scale`, and does nothing where `found_inf` is 1."""

    def __init__(self, groups: list[dict[str, Any]], dtype: torch.dtype, **defaults: Any) -> None:
        super().__init__(groups, defaults)
        self._dtype = dtype
        # NCCL takes the memory for an exchange at the first one, and after a backward pass there may be none.
        for param in [p.detach() for group in groups if group["muon"] for p in group["params"]][:1]:
            if shards.is_sharded(param):
                shards.on_whole_matrices(torch.clone, shards.local(param)[None], param)

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            if params := [param for param in group["params"] if param.grad is not None]:
                (self._muon if group["muon"] else self._adamw)(group, params)

    def _slots(self, params: list[Any], name: str) -> list[Tensor]:
        for param in params:
            if name not in self.state[param]:
                self.state[param][name] = (
                    shards.local(param).new_zeros(()) if name == "step" else torch.zeros_like(param)
                )
        return [self.state[param][name] for param in params]

    def _adamw(self, group: dict[str, Any], params: list[Any]) -> None:
        slots = (self._slots(params, name) for name in ("exp_avg", "exp_avg_sq"))
        own, gradients, means, squares = map(_local, (params, [param.grad for param in params], *slots))
        adamw(
            own,
            gradients,
            means,
            squares,
            [],
            self._slots(params, "step"),
            **guards(self),  # type: ignore[arg-type]
            amsgrad=False,
            maximize=False,
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            **{name: group[name] for name in ("lr", "weight_decay", "eps", "fused")},
        )

    def _muon(self, group: dict[str, Any], params: list[Any]) -> None:
        scale, bad = guards(self).values()
        if scale is None or bad is None:
            scale, bad = (torch.full((), value, device=params[0].device) for value in (1.0, 0.0))
        good = 1 - bad
        for alike in _stacks(params):
            own, slots = _local(alike), _local(self._slots(alike, "momentum"))
            gradients = torch.stack(_local(param.grad for param in alike)).div_(scale)
            sharded = alike[0] if shards.is_sharded(alike[0]) else None
            momenta, updates = _directions(gradients, torch.stack(slots), good, self._dtype, sharded)
            for_each("copy_", slots, momenta.unbind())
            if group["weight_decay"]:
                for_each("mul_", own, 1 - group["lr"] * group["weight_decay"] * good)
            # Sized like a typical AdamW update, so one learning rate suits both, however a matrix is stored.
            size = group["lr"] * 0.2 * math.sqrt(max(alike[0].shape))
            for_each("sub_", own, (updates * (size * good)).contiguous().unbind())
