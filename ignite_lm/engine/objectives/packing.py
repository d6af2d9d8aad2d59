"""Several examples in one row, each seeing only itself, so that next to no padding is computed."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ignite_lm.data.batches import IGNORE, Batch, lengths, sides
from ignite_lm.engine.objectives.shapes import Shapes
from ignite_lm.models.patches import probe
from ignite_lm.models.patches.varlen import BOUNDARIES
from ignite_lm.models.scratch import position_tables

_ATTENTION_COST = 2048  # the row width at which attention costs about as much as the rest of a layer


def _rounded(width: int, rows: int, multiple: int) -> int:
    return width + -width % (multiple // math.gcd(rows, multiple))


def _deal(sizes: np.ndarray, count: int, multiple: int) -> tuple[float, list[list[int]]]:
    """Longest first, each into the row that it leaves least full. `sizes` is [examples, sides]."""
    rows: list[list[int]] = [[] for _ in range(count)]
    loads, fair = np.zeros((count, sizes.shape[1])), sizes.sum(0) / count
    for example in np.argsort(-sizes.sum(1), kind="stable"):
        row = (np.square(loads + sizes[example]) / fair).sum(1).argmin()
        rows[row].append(int(example))
        loads[row] += sizes[example]
    rows = [row for row in rows if row]
    widths = (_rounded(int(width), len(rows), multiple) for width in loads.max(0))
    return len(rows) * sum(width * (1 + width / _ATTENTION_COST) for width in widths), rows


def pack_tightly(batch: Batch, shapes: Shapes | None = None, multiple: int = 1) -> Batch:
    """In one of `shapes`, or else in the cheapest of a few numbers of rows, with a `multiple` of tokens."""
    sizes = np.stack([lengths(batch, side) for side in sides(batch)], axis=1)
    if shapes:
        rows = _deal(sizes, shapes.packed_rows(len(sizes)), 1)[1]
        return pack(batch, rows, lambda needed: shapes.packed_width(needed, len(sizes)))
    most = int(np.ceil(sizes.sum() / sizes.max(0).sum()))
    counts = {max(1, n) for n in (most, most - 1, most * 2 // 3, most // 2, most // 3)}
    if multiple > 1:  # these round their width the least
        counts |= {1 << n.bit_length() - 1 for n in counts}
    rows = min((_deal(sizes, n, multiple) for n in sorted(counts)), key=lambda found: found[0])[1]
    return pack(batch, rows, lambda needed: _rounded(needed, len(rows), multiple))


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


def sums(values: Tensor, sizes: Tensor) -> Tensor:
    """Of runs of rows with these sizes. Unlike index_add's, they are the same each time on a GPU."""
    return torch.segment_reduce(values, "sum", offsets=functional.pad(sizes.cumsum(0), (1, 0)), unsafe=True)


def attention_mask(queries: Tensor, keys: Tensor, causal: bool = False) -> Tensor:
    """[rows, 1, queries, keys]. Padding may look anywhere, so that no softmax is over nothing."""
    allowed = (queries[:, :, None] == keys[:, None, :]) | (queries < 0)[:, :, None]
    return (allowed.tril() if causal else allowed)[:, None]


def _causal_mask(segments: Tensor, branches: Tensor | None) -> Tensor:
    """An example may have `branches`, which see its branch 0 and not each other."""
    mask = attention_mask(segments, segments, causal=True)
    if branches is None:
        return mask
    return mask & ((branches[:, :, None] == branches[:, None, :]) | (branches == 0)[:, None, :])[:, None]


def model_inputs(model: Any, packed: Batch) -> dict[str, Any]:
    segments = packed["segments"]
    if "decoder_segments" not in packed:
        mask = _causal_mask(segments, packed.get("branches"))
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
        "decoder_attention_mask": _causal_mask(decoder, packed.get("branches")),
    }


def first_position(model: Any) -> int:
    """RoBERTa numbers its positions from after the padding index."""
    tables = position_tables(model)
    return max((table.padding_idx + 1 for table in tables if table.padding_idx is not None), default=0)


def may_pack(model: Any, length: int) -> bool:
    """Whether the probe can tell if packing is exact, for texts of up to `length` tokens."""
    # A convolution reaches into the example before, by too little to see while its weights are small.
    convolves = any(isinstance(each, torch.nn.Conv1d) and each.kernel_size[0] > 1 for each in model.modules())
    return not convolves and probe.reaches_every_window(model, length)


def one_row(texts: list[list[int]]) -> Shapes:
    """For the probe: shapes that put all its texts into one row, with some padding."""
    return Shapes(4, 1, sum(map(len, texts)), False, 8)


def mixed(packed: Batch) -> Batch:
    """For the probe: with masks that let the examples of a row see each other."""
    return {name: torch.zeros_like(own) if name.endswith("segments") else own for name, own in packed.items()}
