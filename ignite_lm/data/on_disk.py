"""Rows in the cache's files: writing them once, and reading them at random."""

import hashlib
import json
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from ignite_lm import console
from ignite_lm.data.cache import Cache
from ignite_lm.data.mapped import MappedArray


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
    """A cache entry, and what `build` returned. A later start makes the same remarks, about `path`."""

    def fill(folder: Path) -> None:
        with console.collected_remarks() as remarks:
            account = build(folder)
        (folder / "account.json").write_text(json.dumps([account, str(path), remarks]))

    folder = cache.entry("rows", key, fill)
    account, earlier_path, remarks = json.loads((folder / "account.json").read_text())
    for text in remarks:
        console.remark(text.replace(earlier_path, str(path), 1))
    return folder, account


def sortable(texts: Sequence[str]) -> bytes:
    """Each text ends in a zero byte, and has none inside, so the bytes sort as the texts do."""
    joined = "\0".join(texts)
    if "\1" in joined or joined.count("\0") >= len(texts):
        joined = "\0".join(text.replace("\1", "\1\2").replace("\0", "\1\1") for text in texts)
    return (joined + "\0").encode(errors="surrogatepass")
