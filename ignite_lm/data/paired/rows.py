"""Conversations on disk: a file's are written to the cache once, and read from there when needed."""

import bisect
import itertools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ignite_lm.data import held_out
from ignite_lm.data.cache import digest
from ignite_lm.data.mapped import MappedArray
from ignite_lm.data.on_disk import sortable
from ignite_lm.data.paired.conversation import Conversation, Turn

# The index has a row for each conversation: where it starts, where its context ends, and where it ends.
_BLOCK = 4096  # conversations that are read at once


def _flat(turns: Iterable[Turn]) -> list[str]:
    return [text for turn in turns for text in (*turn[:3], "01"[turn.scored])]


def _decoded(data: bytes, context_size: int) -> Conversation:
    texts = data.decode(errors="surrogatepass").split("\0")
    if b"\1" in data:
        texts = ["\0".join(part.replace("\1\2", "\1") for part in text.split("\1\1")) for text in texts]
    turns = [
        Turn(texts[at], texts[at + 1], texts[at + 2], texts[at + 3] == "1")
        for at in range(0, len(texts) - 2, 4)
    ]
    asked = data.count(0, 0, context_size) // 4
    return Conversation(tuple(turns[:asked]), tuple(turns[asked:]), texts[-2])


def _keys(row: Conversation) -> tuple[int, int]:
    """Of the whole row, and of what it asks."""
    texts = [turn.content + turn.fields for turn in row.context + row.replies]
    return held_out.key(texts), held_out.key(texts[: len(row.context)])


def write_rows(folder: Path, conversations: Iterable[Conversation]) -> None:
    with (
        (folder / "rows.bin").open("wb") as rows,
        (folder / "index.bin").open("wb") as index,
        (folder / "replies.bin").open("wb") as replies,
        (folder / "keys.bin").open("wb") as keys,
    ):
        end, each = 0, iter(conversations)
        while block := list(itertools.islice(each, 64)):
            places = []
            for context, answers, variables in block:
                middle = end + rows.write(sortable(_flat(context)))
                places += [end, middle, end := middle + rows.write(sortable([*_flat(answers), variables]))]
            index.write(np.array(places, "<i8").tobytes())
            replies.write(np.array([len(row.replies) for row in block], "<u4").tobytes())
            keys.write(np.array(list(map(_keys, block)), "<i8").tobytes())


class FileRows(Sequence[Conversation]):
    """What `write_rows` wrote."""

    def __init__(self, folder: Path) -> None:
        self.identity = folder.parent.name
        self._rows, self._index = (
            MappedArray(folder / "rows.bin", "u1"),
            MappedArray(folder / "index.bin", "<i8", 3),
        )
        self.replies = MappedArray(folder / "replies.bin", "<u4")
        self.keys = MappedArray(folder / "keys.bin", "<i8", 2)

    def __len__(self) -> int:
        return len(self._index)

    def _raw(self, first: int, last: int) -> Iterator[tuple[bytes, int]]:
        for block in range(first, last, _BLOCK):
            for start, middle, end in self._index.read(block, min(last, block + _BLOCK)).tolist():
                yield self._rows.bytes(start, end), middle - start

    def __getitem__(self, index: Any) -> Any:
        rows = range(len(self))[index]
        if isinstance(rows, range):
            return list(itertools.starmap(_decoded, self._raw(rows.start, rows.stop)))
        return _decoded(*next(self._raw(rows, rows + 1)))

    def __iter__(self) -> Iterator[Conversation]:
        return itertools.starmap(_decoded, self._raw(0, len(self)))


class Rows(Sequence[Conversation]):
    """The conversations of several files, without those whose numbers are in the sorted `dropped`."""

    def __init__(self, files: Sequence[FileRows], dropped: Sequence[int] | np.ndarray = ()) -> None:
        self.files, self.dropped = files, np.asarray(dropped, np.int64)
        self.starts = list(itertools.accumulate(map(len, files), initial=0))
        self._gaps = self.dropped - np.arange(len(self.dropped))

    def __len__(self) -> int:
        return self.starts[-1] - len(self.dropped)

    def in_files(self, number: int) -> Conversation:
        """By its number before any were dropped."""
        file = bisect.bisect_right(self.starts, number) - 1
        return self.files[file][number - self.starts[file]]

    def __getitem__(self, index: Any) -> Any:
        number = range(len(self))[index]
        return self.in_files(number + int(self._gaps.searchsorted(number, "right")))

    def __iter__(self) -> Iterator[Conversation]:
        dropped = set(self.dropped.tolist())
        return (row for at, row in enumerate(itertools.chain(*self.files)) if at not in dropped)


def identity(rows: Sequence[Conversation]) -> str:
    """For the cache. Rows that were held out are a list."""
    on_disk = isinstance(rows, Rows) and ([file.identity for file in rows.files], rows.dropped.tolist())
    return digest(on_disk or rows)


class OneByOne(Sequence[Conversation]):
    """`rows`, each once for every reply that it has."""

    def __init__(self, rows: Rows) -> None:
        counts = np.concatenate([file.replies.read() for file in rows.files])
        counts[rows.dropped] = 0
        self._rows, self._ends = rows, counts.cumsum(dtype=np.int64)

    def __len__(self) -> int:
        return int(self._ends[-1])

    def __getitem__(self, index: Any) -> Any:
        number = int(self._ends.searchsorted(range(len(self))[index], "right"))
        row = self._rows.in_files(number)
        return row._replace(replies=(row.replies[index - int(self._ends[number])],))
