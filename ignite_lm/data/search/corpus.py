"""What is searched: a table's rows, a text file's lines, or a folder's documents."""

import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ignite_lm import console
from ignite_lm.data.cache import Cache, digest
from ignite_lm.data.files import names, text_encoding
from ignite_lm.data.files.columns import Input
from ignite_lm.data.files.json_records import typed
from ignite_lm.data.search.layouts import ANSWERS
from ignite_lm.errors import InputError

_DOCUMENTS = (".txt", ".text", ".md", ".markdown", ".rst")
_COLUMNS = (*ANSWERS, "content", "body", "abstract", "response", "a")
_HEADINGS = ("title", "question", "q")  # which are searched with it
# Where a long text is cut, from the best place to the worst.
_BREAKS = [re.compile(own) for own in (r"\n\s*\n", r"(?<=[.!?])\s+|(?<=[。！？])", r"\s+")]


class Passage(NamedTuple):
    text: str
    fields: dict[str, Any]


def _files(folder: Path) -> list[Path]:
    seen = (path for path in sorted(folder.rglob("*")) if not names.is_hidden(path.relative_to(folder)))
    return [path for path in seen if path.is_file()]


def _is_a_document(path: Path) -> bool:
    return text_encoding.suffix(path) in _DOCUMENTS


def _documents(given: Input) -> Iterator[Passage]:
    folder, files = given.path, _files(given.path)
    if not any(map(_is_a_document, files)):
        raise InputError(
            f"--corpus {folder} has no {', '.join(_DOCUMENTS)} file. Name a table, or other documents."
        )
    if others := sorted({path.suffix or path.name for path in files if not _is_a_document(path)}):
        console.remark(f"{folder}: only text documents are searched, and not {console.some(others)} files.")
    for path in filter(_is_a_document, files):
        text = "".join(given._replace(path=path).lines())
        yield Passage(text.strip(), {"file": path.relative_to(folder).as_posix()})


def _rows(given: Input) -> Iterator[Passage]:
    table = given.table([*_COLUMNS, *_HEADINGS])
    specs = (
        [given.source]
        if given.source
        else [*map(table.find, _HEADINGS), table.column(_COLUMNS, "the passages", "--corpus-column")]
    )
    fields = [table.field(spec, "--corpus-column") for spec in dict.fromkeys(specs) if spec]
    for record in table:
        yield Passage(" ".join(field.text(record) for field in fields).strip(), typed(record.fields))


def passages(given: Input) -> Iterator[Passage]:
    """Those that have a text."""
    found: Iterable[Passage]
    try:
        if given.rows is None and given.path.is_dir():
            found = _documents(given)
        elif given.source or given.is_table:
            found = _rows(given)
        else:
            lines = enumerate(map(str.strip, given.lines()), 1)
            found = (Passage(line, {"line": number, "text": line}) for number, line in lines)
        yield from (passage for passage in found if passage.text)
    except InputError as error:  # the plain options describe the file of queries
        raise InputError(re.sub(r"--(encoding|sheet|no-header)\b", r"--corpus-\1", str(error))) from None


def identity(given: Input, cache: Cache) -> str:
    """A hash of all that decides its passages."""
    if given.rows is not None:
        content: Any = given.rows
    elif given.path.is_dir():
        content = [
            (path.relative_to(given.path), cache.content(path))
            for path in filter(_is_a_document, _files(given.path))
        ]
    elif given.path.is_file():
        content = (given.path.suffixes, cache.content(given.path))
    else:
        raise InputError(f"--corpus {given.path} is no file or folder. Check its path.")
    return digest(content, given.reading, given.source)


def parts(text: str, fits: Callable[[str], bool]) -> Iterator[str]:
    """The text, or else the parts of its two halves."""
    if len(text) < 2 or fits(text):
        yield text
        return
    middle, reach = len(text) // 2, len(text) // 4
    each = (
        [found.end() for found in pattern.finditer(text, middle - reach, middle + reach)]
        for pattern in _BREAKS
    )
    cut = min(next(filter(None, each), [middle]), key=lambda place: abs(place - middle))
    for half in filter(None, (text[:cut].strip(), text[cut:].strip())):
        yield from parts(half, fits)
