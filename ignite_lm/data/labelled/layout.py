"""The one form that every layout of labelled data is read into."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from ignite_lm.config.schema import Config
from ignite_lm.data import held_out
from ignite_lm.data.files.columns import Columns, Input
from ignite_lm.data.rows import Empty, Layout, NoLabels, Reader, Skipped


class Labelled(NamedTuple):
    texts: tuple[str, ...]  # one text or a pair; or a sentence's words
    labels: tuple[str, ...] | None  # None for a row that nobody has labelled
    raw: str = ""  # the text that the words were split from, if any
    line: int = 0
    fields: Mapping[str, Any] = {}  # the row as its file has it
    file: str = ""

    @classmethod
    def restored(cls, texts: list[str], labels: list[str] | None, *rest: Any) -> "Labelled":
        return cls(tuple(texts), None if labels is None else tuple(labels), *rest)

    def keys(self) -> tuple[int, int, int]:
        """A row is its text, whatever its label."""
        key = held_out.key([" ".join(self.texts)] if len(self.texts) > 2 else self.texts)
        return key, key, 1

    @property
    def place(self) -> str:
        return f"{self.file}, line {self.line}"


class LabelledFile(NamedTuple):
    sources: list[str]  # the columns of the texts
    target: str | None
    rows: Iterable[Labelled]  # one that lacks a text has no `texts`
    unused: Callable[[], list[str]] = list  # the other columns, once the rows are read
    names: tuple[str, ...] = ()  # where the file says what its labels are, the rows have their numbers
    word_rows: bool = False  # each word was a row, and `fields` has a list for each column


# Of an input, the settings, whether labels are wanted, and the columns that the training files have.
ReadFile = Callable[[Input, Any, bool, Columns], LabelledFile]


def reader(read: ReadFile) -> Reader:
    def layout(given: Input, config: Config, trained_on: Columns) -> Layout:
        try:
            file = read(given, config, True, ())
        except NoLabels:
            if not trained_on:
                raise
            file = read(given, config, False, trained_on)
        # `labels` has each one's count and first line, and `several` the first line with more than one.
        written: dict[str, Any] = {"labels": {}, "names": file.names, "several": None, "empty": 0}
        roles = {"source": " + ".join(file.sources)} | ({"target": file.target} if file.target else {})

        def rows() -> Iterator[Labelled | Skipped]:
            for row in file.rows:
                if not row.texts:
                    yield Skipped(row.line, Empty(roles["source"]))
                    continue
                for label in row.labels or ():
                    written["labels"].setdefault(label, [0, row.line])[0] += 1
                written["empty"] += row.labels == ()
                if len(row.labels or ()) > 1:
                    written["several"] = written["several"] or row.line
                yield row

        return Layout(roles, rows(), file.unused, {"inputs": [file.sources], "written": written})

    return Reader(Labelled, layout, read.__name__)


class Written(NamedTuple):
    """What a file's labels are, as it has them."""

    labels: dict[str, list[int]]
    names: list[str]
    several: int | None
    empty: int
