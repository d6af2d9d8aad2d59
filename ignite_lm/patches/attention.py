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

from ignite_lm.patches import layers, varlen

ATTENTION = "ignite_lm_sdpa"
_MOST_SCORES = 1 << 25  # beyond this, torch's kernel is worth its time for the memory that it saves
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
    device, p = query.device.type, options.get("dropout", 0.0)
    casts = device != "meta" and torch.is_autocast_enabled(device)
    dtype = torch.get_autocast_dtype(device) if casts else query.dtype
    boundaries = options.get(varlen.BOUNDARIES)
    packed = boundaries is not None and not p and options.get("position_bias") is None
    # torch's CPU kernels are slower than two products in bf16, and with dropout.
    by_products = query.is_cpu and dtype != torch.float16
    small = (
        query.shape[:3].numel() * key.shape[2] <= _MOST_SCORES if not torch.compiler.is_compiling() else False
    )
    by_products = by_products and (p or (dtype == torch.bfloat16 and small))
    if not ((packed or by_products) and _understands(options)):
        return _stock_attention(module, query, key, value, attention_mask, **options)
    if key.shape[1] != query.shape[1]:
        key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    if packed and boundaries is not None:
        query, key, value = (x.to(dtype) for x in (query, key, value))
        return varlen.attend(query, key, value, boundaries, options.get("scaling")), None
    query, key, value = (x.to(dtype, memory_format=torch.contiguous_format) for x in (query, key, value))
    return _by_products(module, query, key, value, attention_mask, options), None


def _by_products(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    options: dict[str, Any],
) -> Tensor:
    queries, width, keys, dtype, p = *query.shape[2:], key.shape[2], query.dtype, options.get("dropout", 0.0)
    causal = getattr(module, "is_causal", True) if options.get("is_causal") is None else options["is_causal"]
    if attention_mask is None and causal and queries > 1:
        attention_mask = torch.ones(queries, keys, dtype=torch.bool).tril()
    if attention_mask is not None and attention_mask.dtype == torch.bool:
        attention_mask = attention_mask.to(dtype).sub_(1).mul_(1e30)
    scale = options.get("scaling") or width**-0.5
    scores = (query if scale == 1 else query * scale) @ key.mT
    for term in (options.get("position_bias"), attention_mask):
        if term is not None:
            scores += term.to(dtype)
    weights = scores.softmax(-1)
    return ((layers.dropout(weights, p) if p else weights) @ value).transpose(1, 2).contiguous()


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
