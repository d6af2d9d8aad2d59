"""Attention on a CPU. torch's kernel computes what a mask hides, and is slow in bf16 and with dropout.

In bf16 it gains 11 to 13% for a causal model, and 76% for the default encoder.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ignite_lm.models.patches import layers

_MOST_SCORES = 1 << 25  # beyond this, torch's kernel is worth its time for the memory that it saves
_BLOCKS = 4
_MANY_HEADS = 24  # of all rows; for fewer, products do not repay the kernels that each new length compiles
LEAST_SKIPPED = 10_000  # scores of a head; for fewer, blocks cost more than they save
_KERNELS_BLOCK = 512  # keys; torch's kernel skips the future itself in steps of this size


def _spans(mask: Tensor | None, causal: bool, queries: int, keys: int) -> list[slice]:
    """For each block of queries, the keys that any of them sees. One span if that saves too little."""
    size, whole = -(-queries // _BLOCKS), [slice(0, keys)]
    if queries * keys < LEAST_SKIPPED or queries < _BLOCKS**2:
        return whole
    starts = range(0, queries, size)
    if causal:
        spans = [slice(0, min(start + size, queries, keys)) for start in starts]
    elif mask is None or mask.dtype != torch.bool or mask.shape[2] != queries:
        return whole
    else:
        seen = [np.flatnonzero(mask.numpy()[:, :, start : start + size].any((0, 1, 2))) for start in starts]
        spans = [slice(own[0], own[-1] + 1) if len(own) else whole[0] for own in seen]
    skipped = sum(size * (keys - span.stop + span.start) for span in spans)
    return spans if skipped >= max(LEAST_SKIPPED, queries * keys / 4) else whole


class _Slices(torch.autograd.Function):
    """Spans of positions that overlap. Autograd would make a whole gradient for each."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, spans: list[slice]) -> tuple[Tensor, ...]:
        ctx.spans, ctx.shape = spans, x.shape
        return tuple(x[:, :, span] for span in spans)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor, None]:
        d_x = upstream[0].new_zeros(ctx.shape)
        for span, d_slice in zip(ctx.spans, upstream, strict=True):
            d_x[:, :, span].add_(d_slice)
        return d_x, None


class _Scores(torch.autograd.Function):
    """Autograd would give the keys a transposed gradient, which is slow in every pass that follows."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, *terms: Tensor) -> Tensor:
        ctx.save_for_backward(query, key)
        scores = query @ key.mT
        for term in terms:
            scores += term
        return scores

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        (query, key), d_scores = ctx.saved_tensors, upstream[0]
        d_terms = (d_scores if needed else None for needed in ctx.needs_input_grad[2:])
        return d_scores @ key, d_scores.mT @ query, *d_terms


def _by_products(inputs: Sequence[Tensor], terms: list[Tensor], p: float) -> Tensor:
    query, key, value = inputs
    weights = _Scores.apply(query, key, *terms).softmax(-1)
    return (layers.dropout(weights, p) if p else weights) @ value


def ungrouped(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    """With a head of keys and values for each head of queries."""
    if (groups := query.shape[1] // key.shape[1]) == 1:
        return key, value
    return key.repeat_interleave(groups, 1), value.repeat_interleave(groups, 1)


def of_one_token(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float, dtype: torch.dtype
) -> Tensor:
    """The heads that share their keys are so many queries to them. In bf16 it is up to 8 times as fast."""
    rows, heads, _, width = query.shape
    grouped, key, value = (x.to(dtype) for x in (query.reshape(rows, key.shape[1], -1, width), key, value))
    if mask is not None and mask.shape[1] > 1:
        mask = mask.reshape(len(mask), key.shape[1], -1, mask.shape[3])
    if mask is not None and mask.is_floating_point():
        mask = mask.to(dtype)
    if dtype != torch.bfloat16 or rows * key.shape[1] < _MANY_HEADS:
        output = functional.scaled_dot_product_attention(grouped, key, value, mask, scale=scale)
        return output.reshape(rows, 1, heads, -1)
    scores = (grouped * scale) @ key.contiguous().mT  # the product's own copy would be a transposing one
    if mask is not None:
        scores += mask.to(dtype).sub_(1).mul_(1e30) if mask.dtype == torch.bool else mask
    return (scores.softmax(-1) @ value).reshape(rows, 1, heads, -1)


def attend(
    query: Tensor,  # [rows, heads, queries, width]
    key: Tensor,  # [rows, heads or fewer, keys, width]
    value: Tensor,
    mask: Tensor | None,
    bias: Tensor | None,
    causal: bool,
    scale: float,
    p: float,
    dtype: torch.dtype,
) -> Tensor | None:
    """[rows, queries, heads, width], or None where one call of torch's kernel is best."""
    queries, keys = query.shape[2], key.shape[2]
    by_products = p or (dtype == torch.bfloat16 and query.shape[:3].numel() * keys <= _MOST_SCORES)
    # Dropout's masks follow the shape of the weights, and a stored run must get those that it would have.
    splits = not (p or torch.compiler.is_compiling()) and bias is None
    splits = splits and (bool(by_products) or not causal or keys <= _KERNELS_BLOCK)
    spans = _spans(mask, causal, queries, keys) if splits else [slice(0, keys)]
    if len(spans) == 1 and not by_products:
        return None
    query, key, value = (x.to(dtype) for x in (query, *ungrouped(query, key, value)))
    if causal:
        mask = torch.ones(queries, keys, dtype=torch.bool).tril()
    if mask is not None and mask.dtype == torch.bool:
        mask = mask.to(dtype).sub_(1).mul_(1e30)
    terms = [term.to(dtype) for term in (bias, mask) if term is not None]
    if by_products:
        query, key, value = (x.contiguous() for x in (query, key, value))
        query = query if scale == 1 else query * scale
    if len(spans) == 1:
        return _by_products((query, key, value), terms, p).transpose(1, 2).contiguous()
    outputs, size = [], -(-queries // _BLOCKS)
    blocks = (query.split(size, 2), _Slices.apply(key, spans), _Slices.apply(value, spans))
    for *seen, rows, span in zip(*blocks, terms[0].split(size, -2), spans, strict=True):
        if by_products:
            outputs.append(_by_products(seen, [rows[..., span]], p))
        else:
            outputs.append(
                functional.scaled_dot_product_attention(
                    seen[0], seen[1], seen[2], rows[..., span], scale=scale
                )
            )
    return torch.cat([output.transpose(1, 2) for output in outputs], 1)
