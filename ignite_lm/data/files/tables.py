"""CSV, TSV and Excel sheets. Cells stay text."""

import csv
import datetime
import functools
import io
import itertools
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

from ignite_lm import console
from ignite_lm.data.files import text_encoding
from ignite_lm.errors import InputError, first_line

Row = tuple[int, list[str]]  # the line it starts on, and its cells
_SNIFFED = 200  # lines
_NOTES = re.compile(r"read_?me|notes?|about|info|instructions?|licen[cs]e|cover")
_QUOTED = re.compile(r'"(?:[^"]|"")*+"')


@functools.lru_cache(maxsize=4096)
def normal(name: str) -> str:
    """A column's name without its case and spacing."""
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


def _filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _parse(lines: Iterable[str], blanks: bool = False, **dialect: Any) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), text_encoding.MAX_RECORD))
    reader, start = csv.reader(lines, **dialect), 1
    try:
        for cells in reader:
            if blanks or _filled(cells):
                yield start, cells
            start = reader.line_num + 1
    except csv.Error as error:
        raise csv.Error(start, str(error)) from None


def _header_at(rows: list[Row], known: Collection[str]) -> int:
    """Which of the first rows is the header. A title may stand above it."""
    first = rows[0][1]
    if 1 < len(first) == _filled(first) + 1 and not first[0] and all(row[1][0].isdigit() for row in rows[1:]):
        return 0  # pandas leaves its index unnamed
    width = Counter(_filled(cells) for _, cells in rows).most_common(1)[0][0]
    hits = [sum(name in known for name in set(map(normal, cells))) for _, cells in rows[:10]]
    if max(hits) >= min(2, width):
        return hits.index(max(hits))
    return next(at for at, (_, cells) in enumerate(rows) if _filled(cells) >= min(width, max(2, width - 1)))


def _delimiter(path: Path, head: list[str], known: Collection[str]) -> str:
    def fit(delimiter: str) -> tuple[int, bool, float]:
        rows = list(_parse(head, delimiter=delimiter))
        if not rows:
            return 0, False, 0
        at = _header_at(rows, known)
        header = rows[at][1]
        alike = sum(len(cells) == len(header) for _, cells in rows[at:]) / len(rows)
        return sum(normal(cell) in known for cell in header), len(header) > 1, alike

    return max("\t,;|" if text_encoding.suffix(path) != ".csv" else ",;\t|", key=fit)


def _has_raw_quotes(path: Path, encoding: str | None, skip: int) -> bool:
    """Whether a TSV's quotes are plain text. Excel quotes cells; most programs that write TSV do not."""

    def lines() -> Iterator[str]:
        return itertools.islice(text_encoding.lines(path, encoding), skip, None)

    widths, stray = [], False
    for line in lines():
        cells = line.rstrip("\n").split("\t")
        widths.append(len(cells) if line.strip() else 0)
        stray = stray or any('"' in cell and not _QUOTED.fullmatch(cell) for cell in cells)
    is_header_quoted = all(map(_QUOTED.fullmatch, next(lines()).rstrip("\n").split("\t")))
    if not stray or (len(set(widths) - {0}) == 1 and not is_header_quoted):
        return stray
    try:
        for start, cells in _parse(lines(), delimiter="\t", strict=True):
            # Whole rows may stand between two stray quotes.
            joined = widths[start - 1 : start + sum(cell.count("\n") for cell in cells)]
            if len(joined) > 2 and set(joined) == {widths[0]} and not is_header_quoted:
                return True
    except csv.Error:
        return True
    return False


def _without_padding(rows: Iterator[Row], width: int) -> Iterator[Row]:
    """An empty line is a row only in a table of one column, and not at its end."""
    waiting: list[Row] = []
    for row in rows:
        if row[1]:
            yield from (*waiting, row)
            waiting = []
        elif width == 1:
            waiting.append(row)


def delimited_rows(
    path: Path, encoding: str | None, known: Collection[str], no_header: bool, blanks: bool, exact: bool
) -> Iterator[Row]:
    head = text_encoding.head(text_encoding.lines(path, encoding), _SNIFFED, len)
    stated = re.fullmatch(r'"?sep=(.)"?[,;\t]*\n?', head[0]) if head else None
    skip = 1 if stated else 0
    try:
        delimiter = stated[1] if stated else _delimiter(path, head, known)
        dialect: dict[str, Any] = {"delimiter": delimiter, "strict": True}
        if first := list(_parse(head[skip:], delimiter=delimiter)):
            line, header = first[0 if no_header else _header_at(first, known)]
            dialect["skipinitialspace"] = len(header) > 1 and header[-1].startswith(" ")
            if delimiter == "\t" and _has_raw_quotes(path, encoding, skip + line - 1):
                dialect["quoting"] = csv.QUOTE_NONE
        rows = itertools.islice(
            _parse(text_encoding.lines(path, encoding, exact), blanks, **dialect), skip, None
        )
        yield from _without_padding(rows, len(header) if first else 1)
    except csv.Error as error:
        line, cause = error.args
        if "field limit" in cause:
            raise text_encoding.too_long(path, line) from None
        raise InputError(
            f'{path}, line {line}: a quote is not closed, or text follows it. Write a quote in a cell as "".'
        ) from None


def _cell_text(cell: Any) -> str:
    value = cell.value
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        value = value.date()
    if isinstance(value, int) and re.fullmatch("0+", cell.number_format or ""):
        return str(value).zfill(len(cell.number_format))
    return "" if value is None else re.sub(r"(?:_x000D_|\r)\n?", "\n", str(value))


def sheet_rows(path: Path, wanted: str | None, blanks: bool) -> Iterator[Row]:
    import openpyxl

    with text_encoding.open_bytes(path) as file:
        content = io.BytesIO(file.read())
    try:
        book = openpyxl.load_workbook(content, read_only=True, data_only=True)
        sheets = {}
        for sheet in book.worksheets:
            sheet.reset_dimensions()  # some writers state them wrongly
            rows = enumerate(([_cell_text(cell) for cell in row] for row in sheet.iter_rows()), 1)
            if (filled := [row for row in rows if _filled(row[1])]) and sheet.sheet_state == "visible":
                sheets[sheet.title] = filled
    except Exception as error:  # openpyxl has no error class of its own
        raise InputError(
            f"{path} is not an Excel workbook: {first_line(error)}. Unpack or export it."
        ) from None
    # A sheet of notes has one column, or a telling name.
    filled_tables = [n for n, rows in sheets.items() if sum(_filled(cells) > 1 for _, cells in rows) > 1]
    tables = [name for name in filled_tables or sheets if not _NOTES.fullmatch(normal(name))] or list(sheets)
    if (wanted and wanted not in sheets) or (not wanted and len(tables) > 1):
        raise InputError(
            f"{path} has several sheets with data ({', '.join(sheets)}). Name one with --sheet."
            if len(sheets) > 1
            else f"{path} has no sheet {wanted!r} with data. Drop --sheet."
        )
    for chosen in [wanted] if wanted else tables:
        if not wanted and len(sheets) > 1:
            others = console.some(name for name in sheets if name != chosen)
            console.remark(f"{path}: reading the sheet {chosen}, and not {others}. --sheet names another.")
        cells = dict(sheets[chosen])
        yield from ((n, cells.get(n, [])) for n in (range(min(cells), max(cells) + 1) if blanks else cells))


def numbered(path: Path, rows: Iterator[Row]) -> Iterator[tuple[int, dict[str, str]]]:
    """The rows of a table that has no header. In a TSV, where cells hold no tabs, some may be longer."""
    width, longer = 0, []
    for line, cells in rows:
        width = width or len(cells)
        if is_longer := _filled(cells[width:]):
            if text_encoding.suffix(path) != ".tsv":
                raise InputError(
                    f"{path}, line {line}: {len(cells)} cells, where the first row has {width}. "
                    "Put quotes around a cell that holds the separator."
                )
            longer.append(line)
        yield (
            line,
            {f"column{n}": cell for n, cell in enumerate(cells if is_longer else cells[:width] or [""], 1)},
        )
    if longer:
        console.remark(
            f"{path}: line {console.some(longer)} has more cells than the first row's {width}. "
            f"They are read as column{width + 1} and on."
        )


def named(path: Path, rows: Iterator[Row], known: Collection[str]) -> Iterator[tuple[int, dict[str, str]]]:
    """The rows under the header, by column name. `known` holds names that a header may well have."""
    start = text_encoding.head(rows, _SNIFFED, lambda row: sum(map(len, row[1])))
    if not (head := [row for row in start if _filled(row[1])]):
        return
    at = _header_at(head, known)
    names = [cell.strip() for cell in head[at][1]]
    if sum(_filled(cells) >= max(2, _filled(names)) for _, cells in head[:at]) > 1:
        raise InputError(
            f"{path}: is the header on line {head[0][0]} or on line {head[at][0]}? "
            "Name the columns with --source and --target, or remove the lines above the header."
        )
    if at:
        console.remark(f"{path}: the header is taken to be line {head[at][0]}, and what is above it a title.")
    if twice := [name for name, count in Counter(map(normal, filter(None, names))).items() if count > 1]:
        raise InputError(f"{path}, line {head[at][0]}: two columns are named {twice[0]!r}. Rename one.")
    width = max(index for index, name in enumerate(names) if name) + 1
    for column in (column for column in range(width) if not names[column]):
        # pandas writes its index so. Anything else there would be lost.
        if any(
            not re.fullmatch(r"\s*\d*\s*", "".join(cells[column : column + 1])) for _, cells in head[at + 1 :]
        ):
            console.remark(
                f"{path}: column {column + 1} has no name, and is not read. Give it one to use it."
            )
    for line, cells in itertools.chain(start[start.index(head[at]) + 1 :], rows):
        if _filled(cells[width:]):
            raise InputError(
                f"{path}, line {line}: {len(cells)} cells under a header of {width} ({', '.join(names)}). "
                "Put quotes around a cell that holds the separator."
            )
        if width == 1 or [cell.strip() for cell in cells] != names:  # joined files repeat their header
            yield line, {name: cell for name, cell in zip(names, cells or [""], strict=False) if name}
