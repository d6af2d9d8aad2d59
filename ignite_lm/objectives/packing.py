"""Several examples in one row, each seeing only itself, so that next to no padding is computed."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ignite_lm.data.batches import IGNORE, Batch, lengths

_ATTENTION_COST = 2048  # the row width at which attention costs about as much as the rest of a layer


def _sides(batch: Batch) -> list[str]:
    return ["", "decoder_"] if "decoder_input_ids" in batch else [""]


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


def choose_rows(batch: Batch) -> list[list[int]]:
    """The cheapest of a few ways to fill rows."""
    sizes = np.stack([lengths(batch, side) for side in _sides(batch)], axis=1)
    most = int(np.ceil(sizes.sum() / sizes.max(0).sum()))
    counts = {max(1, count) for count in (most, most - 1, most * 2 // 3, most // 2, most // 3)}
    return min((_deal(sizes, count) for count in sorted(counts)), key=lambda found: found[0])[1]


def pack(batch: Batch, rows: list[list[int]]) -> Batch:
    """Ids, positions and labels in `rows`, with `segments` numbering the examples and -1 for padding."""
    packed: dict[str, np.ndarray] = {}
    for side in _sides(batch):
        sizes, ids = lengths(batch, side), batch[f"{side}input_ids"].numpy()
        shape = (len(rows), max(sizes[row].sum() for row in rows))
        segments, positions = np.full(shape, -1), np.zeros(shape, dtype=np.int64)
        for number, row in enumerate(rows):
            used = sizes[row].sum()
            segments[number, :used] = np.repeat(row, sizes[row])
            positions[number, :used] = np.concatenate([np.arange(size) for size in sizes[row]])
        packed |= {f"{side}input_ids": ids[segments, positions], f"{side}segments": segments}
    packed["labels"] = np.where(segments >= 0, batch["labels"].numpy()[segments, positions], IGNORE)
    packed["position_ids"] = positions
    return {name: torch.from_numpy(array) for name, array in packed.items()}


def _mask(queries: Tensor, keys: Tensor, causal: bool = False) -> Tensor:
    """[rows, 1, queries, keys]. Padding may look anywhere, so that no softmax is over nothing."""
    allowed = (queries[:, :, None] == keys[:, None, :]) | (queries < 0)[:, :, None]
    return (allowed.tril() if causal else allowed)[:, None]


def model_inputs(model: Any, packed: Batch) -> dict[str, Any]:
    segments = packed["segments"]
    if "decoder_segments" not in packed:
        mask = _mask(segments, segments, causal=True)
        return {
            "input_ids": packed["input_ids"],
            "position_ids": packed["position_ids"],
            "attention_mask": mask,
        }
    decoder = packed["decoder_segments"]
    # The stock forward has one mask for the encoder and for cross-attention, so the encoder runs first.
    encoded = model.get_encoder()(input_ids=packed["input_ids"], attention_mask=_mask(segments, segments))
    return {
        "encoder_outputs": encoded,
        "attention_mask": _mask(decoder, segments),
        "decoder_input_ids": packed["decoder_input_ids"],
        "decoder_attention_mask": _mask(decoder, decoder, causal=True),
    }
