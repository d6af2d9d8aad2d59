"""Bytes to text: compression, encodings and line ends. Nothing is replaced or guessed in silence."""

import bz2
import codecs
import contextlib
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import IO, Any

from ignite_lm import console
from ignite_lm.errors import InputError, first_line
from ignite_lm.legacy import encodings

COMPRESSED = (".gz", ".bz2", ".xz")
MAX_RECORD = 64 << 20  # characters
_BLOCK = 1 << 20
_OPENERS: dict[bytes, Any] = {b"\x1f\x8b": gzip.open, b"BZh[1-9]1AY": bz2.open, b"\xfd7zXZ": lzma.open}
_BOMS = {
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


def _blocks(path: Path) -> Iterator[bytes]:
    with open_bytes(path) as file:
        while block := file.read(_BLOCK):
            yield block


def _bad_line(path: Path, encoding: str) -> int | None:
    """The first line that is not valid in `encoding`."""
    decoder, line = codecs.getincrementaldecoder(encoding)(), 1
    try:
        for block in _blocks(path):
            text = decoder.decode(block)
            if "\0" in text:
                raise InputError(
                    f"{path} is binary, or damaged: it holds a zero byte near line "
                    f"{line + text[: text.index(chr(0))].count(chr(10))}. Give text, a table or JSON."
                )
            line += text.count("\n")
        decoder.decode(b"", final=True)
    except UnicodeDecodeError as error:
        return line + error.object[: error.start].count(b"\n")
    except UnicodeError:
        return line
    return None


def _declared_encoding(path: Path, head: bytes, given: str | None) -> str | None:
    marked = next((name for bom, name in _BOMS.items() if head.startswith(bom)), given)
    found = marked or encodings.unmarked_utf16(head)
    if not found and re.search(rb"\0|[\x01-\x06\x0e-\x19].{0,40}[\x01-\x06\x0e-\x19]", head, re.S):
        raise InputError(f"{path} is a binary file. Give text, CSV, TSV, JSON, Parquet or .xlsx.")
    return found


def _as_western(path: Path) -> str:
    """The first words of a file that are not ASCII, with those around them."""
    texts = (block.decode("cp1252") for block in _blocks(path))
    found = next(filter(None, (re.search(r".{0,40}[^\0-\x7f].{0,50}", text) for text in texts)))
    return console.excerpt(found[0])


@lru_cache(maxsize=4096)
def _encoding(path: Path, given: str | None, version: tuple[int, int]) -> str:
    with open_bytes(path) as file:
        declared = _declared_encoding(path, file.read(4096), given)
    line = _bad_line(path, declared or "utf-8")
    if line is None:
        return declared or "utf-8"
    if declared is None and encodings.is_plainly_western(_blocks(path)):
        console.remark(
            f"{path} is not UTF-8, and is read as Windows-1252. Line {line} then has: {_as_western(path)}\n"
            "If that is garbled, name the encoding with --encoding, such as cp1250 for Central Europe."
        )
        return "cp1252"
    raise InputError(
        f"{path}, line {line}: this is not {(declared or 'utf-8').removesuffix('-sig').upper()} text. "
        "Name its encoding with --encoding (cp949, cp1251, shift_jis, ...), or save it as UTF-8."
    )


@contextlib.contextmanager
def open_text(path: Path, encoding: str | None = None, exact: bool = False) -> Iterator[IO[str]]:
    """The file's text, with LF for CRLF and CR unless it is `exact`. No other character ends a line."""
    status = path.stat()
    found = _encoding(path, encoding, (status.st_size, status.st_ctime_ns))
    with open_bytes(path) as file:
        yield io.TextIOWrapper(file, encoding=found, newline="" if exact else None)


def lines(path: Path, encoding: str | None = None, exact: bool = False) -> Iterator[str]:
    with open_text(path, encoding, exact) as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_RECORD + 1), ""), 1):
            if len(line) > MAX_RECORD:
                raise too_long(path, number)
            # Files that were joined with `cat` keep their byte-order marks.
            yield line.removeprefix("\ufeff")


def too_long(path: Path, line: int) -> InputError:
    return InputError(f"{path}, line {line}: a record is over {MAX_RECORD:,} characters long. Split it.")
