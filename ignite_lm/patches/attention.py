"""Our attention function, which models reach through transformers' attention interface."""

import functools
import inspect
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

from ignite_lm.patches import layers

ATTENTION = "ignite_lm_sdpa"
_MOST_SCORES = 1 << 25  # beyond this, torch's kernel is worth its time for the memory that it saves
_stock_attention, _stock_mask = AttentionInterface()["sdpa"], AttentionMaskInterface()["sdpa"]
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
    """Attention as two batched products. torch's CPU kernels are slower in bf16, and with dropout."""
    rows, heads, queries, width = query.shape
    keys, p = key.shape[2], options.get("dropout", 0.0)
    dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else query.dtype
    pays = p or (dtype == torch.bfloat16 and rows * heads * queries * keys <= _MOST_SCORES)
    if not (query.is_cpu and pays and dtype != torch.float16 and _understands(options)):
        return _stock_attention(module, query, key, value, attention_mask, **options)

    causal = getattr(module, "is_causal", True) if options.get("is_causal") is None else options["is_causal"]
    if attention_mask is None and causal and queries > 1:
        attention_mask = torch.ones(queries, keys, dtype=torch.bool).tril()
    if attention_mask is not None and attention_mask.dtype == torch.bool:
        attention_mask = attention_mask.to(dtype).sub_(1).mul_(1e30)
    if key.shape[1] != heads:
        key, value = (x.repeat_interleave(heads // x.shape[1], 1) for x in (key, value))
    query, key, value = (x.to(dtype, memory_format=torch.contiguous_format) for x in (query, key, value))
    scale = options.get("scaling") or width**-0.5
    scores = (query if scale == 1 else query * scale) @ key.mT
    for term in (options.get("position_bias"), attention_mask):
        if term is not None:
            scores += term.to(dtype)
    weights = scores.softmax(-1)
    return ((layers.dropout(weights, p) if p else weights) @ value).transpose(1, 2).contiguous(), None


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
    AttentionMaskInterface.register(ATTENTION, _stock_mask)
    return True


def replace_attention(model: Any) -> None:
    stock = getattr(model.config, "_attn_implementation", None)
    if model.device.type == "cpu" and stock == "sdpa" and _registered():
        for module in model.modules():  # an encoder and a decoder can each have a config
            if (
                isinstance(module, PreTrainedModel)
                and getattr(module, "_can_set_attn_implementation", bool)()
            ):
                module.config._attn_implementation = ATTENTION
