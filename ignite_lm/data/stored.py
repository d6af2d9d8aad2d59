"""The one form of rows and examples in the cache: written once, and memory-mapped from there."""

import hashlib
import itertools
import json
import mmap
from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ignite_lm import console
from ignite_lm.data import workers
from ignite_lm.data.cache import Cache

_CHUNK = 250  # rows in one job of a worker
_READS = 32  # each may bring in megabytes around it
_open: dict["MappedArray", mmap.mmap] = {}
_MOST_OPEN = 256  # each map holds a file descriptor


class MappedArray:
    """The pages that it has touched are handed back every few reads, or they would count as ours."""

    def __init__(self, path: Path, dtype: str) -> None:
        self._path, self._dtype, self._reads = path, np.dtype(dtype), 0
        self._row_bytes = self._dtype.itemsize
        self._length = path.stat().st_size // self._row_bytes

    def __len__(self) -> int:
        return self._length

    def _map(self) -> mmap.mmap:
        if (found := _open.get(self)) is None:
            if len(_open) >= _MOST_OPEN:
                _open.clear()
            with self._path.open("rb") as file:
                found = _open[self] = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        return found

    def bytes(self, start: int, stop: int) -> bytes:
        """Of those rows."""
        if start >= min(stop, self._length):
            return b""
        mapped = self._map()
        found = mapped[start * self._row_bytes : stop * self._row_bytes]
        self._reads += 1 + (len(found) >> 16)
        if self._reads >= _READS and hasattr(mmap, "MADV_DONTNEED"):
            self._reads = 0
            mapped.madvise(mmap.MADV_DONTNEED)
        return found

    def read(self, start: int, stop: int) -> np.ndarray:
        return np.frombuffer(self.bytes(start, stop), self._dtype)


def as_bytes(value: Any) -> bytes:
    return json.dumps(value, separators=(",", ":"), default=str).encode()


def key_of(value: Any) -> int:
    """A hash that fits a tensor."""
    return int.from_bytes(hashlib.blake2b(as_bytes(value), digest_size=8).digest()) >> 1


class Stored(Sequence[Any]):
    """Values as JSON, in one entry of the cache.

    `build` gives them, and fills in the dict that it gets, which is then the `account`. A later start makes
    the remarks that it made, about `path`.
    """

    def __init__(
        self,
        cache: Cache,
        key: Any,
        build: Callable[[dict[str, Any]], Iterable[bytes]],
        path: Path | None = None,
    ) -> None:
        def write(folder: Path) -> None:
            account: dict[str, Any] = {}
            with (
                (folder / "rows.bin").open("wb") as rows,
                (folder / "ends.bin").open("wb") as ends,
                console.collected_remarks() as remarks,
            ):
                end = 0
                ends.write(bytes(8))
                for row in build(account):
                    end += rows.write(row)
                    ends.write(end.to_bytes(8, "little"))
                arrays = {
                    name: account.pop(name) for name in list(account) if isinstance(account[name], array)
                }
            for name, values in arrays.items():
                (folder / f"{name}.bin").write_bytes(values)
            (folder / "account.json").write_text(json.dumps([account, str(path), remarks]))

        self._folder = cache.entry("rows", key, write)
        self.identity = self._folder.parent.name
        self._rows = MappedArray(self._folder / "rows.bin", "u1")
        self._ends = MappedArray(self._folder / "ends.bin", "<i8")
        self.account, earlier_path, remarks = json.loads((self._folder / "account.json").read_text())
        for text in remarks:
            console.remark(text.replace(earlier_path, str(path), 1))

    def numbers(self, name: str) -> np.ndarray:
        """An array of 64-bit integers that `build` put into the account."""
        return np.fromfile(self._folder / f"{name}.bin", np.int64)

    def __len__(self) -> int:
        return len(self._ends) - 1

    def __getitem__(self, index: Any) -> Any:
        at = range(len(self))[index]
        return json.loads(self._rows.bytes(*self._ends.read(at, at + 2).tolist()))


# For a row's number, its examples and whatever is to be counted.
Encode = Callable[[int], tuple[list[Any], Mapping[str, int]]]


def tokenized(
    cache: Cache, key: Any, rows: int, encode: Encode, threadsafe: bool
) -> tuple[Stored, Counter[str]]:
    """The examples of all rows, made on all cores. `key` holds all that `encode` depends on."""

    def chunk(start: int) -> list[tuple[list[bytes], Mapping[str, int]]]:
        encoded = map(encode, range(start, min(rows, start + _CHUNK)))
        return [(list(map(as_bytes, examples)), counts) for examples, counts in encoded]

    def build(totals: dict[str, int]) -> Iterator[bytes]:
        chunks = workers.in_order(chunk, range(0, rows, _CHUNK), threadsafe)
        for examples, counts in console.watched(
            "Tokenizing", itertools.chain.from_iterable(chunks), rows, "row"
        ):
            for name, count in counts.items():
                totals[name] = totals.get(name, 0) + count
            yield from examples

    stored = Stored(cache, ("tokenized", key), build)
    return stored, Counter(stored.account)
