"""Conversations on disk: a file's are written to the cache once, and read from there when needed."""

import array
import bisect
import heapq
import itertools
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np

from ignite_lm.data.mapped import MappedArray
from ignite_lm.data.paired.conversation import Conversation, Turn

# The index has a row for each conversation: where it starts, where its context ends, and where it ends.
_BLOCK = 4096  # conversations that are read at once
_SORTED_AT_ONCE, _MOST_RUNS = 1 << 23, 200  # bytes; files


def _encoded(texts: list[str]) -> bytes:
    """Each text ends in a zero byte, and has none inside, so the bytes sort as the texts do."""
    joined = "\0".join(texts)
    if "\1" in joined or joined.count("\0") >= len(texts):
        joined = "\0".join(text.replace("\1", "\1\2").replace("\0", "\1\1") for text in texts)
    return (joined + "\0").encode(errors="surrogatepass")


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


def write_rows(folder: Path, conversations: Iterable[Conversation]) -> None:
    with (
        (folder / "rows.bin").open("wb") as rows,
        (folder / "index.bin").open("wb") as index,
        (folder / "replies.bin").open("wb") as replies,
    ):
        end, each = 0, iter(conversations)
        while block := list(itertools.islice(each, 64)):
            places = []
            for context, answers, variables in block:
                middle = end + rows.write(_encoded(_flat(context)))
                places += [end, middle, end := middle + rows.write(_encoded([*_flat(answers), variables]))]
            index.write(np.array(places, "<i8").tobytes())
            replies.write(np.array([len(row.replies) for row in block], "<u4").tobytes())


class FileRows(Sequence[Conversation]):
    """What `write_rows` wrote."""

    def __init__(self, folder: Path) -> None:
        self.identity = folder.parent.name
        self._rows, self._index = (
            MappedArray(folder / "rows.bin", "u1"),
            MappedArray(folder / "index.bin", "<i8", 3),
        )
        self.replies = MappedArray(folder / "replies.bin", "<u4")
        self.nbytes = len(self._rows)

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

    def contexts(self) -> Iterator[bytes]:
        return (data[:size] for data, size in self._raw(0, len(self)))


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


def _read_run(file: IO[bytes]) -> Iterator[tuple[bytes, int]]:
    file.seek(0)
    while header := file.read(16):
        size, number = array.array("q", header)
        yield file.read(size), number


def context_ranks(files: Sequence[FileRows], scratch: Path) -> np.ndarray:
    """For each row, its context's place among the different contexts, sorted. It is a merge sort on disk."""
    most = max(_SORTED_AT_ONCE, sum(file.nbytes for file in files) // _MOST_RUNS)
    run: list[tuple[bytes, int]] = []
    written: list[IO[bytes]] = []
    size = 0
    for number, context in enumerate(itertools.chain(*(file.contexts() for file in files))):
        run.append((context, number))
        if (size := size + len(context)) > most:
            written.append(tempfile.TemporaryFile(dir=scratch))  # noqa: SIM115
            written[-1].writelines(
                array.array("q", (len(key), at)).tobytes() + key for key, at in sorted(run)
            )
            run, size = [], 0
    ranks, rank, last = array.array("I", [0]) * sum(map(len, files)), -1, None
    for context, number in heapq.merge(sorted(run), *map(_read_run, written)):
        rank, last = rank + (context != last), context
        ranks[number] = rank
    for file in written:
        file.close()
    return np.frombuffer(ranks, np.uintc)
