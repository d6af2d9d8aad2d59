"""Attention over packed rows by torch's variable-length kernel, which computes nothing between examples."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ignite_lm.models.patches import gpu_attention

BOUNDARIES = "cu_seq_lens_q"  # the keyword that transformers hands on to an attention function


def _causal_kernel() -> Callable[..., Any] | None:
    try:
        from torch.nn.attention.varlen import varlen_attn
    except ImportError:  # it came with torch 2.10
        return None
    windowed = "window_size" in inspect.signature(varlen_attn).parameters
    causal: dict[str, Any] = {"window_size": (-1, 0)} if windowed else {"is_causal": True}
    return functools.partial(varlen_attn, **causal)


_kernel: Any = _causal_kernel()
_widths: ContextVar[set[int] | None] = ContextVar("widths", default=None)


def _masked(query: Tensor, key: Tensor, value: Tensor, boundaries: Tensor, scale: float | None) -> Tensor:
    """What `attend` should give, on any device."""
    rows, _, width, _ = query.shape
    places = torch.arange(rows * width, device=query.device, dtype=boundaries.dtype)
    segments = torch.bucketize(places, boundaries, right=True).view(rows, 1, width, 1)
    mask = (segments == segments.mT).tril()
    return functional.scaled_dot_product_attention(query, key, value, mask, scale=scale).transpose(1, 2)


@contextlib.contextmanager
def by_masks() -> Iterator[set[int]]:
    """For trying a model in fp32 and wherever it is. Yields the widths of heads that the kernel would get."""
    token = _widths.set(widths := set[int]())
    try:
        yield widths
    finally:
        _widths.reset(token)


def attend(query: Tensor, key: Tensor, value: Tensor, boundaries: Tensor, scale: float | None) -> Tensor:
    """Causal attention inside each example. In: [rows, heads, width, size]. Out: heads and width swapped."""
    rows, heads, width, size = query.shape
    if not torch.compiler.is_compiling() and (widths := _widths.get()) is not None:
        widths.add(size)
        return _masked(query, key, value, boundaries, scale)
    if scale and abs(scale * size**0.5 - 1) > 1e-6:  # not every version of the kernel takes a scale
        query = query * (scale * size**0.5)
    flat = (x.transpose(1, 2).reshape(rows * width, heads, size) for x in (query, key, value))
    return _kernel(*flat, boundaries, boundaries, width, width).view(rows, width, heads, size)


def agrees(device: torch.device, dtype: torch.dtype, head_size: int) -> bool:
    """Whether the kernel runs here, and gives the output and gradients of the masked form."""
    if _kernel is None or dtype == torch.float32:
        return False
    boundaries = torch.tensor([0, 5, 16, 32], dtype=torch.int32, device=device)
    return gpu_attention.agree(
        lambda *inputs: attend(*inputs, boundaries, 0.3).transpose(1, 2),  # type: ignore[call-arg]
        lambda *inputs: _masked(*inputs, boundaries, 0.3).transpose(1, 2),  # type: ignore[call-arg]
        device,
        dtype,
        head_size,
    )
