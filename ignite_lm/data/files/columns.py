"""A table's first rows, which show what its columns hold, and the account of what was used."""

import itertools
import re
import statistics
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

from ignite_lm import console
from ignite_lm.data.files.records import Reading, Record, read_records
from ignite_lm.data.files.tables import normal
from ignite_lm.errors import InputError
from ignite_lm.legacy import rules

_HEAD = 500  # rows
_ID_NAME = re.compile(r"(.*_)?(id|idx|index|uuid|guid|no)|unnamed.*")
_LABEL_NAME = re.compile(r"(.*_)?(labels?|class|category|sentiment|split|tag|type|lang|language)")
_ID = re.compile(r"\d+|[0-9a-f-]{16,}|[a-z]+[-_]?\d+", re.I)
Account = dict[str, Any]  # `columns` by their role, `unused_columns`, and how many `rows` and `skipped`


class Table:
    """`names` are the columns of the first rows. Iterating gives every record, once."""

    def __init__(self, path: Path, reading: Reading, known: Collection[str] = ()) -> None:
        self.path, self._rest = path, read_records(path, reading, known)
        self.head = list(itertools.islice(self._rest, 100 if rules.SHORT_TABLE_HEAD(reading) else _HEAD))
        self.names = list(dict.fromkeys(name for record in self.head for name in record.fields))
        self._by_normal_name = {normal(name): name for name in self.names}
        self._later: dict[str, None] = {}

    def __iter__(self) -> Iterator[Record]:
        yield from self.head
        for record in self._rest:
            self._later.update(dict.fromkeys(record.fields))
            yield record

    def find(self, *names: str) -> str | None:
        """The first of these that the table has, as it spells it."""
        return next((self._by_normal_name[n] for n in map(normal, names) if n in self._by_normal_name), None)

    def values(self, name: str) -> list[Any]:
        return [value for record in self.head if (value := record.get(name)) not in (None, "", [], {})]

    def holds(self, name: str) -> str:
        """`ids`, `labels` (a constant too), `nothing`, `structure` or `text`."""
        values = self.values(name)
        if not values:
            return "nothing"
        if any(isinstance(value, list | dict) for value in values):
            return "structure"
        texts = [str(value).strip() for value in values]
        short, different = all(len(text) <= 40 and len(text.split()) <= 2 for text in texts), len(set(texts))
        coded = all(map(_ID.fullmatch, texts))
        if short and (_ID_NAME.fullmatch(normal(name)) or (coded and different == len(texts) > 1)):
            return "ids"
        few = len(texts) >= 4 and different <= min(20, len(texts) / 2)
        return "labels" if short and (few or coded or _LABEL_NAME.fullmatch(normal(name))) else "text"

    def doubt(self, question: str, remedy: str) -> InputError:
        row = ", ".join(
            f"{k}={console.excerpt(str(v), 40)!r}" for k, v in list(self.head[0].fields.items())[:8]
        )
        columns = console.some((console.excerpt(name, 40) for name in self.names), 20)
        return InputError(f"{self.path} has the columns {columns}. {question}\n  A row: {row}\n{remedy}")

    def check_header(self, options: str) -> None:
        """Names that nobody gave or knows must look unlike the cells under them, or they may be a row."""
        if self.head[0].from_header and not all(map(self._looks_like_a_name, self.names)):
            raise self.doubt(
                "That may be a row of data and no header.",
                f"If so, add --no-header. Otherwise name the columns with {options}.",
            )
        if self.head[0].from_header:
            console.notice(f"{self.path}: the first row is read as a header. If it is data, add --no-header.")

    def _looks_like_a_name(self, name: str) -> bool:
        if not re.fullmatch(r"[\w .#/()-]{1,40}", name) or name.endswith(".") or len(name.split()) > 3:
            return False
        cells = [str(value).strip() for value in self.values(name)]
        if self.holds(name) != "text":
            return name not in cells and not (_ID.fullmatch(name) and self.holds(name) == "ids")
        if (words := len(name.split())) > 1 and len(cells) < 10:
            return False
        # Nearly every cell has far more words, or in a script without spaces twice the characters.
        longer = (
            len(cell.split()) >= 2 * words
            or (" " not in cell and not cell.isascii() and len(cell) >= 2 * len(name))
            for cell in cells
        )
        return statistics.fmean(longer) >= 0.9

    def unused(self, used: Iterable[str]) -> list[str]:
        """After reading. Those that look like text may be part of the task, so a notice names them."""
        taken = set(map(normal, used))
        names = [name for name in dict.fromkeys([*self.names, *self._later]) if normal(name) not in taken]
        if wordy := [n for n in names if n not in self.names or self.holds(n) in ("text", "structure")]:
            console.notice(
                f"{self.path}: the column{'s' * (len(wordy) > 1)} {console.some(wordy, 20)} "
                f"{'are' if len(wordy) > 1 else 'is'} not used. A template in --source can add text."
            )
        return names


def report_skipped(path: Path, skipped: list[tuple[int, str]], total: int) -> None:
    """`skipped` holds the line and the empty field of each row that was left out."""
    where = console.some(f"line {line} ({field})" for line, field in skipped)
    if len(skipped) > total / 2:
        raise InputError(
            f"{path}: {len(skipped):,} of {total:,} rows have an empty or missing field: {where}. "
            "Check --source and --target."
        )
    if skipped:
        console.notice(f"{path}: skipped {len(skipped):,} rows with an empty or missing field: {where}.")


def summed(accounts: Iterable[Account]) -> Account:
    """Of several files."""
    each = list(accounts)
    if not each:
        return {}
    columns = [account.get("columns", {}) for account in each]
    roles = dict.fromkeys(role for own in columns for role in own)
    counts = dict.fromkeys(name for account in each for name, n in account.items() if isinstance(n, int))
    return {
        "columns": {r: " or ".join(dict.fromkeys(own[r] for own in columns if r in own)) for r in roles},
        "unused_columns": list(dict.fromkeys(name for a in each for name in a.get("unused_columns", ()))),
        **{name: sum(account.get(name, 0) for account in each) for name in counts},
    }
