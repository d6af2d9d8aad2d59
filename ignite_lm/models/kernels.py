"""Cheaper forms of what stock models compute. Parameters, configs and exports stay as they are."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel, activations
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

ATTENTION = "ignite_lm_sdpa"
_OFFSETS = 1 << 22
_MOST_SCORES = 1 << 25  # beyond this, torch's kernel is worth its time for the memory that it saves
_RMS_NORMS = ("NanoChatRMSNorm", "LlamaRMSNorm", "T5LayerNorm")
_draws: dict[tuple[float, torch.dtype], Tensor] = {}


def dropout(x: Tensor, rate: float) -> Tensor:
    """A mask is a window, at a random offset, into one long run of independent draws.

    On a CPU a fresh draw costs fifty times the multiplication. A window costs nothing to make or to keep.
    """
    if not x.is_cpu or rate >= 1 or torch.compiler.is_compiling():
        return functional.dropout(x, rate)
    needed, key = x.numel() + _OFFSETS, (rate, x.dtype)
    if len(_draws.get(key, ())) < needed:
        # A longer run starts as the shorter did, so masks do not depend on what came before.
        kept = np.random.default_rng(0).random(needed * 5 // 4, dtype=np.float32) >= rate
        _draws[key] = torch.from_numpy(kept).to(x.dtype).div_(1 - rate)
    offset = int(torch.randint(_OFFSETS, (1,)).numpy()[0])
    return x * _draws[key][offset : offset + x.numel()].view(x.shape)


class Dropout(nn.Dropout):
    def forward(self, input: Tensor) -> Tensor:
        return dropout(input, self.p) if self.training and self.p else input


class _Normalized(torch.autograd.Function):
    """x over its root mean square, in half the passes that autograd makes."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, eps: float) -> Tensor:
        scale = (
            torch.linalg.vector_norm(x, dim=-1, keepdim=True).square_().div_(x.shape[-1]).add_(eps).rsqrt_()
        )
        ctx.save_for_backward(y := x * scale, scale)
        return y

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor, None]:
        y, scale = ctx.saved_tensors
        along = (upstream[0] * y).sum(-1, keepdim=True)
        return torch.addcmul(upstream[0], y, along, value=-1 / y.shape[-1]).mul_(scale), None


class RMSNorm(nn.Module):
    def __init__(self, stock: Any) -> None:
        super().__init__()
        self.weight, self.eps = getattr(stock, "weight", None), stock.variance_epsilon

    def forward(self, x: Tensor) -> Tensor:
        y = _Normalized.apply(x.float(), self.eps)
        return y.type_as(x) if self.weight is None else y * self.weight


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
    keys, rate = key.shape[2], options.get("dropout", 0.0)
    dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else query.dtype
    pays = rate or (dtype == torch.bfloat16 and rows * heads * queries * keys <= _MOST_SCORES)
    if not (query.is_cpu and pays and dtype != torch.float16 and options.get("softcap") is None):
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)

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
    return ((dropout(weights, rate) if rate else weights) @ value).transpose(1, 2).contiguous(), None


AttentionInterface.register(ATTENTION, _attention)
AttentionMaskInterface.register(ATTENTION, sdpa_mask)


def _no_warning(*arguments: Any) -> None: ...


def _reorder_beams(cache: Any, beams: Tensor) -> Any:
    """The beams of one example share their source, so its keys and values can stay where they are."""
    getattr(cache, "self_attention_cache", cache).reorder_cache(beams)
    return cache


def speed_up(model: Any) -> None:
    if model.config.is_encoder_decoder and not hasattr(model, "_reorder_cache"):
        model._reorder_cache = _reorder_beams
    # It reads the ids back from the device at each step, to warn of padding that our batches account for.
    model.base_model.warn_if_padding_and_no_attention_mask = _no_warning
    for parent in model.modules():
        for name, child in parent.named_children():
            if type(child) is nn.Dropout:
                setattr(parent, name, Dropout(child.p))
            elif type(child) is activations.NewGELUActivation:  # the same function, in eight passes
                setattr(parent, name, nn.GELU(approximate="tanh"))
            elif type(child).__name__ in _RMS_NORMS:
                setattr(parent, name, RMSNorm(child))
    if model.device.type == "cpu" and model.config._attn_implementation == "sdpa":
        for module in model.modules():  # an encoder and a decoder can each have a config
            if isinstance(module, PreTrainedModel) and module._can_set_attn_implementation():
                module.config._attn_implementation = ATTENTION
