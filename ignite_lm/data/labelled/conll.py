"""CoNLL and CoNLL-U files: a word on each line, and a blank line after each sentence."""

import itertools
import re
from collections.abc import Collection, Iterator

from ignite_lm.config.schema import TagConfig
from ignite_lm.data.files import names, records, text_encoding
from ignite_lm.data.files.columns import Input
from ignite_lm.data.files.tables import normal
from ignite_lm.data.labelled import tags
from ignite_lm.data.labelled.layout import Labelled, LabelledFile
from ignite_lm.data.rows import NoLabels
from ignite_lm.errors import InputError

# Columns' names, the likeliest first.
WORDS = ("tokens", "words", "sent_tokens", "word", "token", "form", "sentence", "text", "source")
TAGS = ("tags", "ner_tags", "labels", "entities", "upos", "pos_tags", "target")
MORE_TAGS = ("tag", "label", "ner", "ner_tag", "ents", "spans", "pos")
SENTENCE_ID = re.compile(r"(sentence|sent)_?(id|idx|index|no|num|number|#)?|sid")
_CONLLU = ("id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc")
# A word may be `#`, or start with one. A comment has a space after it, and no tab.
_COMMENT = re.compile(r"# [^\t]*=[^\t]*$|# new(doc|par)$|-DOCSTART-")
Block = list[tuple[int, list[str]]]


def _cells(line: str) -> list[str]:
    """Between tabs a word may be a space."""
    if "\t" in line:
        return [cell.strip() or cell for cell in line.rstrip().split("\t")]
    return [cell.strip() for cell in line.rstrip().split(" ") if cell]


def _blocks(given: Input) -> Iterator[Block]:
    for filled, lines in itertools.groupby(enumerate(given.lines(), 1), lambda item: bool(item[1].strip())):
        if filled and (
            kept := [(n, _cells(line.strip("\n"))) for n, line in lines if not _COMMENT.match(line)]
        ):
            yield kept


def _head(given: Input) -> list[list[str]]:
    lines = itertools.islice(given.lines(), 500)
    return [_cells(line.strip("\n")) for line in lines if line.strip() and not _COMMENT.match(line)]


def _header(cells: list[str]) -> tuple[int, int] | None:
    """Where the word and the tag are, if this line names the columns."""
    top = list(map(normal, cells))
    if top[0] in ("word", "token") and top[-1] in ("tag", "label", "ner", "pos"):
        return 0, len(top) - 1
    found = [
        next((top.index(name) for name in own if name in top), None) for own in (WORDS, TAGS + MORE_TAGS)
    ]
    return None if found[0] is None or found[1] is None else (found[0], found[1])


def is_conll(given: Input) -> bool:
    ending = text_encoding.suffix(given.path)
    if given.rows is not None or ending in (".csv", ".xlsx", ".parquet", *records.JSON):
        return False
    if ending in names.CONLL:
        return True
    first, *rest = _head(given) or [[""]]
    if first[0].startswith("{"):
        return False
    if not (header := _header(first)):
        return True
    has_sentences = any(
        re.search(r"\S \S|^\[.+\]$", "".join(cells[header[0] : header[0] + 1])) for cells in rest
    )
    return not (has_sentences or any(SENTENCE_ID.fullmatch(normal(name)) for name in first))


def looks_like_conll(given: Input, known_tags: Collection[str]) -> bool:
    """For a file that may as well have a text on each line."""
    if text_encoding.suffix(given.path) in names.CONLL:
        return True
    head = _head(given)
    if (
        len(head) < 2
        or not is_conll(given)
        or (given.is_table and _header([*head[0], "tag"]) and not _header(head[0]))
    ):
        return False
    tagged = [not set(cells[1:]).isdisjoint(known_tags) for cells in head]
    has_breaks = any(not line.strip() for line in itertools.islice(given.lines(), len(head)))
    is_one_column = all(len(cells) == 1 for cells in head) and has_breaks
    return is_one_column or (len({len(cells) for cells in head[1:]}) == 1 and 2 * sum(tagged) > len(head))


def _column(spec: str, option: str, headings: list[str]) -> int:
    if normal(spec) in headings:
        return headings.index(normal(spec))
    if not (spec.isdecimal() and 1 <= int(spec) <= len(headings)):
        named = f", or one of {', '.join(headings)}" * (not headings[0].isdecimal())
        raise InputError(
            f"{option} {spec} is no column of this CoNLL file. "
            f"Give a number from 1 to {len(headings)}{named}."
        )
    return int(spec) - 1


def _after_numbers(given: Input, head: list[Block], width: int) -> int:
    """The column of the tags, where the words come second."""
    columns = {
        at: {cells[at] for block in head for _, cells in block if at < len(cells)} for at in range(2, width)
    }
    likely = [at for at, values in columns.items() if tags.mark_entities(values)] or list(columns)
    if len(likely) > 1:
        raise InputError(
            f"{given.path}: column {' or '.join(str(at + 1) for at in likely)} may hold the tags. "
            "Give its number with --target."
        )
    return likely[0] if likely else 1


def _are_numbered(head: list[Block]) -> bool:
    numbers = [[cells[0] for _, cells in block] for block in head]
    counting = (own in ([str(at + first) for at in range(len(own))] for first in (0, 1)) for own in numbers)
    return all(counting) and max(map(len, numbers)) > 1


def _headings(head: list[Block], header: list[str]) -> list[str]:
    first = head[0][0][1]
    if any(len(cells) == 10 and cells[0] == "1" for _, cells in head[0]):
        return list(_CONLLU)
    has_tags = any(len(cells) > 1 for block in head for _, cells in block)
    width = max(len(first), 1 + has_tags)
    return list(map(normal, header)) if len(header) == width else [str(at + 1) for at in range(width)]


def _numbered_only(block: Block) -> Block:
    """Without comments, and CoNLL-U's ranges such as 3-4 and empty nodes such as 5.1."""
    return [line for line in block if not re.match(r"#|\d+[-.]\d+$", line[1][0])]


def read(given: Input, config: TagConfig, labelled: bool) -> LabelledFile:
    path, blocks = given.path, _blocks(given)
    if not (head := list(itertools.islice(blocks, 200))):
        raise InputError(f"{path} has no sentences. Give a word and its tag on each line.")
    top = head[0][0][1]
    if header := _header(top):
        head = list(filter(None, [head[0][1:], *head[1:]])) or head
    counted = list(filter(None, map(_numbered_only, head)))
    numbered = (
        not header and bool(counted) and len(counted[0][0][1]) > 1 + labelled and _are_numbered(counted)
    )
    headings = _headings(counted if numbered else head, top if header else [])
    width, is_conllu = len(headings), headings == list(_CONLLU)
    word, tag = (1, 3) if is_conllu else header or (int(numbered), width - 1)
    # A run's own --source may be a table's column.
    if source := given.source or (config.source if labelled or config.source in headings else None):
        word = _column(source, "--source", headings)
    if labelled and width == 1:
        raise NoLabels(f"{path} has words and no tags. Give a word and its tag on each line.")
    if labelled and config.target:
        tag = _column(config.target, "--target", headings)
    elif labelled and numbered and not is_conllu:
        tag = _after_numbers(given, counted, width)

    def sentence(block: Block) -> Labelled:
        for number, cells in block:
            if len(cells) != width or not (cells[word] and (cells[tag].strip() or not labelled)):
                raise InputError(
                    f"{path}, line {number}: {len(list(filter(None, cells)))} columns, where the file has "
                    f"{width}. Each line needs a word and its tag, and a blank line ends a sentence."
                )
        words, own = ([cells[at] for _, cells in block] for at in (word, tag))
        fields = {"source": " ".join(words), "tokens": words} | ({"tags": own} if tag != word else {})
        return Labelled(tuple(words), tuple(own) if labelled else None, "", block[0][0], fields)

    every = itertools.chain(head, blocks)
    rows = map(sentence, filter(None, map(_numbered_only, every)) if numbered or is_conllu else every)
    unused = [name for at, name in enumerate(headings) if at not in (word, tag)]
    return LabelledFile([headings[word]], headings[tag] if labelled else None, rows, lambda: unused)
