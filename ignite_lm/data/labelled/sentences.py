"""Sentences with a tag for each word: CoNLL and CoNLL-U files, lists of words and tags, and spans."""

import itertools
import re
from collections.abc import Iterator
from pathlib import Path

from ignite_lm import console
from ignite_lm.config.schema import TagConfig
from ignite_lm.data.files import names, records, text_encoding
from ignite_lm.data.files.columns import Account, Table, report_skipped
from ignite_lm.data.files.fields import Field
from ignite_lm.data.files.records import Reading, Record
from ignite_lm.data.labelled.rows import Labelled, as_list
from ignite_lm.errors import InputError

_CONLLU = ("id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc")
_WORDS = ("tokens", "words", "sent_tokens", "sentence", "text", "source")
_TAGS = ("tags", "ner_tags", "labels", "entities", "upos", "pos_tags", "target")
Line = tuple[int, list[str]]


def _blocks(path: Path, encoding: str | None) -> Iterator[list[Line]]:
    lines = ((number, line.strip("\n")) for number, line in enumerate(text_encoding.lines(path, encoding), 1))
    for filled, block in itertools.groupby(lines, lambda item: bool(item[1].strip())):
        # A word may be `#`, or start with one. A comment has a space after it, and no tab.
        kept = [
            (n, text)
            for n, text in block
            if not re.match(r"# [^\t]*=[^\t]*$|# new(doc|par)$|-DOCSTART-", text)
        ]
        if filled and kept:
            yield [
                (
                    n,
                    [
                        cell.strip()
                        for cell in text.rstrip().split("\t" if "\t" in text else " ")
                        if cell or "\t" in text
                    ],
                )
                for n, text in kept
            ]


def is_conll(path: Path, encoding: str | None) -> bool:
    if text_encoding.suffix(path) in names.CONLL:
        return True
    if text_encoding.suffix(path) in (".csv", ".xlsx", ".parquet", *records.JSON):
        return False
    first = next(_blocks(path, encoding), [(0, [""])])[0][1]
    return not first[0].startswith("{") and not (first[0].lower() in _WORDS and first[-1].lower() in _TAGS)


def _column(spec: str, option: str, width: int, is_conllu: bool) -> int:
    if is_conllu and spec.lower() in _CONLLU:
        return _CONLLU.index(spec.lower())
    if not (spec.isdecimal() and 1 <= int(spec) <= width):
        fields = f", or one of {', '.join(_CONLLU)}" if is_conllu else ""
        raise InputError(
            f"{option} {spec} is no column of this CoNLL file. Give a number from 1 to {width}{fields}."
        )
    return int(spec) - 1


def _conll(path: Path, config: TagConfig) -> tuple[list[Labelled], Account]:
    blocks = list(_blocks(path, config.encoding))
    if not blocks:
        raise InputError(f"{path} has no sentences. Give a word and its tag on each line.")
    top = [cell.lower() for cell in blocks[0][0][1]]
    if top[0] in ("word", "token") and top[-1] in ("tag", "label", "ner", "pos"):
        console.notice(f"{path}, line {blocks[0][0][0]} is read as a header.")
        blocks = list(filter(None, [blocks[0][1:], *blocks[1:]])) or blocks
    is_conllu = any(len(cells) == 10 and cells[0] == "1" for _, cells in blocks[0])
    if is_conllu:  # without comments, ranges such as 3-4, and empty nodes such as 5.1
        blocks = [[line for line in block if not re.match(r"#|\d+[-.]\d+$", line[1][0])] for block in blocks]
    width = max(2, len(blocks[0][0][1]))
    source, target = (
        config.source or ("form" if is_conllu else "1"),
        config.target or ("upos" if is_conllu else str(width)),
    )
    word, tag = _column(source, "--source", width, is_conllu), _column(target, "--target", width, is_conllu)
    for number, cells in (line for block in blocks for line in block):
        if len(cells) != width or not (cells[word] and cells[tag]):
            raise InputError(
                f"{path}, line {number}: {len(list(filter(None, cells)))} columns, where the file has "
                f"{width}. Each line needs a word and its tag, and a blank line ends a sentence."
            )
    rows = [
        Labelled(
            tuple(cells[word] for _, cells in block),
            tuple(cells[tag] for _, cells in block),
            f"{path}, line {block[0][0]}",
        )
        for block in blocks
        if block
    ]
    unused = [_CONLLU[at] if is_conllu else str(at + 1) for at in range(width) if at not in (word, tag)]
    return rows, {
        "columns": {"source": source, "target": target},
        "unused_columns": unused,
        "rows": len(rows),
        "skipped": 0,
    }


def listed(record: Record, field: Field) -> tuple[str, ...]:
    """A list as it is, or a text split at its spaces."""
    value = as_list(field.value(record))
    return (
        tuple(record.text(item, field.spec) for item in value)
        if isinstance(value, list)
        else tuple(field.text(record).split())
    )


def _from_spans(record: Record, spans: list[dict], words: int, dropped: list[int]) -> tuple[str, ...]:
    """Spans count words, and end before `end`. Of two that overlap, the longer is kept."""
    tags = ["O"] * words
    try:
        found = [
            (int(span["start"]), int(span["end"]), str(span.get("type") or span["label"])) for span in spans
        ]
    except (KeyError, TypeError, ValueError):
        raise InputError(f"{record.place}: each span needs a type, a start and an end.") from None
    for start, end, name in sorted(dict.fromkeys(found), key=lambda span: span[0] - span[1]):
        if not 0 <= start < end <= words:
            raise InputError(
                f"{record.place}: a span from {start} to {end} is outside its {words} words. Count in words."
            )
        if set(tags[start:end]) == {"O"}:
            tags[start:end] = [f"B-{name}", *[f"I-{name}"] * (end - start - 1)]
        else:
            dropped.append(record.line)
    return tuple(tags)


def open_table(path: Path, config: TagConfig, labelled: bool = True) -> tuple[Table, list[Field]]:
    """The table, with its words and if `labelled` its tags."""
    table, fields = Table(path, Reading.of(config), [*_WORDS, *_TAGS]), []
    for spec, known, option in [(config.source, _WORDS, "--source"), (config.target, _TAGS, "--target")][
        : 1 + labelled
    ]:
        if not (name := spec or table.find(*known)):
            raise table.doubt("Which hold the words and their tags?", "Name them with --source and --target.")
        fields.append(Field(name, option))
        fields[-1].check(path, table.names)
    return table, fields


def read_sentences(path: Path, config: TagConfig) -> tuple[list[Labelled], Account]:
    if is_conll(path, config.encoding):
        return _conll(path, config)
    table, (source, target) = open_table(path, config)
    has_spans = any(
        isinstance(tags, list) and isinstance(tags[0], dict) for tags in table.values(target.spec)
    )
    rows, skipped = [], []
    dropped: list[int] = []
    for record in table:
        if not (words := listed(record, source)):
            skipped.append((record.line, source.spec))
            continue
        tags = (
            _from_spans(record, target.value(record) or [], len(words), dropped)
            if has_spans
            else listed(record, target)
        )
        if len(tags) != len(words):
            raise InputError(
                f"{record.place}: {len(words)} words and {len(tags)} tags. Give each word one tag."
            )
        rows.append(Labelled(words, tags, record.place))
    report_skipped(path, skipped, len(rows) + len(skipped))
    if dropped:
        console.notice(
            f"{path}: {len(dropped):,} spans overlap a longer one and are left out: "
            f"line {console.some(dropped)}."
        )
    account = {
        "columns": {"source": source.spec, "target": target.spec},
        "rows": len(rows),
        "skipped": len(skipped),
    }
    return rows, account | {"unused_columns": table.unused([*source.columns, *target.columns])}
