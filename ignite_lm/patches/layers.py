"""Cheaper forms of dropout, GELU and RMS normalisation."""

import copy
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

_OFFSETS = 1 << 22
_draws: dict[tuple[float, torch.dtype], Tensor] = {}


def dropout(x: Tensor, p: float) -> Tensor:
    """A mask is a window, at a random offset, into one long run of independent draws.

    On a CPU a fresh draw costs fifty times the multiplication. A window costs nothing to make or to keep.
    """
    if not x.is_cpu or p >= 1 or torch.compiler.is_compiling():
        return functional.dropout(x, p)
    needed, key = x.numel() + _OFFSETS, (p, x.dtype)
    if len(_draws.get(key, ())) < needed:
        # A longer run starts as the shorter did, so masks do not depend on what came before.
        kept = np.random.default_rng(0).random(needed * 5 // 4, dtype=np.float32) >= p
        _draws[key] = torch.from_numpy(kept).to(x.dtype).div_(1 - p)
    offset = int(torch.randint(_OFFSETS, (1,)).numpy()[0])
    return x * _draws[key][offset : offset + x.numel()].view(x.shape)


class Dropout(nn.Dropout):
    def forward(self, input: Tensor) -> Tensor:
        return dropout(input, self.p) if self.training and self.p else input


class _Normalized(torch.autograd.Function):
    """x over its root mean square, in half the passes that autograd makes."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, eps: float) -> Tensor:
        scale = (
            torch.linalg.vector_norm(x, dim=-1, keepdim=True).square_().div_(x.shape[-1]).add_(eps).rsqrt_()
        )
        ctx.save_for_backward(y := x * scale, scale)
        return y

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor, None]:
        y, scale = ctx.saved_tensors
        along = (upstream[0] * y).sum(-1, keepdim=True)
        return torch.addcmul(upstream[0], y, along, value=-1 / y.shape[-1]).mul_(scale), None


class RMSNorm(nn.Module):
    def __init__(self, stock: Any) -> None:
        super().__init__()
        self.weight, self.eps = (
            getattr(stock, "weight", None),
            getattr(stock, "variance_epsilon", None) or stock.eps,
        )

    def forward(self, x: Tensor) -> Tensor:
        if torch.compiler.is_compiling():
            y = functional.rms_norm(x.float(), x.shape[-1:], eps=self.eps)
        else:
            y = _Normalized.apply(x.float(), self.eps)
        if self.weight is None:
            return y.type_as(x)
        return (y * self.weight).type_as(x) if x.dtype == self.weight.dtype else y * self.weight


# By the stock class's name, which only says where to look: `_agrees` decides.
_REPLACEMENTS: dict[str, Callable[[Any], nn.Module]] = {
    "NewGELUActivation": lambda stock: nn.GELU(approximate="tanh"),  # the stock one makes eight passes
    **dict.fromkeys(("NanoChatRMSNorm", "Lfm2RMSNorm", "LlamaRMSNorm", "T5LayerNorm"), RMSNorm),
}


@torch.no_grad()
def _agrees(stock: nn.Module, replace: Callable[[Any], nn.Module]) -> bool:
    """Whether the replacement has the same state and output, with weights far from their initialisation."""
    stock, width = copy.deepcopy(stock).to("cpu", torch.float32), 8
    for param in stock.parameters():
        width = param.shape[-1]
        param.copy_(torch.linspace(-1, 2, param.numel()).view(param.shape))
    # The second row is small enough for a norm's epsilon to show.
    x = torch.linspace(-3, 4, width) * torch.tensor([[1.0], [1e-3]])
    try:
        ours = replace(stock)
        same_state = ours.state_dict().keys() == stock.state_dict().keys()
        return same_state and torch.allclose(ours(x), stock(x), atol=1e-6, rtol=1e-4)
    except (AttributeError, TypeError, RuntimeError):
        return False


def replace_layers(model: nn.Module) -> None:
    for parent in model.modules():
        for name, child in parent.named_children():
            replace = _REPLACEMENTS.get(type(child).__name__)
            if type(child) is nn.Dropout:
                setattr(parent, name, Dropout(child.p).train(child.training))
            elif replace and _agrees(child, replace):
                setattr(parent, name, replace(child).train(child.training))
