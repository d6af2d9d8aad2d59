"""Which column has which role. Names decide, and where they do not, the user is asked."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ignite_lm import console
from ignite_lm.data.files import text_encoding
from ignite_lm.data.files.fields import Field
from ignite_lm.data.files.records import Reading, Record, is_table, read_records
from ignite_lm.data.files.tables import normal
from ignite_lm.errors import InputError

_HEAD = 500  # rows
ID_NAME = re.compile(r"(.*_)?(id|idx|index|uuid|guid|no)|unnamed.*")
CHOSEN = (
    "chosen",
    "chosen_response",
    "response_chosen",
    "chosen_messages",
    "preferred",
    "preferred_output",
    "response_j",
)
REJECTED = (
    "rejected",
    "rejected_response",
    "response_rejected",
    "rejected_messages",
    "non_preferred_output",
    "response_k",
)
RATINGS = ("label", "rating", "feedback", "thumbs", "kto_tag")
_GOOD = ("true", "1", "1.0", "+1", "yes", "y", "good", "up", "thumbs_up", "positive", "👍")
_BAD = ("false", "0", "0.0", "-1", "no", "n", "bad", "down", "thumbs_down", "negative", "👎")
IS_GOOD = dict.fromkeys(_GOOD, True) | dict.fromkeys(_BAD, False)
Columns = Sequence[Sequence[str]]  # of an input's texts, in each way that the training files named them
Account = dict[str, Any]  # `columns` by their role, `unused_columns`, and how many `rows` and `skipped`


class Table:
    """`names` are the columns of the first rows. Iterating gives every record, once."""

    def __init__(
        self,
        path: Path,
        reading: Reading,
        known: Collection[str] = (),
        records: Iterator[Record] | None = None,
    ) -> None:
        self.path, self._rest = path, records or read_records(path, reading, known)
        self.head = text_encoding.head(self._rest, _HEAD, Record.size)
        self.names = list(dict.fromkeys(name for record in self.head for name in record.fields))
        self._by_normal_name = {normal(name): name for name in self.names}
        self.reading = reading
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

    def field(self, spec: str, option: str, structured: bool = False) -> Field:
        """A column or a template, once the table is known to have what it reads."""
        field = Field(spec, option, structured)
        if missing := [name for name in field.columns if not self.find(name)]:
            raise InputError(
                f"{self.path} has no column {missing[0]!r}. Its columns are {console.some(self.names, 20)}. "
                f"Name one of them in {option}."
            )
        return field

    def others(self, *taken: str | None) -> list[str]:
        """The columns beside these, without those that are named like an id."""
        used = {normal(name) for name in taken if name}
        return [
            name for name in self.names if normal(name) not in used and not ID_NAME.fullmatch(normal(name))
        ]

    def column(self, names: Sequence[str], what: str, option: str, *taken: str | None) -> str:
        """The first that has one of these `names`, or else the only one beside those that are `taken`."""
        free = self.others(*taken)
        if known := [own for own in map(self.find, names) if own in free]:
            return known[0]
        # With no name that is known, the header may be a row.
        if len(free) == 1 and (any(taken) or not self.head[0].from_header):
            return free[0]
        raise self.doubt(f"Which one holds {what}?", f"Name it with {option}.")

    def preferences(self) -> str | None:
        """What the table holds, if that is data for `prefer`."""
        if self.find(*CHOSEN) and self.find(*REJECTED):
            return "pairs of a chosen and a rejected reply"
        is_rated = (
            self.find("kto_tag") or (self.find("prompt") and self.find("completion"))
        ) and self.ratings()
        return "replies that are rated good or bad" if is_rated else None

    def ratings(self) -> str | None:
        """A column that calls some rows good and the others bad."""
        name = self.find(*RATINGS)
        return (
            name
            if name and {IS_GOOD.get(str(v).lower()) for v in self.values(name)} == {True, False}
            else None
        )

    def doubt(self, question: str, remedy: str) -> InputError:
        row = ", ".join(
            f"{k}={console.excerpt(str(v), 40)!r}" for k, v in list(self.head[0].fields.items())[:8]
        )
        columns = console.some((console.excerpt(name, 40) for name in self.names), 20)
        if found := self.preferences():
            remedy += f" It holds {found}, which `prefer` reads."
        if self.head[0].from_header:
            remedy += " If the first line is no header, add --no-header."
        return InputError(f"{self.path} has the columns {columns}. {question}\n  A row: {row}\n{remedy}")

    def check_runs_columns(self, trained_on: Columns, used: str) -> None:
        """Refuse to read a model's input from other columns than it was trained on, unless they are named."""
        # A CoNLL file's columns have numbers, and those of a line that starts with its label have phrases.
        shown = [" + ".join(own) for own in trained_on if not re.fullmatch(r"\d+|form|the .*", own[0])]
        is_nameless = self.reading.no_header and len(self.names) == 1
        if shown and not is_nameless and normal(used) not in map(normal, shown):
            remedy = "--source and --second-source" if len(trained_on[0]) > 1 else "--source"
            raise self.doubt(f"The run was trained on {shown[0]}.", f"Name what to read with {remedy}.")

    def unused(self, used: Iterable[str]) -> list[str]:
        """After reading."""
        taken = set(map(normal, used))
        return [name for name in dict.fromkeys([*self.names, *self._later]) if normal(name) not in taken]


class Input(NamedTuple):
    """A file, or rows from Python under a name, that may be read more than once."""

    path: Path
    reading: Reading
    rows: Iterable[dict[str, Any]] | None = None
    blanks: bool = False  # whether a row of empty cells counts
    # The columns that were named for this input, in place of a run's own.
    source: str | None = None
    second_source: str | None = None

    def records(self, known: Collection[str]) -> Iterator[Record]:
        if self.rows is None:
            return read_records(self.path, self.reading, known, self.blanks, exact=True)
        return (Record(self.path, number, row) for number, row in enumerate(self.rows, 1))

    def table(self, known: Collection[str]) -> Table:
        return Table(self.path, self.reading, records=self.records(known))

    def lines(self) -> Iterator[str]:
        return text_encoding.lines(self.path, self.reading.encoding)

    def has_columns(self, trained_on: Columns) -> bool:
        """Whether it is a table. A text file is one if its first line names the run's columns."""
        if self.source or self.is_table:
            return True
        first = [normal(cell.strip('" \n')) for cell in re.split("[\t,;|]", next(self.lines(), ""))]
        return len(first) > 1 and any({*map(normal, own)} <= {*first} for own in trained_on)

    @property
    def is_table(self) -> bool:
        return self.rows is not None or is_table(self.path, self.reading.encoding)


def report_skipped(path: Path, skipped: list[tuple[int, str]], total: int) -> None:
    """`skipped` holds the line and the empty field of each row that was left out."""
    where = console.some(f"line {line} ({field})" for line, field in skipped)
    if len(skipped) > total / 2:
        raise InputError(
            f"{path}: {len(skipped):,} of {total:,} rows have an empty or missing field: {where}. "
            "Check --source and --target."
        )
    if skipped:
        console.remark(f"{path}: skipped {len(skipped):,} rows with an empty or missing field: {where}.")


def summed(accounts: Iterable[Account]) -> Account:
    """Of several files."""
    each = list(accounts)
    if not each:
        return {}
    columns = [account.get("columns", {}) for account in each]
    roles = dict.fromkeys(role for own in columns for role in own)
    counts = dict.fromkeys(name for account in each for name, n in account.items() if isinstance(n, int))
    labels = Counter[str]()
    inputs = list(map(list, dict.fromkeys(tuple(own) for a in each for own in a.get("inputs", ()))))
    for account in each:
        labels.update(account.get("labels", {}))
    return {
        "columns": {r: " or ".join(dict.fromkeys(own[r] for own in columns if r in own)) for r in roles},
        "unused_columns": list(dict.fromkeys(name for a in each for name in a.get("unused_columns", ()))),
        **{name: sum(account.get(name, 0) for account in each) for name in counts},
        **({"labels": dict(labels)} if labels else {}),
        **({"inputs": inputs} if inputs else {}),
    }
