"""Text for pretraining, read in short passages so that memory does not grow with the file."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ignite_lm import console
from ignite_lm.config.schema import PretrainingConfig
from ignite_lm.data.files import records, text_encoding
from ignite_lm.data.files.tables import normal
from ignite_lm.errors import InputError

PASSAGE = 2000  # characters; a passage goes on to the end of its last line
_LONGEST = 1 << 15  # a longer line is cut, at a space if it has one
_COLUMNS = ("text", "content", "document", "body", "article", "sentence")


class Passage(NamedTuple):
    text: str
    opens_document: bool


def text_column(path: Path, found: list[str], source: str | None) -> records.Field:
    names = {normal(name): name for name in found}
    guess = found[0] if len(found) == 1 else next((names[c] for c in _COLUMNS if c in names), None)
    if not (source or guess):
        raise InputError(f"{path} has the columns {console.some(found, 20)}. Name the text's with --source.")
    field = records.Field(source or guess or "", "--source")
    field.check(path, found)
    return field


def open_table(
    path: Path, source: str | None, encoding: str | None
) -> tuple[records.Field, Iterator[records.Record]]:
    known = records.Field(source, "--source").columns if source else _COLUMNS
    found, rows = records.with_columns(records.read_records(path, encoding, known))
    return text_column(path, found, source), rows


def _table_lines(path: Path, config: PretrainingConfig, blank: str) -> Iterator[tuple[str, bool]]:
    field, rows = open_table(path, config.source, config.encoding)
    skipped, total = [], 0
    for record in rows:
        total += 1
        value = field.value(record)
        if value is None:
            skipped.append((record.line, field.spec))
            continue
        text = record.text(value, field.spec) or blank
        text += "" if text.endswith("\n") else "\n"
        for start in range(0, len(text), _LONGEST):
            yield text[start : start + _LONGEST], start + _LONGEST >= len(text)
    records.report_skipped(path, skipped, total)


def _file_lines(path: Path, encoding: str | None) -> Iterator[tuple[str, bool]]:
    with text_encoding.open_text(path, encoding) as file:
        while piece := file.readline(_LONGEST):
            yield piece, piece.endswith("\n")


def read_passages(path: Path, config: PretrainingConfig, blank: str = "\n") -> Iterator[Passage]:
    """`blank` is the line that an empty row of a table stands for."""
    table = config.source or records.is_table(path, config.encoding)
    pieces = _table_lines(path, config, blank) if table else _file_lines(path, config.encoding)
    text, opens, line_start = "", True, True
    for piece, ends_line in pieces:
        empty = line_start and ends_line and not piece.strip()
        line_start = ends_line
        if not empty or config.documents == "file":
            text += piece
        closes = ends_line and (config.documents == "line" or (empty and config.documents == "blank-line"))
        # Cut after a line with text: tokenizers join a run of blank lines to what follows.
        if closes or (ends_line and len(text) >= (_LONGEST if empty else PASSAGE)):
            if text:
                yield Passage(text, opens)
            text, opens = "", closes
        elif len(text) >= _LONGEST and not ends_line:
            cut = text.rfind(" ", len(text) // 2)
            cut = cut if cut > 0 else len(text)
            yield Passage(text[:cut], opens)
            text, opens = text[cut:], False
    if text:
        yield Passage(text, opens)
