"""Muon for the hidden matrices and AdamW for the rest, as one optimizer.

torch's Muon is not used: it takes no other parameters, cannot skip an update on the device, and computes
in bf16 even where that is emulated.
"""

import math
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from ignite_lm.patches.compiling import compilable
from ignite_lm.patches.fused_step import for_each, guards

_MOMENTUM = 0.95
_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)


def orthogonalize(matrices: Tensor) -> Tensor:
    """Push the singular values of each of [count, rows, columns] towards 1."""
    tall = matrices.shape[1] > matrices.shape[2]
    x = matrices.mT if tall else matrices
    x = x / x.norm(dim=(1, 2), keepdim=True).clamp(min=1e-12)
    a, b, c = _NEWTON_SCHULZ
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.mT if tall else x


@compilable()
def _directions(
    gradients: Tensor, momenta: Tensor, good: Tensor, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """The new momenta and the updates, for stacks of matrices. `good` is 0 in a skipped update."""
    gradients = gradients.nan_to_num(0, 0, 0)
    momenta = momenta.lerp(gradients, (1 - _MOMENTUM) * good)
    return momenta, orthogonalize(gradients.mul_(good).lerp_(momenta, _MOMENTUM).to(dtype)).float()


class Muon(torch.optim.Optimizer):
    """Like fused AdamW, it divides gradients by `grad_scale`, and does nothing where `found_inf` is 1."""

    def __init__(self, groups: list[dict[str, Any]], dtype: torch.dtype, **defaults: Any) -> None:
        super().__init__(groups, defaults)
        self._dtype = dtype

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            if params := [param for param in group["params"] if param.grad is not None]:
                (self._muon if group["muon"] else self._adamw)(group, params)

    def _slots(self, params: list[Any], name: str) -> list[Tensor]:
        for param in params:
            if name not in self.state[param]:
                self.state[param][name] = param.new_zeros(() if name == "step" else param.shape)
        return [self.state[param][name] for param in params]

    def _adamw(self, group: dict[str, Any], params: list[Any]) -> None:
        adamw(
            params,
            [param.grad for param in params],
            self._slots(params, "exp_avg"),
            self._slots(params, "exp_avg_sq"),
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
        by_shape = defaultdict(list)
        for param in params:
            by_shape[param.shape].append(param)
        scale, bad = guards(self).values()
        if scale is None or bad is None:
            scale, bad = params[0].new_ones(()), params[0].new_zeros(())
        good = 1 - bad
        for shape, alike in by_shape.items():
            slots = self._slots(alike, "momentum")
            for_each("div_", [param.grad for param in alike], scale)
            gradients = torch.stack([param.grad for param in alike])
            momenta, updates = _directions(gradients, torch.stack(slots), good, self._dtype)
            for_each("copy_", slots, momenta.unbind())
            if group["weight_decay"]:
                for_each("mul_", alike, 1 - group["lr"] * group["weight_decay"] * good)
            # Sized like a typical AdamW update, so one learning rate suits both, however a matrix is stored.
            size = group["lr"] * 0.2 * math.sqrt(max(shape))
            for_each("sub_", alike, (updates * (size * good)).unbind())
