"""Any file of rows as a stream of records, and the text of a record's fields."""

import itertools
import json
import re
import zipfile
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from ignite_lm.config.schema import Config
from ignite_lm.data.files import json_records, tables, text_encoding
from ignite_lm.data.files.tables import normal
from ignite_lm.data.files.writing import unguarded
from ignite_lm.errors import InputError, first_line

JSON = (".json", ".jsonl", ".ndjson")
TABLES = (".csv", ".tsv", ".xlsx", ".parquet", *JSON)
ALIGNED = {".source": ".target", ".src": ".tgt"}
JUDGED_TEXTS = ("queries.jsonl", "corpus.jsonl")


class Reading(NamedTuple):
    """The settings that decide how a file is read."""

    encoding: str | None = None
    no_header: bool = False
    sheet: str | None = None

    @classmethod
    def of(cls, config: Config) -> "Reading":
        return cls(config.encoding, config.no_header, config.sheet)


@dataclass(frozen=True)
class Record:
    path: Path
    line: int
    fields: dict[str, Any]
    from_header: bool = False  # the names are a table's first row, which might have been data
    all_text: bool = False  # its format has no lists or numbers, so a cell may spell one

    @property
    def place(self) -> str:
        return f"{self.path}, line {self.line}"

    @cached_property
    def _by_normal_name(self) -> dict[str, Any]:
        return {normal(name): value for name, value in self.fields.items()}

    def size(self) -> int:
        """The characters of its plain texts."""
        return sum(len(cell) for cell in self.fields.values() if isinstance(cell, str))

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


def _check_workbook(path: Path) -> None:
    """A zip file may be something else, or far larger than it looks."""
    try:
        with text_encoding.open_bytes(path) as file:
            sizes = {entry.filename: entry.file_size for entry in zipfile.ZipFile(file).infolist()}
    except zipfile.BadZipFile as error:
        raise InputError(f"{path} is a damaged zip file: {error}. Copy it again.") from None
    if "word/document.xml" in sizes:
        raise InputError(f"{path} is a Word document. Save it as plain text.")
    if "xl/workbook.xml" not in sizes:
        raise InputError(
            f"{path} is a zip archive, and no Excel workbook. Unpack it, or save it as text or CSV."
        )
    if sum(sizes.values()) > text_encoding.MAX_DOCUMENT:
        raise InputError(f"{path} unpacks to over {text_encoding.MAX_DOCUMENT:,} bytes. Save it as CSV.")


def _format(path: Path, encoding: str | None) -> str:
    """The format by content: names mislead."""
    with text_encoding.open_bytes(path) as file:
        magic = file.read(4)
    if magic == b"\xd0\xcf\x11\xe0":
        raise InputError(f"{path} is in the old Office format. Save it as .xlsx or CSV.")
    if magic == b"%PDF":
        raise InputError(f"{path} is a PDF document. Save it as plain text.")
    if magic == b"PAR1":
        return "parquet"
    if magic == b"PK\x03\x04":
        _check_workbook(path)
        return "xlsx"
    head = "".join(itertools.islice(text_encoding.pieces(path, encoding, 4096), 20))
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
            # Few at a time, since a small file may give each row the same huge text.
            batches = pyarrow.parquet.ParquetFile(file).iter_batches(batch_size=16, use_threads=False)
            for line, row in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
                yield line, {name: None if cell != cell else cell for name, cell in row.items()}  # NaN
    except pyarrow.ArrowException as error:
        raise InputError(f"{path} is damaged Parquet: {first_line(error)}. Copy it again.") from None


def class_names(path: Path, column: str) -> tuple[str, ...]:
    """The names of a column's numbered labels, which the datasets library keeps in a Parquet file."""
    import pyarrow.parquet

    with text_encoding.open_bytes(path) as file:
        metadata = file.read(4) == b"PAR1" and pyarrow.parquet.read_schema(file).metadata
    try:
        feature = json.loads((metadata or {})[b"huggingface"])["info"]["features"][column]
        feature = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
        return tuple(map(str, feature["names"]))
    except (KeyError, ValueError, TypeError, AttributeError):
        return ()


def partner_name(path: Path) -> Path | None:
    """`train.target`, for `train.source`."""
    ending = text_encoding.suffix(path)
    if ending not in ALIGNED:
        return None
    stem, _, compression = path.name.rpartition(ending)
    return path.with_name(stem + ALIGNED[ending] + compression)


def partner(path: Path) -> Path | None:
    if (other := partner_name(path)) and not other.is_file():
        raise InputError(f"{path} needs {other} beside it, with one target on each line.")
    return other


def judged_texts(path: Path) -> list[Path]:
    """For a file in BEIR's qrels/, the files of the queries and of the passages that it names by id."""
    folder = path.absolute().parent
    if folder.name != "qrels":
        return []
    files = [folder.with_name(name) for name in JUDGED_TEXTS]
    if lacking := [file for file in files if not file.is_file()]:
        raise InputError(f"{path} names texts by their ids, and needs {lacking[0]}. Put it there.")
    return files


def with_partners(path: Path) -> list[Path]:
    """All the files that its rows are made from."""
    return [side for side in (path, partner(path), *judged_texts(path)) if side]


def check_download(path: Path) -> None:
    """A failed download leaves a small file of another kind under the data's name."""
    with text_encoding.open_bytes(path) as file:
        head = file.read(512).removeprefix(b"\xef\xbb\xbf").lstrip()
    if re.match(rb"version https://git-lfs\S+\s+oid ", head):
        raise InputError(f"{path} is a Git LFS pointer, not the data. Fetch it with `git lfs pull`.")
    is_a_page = re.match(rb"<!doctype html|<html[\s>]", head, re.I)
    if is_a_page and text_encoding.suffix(path) not in (".html", ".htm"):
        raise InputError(
            f"{path} is an HTML page, as a failed download is. Fetch the raw file, or if the page is the "
            "data, end its name in .html."
        )


def _aligned(path: Path, other: Path, encoding: str | None) -> Iterator[tuple[int, dict[str, Any]]]:
    pairs = itertools.zip_longest(*(text_encoding.lines(side, encoding) for side in (path, other)))
    for line, (source, target) in enumerate(pairs, 1):
        if source is not None and target is not None:
            yield line, {"source": source, "target": target}
        elif (source or target or "").strip():  # blank lines at the end do no harm
            sizes = [sum(1 for _ in text_encoding.lines(side, encoding)) for side in (path, other)]
            raise InputError(
                f"{path} has {sizes[0]:,} lines and {other} has {sizes[1]:,}. They must pair up."
            )


def read_records(
    path: Path, reading: Reading, known: Collection[str] = (), blanks: bool = False, exact: bool = False
) -> Iterator[Record]:
    """`known` holds likely column names, which tell a header from a title above it.

    With `blanks`, a row of empty cells is a record too. With `exact`, a cell keeps its own line ends.
    """
    known, encoding, found = {normal(name) for name in known}, reading.encoding, None
    rows: Iterator[tuple[int, dict[str, Any]]]
    if other := partner(path):
        rows = _aligned(path, other, encoding)
    elif (found := _format(path, encoding)) == "parquet":
        rows = _parquet(path)
    elif found == "json":
        rows = json_records.records(path, encoding)
    else:
        if found == "xlsx":
            cells = tables.sheet_rows(path, reading.sheet, blanks)
        else:
            cells = tables.delimited_rows(path, encoding, known, reading.no_header, blanks, exact)
        rows = tables.numbered(path, cells) if reading.no_header else tables.named(path, cells, known)
    empty = True
    for line, fields in rows:
        empty = False
        if found == "delimited" and "prediction" in fields:
            fields = {name: unguarded(cell) for name, cell in fields.items()}  # `predict` or `audit` wrote it
        all_text = found in ("xlsx", "delimited")
        record = Record(path, line, fields, all_text and not reading.no_header, all_text)
        if record.size() > text_encoding.MAX_RECORD:
            raise text_encoding.too_long(path, line)
        yield record
    if empty:
        raise InputError(f"{path} has no rows. A table needs a header and at least one row under it.")
