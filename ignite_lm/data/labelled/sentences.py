"""Tables of sentences with a tag for each word: lists of words and tags, spans, or one word a row."""

import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

from ignite_lm.config.schema import TagConfig
from ignite_lm.data.files import records
from ignite_lm.data.files.columns import Columns, Input, Table
from ignite_lm.data.files.fields import Field, as_list
from ignite_lm.data.files.records import Record
from ignite_lm.data.files.tables import normal
from ignite_lm.data.labelled import annotation_tools, conll, spans, word_rows, words
from ignite_lm.data.labelled.conll import MORE_TAGS, TAGS, WORDS
from ignite_lm.data.labelled.layout import Labelled, LabelledFile
from ignite_lm.data.labelled.tags import mark_entities
from ignite_lm.data.rows import NoLabels
from ignite_lm.errors import InputError

_SPLIT = ("tokens", "words", "sent_tokens", "word", "token", "form")  # columns that hold no raw text
_NAME_THEM = "Name them with --source and --target."


def _listed(record: Record, field: Field) -> tuple[str, ...]:
    """A list as it is, or a text split at its spaces."""
    if isinstance(value := as_list(field.value(record)), list):
        return tuple(record.text(item, field.spec) for item in value)
    return tuple(field.text(record).split())


def _raw(record: Record, field: Field) -> str:
    """To the character, since offsets count them."""
    text, value = field.text(record), field.value(record)
    return value if isinstance(value, str) else text


def _tags(record: Record, target: Field, count: int) -> tuple[str, ...] | None:
    tags = _listed(record, target)
    if set(tags) <= {"-1", "-100"}:
        return None
    if "-100" in tags:
        raise InputError(f"{record.place}: -100 marks a part of a word. Give whole words, each with its tag.")
    if len(tags) != count:
        raise InputError(f"{record.place}: {count} words and {len(tags)} tags. Give each word one tag.")
    return tags


def _source(given: Input, table: Table, config: TagConfig, labelled: bool, trained_on: Columns) -> Field:
    is_binding = labelled or Field(config.source or "", "--source").is_template
    # spaCy's and Prodigy's `tokens` are objects.
    known = [name for name in (*WORDS, "data") if not any(map(spans.are_spans, table.values(name)[:1]))]
    spec = (
        given.source or (is_binding and config.source) or table.find(*(own[0] for own in trained_on), *known)
    )
    spec = spec or table.column(
        (), "the words", "--source", table.find(config.target or "", *TAGS, *MORE_TAGS)
    )
    # A tagger that learnt from lists of words takes raw text or one word a row too, under their usual names.
    is_another_form = normal(spec) in WORDS and any(normal(own[0]) in _SPLIT for own in trained_on)
    if not (labelled or given.source or is_another_form):
        table.check_runs_columns(trained_on, spec)
    return table.field(spec, "--source", structured=True)


def _likely_target(table: Table) -> str:
    likely = list(filter(None, map(table.find, (*TAGS, *MORE_TAGS))))
    if table.find("prediction") and "entities" in likely:  # as `predict` and `audit` write them
        likely = [
            name for name in (table.find("input_entities"), *likely) if name and name != "entities"
        ] or likely
    with_spans = [
        name for name in likely if any(spans.are_spans(as_list(cell)) for cell in table.values(name))
    ]
    if len(with_spans) > 1:
        raise table.doubt(f"{' and '.join(with_spans)} both hold spans.", "Name one with --target.")
    if not likely:
        raise NoLabels(str(table.doubt("Which hold the words and their tags?", _NAME_THEM)))
    return likely[0]


def _target(table: Table, config: TagConfig) -> Field:
    try:
        return (
            table.field(config.target, "--target")
            if config.target
            else Field(_likely_target(table), "--target")
        )
    except InputError as error:
        raise (NoLabels(str(error)) if config.target else error) from None


class _Kind(NamedTuple):
    has_spans: bool
    is_raw: bool  # a text is split at punctuation too, and spans count its characters


def _kind(table: Table, source: Field, target: Field) -> _Kind:
    """By the first rows that have tags or spans, however far down they are."""
    cells = ((row, as_list(source.value(row)), as_list(target.value(row))) for row in table)
    if not (filled := list(itertools.islice((cell for cell in cells if cell[2]), 500))):
        has_lists = any(as_list(target.value(row)) == [] for row in table.head)
        return _Kind(has_lists, normal(source.spec) not in _SPLIT)
    marked = [(row, text, cell) for row, text, cell in filled if spans.are_spans(cell)]
    texts = [each for each in marked if isinstance(each[1], str)]
    return _Kind(bool(marked), bool(texts) and spans.count_characters(table.path, texts))


def _words(record: Record, source: Field, is_raw: bool) -> Labelled:
    text = "" if isinstance(as_list(source.value(record)), list) else _raw(record, source)
    own = words.split(text) if is_raw and text else _listed(record, source)
    return Labelled(own, None, text, record.line, record.fields)


def _tagged(table: Table, source: Field, target: Field, kind: _Kind, config: TagConfig) -> Iterator[Labelled]:
    tagger = spans.Tagger()
    for record in table:
        row = _words(record, source, kind.is_raw)
        lacks_spans = kind.has_spans and target.value(record) is None
        if not row.texts or lacks_spans or annotation_tools.is_unannotated(record):
            yield row
        elif not kind.has_spans:
            yield row._replace(labels=_tags(record, target, len(row.texts)))
        elif kind.is_raw and row.raw:
            split, found = tagger.of_characters(
                record, spans.parsed(record, as_list(target.value(record))), row.raw
            )
            yield row._replace(texts=split, labels=found)
        else:
            found = tagger.of_words(
                record, spans.parsed(record, as_list(target.value(record))), len(row.texts)
            )
            yield row._replace(labels=found)
    if not config.target and 2 * tagger.empty > tagger.rows:
        raise InputError(
            f"{table.path}: {tagger.empty:,} of {tagger.rows:,} rows have no span. Remove those that nobody "
            f"has annotated. If they all have been, and have no entity, say so with --target {target.spec}."
        )
    tagger.report(table.path)


def _has_a_tag_a_word(table: Table, source: Field, config: TagConfig) -> bool:
    try:
        target = _target(table, config)
        return all(len(_listed(row, source)) == len(_listed(row, target)) for row in table.head)
    except InputError:
        return False


def _untagged(table: Table, source: Field, config: TagConfig) -> LabelledFile:
    used, is_split = source.columns, normal(source.spec) in _SPLIT or _has_a_tag_a_word(table, source, config)
    if (
        normal(source.spec) in _SPLIT
        and word_rows.has_single_words(table, [source])
        and (ends := word_rows.find_ends(table, used))
    ):
        return LabelledFile(
            [source.spec], None, word_rows.sentences(table, source, None, ends), word_rows=True
        )
    is_raw = not is_split and (mark_entities(config.label_names) or not config.label_names)
    return LabelledFile(
        [source.spec], None, (_words(row, source, is_raw) for row in table), lambda: table.unused(used)
    )


def read_sentences(given: Input, config: TagConfig, labelled: bool, trained_on: Columns) -> LabelledFile:
    if conll.is_conll(given) and (labelled or conll.looks_like_conll(given, config.label_names)):
        return conll.read(given, config, labelled)
    specs = [config.source, config.target, given.source, *(own[0] for own in trained_on)]
    opened = functools.partial(
        annotation_tools.open_table, given, [*WORDS, *TAGS, *MORE_TAGS], specs, "labels", config.target
    )
    table = opened()
    source = _source(given, table, config, labelled, trained_on)
    if not labelled:
        return _untagged(table, source, config)
    target = _target(table, config)
    used = [*source.columns, *target.columns]
    names = records.class_names(given.path, table.find(target.spec) or "")
    if not word_rows.has_single_words(table, [source, target]):
        rows = _tagged(table, source, target, _kind(opened(), source, target), config)
    elif ends := word_rows.find_ends(table, used):
        rows, used = word_rows.sentences(table, source, target, ends), used + ends.columns
    else:
        raise table.doubt(
            "Each row has one word, and nothing says where a sentence ends.",
            "Add a sentence_id column, or a blank line after each sentence.",
        )
    return LabelledFile([source.spec], target.spec, rows, lambda: table.unused(used), names)
