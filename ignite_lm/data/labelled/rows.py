"""Labelled rows on disk: a file's are written to the cache once, and read from there when needed."""

import bisect
import hashlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ignite_lm import console
from ignite_lm.config.option import Trait, values_of
from ignite_lm.data import on_disk
from ignite_lm.data.cache import digest
from ignite_lm.data.files import records
from ignite_lm.data.files.columns import Account, Columns, Input, report_skipped
from ignite_lm.data.files.json_records import typed
from ignite_lm.data.files.records import Reading
from ignite_lm.data.labelled.layout import Labelled, Layout, NoLabels
from ignite_lm.data.labelled.names import Names
from ignite_lm.data.source import Source

# Of an input, the settings, whether labels are wanted, and the columns that the training files have.
Reader = Callable[[Input, Any, bool, Columns], Layout]


class FileRows:
    """A file's rows, with their labels as written."""

    def __init__(self, path: Path, folder: Path, found: dict[str, Any]) -> None:
        self.path, self.identity, self.rows = path, folder.parent.name, on_disk.JsonRows(folder)
        self.account: Account = found["account"]
        self.labels: dict[str, list[int]] = found["labels"]  # each one's count and first line
        self.names: tuple[str, ...] = tuple(found["names"])
        self.line_with_several: int | None = found["several"]
        self.empty_lists: int = found["empty"]


def _write(folder: Path, path: Path, layout: Layout) -> dict[str, Any]:
    found: dict[str, Any] = {"labels": {}, "names": layout.names, "several": None, "empty": 0}
    skipped, kept = [], 0

    def rows() -> Iterator[bytes]:
        nonlocal kept
        for row in layout.rows:
            if not row.texts:
                skipped.append((row.line, " + ".join(layout.sources)))
                continue
            kept += 1
            for label in row.labels or ():
                found["labels"].setdefault(label, [0, row.line])[0] += 1
            found["empty"] += row.labels == ()
            if len(row.labels or ()) > 1:
                found["several"] = found["several"] or row.line
            yield on_disk.as_bytes([row.texts, row.labels, row.line, typed(row.fields), row.raw])

    with console.progress(f"Reading {path.name}", None, "row", iterable=rows(), delay=1) as bar:
        on_disk.JsonRows.write(folder, bar)
    report_skipped(path, skipped, kept + len(skipped))
    columns = {"source": " + ".join(layout.sources)} | ({"target": layout.target} if layout.target else {})
    account = {
        "columns": columns,
        "inputs": [layout.sources],
        "unused_columns": layout.unused(),
        "skipped": len(skipped),
    }
    return found | {"account": account}


def _cached(path: Path, source: Source, read: Reader, trained_on: Columns) -> FileRows:
    config, given = source.config, Input(path, Reading.of(source.config))

    def build(folder: Path) -> dict[str, Any]:
        try:
            layout = read(given, config, True, ())
        except NoLabels:
            if not trained_on:
                raise
            layout = read(given, config, False, trained_on)
        return _write(folder, path, layout)

    contents = [source.cache.content(side) for side in (path, records.partner(path)) if side]
    key = (
        read.__module__,
        contents,
        path.suffixes,
        given.reading,
        values_of(config, Trait.READING),
        trained_on,
    )
    return FileRows(path, *on_disk.accounted(source.cache, key, build, path))


def read_files(source: Source, read: Reader) -> dict[str, list[FileRows]]:
    """By split. Beside training files, a test file needs no labels."""
    found: dict[str, list[FileRows]] = {}
    for split, paths in source.splits.files.items():
        own = found["train"][0].account["inputs"] if split == "test" and "train" in found else ()
        found[split] = [_cached(path, source, read, own) for path in paths]
    return found


class Rows(Sequence[Labelled]):
    """The rows of some files that have these `numbers`, with the model's names for their labels."""

    def __init__(self, files: Sequence[FileRows], names: Names, numbers: np.ndarray | None = None) -> None:
        self.files, self._names = files, names
        self._starts = list(itertools.accumulate((len(file.rows) for file in files), initial=0))
        self.numbers = np.arange(self._starts[-1]) if numbers is None else numbers
        self.meanings = [names.of_file(list(file.labels), file.names) for file in files]

    def only(self, numbers: np.ndarray) -> "Rows":
        return Rows(self.files, self._names, numbers)

    @property
    def identity(self) -> str:
        return digest(
            [file.identity for file in self.files],
            self.meanings,
            hashlib.sha256(self.numbers.tobytes()).hexdigest(),
        )

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, index: Any) -> Any:
        number = int(self.numbers[index])
        at = bisect.bisect_right(self._starts, number) - 1
        texts, written, *rest = self.files[at].rows[number - self._starts[at]]
        labels: Any = [self.meanings[at].get(label, label) for label in written or ()]
        labels = labels if self._names.problem == "tags" else dict.fromkeys(labels)
        has_none = written is None or None in labels or (not labels and self._names.problem != "multi")
        return Labelled(tuple(texts), None if has_none else tuple(labels), *rest)._replace(
            file=str(self.files[at].path)
        )
