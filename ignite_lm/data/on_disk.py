"""Rows in the cache's files: writing them once, reading them at random, and sorting them."""

import array
import hashlib
import heapq
import json
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np

from ignite_lm import console
from ignite_lm.data.cache import Cache
from ignite_lm.data.mapped import MappedArray

_SORTED_AT_ONCE, _MOST_RUNS = 1 << 23, 200  # bytes; files


def as_bytes(value: Any) -> bytes:
    return json.dumps(value, separators=(",", ":"), default=str).encode()


def key_of(value: Any) -> int:
    """A hash that fits a tensor."""
    return int.from_bytes(hashlib.blake2b(as_bytes(value), digest_size=8).digest()) >> 1


class JsonRows(Sequence[Any]):
    def __init__(self, folder: Path) -> None:
        self._rows, self._ends = (
            MappedArray(folder / "rows.bin", "u1"),
            MappedArray(folder / "ends.bin", "<i8"),
        )
        self.nbytes = len(self._rows)

    @staticmethod
    def write(folder: Path, rows: Iterable[bytes]) -> None:
        with (folder / "rows.bin").open("wb") as data, (folder / "ends.bin").open("wb") as ends:
            ends.write(bytes(8))
            for row in rows:
                data.write(row)
                ends.write(data.tell().to_bytes(8, "little"))

    def __len__(self) -> int:
        return len(self._ends) - 1

    def __getitem__(self, index: Any) -> Any:
        at = range(len(self))[index]
        return json.loads(self._rows.bytes(*self._ends.read(at, at + 2).tolist()))


def accounted(
    cache: Cache, key: Any, build: Callable[[Path], Any], path: Path | None = None
) -> tuple[Path, Any]:
    """A cache entry, and what `build` returned. A later start gives the same notices, about `path`."""
    built = False

    def fill(folder: Path) -> None:
        nonlocal built
        with console.recorded_notices() as notices:
            account = build(folder)
        (folder / "account.json").write_text(json.dumps([account, str(path), notices]))
        built = True

    folder = cache.entry("rows", key, fill)
    account, earlier_path, notices = json.loads((folder / "account.json").read_text())
    for text in () if built else notices:
        console.notice(text.replace(earlier_path, str(path), 1))
    return folder, account


def sortable(texts: Sequence[str]) -> bytes:
    """Each text ends in a zero byte, and has none inside, so the bytes sort as the texts do."""
    joined = "\0".join(texts)
    if "\1" in joined or joined.count("\0") >= len(texts):
        joined = "\0".join(text.replace("\1", "\1\2").replace("\0", "\1\1") for text in texts)
    return (joined + "\0").encode(errors="surrogatepass")


def _read_run(file: IO[bytes]) -> Iterator[tuple[bytes, int]]:
    file.seek(0)
    while header := file.read(16):
        size, number = array.array("q", header)
        yield file.read(size), number


def ranks(keys: Iterable[bytes], nbytes: int, scratch: Path) -> np.ndarray:
    """Each key's place among the different keys, sorted. It is a merge sort on disk."""
    most = max(_SORTED_AT_ONCE, nbytes // _MOST_RUNS)
    run: list[tuple[bytes, int]] = []
    written: list[IO[bytes]] = []
    size, number = 0, -1
    for number, key in enumerate(keys):
        run.append((key, number))
        if (size := size + len(key)) > most:
            written.append(tempfile.TemporaryFile(dir=scratch))  # noqa: SIM115
            written[-1].writelines(
                array.array("q", (len(own), at)).tobytes() + own for own, at in sorted(run)
            )
            run, size = [], 0
    found, rank, last = array.array("I", [0]) * (number + 1), -1, None
    for key, number in heapq.merge(sorted(run), *map(_read_run, written)):
        rank, last = rank + (key != last), key
        found[number] = rank
    for file in written:
        file.close()
    return np.frombuffer(found, np.uintc)
