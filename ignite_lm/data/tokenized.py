"""Rows as examples in JSON: tokenized on all cores into the cache, and read from there."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from ignite_lm import console
from ignite_lm.data import on_disk, workers
from ignite_lm.data.cache import Cache

_CHUNK = 500  # rows in one job of a worker
# For a row's number, its examples and whatever is to be counted.
Encode = Callable[[int], tuple[list[Any], Mapping[str, int]]]


def tokenized(
    cache: Cache, key: Any, rows: int, encode: Encode, threadsafe: bool
) -> tuple[on_disk.JsonRows, Counter[str]]:
    """`key` holds all that `encode` depends on."""

    def chunk(start: int) -> tuple[list[bytes], Counter[str]]:
        written, counts = list[bytes](), Counter[str]()
        for examples, own in map(encode, range(start, min(rows, start + _CHUNK))):
            written += map(on_disk.as_bytes, examples)
            counts.update(own)
        return written, counts

    def write(folder: Path) -> Counter[str]:
        totals = Counter[str]()

        def examples() -> Iterator[bytes]:
            with console.progress("Tokenizing", rows, "row", delay=1) as bar:
                for written, counts in workers.in_order(chunk, range(0, rows, _CHUNK), threadsafe):
                    totals.update(counts)
                    bar.update(min(_CHUNK, rows - bar.n))
                    yield from written

        on_disk.JsonRows.write(folder, examples())
        return totals

    folder, totals = on_disk.accounted(cache, ("tokenized", key), write)
    return on_disk.JsonRows(folder), Counter(totals)
