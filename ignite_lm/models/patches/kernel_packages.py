"""Packages of CUDA kernels, such as causal-conv1d, which older transformers calls for CPU tensors too."""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn


def _by_device(kernel: Callable[..., Any], plain: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    on_gpu = any(isinstance(each, Tensor) and each.is_cuda for each in (*arguments, *options.values()))
    return (kernel if on_gpu else plain)(*arguments, **options)


def _redirect(function: Any, depth: int) -> None:
    if not inspect.isfunction(function):
        return
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    if {"implementation", "torch_function"} <= cells.keys() and "supported_devices" not in cells:
        kernel, plain = (cells[name].cell_contents for name in ("implementation", "torch_function"))
        if kernel is not plain and getattr(kernel, "func", None) is not _by_device:
            cells["implementation"].cell_contents = functools.partial(_by_device, kernel, plain)
    elif depth and "func" in cells:  # the `kernels` package has wrapped it once more
        _redirect(cells["func"].cell_contents, depth - 1)


def allow_cpu_tensors(model: nn.Module) -> None:
    """Every model is first tried on the CPU. This lasts, and changes only calls that would have failed."""
    for name in {type(module).__module__ for module in model.modules()}:
        for value in vars(sys.modules[name]).values() if name.startswith("transformers.models.") else ():
            _redirect(type(value).forward if isinstance(value, nn.Module) else value, 1)
