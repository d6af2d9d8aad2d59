"""JSON Lines, JSON arrays, and objects one after another. A number stays text, as it was written."""

import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ignite_lm import console
from ignite_lm.data.files import text_encoding
from ignite_lm.errors import InputError

MAX_DEPTH = 100
_PIECE = text_encoding.MAX_RECORD
_WRAPPERS = ("data", "records", "rows")


class Number(str):
    """A number, in the characters that it was written with."""


def typed(value: Any) -> Any:
    """With its numbers as numbers again, for what is written out as JSON."""
    if isinstance(value, dict):
        return {key: typed(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(typed, value))
    return json.loads(value) if isinstance(value, Number) else value


_DECODER = json.JSONDecoder(parse_int=Number, parse_float=Number, parse_constant=lambda name: None)
_SPACE = re.compile(r"[\s\ufeff]*")


def too_deep(value: Any, room: int = MAX_DEPTH) -> bool:
    inner = value.values() if isinstance(value, dict) else value
    return room == 0 or any(too_deep(item, room - 1) for item in inner if isinstance(item, dict | list))


def _malformed(path: Path, line: int, cause: str) -> InputError:
    return InputError(f"{path}, line {line}: malformed JSON ({cause}). Mend or remove that record.")


def _is_annotated(value: Any) -> bool:
    """spaCy's training examples are a text and an object."""
    return isinstance(value, list) and list(map(type, value)) == [str, dict]


def _decode(path: Path, text: str, start: int, line: int) -> tuple[dict[str, Any], int]:
    """The record at `start`, which is on `line`, and where it ends."""
    try:
        value, end = _DECODER.raw_decode(text, start)
        deep = isinstance(value, dict | list) and too_deep(value)
    except json.JSONDecodeError as error:
        inside = text.count("\n", start, min(error.pos, len(text.rstrip())))
        raise _malformed(path, line + inside, error.msg.removesuffix(" at")) from None
    except RecursionError:
        deep = True
    if deep:
        raise InputError(f"{path}, line {line}: a record is nested over {MAX_DEPTH} levels deep. Flatten it.")
    if isinstance(value, list) and all(isinstance(item, dict) and "role" in item for item in value):
        return {"messages": value}, end
    if _is_annotated(value):
        return {"text": value[0]} | value[1], end
    if type(value) is str:
        return {"text": value}, end
    if not isinstance(value, dict):
        raise InputError(
            f'{path}, line {line}: a record must be an object with named fields: {{"text": ...}}.'
        )
    return value, end


def _unwrapped(path: Path, whole: dict[str, Any]) -> list[dict[str, Any]] | None:
    """The rows of a file that is one object: under a key, or by column as pandas writes them."""
    values = list(whole.values())
    if text_encoding.suffix(path) != ".json" and len(whole) > 1:  # a JSON Lines file of one row
        return None
    if isinstance(whole.get("columns"), list) and isinstance(whole.get("data"), list):
        names = whole["columns"]
        if all(isinstance(row, list) and len(row) == len(names) for row in whole["data"]):
            return [dict(zip(map(str, names), row, strict=True)) for row in whole["data"]]
    if len(wrapped := [whole[key] for key in _WRAPPERS if _objects(whole.get(key))]) == 1:
        rows = wrapped[0]
        if beside := [key for key, value in whole.items() if value is not rows]:
            console.remark(f"{path}: its rows are read, and {console.some(beside)} beside them is not.")
        return rows
    if _objects(values) and all(key.isdigit() for key in whole):
        return values
    if (
        _objects(values)
        and all(v.keys() == values[0].keys() for v in values)
        and all(map(str.isdigit, values[0]))
    ):
        return [{name: column[key] for name, column in whole.items()} for key in values[0]]
    is_talk = any(
        _objects(value) and {"role", "from"} & value[0].keys() for value in values if isinstance(value, list)
    )
    if values and not is_talk and all(isinstance(v, list) and len(v) == len(values[0]) for v in values):
        return [dict(zip(whole, cells, strict=True)) for cells in zip(*values, strict=True)]
    return None


def _values(path: Path, text: str, line: int, alone: bool) -> Iterator[tuple[int, dict[str, Any]]]:
    """The records in `text`, which starts on `line`: one array of them, or one after another.

    `alone` says that the file holds nothing else.
    """
    at = 0

    def advance(to: int) -> str:
        nonlocal at, line
        space = _SPACE.match(text, to)
        assert space
        line += text.count("\n", at, space.end())
        at = space.end()
        return text[at : at + 1]

    next_character, first = advance(0), at
    array = next_character == "[" and not _opens_record(text, at)
    if array:
        next_character = advance(at + 1)
    while next_character != ("]" if array else ""):
        record, end = _decode(path, text, at, line)
        # Only a file that is one object can be a wrapper around its rows.
        is_all = alone and not array and at == first and _SPACE.fullmatch(text, end)
        rows = _unwrapped(path, record) if is_all else None
        if rows:
            yield from ((line, row) for row in rows)
        elif end - at > text_encoding.MAX_RECORD:
            raise text_encoding.too_long(path, line)
        else:
            yield line, record
        next_character = advance(end)
        if array and next_character == ",":
            next_character = advance(at + 1)
        elif array and next_character != "]":
            raise _malformed(path, line, "expecting ',' or ']'")
    if array and advance(at + 1):
        raise _malformed(path, line, "text after the array")


def _opens_record(text: str, at: int) -> bool:
    """Whether the array at `at` holds messages or an annotated text, and so is one record."""
    try:
        if re.compile(r'\[\s*"').match(text, at) and _is_annotated(_DECODER.raw_decode(text, at)[0]):
            return True
        first = _DECODER.raw_decode(text, text.index("{", at))[0]
    except (ValueError, RecursionError):
        return False
    return {"role", "content"} <= first.keys()


def _objects(items: Any) -> bool:
    return isinstance(items, list) and bool(items) and all(isinstance(item, dict) for item in items)


def is_json_line(line: str) -> bool:
    try:
        return isinstance(_DECODER.decode(line), dict)
    except (ValueError, RecursionError):
        return False


def _document(path: Path, encoding: str | None) -> str:
    most, sizes = text_encoding.MAX_DOCUMENT, map(len, text_encoding.pieces(path, encoding, _PIECE))
    if any(size > most for size in itertools.accumulate(sizes)):
        raise InputError(f"{path} is over {most:,} characters of JSON. Write it as JSON Lines.")
    return "".join(text_encoding.pieces(path, encoding, _PIECE))


def whole(path: Path, encoding: str | None) -> dict[str, Any]:
    """Of a file that is one object."""
    return _decode(path, _document(path, encoding).lstrip(), 0, 1)[0]


def records(path: Path, encoding: str | None) -> Iterator[tuple[int, dict[str, Any]]]:
    pieces = text_encoding.pieces(path, encoding, _PIECE)

    first, *more = list(itertools.islice(filter(str.strip, pieces), 2)) or [""]
    if more and first.lstrip().startswith("{") and (first.rstrip().endswith("}") or len(first) == _PIECE):
        for number, line in enumerate(text_encoding.lines(path, encoding), 1):
            yield from _values(path, line, number, alone=False)
        return
    yield from _values(path, _document(path, encoding), 1, alone=True)
