"""Text for pretraining, read in short passages so that memory does not grow with the file."""

import json
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ignite_lm.config.groups import PretrainingOptions
from ignite_lm.config.schema import Config
from ignite_lm.data.files import records, text_encoding
from ignite_lm.data.files.columns import Account, Table, report_skipped
from ignite_lm.data.files.fields import Field

PASSAGE = 2000  # characters at most, but a passage goes on to the end of its last line
_LONGEST = 1 << 15  # a longer line is cut, at a space if it has one
_COLUMNS = ("text", "content", "document", "body", "article", "sentence")


class Passage(NamedTuple):
    text: str
    opens_document: bool


def _text_column(table: Table, config: Config) -> str:
    answered = json.loads(config.answers or "{}").get("source", "")
    return table.column([*_COLUMNS, answered], "the text", "--source")


def _table_lines(path: Path, config: Config, blank: str, account: Account) -> Iterator[tuple[str, bool]]:
    named = Field(config.source, "--source").columns if config.source else _COLUMNS
    rows = Table(path, records.Reading.of(config), named)
    field = rows.field(config.source or _text_column(rows, config), "--source")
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
    report_skipped(path, skipped, total)
    account.update(columns={"source": field.spec}, unused_columns=rows.unused(field.columns))
    account.update(rows=total - len(skipped), skipped=len(skipped))


def is_table(path: Path, config: Config) -> bool:
    return bool(config.source) or records.is_table(path, config.encoding)


def _is_a_boundary(line: str) -> bool:
    """Some lines end a passage wherever they stand, so that an insertion changes only those around it."""
    return zlib.crc32(line.encode()) % PASSAGE < len(line)


def read_passages(
    path: Path, config: Config, is_wikitext: bool = False, account: Account | None = None
) -> Iterator[Passage]:
    """For a table, `account` is filled in. On the hub WikiText is a table of lines, and not of documents."""
    documents = PretrainingOptions.of(config).documents or "file"
    if is_table(path, config):
        # There its blank lines have lost their text.
        pieces = _table_lines(
            path, config, " \n" if is_wikitext else "\n", {} if account is None else account
        )
        documents = PretrainingOptions.of(config).documents or ("file" if is_wikitext else "line")
    else:
        pieces = ((own, own.endswith("\n")) for own in text_encoding.pieces(path, config.encoding, _LONGEST))
    text, opens, line_start = "", True, True
    by_content = config.hold_out == "content" and documents == "file"
    for piece, ends_line in pieces:
        empty = line_start and ends_line and not piece.strip()
        line_start = ends_line
        if not empty or documents == "file":
            text += piece
        closes = ends_line and (documents == "line" or (empty and documents == "blank-line"))
        # Cut after a line with text: tokenizers join a run of blank lines to what follows.
        is_full = len(text) >= (_LONGEST if empty else PASSAGE)
        if closes or (ends_line and (is_full or (by_content and not empty and _is_a_boundary(piece)))):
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
