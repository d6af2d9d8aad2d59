"""Rotary positions in three passes each way, where the stock formula makes five forward and ten backward."""

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ignite_lm.patches.autocast import product_dtype

_NAME = "apply_rotary_pos_emb"  # the function that an attention layer finds in its file


def _turned(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """[rows, heads, length, width] by [rows, 1, length, width]."""
    return x.roll(x.shape[-1] // 2, -1).mul_(sin).addcmul_(x, cos)


class _Rotated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor, back: Tensor) -> Tensor:
        ctx.save_for_backward(cos, back)
        return _turned(x, cos, sin)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor, None, None, None]:
        return _turned(upstream[0], *ctx.saved_tensors), None, None, None


def _rotate(stock: Callable[..., Any], negated: int, *tensors: Any, **options: Any) -> tuple[Tensor, Tensor]:
    """`negated` is the half of a head whose sine is subtracted, which differs between families."""
    if len(tensors) != 4 or options not in ({}, {"unsqueeze_dim": 1}):
        return stock(*tensors, **options)
    (q, k, cos, sin), dtype = tensors, product_dtype(tensors[0])
    if cos.shape[1:] != q.shape[2:] or cos.requires_grad or cos.dtype not in (dtype, torch.float32):
        return stock(*tensors, **options)
    made = vars(sin).setdefault("tables", {})  # every layer gets the same `sin`
    if (key := (dtype, negated)) not in made:
        signed = sin.to(dtype, copy=True)
        signed.chunk(2, -1)[negated].neg_()
        made[key] = [table[:, None] for table in (cos.to(dtype), signed, signed.roll(sin.shape[2] // 2, 2))]
    return _Rotated.apply(q.to(dtype), *made[key]), _Rotated.apply(k.to(dtype), *made[key])


def _replacement(stock: Callable[..., Any]) -> Callable[..., Any] | None:
    q, k = torch.arange(2.0 * 2 * 3 * 8).square().sin().view(2, 1, 2, 3, 8)
    angles = torch.arange(12.0).view(1, 3, 4).repeat(1, 1, 2)
    arguments = (q, k, angles.cos(), angles.sin())
    try:
        expected = torch.stack(stock(*arguments))
    except (AttributeError, TypeError, RuntimeError, IndexError):
        return None
    ours = (functools.partial(_rotate, stock, negated) for negated in (0, 1))
    return next((f for f in ours if torch.allclose(torch.stack(f(*arguments)), expected, atol=1e-5)), None)


def _rebound(function: Any, rotate: Callable[..., Any]) -> Any:
    """A copy of a decorated function that calls `rotate`. The file's own name serves other models too."""
    names, closure = function.__globals__, function.__closure__
    if inner := getattr(function, "__wrapped__", None):
        closure = tuple(
            types.CellType(_rebound(inner, rotate)) if cell.cell_contents is inner else cell
            for cell in closure
        )
    else:
        names = names | {_NAME: rotate}
    copy = types.FunctionType(function.__code__, names, function.__name__, function.__defaults__, closure)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


@functools.cache
def _faster(forward: Any) -> Any:
    try:
        plain = inspect.unwrap(forward)
        rotate = _NAME in plain.__code__.co_names and _replacement(plain.__globals__[_NAME])
        return _rebound(forward, rotate) if rotate else None
    except (AttributeError, KeyError, TypeError, ValueError):
        return None


def _forward(module: nn.Module, *arguments: Any, **options: Any) -> Any:
    stock = type(module).forward
    forward = (
        stock if torch.compiler.is_compiling() else _faster(stock) or stock
    )  # a compiler fuses it anyway
    return forward(module, *arguments, **options)


def replace_rotations(model: nn.Module) -> None:
    for module in model.modules():
        if "forward" not in vars(module) and _faster(type(module).forward):
            module.forward = functools.partial(_forward, module)
