"""A stream of rows to a file of the format that its name says. Text never becomes a formula."""

import bz2
import csv
import gzip
import io
import itertools
import json
import lzma
import re
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np

from ignite_lm.data.files import text_encoding
from ignite_lm.data.files.json_records import typed
from ignite_lm.errors import InputError
from ignite_lm.store import atomic

Row = dict[str, Any]
# A sign may start a number or a telephone number. Apostrophes count too, so that `unguarded` can undo ours.
_FORMULA = re.compile(r"'*(\s*([=@]|[+-](?![\d .,()-]*(\d[eE][-+]?\d+)?\Z))|[\t\r])")
_OPENERS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_OF_TEXT = (".csv", ".tsv", ".json", ".jsonl", ".ndjson")
_NOT_WRITTEN = (
    ".zip",
    ".zst",
    ".7z",
    ".tar",
    ".xls",
    ".ods",
    ".arrow",
    ".feather",
    ".npz",
    ".pkl",
    ".pt",
    ".h5",
)
_NOT_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")
_LONGEST_CELL, _MOST_ROWS, _MOST_COLUMNS = 32_767, 1_048_575, 16_384  # in a workbook
_CHUNK = 2048  # rows


def beside(fields: Mapping[str, Any], added: Mapping[str, Any]) -> Row:
    """A row's own fields and then ours. One of its own that has our name becomes `input_NAME`."""
    kept = {}
    for name, value in fields.items():
        if name == "source" and name in added and added[name] == value:
            continue
        while name in added or name in kept:
            name = f"input_{name}"
        kept[name] = value
    return kept | dict(added)


def json_line(row: Row) -> str:
    return atomic.json_line(typed(row))


def _text(value: Any) -> str:
    """What is no text is written as JSON, and a date as it prints."""
    if isinstance(value, list | dict | int | float):
        return json.dumps(typed(value), ensure_ascii=False, default=str)
    return "" if value is None else str(value)


def _chunks(rows: Iterable[Row]) -> Iterator[list[Row]]:
    each = iter(rows)
    return iter(lambda: list(itertools.islice(each, _CHUNK)), [])


def unguarded(cell: str) -> str:
    """A cell of a table that we wrote, without the apostrophe that kept it from being a formula."""
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell) else cell


def check_format(path: Path) -> None:
    ending, is_compressed = text_encoding.suffix(path), path.suffix.lower() in _OPENERS
    if ending in _NOT_WRITTEN or (is_compressed and ending in (".xlsx", ".parquet", ".npy")):
        raise InputError(
            f"--output {path}: that format is not written. End it in .csv, .tsv, .jsonl, .json or .txt, "
            "perhaps with .gz after that, or in .xlsx, .parquet or .npy."
        )


def _opened(path: Path) -> IO[str]:
    return _OPENERS.get(path.suffix.lower(), open)(
        path, "wt", encoding="utf-8", errors="backslashreplace", newline=""
    )


def _workbook_cell(value: Any, column: str) -> str:
    text = _NOT_XML.sub(lambda match: f"_x{ord(match[0]):04X}_", _text(value))
    if len(text) > _LONGEST_CELL:
        raise InputError(
            f"A cell of {column} has {len(text):,} characters, and a workbook's holds {_LONGEST_CELL:,}. "
            "Write .csv or .jsonl."
        )
    return text


def _arrow_type(values: list[Any], earlier: Any) -> Any:
    """One that holds these values and the earlier ones, or None if Parquet has none."""
    import pyarrow.parquet

    try:
        own = (pyarrow.schema({"column": kind}) for kind in (pyarrow.array(typed(values)).type, earlier))
        schema = pyarrow.unify_schemas(list(own), promote_options="permissive")
        pyarrow.parquet.write_table(schema.empty_table(), io.BytesIO())
    except (pyarrow.ArrowException, OverflowError, UnicodeError, TypeError):
        return None
    return schema.types[0]


class Output:
    """`like` are rows with the columns and types of those to come. What cannot be written is refused now."""

    def __init__(self, path: Path, like: Iterable[Row], last: Iterable[str] = ()) -> None:
        self.path, self._ending, self.rows, size = path, text_encoding.suffix(path), 0, 0
        self._types: dict[str, Any] = {}
        self._beyond_floats: set[str] = set()
        self._vector: Any = last.get("prediction") if isinstance(last, Mapping) else None
        is_vector = isinstance(self._vector, list) and isinstance(self._vector[0], np.floating)
        if self._ending == ".npy" and not is_vector:
            raise InputError(f"{path} would hold vectors, and this model gives none. Write .csv or .jsonl.")
        for chunk in _chunks(like):
            self.rows += len(chunk)
            for name in dict.fromkeys(name for row in chunk for name in row):
                size += self._survey(name, [row.get(name) for row in chunk])
        self._names = sorted(self._types, key=list(last).__contains__)
        if self._ending == ".xlsx" and (self.rows > _MOST_ROWS or len(self._names) > _MOST_COLUMNS):
            raise InputError(
                f"A workbook holds {_MOST_ROWS:,} rows of {_MOST_COLUMNS:,} columns, and this would have "
                f"{self.rows:,} of {len(self._names):,}. Write .csv, .jsonl or .parquet."
            )
        folder = next(parent for parent in path.absolute().parents if parent.exists())
        if path.suffix.lower() in _OF_TEXT and size > (free := shutil.disk_usage(folder).free):
            raise InputError(
                f"{path} needs over {size / 1e6:,.1f} MB, and {free / 1e6:,.1f} are free. Make room."
            )

    def _survey(self, name: str, values: list[Any]) -> int:
        """The characters of text among the values."""
        if self._ending == ".parquet":
            import pyarrow

            earlier = self._types.get(name, pyarrow.null())
            kind = None if earlier is None else _arrow_type(values, earlier)
            if any(type(value) is int and abs(value) > 1 << 53 for value in typed(values)):
                self._beyond_floats.add(name)
            self._types[name] = None if kind == pyarrow.float64() and name in self._beyond_floats else kind
        self._types.setdefault(name)
        for value in values if self._ending == ".xlsx" else ():
            _workbook_cell(value, name)
        return sum(len(value) for value in values if isinstance(value, str))

    def write(self, rows: Iterable[Row]) -> None:
        """A name that says no format gets each row's prediction on a line."""
        writers: dict[str, Callable[[Path, Iterable[Row]], None]] = {
            ".xlsx": self._workbook,
            ".parquet": self._parquet,
            ".npy": self._array,
        }
        with atomic.new_file(self.path) as aside:
            if self._ending in writers:
                writers[self._ending](aside, rows)
                return
            with _opened(aside) as file:
                if self._ending in (".csv", ".tsv"):
                    self._delimited(file, rows)
                elif self._ending == ".json":
                    file.write("[")
                    file.writelines(
                        "," * bool(at) + "\n" + json_line(row)[:-1] for at, row in enumerate(rows)
                    )
                    file.write("\n]\n")
                elif self._ending in (".jsonl", ".ndjson"):
                    file.writelines(map(json_line, rows))
                else:
                    file.writelines(" ".join(_text(row["prediction"]).splitlines()) + "\n" for row in rows)

    def _array(self, path: Path, rows: Iterable[Row]) -> None:
        """A row that has no vector gets zeros."""
        header = {"descr": "<f4", "fortran_order": False, "shape": (self.rows, len(self._vector))}
        with path.open("wb") as file:
            np.lib.format.write_array_header_1_0(file, header)
            file.writelines(np.array(row["prediction"] or self._vector, "<f4").tobytes() for row in rows)

    def _with_header(self, rows: Iterable[Row]) -> Iterator[Row]:
        return itertools.chain([{name: name for name in self._names}], rows)

    def _delimited(self, file: IO[str], rows: Iterable[Row]) -> None:
        cells = (map(_text, map(row.get, self._names)) for row in self._with_header(rows))
        # A spreadsheet would run a cell that starts as a formula does, unless an apostrophe comes first.
        safe = (["'" * bool(_FORMULA.match(cell)) + cell for cell in row] for row in cells)
        csv.writer(file, delimiter="," if self._ending == ".csv" else "\t").writerows(safe)

    def _workbook(self, path: Path, rows: Iterable[Row]) -> None:
        import openpyxl

        book = openpyxl.Workbook(write_only=True)
        sheet = book.create_sheet("predictions")
        for row in self._with_header(rows):
            cells = [openpyxl.cell.WriteOnlyCell(sheet, _workbook_cell(row.get(n), n)) for n in self._names]
            for cell in cells:
                cell.data_type = "s"
            sheet.append(cells)
        book.save(path)

    def _parquet(self, path: Path, rows: Iterable[Row]) -> None:
        """A column whose values have no one type is written as text."""
        import pyarrow.parquet

        def escaped(text: str) -> str:
            return text.encode(errors="backslashreplace").decode()

        def column(name: str, chunk: list[Row]) -> list[Any]:
            values = [row.get(name) for row in chunk]
            return (
                typed(values)
                if self._types[name] is not None
                else [None if v is None else escaped(_text(v)) for v in values]
            )

        kinds = (pyarrow.string() if self._types[name] is None else self._types[name] for name in self._names)
        schema = pyarrow.schema(zip(map(escaped, self._names), kinds, strict=True))
        with pyarrow.parquet.ParquetWriter(path, schema) as writer:
            for chunk in _chunks(rows):
                writer.write_table(
                    pyarrow.table([column(name, chunk) for name in self._names], schema=schema)
                )
