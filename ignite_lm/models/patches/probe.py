"""The one test of a fast path: the whole model must give with it what the stock model gives.

The made-up texts are longer than any window that the model has, since a short one hides a window's loss.
"""

import contextlib
import re
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ignite_lm.errors import is_out_of_memory

# Settings that may limit how far a token sees. A false match costs only a longer text.
_WINDOW = re.compile(r"window|chunk|local|block_size|radius|span")
_SHORTEST, _LONGEST = 16, 1024  # tokens
_ROUNDING, _MARGIN = 1e-4, 10


@contextlib.contextmanager
def probing(model: nn.Module) -> Iterator[None]:
    was_training = model.training
    if changes := any(module.training for module in model.modules()):
        model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        if changes:
            model.train(was_training)


def _windows(settings: dict[str, Any]) -> Iterator[int]:
    for name, value in settings.items():
        if isinstance(value, dict) and "vision" not in str(name) and "audio" not in str(name):
            yield from _windows(value)
        elif _WINDOW.search(str(name)):
            sizes = value if isinstance(value, list | tuple) else [value]
            yield from (size for size in sizes if type(size) is int and size > 0)


def _needed_length(model: Any, length: int) -> int:
    positions = getattr(model.config, "max_position_embeddings", None)
    length = min(length, positions - 2) if positions and positions > 4 else length  # RoBERTa's start at 2
    is_causal = {each.is_causal for each in model.modules() if hasattr(each, "is_causal")} == {True}
    # A window that reaches both ways already matters in a text half as long.
    windows = [size for size in _windows(model.config.to_dict()) if size < length * (1 if is_causal else 2)]
    return min(length, max(_SHORTEST, max(windows, default=0) * 3 // 2))


def reaches_every_window(model: Any, length: int) -> bool:
    """Longer texts would take minutes to try. A path that replaces the model's masks is then not taken."""
    return _needed_length(model, length) <= _LONGEST


def texts(model: Any, length: int) -> list[list[int]]:
    """The ids of a short text and of a long one, for a run whose texts have up to `length` tokens."""
    size = min(_needed_length(model, length), _LONGEST)
    return [[5, 6, 7][:size], [4 + at * at % 7 for at in range(size)]]


@contextlib.contextmanager
def _no_zero_matrices(model: nn.Module) -> Iterator[None]:
    """A layer that starts at zero would hide what its attention sees."""
    zeros = [
        param.data
        for param in model.parameters()
        if param.ndim == 2 and not (param[-1:].any() or param.any())
    ]
    for zero in zeros:
        zero.copy_(torch.arange(zero.numel()).view(zero.shape).sin() / zero.shape[1] ** 0.5)
    try:
        yield
    finally:
        for zero in zeros:
            zero.zero_()


class _InFp32(TorchFunctionMode):
    """Each weight is widened where it is used. In bf16, rounding alone moves some models by a third."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def widened(value: Any) -> Any:
            return (
                value.float() if isinstance(value, nn.Parameter) and value.dtype == torch.bfloat16 else value
            )

        return func(*map(widened, args), **{name: widened(value) for name, value in (kwargs or {}).items()})


def agrees(
    model: nn.Module,
    stock: Callable[[], Tensor],
    fast: Callable[[], Tensor],
    broken: Callable[[], Tensor] | None = None,
) -> bool:
    """Whether `fast` differs from `stock` by rounding alone.

    `broken` is the fast path with a fault put in, such as masks that let texts mix. The fault must show,
    or agreeing would prove nothing.
    """
    in_fp32 = all(param.dtype == torch.float32 for param in model.parameters())
    with probing(model), _no_zero_matrices(model), contextlib.nullcontext() if in_fp32 else _InFp32():
        try:
            expected, found = stock(), fast()
            error, scale = float((found - expected).abs().max()), float(expected.abs().max())
            if found.shape != expected.shape or not error <= _ROUNDING * scale:
                return False
            return broken is None or float((broken() - expected).abs().max()) > _MARGIN * error
        except Exception as failure:  # each model that cannot take the path has its own error
            if is_out_of_memory(failure):
                raise
            return False
