"""Pairs as examples: tokenized in chunks into the cache, and memory-mapped from there."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import pyarrow as pa

from ignite_lm import console
from ignite_lm.data.batches import IGNORE, Example
from ignite_lm.data.cache import Cache, digest
from ignite_lm.data.paired.formats import Format, Seq2SeqFormat
from ignite_lm.data.paired.pairs import Pair, joined

_CHUNK = 10_000
_SEQUENCES = ("input_ids", "decoder_input_ids", "labels", "prompt")
_SCHEMA = pa.schema(
    [*((n, pa.list_(pa.int32())) for n in _SEQUENCES), ("cut", pa.bool_()), ("fits", pa.bool_())]
)


def _encode(pair: Pair, format_: Format, prompted: bool) -> Example:
    prompt = format_.prompt(pair.context) if prompted else None
    example = format_.example(pair.context, pair.references[0])
    if example is None:  # it can still be generated for, but has nothing to score
        start = [format_.codec.end_id]
        decoder = start if isinstance(format_, Seq2SeqFormat) else None
        unscored = {"input_ids": start, "decoder_input_ids": decoder, "labels": [IGNORE], "cut": False}
        return unscored | {"prompt": prompt, "fits": False}
    return example | {"prompt": prompt, "fits": True}


def _table(pairs: Sequence[Pair], format_: Format, prompted: bool, cache: Cache) -> pa.Table:
    def build(folder: Path) -> None:
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            rows = list(pool.map(lambda pair: _encode(pair, format_, prompted), pairs))
        with pa.ipc.new_file(str(folder / "examples.arrow"), _SCHEMA) as writer:
            writer.write_table(pa.Table.from_pylist(rows, _SCHEMA))

    folder = cache.entry("pairs", (digest(pairs), repr(format_), format_.codec.identity, prompted), build)
    return pa.ipc.open_file(pa.memory_map(str(folder / "examples.arrow"))).read_all()


class EncodedPairs(Sequence[Example]):
    """Each pair's first reference is scored.

    With `references`, one entry for each pair, examples carry a prompt to generate from; an empty entry
    has none. Without, pairs whose target cannot fit are left out.
    """

    def __init__(
        self,
        pairs: Sequence[Pair],
        format_: Format,
        cache: Cache,
        references: Sequence[tuple[str, ...]] | None = None,
    ) -> None:
        self._pairs, self._references = pairs, references
        starts = range(0, len(pairs), _CHUNK)
        with console.progress("Tokenizing", len(starts), "chunk", iterable=starts, delay=1) as bar:
            chunks = [_table(pairs[s : s + _CHUNK], format_, references is not None, cache) for s in bar]
        self._table = pa.concat_tables(chunks)
        fits = self._table["fits"].to_pylist()
        self._rows = [row for row, fit in enumerate(fits) if fit or references is not None]
        self.rows, self.too_long = len(fits), fits.count(False)
        self.cut = sum(self._table["cut"].to_pylist())

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: Any) -> Any:
        row = self._rows[index]
        cells = {name: self._table[name][row].values for name in _SEQUENCES}
        example = {name: cell.to_numpy() for name, cell in cells.items() if cell is not None}
        if self._references is not None:
            example |= {"source": joined(self._pairs[row].context), "references": self._references[row]}
        return example
