"""The one form that every layout of labelled data is read into."""

import ast
import contextlib
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from ignite_lm.data.files.json_records import too_deep
from ignite_lm.errors import InputError

# An item's end, and the gap after it where numpy prints no comma. Python would join two such strings.
_ITEM = re.compile(r"""('(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|[\w.}\]])(\s+(?=[^\s,:}\]]))?""", re.S)


class Labelled(NamedTuple):
    texts: tuple[str, ...]  # one text or a pair; or a sentence's words
    labels: tuple[str, ...] | None  # None for a row that nobody has labelled
    line: int = 0
    fields: Mapping[str, Any] = {}  # the row as its file has it
    raw: str = ""  # the text that the words were split from, if any
    file: str = ""

    @property
    def place(self) -> str:
        return f"{self.file}, line {self.line}"


class Layout(NamedTuple):
    """How one file is read."""

    sources: list[str]  # the columns of the texts
    target: str | None
    rows: Iterable[Labelled]  # one that lacks a text has no `texts`
    unused: Callable[[], list[str]] = list  # the other columns, once the rows are read
    names: tuple[str, ...] = ()  # where the file says what its labels are, the rows have their numbers
    word_rows: bool = False  # each word was a row, and `fields` has a list for each column


class NoLabels(InputError):
    """A file has no column of labels."""


def as_list(cell: Any) -> Any:
    """The list that a table's cell spells, as JSON or as pandas writes one. Any other cell stays as it is."""
    if isinstance(cell, str) and cell.startswith("[") and cell.endswith("]"):
        with contextlib.suppress(ValueError, SyntaxError, RecursionError, MemoryError, TypeError):
            found = ast.literal_eval(_ITEM.sub(lambda item: item[1] + ("," if item[2] else ""), cell))
            return cell if too_deep(found) else found
    return cell
