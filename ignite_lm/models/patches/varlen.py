"""Attention over packed rows by torch's variable-length kernel, which computes nothing between examples."""

import inspect
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ignite_lm.models.patches import gpu_attention

BOUNDARIES = "cu_seq_lens_q"  # the keyword that transformers hands on to an attention function
Window = tuple[int, int]  # how many tokens a token sees before and after it. -1 is all
CAUSAL = (-1, 0)


def _windowed_kernel() -> Callable[..., Any] | None:
    try:
        from torch.nn.attention.varlen import varlen_attn
    except ImportError:
        return None
    return varlen_attn if "window_size" in inspect.signature(varlen_attn).parameters else None


_kernel: Any = _windowed_kernel()
_cases: ContextVar[set[tuple[int, Window]] | None] = ContextVar("cases", default=None)


def window_of(is_causal: bool, sliding_window: int | None) -> Window:
    """transformers counts the token itself in a window."""
    reach = sliding_window - 1 if sliding_window else -1
    return reach, 0 if is_causal else reach


def _masked(
    query: Tensor, key: Tensor, value: Tensor, boundaries: Tensor, scale: float, window: Window
) -> Tensor:
    """What `attend` should give, on any device."""
    rows, _, width, _ = query.shape
    places = torch.arange(rows * width, device=query.device, dtype=boundaries.dtype)
    segments = torch.bucketize(places, boundaries, right=True).view(rows, 1, width, 1)
    before, after = (width if reach < 0 else reach for reach in window)
    mask = (segments == segments.mT).tril(after).triu(-before)
    return functional.scaled_dot_product_attention(query, key, value, mask, scale=scale).transpose(1, 2)


def attend(
    query: Tensor, key: Tensor, value: Tensor, boundaries: Tensor, scale: float, window: Window
) -> Tensor:
    """Inside each example. In: [rows, heads, width, size]. Out: heads and width swapped."""
    rows, heads, width, size = query.shape
    if not torch.compiler.is_compiling() and (cases := _cases.get()) is not None:
        cases.add((size, window))
        return _masked(query, key, value, boundaries, scale, window)
    if abs(scale * size**0.5 - 1) > 1e-6:  # not every version of the kernel takes a scale
        query = query * (scale * size**0.5)
    if window == (-1, -1):  # for which torch may choose cuDNN, and that builds a plan for each shape
        window = (width, width)
    flat = (x.transpose(1, 2).reshape(rows * width, heads, size) for x in (query, key, value))
    return _kernel(*flat, boundaries, boundaries, width, width, window_size=window).view(
        rows, width, heads, size
    )


def agrees(device: torch.device, dtype: torch.dtype, head_size: int, window: Window = CAUSAL) -> bool:
    """Whether the kernel runs here, and gives the output and gradients of the masked form."""
    if _kernel is None or dtype == torch.float32:
        return False
    boundaries = torch.tensor([0, 5, 16, 32], dtype=torch.int32, device=device)
    narrow = (min(window[0], 3), min(window[1], 3))  # so that it shows in so few tokens
    return gpu_attention.agree(
        lambda *inputs: attend(*inputs, boundaries, 0.3, narrow).transpose(1, 2),  # type: ignore[call-arg]
        lambda *inputs: _masked(*inputs, boundaries, 0.3, narrow).transpose(1, 2),  # type: ignore[call-arg]
        device,
        dtype,
        head_size,
    )


def suits(is_exact: Callable[[], bool], device: torch.device, dtype: torch.dtype) -> bool:
    """`is_exact` tries the model with boundaries. Masks stand in for the kernel, on any device."""
    token = _cases.set(cases := set[tuple[int, Window]]())
    try:
        exact = is_exact()
    finally:
        _cases.reset(token)
    return exact and bool(cases) and all(agrees(device, dtype, *case) for case in cases)
