"""Which of torch's attention kernels a GPU runs."""

import contextlib
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from ignite_lm import console
from ignite_lm.errors import is_out_of_memory

_tried: set[Any] = set()
_reported: set[int] = set()  # widths of heads


def head_size(model: Any) -> int:
    """Of the first layer, where they differ. 0 for a model without attention."""
    config = model.config.get_text_config()
    if getattr(config, "is_heterogeneous", False):
        config = config.per_layer_config[0]
    heads = getattr(config, "num_attention_heads", 0)
    return heads and (getattr(config, "head_dim", None) or config.hidden_size // heads)


def has_flash(device: torch.device, dtype: torch.dtype) -> bool:
    return dtype != torch.float32 and torch.cuda.get_device_properties(device).major >= 8


def report_math_kernel(case: Any, query: Tensor, attend: Callable[[], object]) -> None:
    """Once for each `case`, say if torch has only the kernel that keeps all the scores, in fp32."""
    if case in _tried:
        return
    _tried.add(case)
    fused = sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION])
    try:
        with (
            torch.no_grad(),
            torch.random.fork_rng([query.device]),
            fused,
            warnings.catch_warnings(action="ignore"),
        ):
            attend()
    except RuntimeError as error:  # any other fault comes again in the real call
        if is_out_of_memory(error):
            raise
        if (width := query.shape[3]) not in _reported:
            _reported.add(width)
            remedy = " Heads whose width is a multiple of 8 have one." * bool(width % 8)
            console.notice(
                f"This GPU has no fused kernel for this model's attention, whose heads are {width} wide, so "
                f"that takes more time and memory.{remedy}"
            )


@contextlib.contextmanager
def cudnn(enabled: bool) -> Iterator[None]:
    """cuDNN builds a plan for each new shape, so for each generated token. The other kernels need none."""
    before = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(enabled)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(before)


def agree(
    attend: Callable[..., Tensor],
    reference: Callable[..., Tensor],
    device: torch.device,
    dtype: torch.dtype,
    head_size: int,
) -> bool:
    """Whether `attend` runs on [2, 2, 16, head_size], and gives the output and gradients of `reference`."""
    values = torch.arange(4.0 * 2 * 2 * 16 * head_size, device=device).square().sin().to(dtype)
    *inputs, upstream = (x.clone().requires_grad_() for x in values.view(4, 2, 2, 16, head_size))
    results = []
    try:
        with warnings.catch_warnings(action="ignore"):
            for output in (attend(*inputs), reference(*inputs)):
                results.append(torch.stack([output, *torch.autograd.grad(output, inputs, upstream)]).float())
    except Exception:  # each GPU, type and head size that a kernel lacks has its own error
        return False
    return bool((results[0] - results[1]).norm() < 0.03 * results[1].norm())


def cudnn_suits(device: torch.device, dtype: torch.dtype, models: Iterable[Any]) -> bool:
    """Whether torch would choose it here, as it does from Hopper on, and it works."""

    def by(backend: SDPBackend) -> Callable[..., Tensor]:
        def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            with sdpa_kernel(backend):
                return functional.scaled_dot_product_attention(query, key, value, is_causal=True)

        return attend

    if device.type != "cuda" or dtype == torch.float32 or not torch.backends.cuda.cudnn_sdp_enabled():
        return False
    is_recent = torch.cuda.get_device_properties(device).major >= 9
    kernels = by(SDPBackend.CUDNN_ATTENTION), by(SDPBackend.MATH)
    return is_recent and all(agree(*kernels, device, dtype, head_size(model)) for model in models)
