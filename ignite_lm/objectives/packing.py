"""Several examples in one row, each seeing only itself, so that next to no padding is computed."""

import contextlib
import re
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ignite_lm.data.batches import IGNORE, Batch, lengths, sides
from ignite_lm.patches.varlen import BOUNDARIES

_WINDOW = re.compile(r"(\w+_)?window(_size)?|attention_chunk_size|local_(attention|radius)|\w*block_size")
_ATTENTION_COST = 2048  # the row width at which attention costs about as much as the rest of a layer


def _deal(sizes: np.ndarray, count: int) -> tuple[float, list[list[int]]]:
    """Longest first, each into the row that it leaves least full. `sizes` is [examples, sides]."""
    rows: list[list[int]] = [[] for _ in range(count)]
    loads, fair = np.zeros((count, sizes.shape[1])), sizes.sum(0) / count
    for example in np.argsort(-sizes.sum(1), kind="stable"):
        row = (np.square(loads + sizes[example]) / fair).sum(1).argmin()
        rows[row].append(int(example))
        loads[row] += sizes[example]
    widths, rows = loads.max(0), [row for row in rows if row]
    return len(rows) * float((widths * (1 + widths / _ATTENTION_COST)).sum()), rows


def choose_rows(batch: Batch, count: int | None = None) -> list[list[int]]:
    """The examples of each row: in `count` rows, or in the cheapest of a few numbers of them."""
    sizes = np.stack([lengths(batch, side) for side in sides(batch)], axis=1)
    most = int(np.ceil(sizes.sum() / sizes.max(0).sum()))
    counts = {count} if count else {max(1, n) for n in (most, most - 1, most * 2 // 3, most // 2, most // 3)}
    return min((_deal(sizes, n) for n in sorted(counts)), key=lambda found: found[0])[1]


def pack(batch: Batch, rows: list[list[int]], width: Callable[[int], int] = int) -> Batch:
    """Ids, positions and labels in `rows`, with `segments` numbering the examples and -1 for padding.

    `width` rounds the width that the rows need.
    """
    packed: dict[str, np.ndarray] = {}
    for side in sides(batch):
        sizes, ids = lengths(batch, side), batch[f"{side}input_ids"].numpy()
        shape = (len(rows), width(int(max(sizes[row].sum() for row in rows))))
        segments, positions = np.full(shape, -1), np.zeros(shape, dtype=np.int64)
        for number, row in enumerate(rows):
            used = sizes[row].sum()
            segments[number, :used] = np.repeat(row, sizes[row])
            positions[number, :used] = np.concatenate([np.arange(size) for size in sizes[row]])
        packed |= {f"{side}input_ids": ids[segments, positions], f"{side}segments": segments}
    packed["labels"] = np.where(segments >= 0, batch["labels"].numpy()[segments, positions], IGNORE)
    packed["position_ids"] = positions
    return {name: torch.from_numpy(array) for name, array in packed.items()}


def boundaries(segments: Tensor) -> Tensor:
    """Where each example, and each row's padding, starts in the flattened rows, and where the last ends."""
    starts = np.diff(segments.numpy(), axis=1, prepend=-2) != 0
    return torch.from_numpy(np.append(np.flatnonzero(starts), starts.size).astype(np.int32))


def attention_mask(queries: Tensor, keys: Tensor, causal: bool = False) -> Tensor:
    """[rows, 1, queries, keys]. Padding may look anywhere, so that no softmax is over nothing."""
    allowed = (queries[:, :, None] == keys[:, None, :]) | (queries < 0)[:, :, None]
    return (allowed.tril() if causal else allowed)[:, None]


def model_inputs(model: Any, packed: Batch) -> dict[str, Any]:
    segments = packed["segments"]
    if "decoder_segments" not in packed:
        mask = attention_mask(segments, segments, causal=True)
        return {
            "input_ids": packed["input_ids"],
            "position_ids": packed["position_ids"],
            "attention_mask": mask,
        } | ({BOUNDARIES: packed["boundaries"]} if "boundaries" in packed else {})
    decoder = packed["decoder_segments"]
    # The stock forward has one mask for the encoder and for cross-attention, so the encoder runs first.
    encoded = model.get_encoder()(
        input_ids=packed["input_ids"], attention_mask=attention_mask(segments, segments)
    )
    return {
        "encoder_outputs": encoded,
        "attention_mask": attention_mask(decoder, segments),
        "decoder_input_ids": packed["decoder_input_ids"],
        "decoder_attention_mask": attention_mask(decoder, decoder, causal=True),
    }


def _windows(settings: dict[str, Any]) -> Iterator[tuple[str, int]]:
    """Each setting, at any depth, that limits how far attention reaches."""
    for name, value in settings.items():
        if isinstance(value, dict) and "vision" not in str(name) and "audio" not in str(name):
            yield from _windows(value)
        elif type(value) is int and value > 0 and _WINDOW.fullmatch(str(name)):
            yield name, value


def window_within(model: Any, length: int) -> str | None:
    """A setting that keeps attention from reaching `length` tokens. Our masks would override it."""
    return next((name for name, size in _windows(model.config.to_dict()) if size < length), None)


@contextlib.contextmanager
def no_zero_matrices(model: Any) -> Iterator[None]:
    """A layer that starts at zero would hide what its attention sees."""
    zeros = [param.data for param in model.parameters() if param.ndim == 2 and not param.any()]
    for zero in zeros:
        zero.copy_(torch.arange(zero.numel()).view(zero.shape).sin() / zero.shape[1] ** 0.5)
    try:
        yield
    finally:
        for zero in zeros:
            zero.zero_()


def is_exact(error: Tensor, leak: Tensor, scale: Tensor, model: Any) -> bool:
    """Whether packing changed an output by rounding alone, and far less than letting examples mix did."""
    in_fp32 = all(param.dtype == torch.float32 for param in model.parameters())
    rounding, margin = (1e-4, 10) if in_fp32 else (0.05, 3)
    return bool(error <= rounding * scale and leak > margin * error)
