"""Bytes to text: compression, encodings and line ends. Nothing is replaced or guessed."""

import bz2
import codecs
import contextlib
import gzip
import io
import itertools
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any, TypeVar

from ignite_lm.errors import InputError, first_line

T = TypeVar("T")
COMPRESSED = (".gz", ".bz2", ".xz")
MAX_RECORD = 64 << 20  # characters
MAX_DOCUMENT = 1 << 30  # characters of JSON, or bytes of a workbook, which are read whole
_BLOCK = 1 << 20
_OPENERS: dict[bytes, Any] = {b"\x1f\x8b": gzip.open, b"BZh[1-9]1AY": bz2.open, b"\xfd7zXZ": lzma.open}
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}


def suffix(path: Path) -> str:
    """The extension, under any compression."""
    return (path.with_suffix("") if path.suffix.lower() in COMPRESSED else path).suffix.lower()


@contextlib.contextmanager
def open_bytes(path: Path) -> Iterator[IO[bytes]]:
    try:
        with path.open("rb") as raw:
            head = raw.read(8)
            raw.seek(0)
            opener = next((o for magic, o in _OPENERS.items() if re.match(magic, head)), None)
            yield opener(raw) if opener else raw
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise InputError(
            f"Cannot read {path}: {first_line(error)}. Check the file, or copy it again."
        ) from None


def _bad_line(path: Path, encoding: str) -> int:
    with open_bytes(path) as file:
        text = io.TextIOWrapper(file, encoding, errors="replace")
        pieces = iter(lambda: text.readline(_BLOCK), "")
        return 1 + sum(
            piece.endswith("\n") for piece in itertools.takewhile(lambda p: "\ufffd" not in p, pieces)
        )


def pieces(path: Path, encoding: str | None, most: int, exact: bool = False) -> Iterator[str]:
    """The file's lines, a long one in pieces. CRLF and CR become LF unless it is `exact`."""
    with open_bytes(path) as file:
        head = file.read(4)
        file.seek(0)
        encoding = next((name for mark, name in _MARKS.items() if head.startswith(mark)), encoding or "utf-8")
        text = io.TextIOWrapper(file, encoding, newline="" if exact else None)
        try:
            while piece := text.readline(most):
                if "\0" in piece:
                    raise InputError(
                        f"{path} holds a zero byte, so it is binary or damaged. If it is UTF-16 with no "
                        "byte-order mark, add --encoding utf-16-le."
                    )
                yield piece
        except UnicodeError:
            line, name = _bad_line(path, encoding), encoding.removesuffix("-sig").upper()
            raise InputError(
                f"{path}, line {line}: this is not {name} text. Name its encoding with --encoding "
                "(cp1252, cp1251, shift_jis, ...), or save it as UTF-8."
            ) from None


def lines(path: Path, encoding: str | None = None, exact: bool = False) -> Iterator[str]:
    for number, line in enumerate(pieces(path, encoding, MAX_RECORD + 1, exact), 1):
        if len(line) > MAX_RECORD:
            raise too_long(path, number)
        # Files that were joined with `cat` keep their byte-order marks.
        yield line.removeprefix("\ufeff")


def head(items: Iterator[T], count: int, size: Callable[[T], int]) -> list[T]:
    """The first `count`, or fewer if they are large."""
    taken, total = [], 0
    for item in itertools.islice(items, count):
        taken.append(item)
        total += size(item)
        if total > MAX_RECORD and len(taken) > 1:
            break
    return taken


def too_long(path: Path, line: int) -> InputError:
    return InputError(f"{path}, line {line}: a record is over {MAX_RECORD:,} characters long. Split it.")
