"""Casts that autocast would make several times, or undo."""

import functools
from typing import Any

import torch
from torch import Tensor, nn


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    casts = device.type != "meta" and torch.is_autocast_enabled(device.type)
    return torch.get_autocast_dtype(device.type) if casts else None


def product_dtype(x: Tensor) -> torch.dtype:
    """That in which a matrix product would take `x`."""
    return autocast_dtype(x.device) or x.dtype


def in_fp32(layer: Any, x: Tensor) -> Tensor:
    """A linear layer's forward."""
    with torch.autocast(x.device.type, enabled=False):
        return nn.functional.linear(x.float(), *(param.float() for param in layer.parameters()))


def _cast_for_adapter(layer: Any, x: Tensor, dtype: torch.dtype) -> Tensor:
    return x if autocast_dtype(x.device) else type(layer)._cast_input_dtype(layer, x, dtype)


def skip_adapter_casts(model: nn.Module) -> None:
    """peft casts each adapter's input to fp32, which autocast then casts back."""
    for layer in model.modules():
        if hasattr(type(layer), "_cast_input_dtype"):
            vars(layer)["_cast_input_dtype"] = functools.partial(_cast_for_adapter, layer)
