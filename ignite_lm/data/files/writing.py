"""Rows to a file of the format that its name says. Text stays text, and never becomes a formula."""

import csv
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ignite_lm.data.files.json_records import typed
from ignite_lm.errors import InputError
from ignite_lm.store import atomic

Rows = Sequence[dict[str, Any]]
_FORMULA = re.compile(r"\s*[=+@-](?![\d.,]*\Z)|[\t\r]")
_LONGEST_CELL = 32_767  # in a workbook


def _cells(rows: Rows) -> list[list[str]]:
    """With the header first. What is no text is written as JSON."""
    names = list(dict.fromkeys(name for row in rows for name in row))

    def text(value: Any) -> str:
        return (
            value
            if isinstance(value, str)
            else ""
            if value is None
            else json.dumps(typed(value), ensure_ascii=False, default=str)
        )

    return [names, *([text(row.get(name)) for name in names] for row in rows)]


def _delimited(path: Path, rows: Rows, delimiter: str) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        # A spreadsheet would run a cell that starts as a formula does, unless an apostrophe comes first.
        safe = (["'" * bool(_FORMULA.match(cell)) + cell for cell in row] for row in _cells(rows))
        csv.writer(file, delimiter=delimiter).writerows(safe)


def _workbook(path: Path, rows: Rows) -> None:
    import openpyxl

    book, table = openpyxl.Workbook(write_only=True), _cells(rows)
    if any(len(cell) > _LONGEST_CELL for row in table for cell in row):
        raise InputError(
            f"A workbook's cell holds at most {_LONGEST_CELL:,} characters. Write .csv or .jsonl."
        )
    sheet = book.create_sheet("predictions")
    for row in table:
        escaped = (
            re.sub("[\x00-\x08\x0b\x0c\x0e-\x1f]", lambda m: f"_x{ord(m[0]):04X}_", text) for text in row
        )
        cells = [openpyxl.cell.WriteOnlyCell(sheet, text) for text in escaped]
        for cell in cells:
            cell.data_type = "s"
        sheet.append(cells)
    book.save(path)


def _parquet(path: Path, rows: Rows) -> None:
    import pyarrow.parquet

    names, *table = _cells(rows)
    try:
        columns = pyarrow.table({name: [typed(row.get(name)) for row in rows] for name in names})
    except pyarrow.ArrowException:  # a column of mixed types
        columns = pyarrow.table({name: [row[at] for row in table] for at, name in enumerate(names)})
    pyarrow.parquet.write_table(columns, path)


def _as_json(row: dict[str, Any]) -> Any:
    return json.loads(json.dumps(typed(row), default=str))


WRITERS: dict[str, Any] = {
    ".csv": lambda path, rows: _delimited(path, rows, ","),
    ".tsv": lambda path, rows: _delimited(path, rows, "\t"),
    ".xlsx": _workbook,
    ".parquet": _parquet,
    ".json": lambda path, rows: atomic.write_json(path, list(map(_as_json, rows))),
    **dict.fromkeys(
        (".jsonl", ".ndjson"),
        lambda path, rows: atomic.write_text(path, "".join(atomic.json_line(_as_json(row)) for row in rows)),
    ),
}


def write_rows(path: Path, rows: Rows) -> None:
    with atomic.new_file(path) as aside:
        WRITERS[path.suffix.lower()](aside, rows)
