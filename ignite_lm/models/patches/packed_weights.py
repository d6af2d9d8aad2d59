"""Products with a matrix that does not change, on a CPU, from a copy in the type and layout that they need.

Otherwise each product casts the matrix, and copies it into the library's layout. That is over half the time
of one text or one generated token, and a sixth of a batch's in bf16.
"""

import contextlib
import functools
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ignite_lm.models.patches.autocast import product_dtype

_FEW_ROWS, _USUAL_ROWS = 256, 64  # in fp32, more rows gain nothing
SMALLEST, _MOST = 1 << 16, 5 << 25  # values of a matrix, and of all that are copied
_copies: weakref.WeakKeyDictionary[nn.Module, tuple[Any, Tensor]] = weakref.WeakKeyDictionary()


def _pack(weight: Tensor) -> Tensor:
    return torch.ops.mkldnn._reorder_linear_weight(weight.detach().contiguous(), _USUAL_ROWS)


def _product(x: Tensor, packed: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x.contiguous(), packed, bias, "none", [], "")


@functools.cache
def _works(dtype: torch.dtype) -> bool:
    x, weight = torch.arange(2.0 * 5 * 8).sin().view(2, 5, 8).to(dtype)
    try:
        found, expected = (
            _product(x, _pack(weight), x[:, 0].clone()),
            x.float() @ weight.float().T + x[:, :1].T,
        )
    except (AttributeError, TypeError, RuntimeError):
        return False
    return dtype != torch.float16 and torch.allclose(found.float(), expected.float(), atol=0.05)


def _forward(layer: Any, only_frozen: bool, x: Tensor) -> Tensor:
    weight, dtype, rows = layer.weight, product_dtype(x), x.shape[:-1].numel()
    learns = torch.is_grad_enabled() and any(each.requires_grad for each in (x, *layer.parameters()))
    pays = x.is_cpu and rows and (rows <= _FEW_ROWS or dtype != torch.float32)
    if weight.requires_grad and (learns or only_frozen):  # a fused step changes it, and not its version
        _copies.pop(layer, None)
        return type(layer).forward(layer, x)
    if learns or torch.compiler.is_compiling() or not (pays and _works(dtype)):
        return type(layer).forward(layer, x)
    key, (earlier, packed) = (weight.data_ptr(), weight._version, dtype), _copies.get(layer, (None, weight))
    if key != earlier:
        packed = _pack((weight if isinstance(layer, nn.Linear) else weight.T).to(dtype))
        _copies[layer] = key, packed
    return _product(x.to(dtype), packed, None if layer.bias is None else layer.bias.to(dtype))


def pack_weights(model: nn.Module, only_frozen: bool = False) -> list[nn.Module]:
    """The layers that it has changed. Their copies are made when they are first used."""
    if not all(type(param) is nn.Parameter and param.is_cpu for param in model.parameters()):
        return []
    layers: list[Any] = [m for m in model.modules() if type(m) is nn.Linear or type(m).__name__ == "Conv1D"]
    room, changed = _MOST, []
    for layer in reversed(layers):  # the output layer gains most
        if SMALLEST <= (size := layer.weight.numel()) <= room:
            room -= size
            if "forward" not in vars(layer) and not (only_frozen and layer.weight.requires_grad):
                layer.forward = functools.partial(_forward, layer, only_frozen)
                changed.append(layer)
    return changed


@contextlib.contextmanager
def packed_weights(model: nn.Module) -> Iterator[None]:
    """For weights that train, and do not change inside this."""
    layers = pack_weights(model)
    try:
        yield
    finally:
        for layer in layers:
            del layer.forward
            _copies.pop(layer, None)
