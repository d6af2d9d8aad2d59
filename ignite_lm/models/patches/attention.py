"""Our attention function, which models reach through transformers' attention interface."""

import contextlib
import functools
import inspect
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

from ignite_lm.models.patches import cpu_attention, gpu_attention, varlen
from ignite_lm.models.patches.autocast import product_dtype
from ignite_lm.models.patches.cpu_attention import ungrouped

ATTENTION = "ignite_lm_sdpa"
_stock_attention, _stock_mask = AttentionInterface()["sdpa"], AttentionMaskInterface()["sdpa"]
_padded: ContextVar[bool | None] = ContextVar("padded", default=None)
# What the stock function acts on and ours does not.
_FOREIGN_OPTIONS = sorted(
    {"softcap", *list(inspect.signature(_stock_attention).parameters)[5:]}
    - {"dropout", "scaling", "is_causal", "position_bias", "kwargs"}
)


def _understands(options: dict[str, Any]) -> bool:
    return all(options.get(name) is None for name in _FOREIGN_OPTIONS)


def _attention(
    module: Any,
    query: Tensor,  # [rows, heads, queries, width]
    key: Tensor,  # [rows, heads or fewer, keys, width]
    value: Tensor,
    attention_mask: Tensor | None,
    **options: Any,
) -> tuple[Tensor, None]:
    if key.shape[0] < query.shape[0] and query.shape[2] == 1:  # see decoding.py
        return _attention_of_beams(module, query, key, value, attention_mask, **options)
    if not _understands(options):
        return _stock_attention(module, query, key, value, attention_mask, **options)
    dtype, p, bias = product_dtype(query), options.get("dropout", 0.0), options.get("position_bias")
    is_causal = (
        getattr(module, "is_causal", True) if options.get("is_causal") is None else options["is_causal"]
    )
    causal = bool(is_causal and attention_mask is None and query.shape[2] > 1)
    boundaries, scale = options.get(varlen.BOUNDARIES), options.get("scaling") or query.shape[3] ** -0.5
    if boundaries is not None and not p and bias is None and value.shape[3] == query.shape[3]:
        query, key, value = (x.to(dtype) for x in (query, *ungrouped(query, key, value)))
        window = varlen.window_of(is_causal, options.get("sliding_window"))
        return varlen.attend(query, key, value, boundaries, scale, window), None
    if query.is_cpu and query.shape[2] == 1 and not p and bias is None:
        return cpu_attention.of_one_token(query, key, value, attention_mask, scale, dtype), None
    if query.is_cpu and dtype != torch.float16:
        output = cpu_attention.attend(query, key, value, attention_mask, bias, causal, scale, p, dtype)
        if output is not None:
            return output, None
    if bias is not None:  # T5's has the heads last in memory, which no GPU kernel takes
        options["position_bias"] = bias.to(dtype).contiguous()
    if query.is_cuda and key.shape[1] < query.shape[1] and not gpu_attention.has_flash(query.device, dtype):
        # The other fused kernel takes no grouped heads, and the stock function asks the module for them.
        (key, value), module, options["is_causal"] = ungrouped(query, key, value), None, causal
    attend = functools.partial(_stock_attention, module, query, key, value, attention_mask, **options)
    if query.is_cuda and query.shape[2] > 1 and not torch.compiler.is_compiling():
        case = (type(module), dtype, query.shape[3], attention_mask is None)
        gpu_attention.report_math_kernel(case, query, attend)
    return attend()


def _attention_of_beams(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    """An example's beams are so many queries to one copy of its source."""
    beams = len(query) // len(key)
    together = query[:, :, 0].unflatten(0, (-1, beams)).transpose(1, 2)
    if (bias := options.get("position_bias")) is not None:
        options["position_bias"] = bias[::beams]
    mask = None if mask is None else mask[::beams]
    output = _attention(module, together, key, value, mask, **options | {"is_causal": False})[0]
    return output.flatten(0, 1)[:, None], None


@contextlib.contextmanager
def known_padding(padded: bool) -> Iterator[None]:
    """Say whether the model's 2-D masks hide anything, which transformers would read from the device."""
    token = _padded.set(padded)
    try:
        yield
    finally:
        _padded.reset(token)


def mask_of_no_padding(model: Any, ids: Tensor) -> Any:
    """For a causal model. With no mask, transformers reads the positions back to look for packed rows."""
    if model.config.model_type == "lfm2" and model.config._attn_implementation == ATTENTION:
        return dict.fromkeys(("full_attention", "conv"))  # it would read any other mask back
    return torch.ones_like(ids)


def _mask(*arguments: Any, **options: Any) -> Tensor | None:
    padded = _padded.get()
    if padded is not None and options.get("attention_mask") is not None:
        skips = dict.fromkeys(("allow_is_causal_skip", "allow_is_bidirectional_skip"), False)
        options |= skips if padded else {"attention_mask": None}
    return _stock_mask(*arguments, **options)


@functools.cache
def _registered() -> bool:
    """Register our function, if it gives what the stock one does."""
    module = torch.nn.Module()
    query, key, value = torch.linspace(0, 99, 3 * 2 * 4 * 8).sin().view(3, 1, 2, 4, 8)
    try:
        for mask in (None, torch.eye(4, dtype=torch.bool).cummax(1).values[None, None]):
            with torch.autocast("cpu", torch.bfloat16):
                ours = _attention(module, query, key, value, mask, scaling=0.7)[0].float()
            if not torch.allclose(
                ours, _stock_attention(module, query, key, value, mask, scaling=0.7)[0], atol=0.05
            ):
                return False
    except (AttributeError, TypeError, RuntimeError):
        return False
    AttentionInterface.register(ATTENTION, _attention)
    AttentionMaskInterface.register(ATTENTION, _mask)
    return True


def replace_attention(model: Any) -> None:
    stock = getattr(model.config, "_attn_implementation", None)
    if stock == "sdpa" and _registered():
        for module in model.modules():  # an encoder and a decoder can each have a config
            if (
                isinstance(module, PreTrainedModel)
                and getattr(module, "_can_set_attn_implementation", bool)()
            ):
                module.config._attn_implementation = ATTENTION
