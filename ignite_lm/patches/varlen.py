"""Attention over packed rows by torch's variable-length kernel, which computes nothing between examples."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ignite_lm.patches import gpu_attention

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


def attend(query: Tensor, key: Tensor, value: Tensor, boundaries: Tensor, scale: float | None) -> Tensor:
    """Causal attention inside each example. In: [rows, heads, width, size]. Out: heads and width swapped."""
    rows, heads, width, size = query.shape
    if scale and abs(scale * size**0.5 - 1) > 1e-6:  # not every version of the kernel takes a scale
        query = query * (scale * size**0.5)
    flat = (x.transpose(1, 2).reshape(rows * width, heads, size) for x in (query, key, value))
    return _kernel(*flat, boundaries, boundaries, width, width).view(rows, width, heads, size)


def agrees(device: torch.device, dtype: torch.dtype, head_size: int) -> bool:
    """Whether the kernel runs here, and gives the output and gradients of the masked form."""
    if _kernel is None or dtype == torch.float32:
        return False
    segments = torch.tensor([[0] * 5 + [1] * 11, [2] * 16], device=device)
    mask = (segments[:, None, :, None] == segments[:, None, None, :]).tril()
    boundaries = torch.tensor([0, 5, 16, 32], dtype=torch.int32, device=device)
    return gpu_attention.agree(
        lambda *inputs: attend(*inputs, boundaries, 0.3).transpose(1, 2),  # type: ignore[call-arg]
        functools.partial(functional.scaled_dot_product_attention, attn_mask=mask, scale=0.3),
        device,
        dtype,
        head_size,
    )
