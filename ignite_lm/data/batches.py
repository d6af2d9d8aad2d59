"""Examples to padded batches, and batches to micro-batches."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.nn import functional

Example = dict[str, Any]
Batch = dict[str, Any]
IGNORE = -100
_MASKS = {"input_ids": "attention_mask", "decoder_input_ids": "decoder_attention_mask"}


def collate(examples: Sequence[Mapping[str, Any]], pad_id: int) -> Batch:
    """Token sequences are padded on the right, numbers become tensors, and the rest stays in lists.

    `labels[i]` is what position `i` must predict, already shifted, or IGNORE.
    """
    fills = {"input_ids": pad_id, "decoder_input_ids": pad_id, "token_type_ids": 0, "labels": IGNORE}
    batch: Batch = {}
    for key in examples[0]:
        values = [example[key] for example in examples]
        if isinstance(values[0], int | float | np.number):
            batch[key] = torch.from_numpy(np.array(values))
        elif key in fills:
            lengths = np.array([len(value) for value in values])
            # From the lengths, never from the ids: the pad token is often the end token too.
            real = np.arange(lengths.max()) < lengths[:, None]
            padded = np.full(real.shape, fills[key], dtype=np.int64)
            padded[real] = np.concatenate(values)
            batch[key] = torch.from_numpy(padded)
            if key in _MASKS:
                batch[_MASKS[key]] = torch.from_numpy(real.astype(np.int64))
        elif key not in _MASKS.values():
            batch[key] = values
    return batch


def sides(batch: Batch) -> list[str]:
    return ["", "decoder_"] if "decoder_input_ids" in batch else [""]


def widened(batch: Batch, width: Callable[[int], int]) -> Batch:
    """The token sequences with more padding. `width` rounds the width that they have."""
    fills = {f"{side}{key}": 0 for side in sides(batch) for key in ("input_ids", "attention_mask")}
    more = {key: width(batch[key].shape[1]) - batch[key].shape[1] for key in (*fills, "labels")}
    return {
        key: functional.pad(batch[key], (0, more[key]), value=fill) if more[key] else batch[key]
        for key, fill in (fills | {"labels": IGNORE}).items()
    }


def lengths(batch: Batch, side: str = "") -> np.ndarray:
    """Of the input, or with `side="decoder_"` of the decoder's."""
    return batch[f"{side}attention_mask"].numpy().sum(1)


def total_lengths(batch: Batch) -> np.ndarray:
    return lengths(batch) + (lengths(batch, "decoder_") if "decoder_input_ids" in batch else 0)


def _select(batch: Batch, rows: np.ndarray) -> Batch:
    width = lengths(batch)[rows].max()
    widths = dict.fromkeys(("input_ids", "attention_mask", "token_type_ids", "labels"), width)
    if "decoder_input_ids" in batch:
        width = lengths(batch, "decoder_")[rows].max()
        widths |= dict.fromkeys(("decoder_input_ids", "decoder_attention_mask", "labels"), width)
    part = dict(batch)
    for key, value in batch.items():
        if isinstance(value, list):
            part[key] = [value[row] for row in rows]
        elif isinstance(value, torch.Tensor) and value.ndim:
            part[key] = value[rows][:, : widths[key]] if key in widths and value.ndim > 1 else value[rows]
    return part


def micro_batches(batch: Batch, size: int | None, even: bool = False) -> list[Batch]:
    """Parts of at most `size` examples: of like length, longest first, or `even` in their tokens."""
    order = np.argsort(-total_lengths(batch), kind="stable")
    if size is None or size >= len(order):
        return [batch]
    if even:
        parts = -(-len(order) // size)
        return [_select(batch, order[first::parts]) for first in range(parts)]
    return [_select(batch, order[start : start + size]) for start in range(0, len(order), size)]


def _each_tensor(inputs: Batch, change: Callable[[torch.Tensor], torch.Tensor]) -> Batch:
    return {key: change(value) if isinstance(value, torch.Tensor) else value for key, value in inputs.items()}


def pinned(inputs: Batch, device: torch.device) -> Batch:
    """In the memory that a GPU copies from while the host goes on."""
    if device.type != "cuda":
        return inputs
    return _each_tensor(inputs, lambda tensor: tensor.contiguous().pin_memory() if tensor.is_cpu else tensor)


def to_device(inputs: Batch, device: torch.device) -> Batch:
    if device.type == "mps":  # it has no float64, which is what Python's numbers are collated to
        inputs = _each_tensor(inputs, lambda t: t.float() if t.dtype == torch.float64 else t)
    return _each_tensor(pinned(inputs, device), lambda t: t.to(device, non_blocking=device.type == "cuda"))
