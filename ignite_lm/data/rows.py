"""The one path from files to rows: each file is read by its columns' roles into the cache, and divided."""

import bisect
import hashlib
import itertools
import json
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ignite_lm import console
from ignite_lm.config.option import Trait, values_of
from ignite_lm.config.schema import Config
from ignite_lm.data import held_out
from ignite_lm.data.cache import digest
from ignite_lm.data.files import records
from ignite_lm.data.files.columns import Account, Columns, Input, Table, report_skipped, summed
from ignite_lm.data.files.json_records import typed
from ignite_lm.data.files.records import Reading, Record
from ignite_lm.data.source import Source
from ignite_lm.data.stored import Stored, as_bytes
from ignite_lm.errors import InputError


class Empty(Exception):
    """A row lacks a text. It has the column's name."""


class Unusable(Exception):
    """A row teaches nothing. It has the end of the sentence "Skipped rows ..."."""


class NoLabels(InputError):
    """A file has no column of labels."""


class Skipped(NamedTuple):
    line: int
    cause: Empty | Unusable


class Layout(NamedTuple):
    """How one file is read. A row is a named tuple that ends in its `line`, its `fields` and its `file`."""

    roles: dict[str, str]  # the columns that are read as `source`, `target` and so on
    rows: Iterable[Any]
    unused: Callable[[], list[str]] = list  # the other columns, once the rows are read
    facts: dict[str, Any] = {}  # more for the file's account, likewise


def layout_of(
    table: Table, roles: dict[str, str], columns: Sequence[str], read: Callable[[Record], Any]
) -> Layout:
    """For a table with a row in each record. `columns` are all that `read` uses."""

    def row(record: Record) -> Any:
        try:
            return read(record)._replace(line=record.line, fields=record.fields)
        except (Empty, Unusable) as cause:
            return Skipped(record.line, cause)

    return Layout(roles, map(row, table), lambda: table.unused(columns))


class Reader(NamedTuple):
    """One kind of row. Its type has `restored`, from what JSON made of one, and `keys`, for holding out."""

    kind: Any
    layout: Callable[[Input, Any, Columns], Layout]  # also from the settings, and the training files' inputs
    name: str


def _usable(path: Path, layout: Layout, account: Account) -> Iterator[Any]:
    """`account` is filled in at the end."""
    kept, empty, unusable = 0, [], dict[str, list[int]]()
    for row in console.watched(f"Reading {path.name}", layout.rows, None, "row"):
        if not isinstance(row, Skipped):
            kept += 1
            yield row
        elif isinstance(row.cause, Empty):
            empty.append((row.line, str(row.cause)))
        else:
            unusable.setdefault(str(row.cause), []).append(row.line)
    lost = sum(map(len, unusable.values()))
    total = kept + len(empty) + lost
    report_skipped(path, empty, total)
    for why, lines in unusable.items():
        said = f"{len(lines):,} of {total:,} rows {why}: line {console.some(lines)}."
        if len(lines) > total / 2:
            read = ", ".join(f"{name} as the {role}" for role, name in layout.roles.items())
            raise InputError(f"{path} has {said} It is read with {read}. Name the right columns.")
        console.remark(f"{path}: skipped {said}")
    account.update(layout.facts, columns=layout.roles, unused_columns=layout.unused())
    account.update({"rows": kept, "skipped": len(empty)} | ({"unusable": lost} if lost else {}))


class FileRows(NamedTuple):
    path: Path
    stored: Stored

    @property
    def account(self) -> Account:
        return self.stored.account


def _read_file(path: Path, source: Source, config: Config, reader: Reader, trained_on: Columns) -> FileRows:
    given = Input(path, Reading.of(config))

    def build(account: Account) -> Iterator[bytes]:
        account["keys"] = array("q")
        for row in _usable(path, reader.layout(given, config, trained_on), account):
            account["keys"].extend(row.keys())
            yield as_bytes([*row[:-2], typed(row.fields)])

    contents = [source.cache.content(side) for side in records.with_partners(path)]
    settings = (given.reading, values_of(config, Trait.READING), config.reads_turns, config.trains)
    # How a test file with no labels is split into words follows the labels' names.
    key = (
        reader.name,
        contents,
        path.suffixes,
        settings,
        trained_on,
        trained_on and values_of(config, Trait.INFERRED),
    )
    try:
        return FileRows(path, Stored(source.cache, key, build, path))
    except InputError:
        if not config.answers:
            raise
    return _read_file(
        path, source, replace(config, answers="", **json.loads(config.answers)), reader, trained_on
    )


def read_files(source: Source, reader: Reader) -> dict[str, list[FileRows]]:
    """By split. Beside training files, a test file of texts needs no labels."""
    found: dict[str, list[FileRows]] = {}
    for split, paths in source.splits.files.items():
        inputs = found["train"][0].account.get("inputs", ()) if split == "test" and "train" in found else ()
        found[split] = [_read_file(path, source, source.config, reader, inputs) for path in paths]
    return found


class Rows(Sequence[Any]):
    """The rows of some files that have these `numbers`. `finish` changes a row, given its file's number."""

    def __init__(
        self,
        files: Sequence[FileRows],
        kind: Any,
        numbers: np.ndarray | None = None,
        finish: Callable[[Any, int], Any] | None = None,
    ) -> None:
        self.files, self._kind, self._finish = files, kind, finish
        self._starts = list(itertools.accumulate((len(file.stored) for file in files), initial=0))
        self.numbers = np.arange(self._starts[-1]) if numbers is None else numbers

    def only(self, places: Any) -> "Rows":
        return Rows(self.files, self._kind, self.numbers[places], self._finish)

    @property
    def identity(self) -> str:
        numbers = hashlib.sha256(self.numbers.tobytes()).hexdigest()
        return digest([file.stored.identity for file in self.files], numbers)

    def keys(self) -> np.ndarray:
        """[3, rows]: of each row, of the rows that are held out with it, and its number of targets."""
        every = np.concatenate([file.stored.numbers("keys") for file in self.files])
        return every.reshape(-1, 3)[self.numbers].T

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, index: Any) -> Any:
        number = int(self.numbers[index])
        at = bisect.bisect_right(self._starts, number) - 1
        row = self._kind.restored(*self.files[at].stored[number - self._starts[at]], str(self.files[at].path))
        return self._finish(row, at) if self._finish else row


class Divided(NamedTuple):
    rows: dict[str, Rows]
    accounts: dict[str, Account]


def divided(every: dict[str, Rows], division: held_out.Division) -> Divided:
    """`every` has the rows of the splits that have files."""
    found = Divided({}, {})
    for split in (split for split in ("train", "valid", "test") if split in division.numbers):
        rows = every[split if split in every else "train"]
        found.rows[split] = rows.only(division.numbers[split])
        account = summed(file.account for file in rows.files)
        own = account | division.counts[split] if split in every else {"columns": account["columns"]}
        found.accounts[split] = own | {"rows": len(found.rows[split])}
    return found


def _every(source: Source, reader: Reader) -> dict[str, Rows]:
    files = source.read(read_files, reader)
    return {split: Rows(own, reader.kind) for split, own in files.items()}


def _keys(source: Source, reader: Reader) -> dict[str, held_out.Keys]:
    def of(rows: Rows) -> held_out.Keys:
        whole, asked, _ = rows.keys()
        return held_out.Keys(whole, asked, units=lambda: [row[0] for row in rows])

    return {split: of(rows) for split, rows in source.read(_every, reader).items()}


def read_splits(source: Source, reader: Reader) -> Divided:
    """Rows that ask the same are held out together."""
    return divided(source.read(_every, reader), held_out.divide(source, "different sources", _keys, reader))
