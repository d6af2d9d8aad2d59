"""Any file of rows as a stream of records, and the text of a record's fields."""

import itertools
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import jinja2
import jinja2.meta
from jinja2.sandbox import ImmutableSandboxedEnvironment

from ignite_lm import console
from ignite_lm.data.files import json_records, tables, text_encoding
from ignite_lm.data.files.tables import normal
from ignite_lm.errors import InputError, first_line

JSON = (".json", ".jsonl", ".ndjson")
TABLES = (".csv", ".tsv", ".xlsx", ".parquet", *JSON)
ALIGNED = {".source": ".target", ".src": ".tgt"}


@dataclass(frozen=True)
class Record:
    path: Path
    line: int
    fields: dict[str, Any]

    @property
    def place(self) -> str:
        return f"{self.path}, line {self.line}"

    @cached_property
    def _by_normal_name(self) -> dict[str, Any]:
        return {normal(name): value for name, value in self.fields.items()}

    def has(self, name: str) -> bool:
        return name in self.fields or normal(name) in self._by_normal_name

    def get(self, name: str) -> Any:
        return self.fields[name] if name in self.fields else self._by_normal_name.get(normal(name))

    def text(self, value: Any, field: str) -> str:
        """One value as text. A list is joined by spaces, and null is empty."""
        if isinstance(value, list):
            return " ".join(filter(None, (self.text(item, field).strip() for item in value)))
        if isinstance(value, dict | bytes):
            raise InputError(
                f"{self.place}: {field} holds {'an object' if isinstance(value, dict) else 'bytes'}, not "
                "text. Reach into it with a template, such as '{{ translation.en }}'."
            )
        text = "" if value is None else str(value).lower() if isinstance(value, bool) else str(value)
        if not text.isascii() and re.search("[\ud800-\udfff]", text):
            raise InputError(f"{self.place}: {field} holds half of a surrogate pair. Mend that \\u escape.")
        return text.replace("\r\n", "\n").replace("\r", "\n")


def _format(path: Path, encoding: str | None) -> str:
    """The format by content: names mislead."""
    with text_encoding.open_bytes(path) as file:
        magic = file.read(4)
    if magic == b"\xd0\xcf\x11\xe0":
        raise InputError(f"{path} is in the old Office format. Save it as .xlsx or CSV.")
    if magic in (b"PAR1", b"PK\x03\x04"):
        return "parquet" if magic == b"PAR1" else "xlsx"
    with text_encoding.open_text(path, encoding) as file:
        head = file.read(4096)
    is_json = re.match(r'\s*(\[\s*)*\{\s*["}\']', head) or text_encoding.suffix(path) in JSON
    return "json" if is_json else "delimited"


def is_table(path: Path, encoding: str | None) -> bool:
    """Whether a file of text for pretraining has columns."""
    if text_encoding.suffix(path) in TABLES or text_encoding.suffix(path) == ".txt":
        return text_encoding.suffix(path) != ".txt"
    found = _format(path, encoding)
    if found == "json":
        return json_records.is_json_line(next(text_encoding.lines(path, encoding)))
    return found != "delimited"


def _parquet(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    import pyarrow
    import pyarrow.parquet

    try:
        with text_encoding.open_bytes(path) as file:
            batches = pyarrow.parquet.ParquetFile(file).iter_batches(batch_size=512)
            yield from enumerate((row for batch in batches for row in batch.to_pylist()), 1)
    except pyarrow.ArrowException as error:
        raise InputError(f"{path} is damaged Parquet: {first_line(error)}. Copy it again.") from None


def partner(path: Path) -> Path | None:
    """`train.target`, for `train.source`."""
    ending = text_encoding.suffix(path)
    if ending not in ALIGNED:
        return None
    stem, _, compression = path.name.rpartition(ending)
    other = path.with_name(stem + ALIGNED[ending] + compression)
    if not other.is_file():
        raise InputError(f"{path} needs {other} beside it, with one target on each line.")
    return other


def _aligned(path: Path, other: Path, encoding: str | None) -> Iterator[tuple[int, dict[str, Any]]]:
    sources, targets = (list(text_encoding.lines(side, encoding)) for side in (path, other))
    for side in (sources, targets):
        while len(side) > min(len(sources), len(targets)) and not side[-1].strip():
            side.pop()
    if len(sources) != len(targets):
        raise InputError(
            f"{path} has {len(sources):,} lines and {other} has {len(targets):,}. They must pair up."
        )
    for line, (source, target) in enumerate(zip(sources, targets, strict=True), 1):
        yield line, {"source": source, "target": target}


def read_records(path: Path, encoding: str | None = None, known: Collection[str] = ()) -> Iterator[Record]:
    """`known` holds likely column names, which tell a header from a title above it."""
    known = {normal(name) for name in known}
    rows: Iterator[tuple[int, dict[str, Any]]]
    if other := partner(path):
        rows = _aligned(path, other, encoding)
    elif (found := _format(path, encoding)) == "parquet":
        rows = _parquet(path)
    elif found == "json":
        rows = json_records.records(path, encoding)
    elif found == "xlsx":
        rows = tables.named(path, tables.sheet_rows(path), known)
    else:
        rows = tables.named(path, tables.delimited_rows(path, encoding, known), known)
    empty = True
    for line, fields in rows:
        empty = False
        yield Record(path, line, fields)
    if empty:
        raise InputError(f"{path} has no rows. A table needs a header and at least one row under it.")


def with_columns(records: Iterator[Record]) -> tuple[list[str], Iterator[Record]]:
    """The column names in the first records, and all the records."""
    head = list(itertools.islice(records, 100))
    return list(dict.fromkeys(name for record in head for name in record.fields)), itertools.chain(
        head, records
    )


class _MissingField(Exception):
    pass


class _Undefined(jinja2.Undefined):
    """False in a condition, and an error where it would be written out."""

    __str__ = jinja2.StrictUndefined.__str__


class Field:
    """What --source or --target names: a column, or a Jinja template over the columns."""

    def __init__(self, spec: str, option: str) -> None:
        self.spec, self.option = spec, option
        self.columns, self._template = [spec], None
        if "{{" in spec or "{%" in spec:
            sandbox = ImmutableSandboxedEnvironment(undefined=_Undefined, finalize=self._shown)
            try:
                self.columns = sorted(jinja2.meta.find_undeclared_variables(sandbox.parse(spec)))
                self._template = sandbox.from_string(spec)
            except jinja2.TemplateError as error:
                raise InputError(f"The {option} template is malformed: {first_line(error)}.") from None

    @staticmethod
    def _shown(value: Any) -> Any:
        if value is None:
            raise _MissingField
        return " ".join(map(str, value)) if isinstance(value, list) else value

    def check(self, path: Path, found: list[str]) -> None:
        for name in self.columns:
            if normal(name) not in map(normal, found):
                raise InputError(
                    f"{path} has no column {name!r}. Its columns are {console.some(found, 20)}. "
                    f"Name one of them in {self.option}."
                )

    def value(self, record: Record) -> Any:
        """None where the record lacks the field."""
        if self._template is None:
            return record.get(self.spec)
        values = {name: value for name in self.columns if (value := record.get(name)) not in (None, "")}
        try:
            return self._template.render(values)
        except (_MissingField, jinja2.UndefinedError):
            return None
        except Exception as error:  # a template can raise anything
            raise InputError(
                f"{record.place}: the {self.option} template failed: {first_line(error)}."
            ) from None

    def text(self, record: Record) -> str:
        return record.text(self.value(record), self.spec)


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
