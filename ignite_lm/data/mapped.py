"""Arrays in the cache's files, which are read at random and are far larger than a run's memory."""

import mmap
from pathlib import Path

import numpy as np

_READS = 32  # each may bring in megabytes around it
_open: dict["MappedArray", mmap.mmap] = {}
_MOST_OPEN = 256  # each map holds a file descriptor


class MappedArray:
    """The pages that it has touched are handed back every few reads, or they would count as ours."""

    def __init__(self, path: Path, dtype: str, columns: int = 1) -> None:
        self._path, self._dtype, self._columns = path, np.dtype(dtype), columns
        self._row_bytes, self._reads = self._dtype.itemsize * columns, 0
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

    def read(self, start: int = 0, stop: int | None = None) -> np.ndarray:
        values = np.frombuffer(self.bytes(start, self._length if stop is None else stop), self._dtype)
        return values.reshape(-1, self._columns) if self._columns > 1 else values
