"""Tables with one word a row."""

import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

from ignite_lm.data.files.columns import ID_NAME, Table
from ignite_lm.data.files.fields import Field, as_list
from ignite_lm.data.files.records import Record
from ignite_lm.data.files.tables import normal
from ignite_lm.data.labelled.conll import SENTENCE_ID
from ignite_lm.data.labelled.layout import Labelled


class Ends(NamedTuple):
    """What says where a sentence ends."""

    columns: list[str]
    starts: Callable[[list[Record], Record], bool]  # whether a row starts another, after this sentence's rows


def has_single_words(table: Table, fields: list[Field]) -> bool:
    """`fields` are the words and perhaps the tags. A word or a type may now and then have a space."""
    if len(table.head) == 1:  # one row shows nothing, so the column's name decides
        return normal(fields[0].spec) in ("word", "token", "form")
    several = [
        [
            isinstance(cell := as_list(field.value(row)), list) or len(str(cell).split()) > 1
            for row in table.head
        ]
        for field in fields
    ]
    return all(2 * sum(own) < len(own) for own in several)


def _follows_a_gap(sentence: list[Record], row: Record) -> bool:
    return row.line > sentence[-1].line + 1 or not any(sentence[-1].fields.values())


def _by_column(table: Table, name: str) -> Ends | None:
    """Some files name a sentence on its first row alone."""
    ends = Ends([name], lambda sentence, row: row.get(name) not in (None, "", sentence[0].get(name)))
    staying = sum(not ends.starts([before], row) for before, row in itertools.pairwise(table.head))
    return ends if 4 * staying >= len(table.head) or len(table.head) == 1 else None


def find_ends(table: Table, taken: list[str]) -> Ends | None:
    others = [name for name in table.names if name not in map(table.find, taken)]
    gaps = [_follows_a_gap([before], row) for before, row in itertools.pairwise(table.head)]
    candidates = [
        *(_by_column(table, name) for name in others if SENTENCE_ID.fullmatch(normal(name))),
        Ends([], _follows_a_gap) if any(gaps) and not all(gaps) else None,
        *(_by_column(table, name) for name in others if ID_NAME.fullmatch(normal(name))),
    ]
    return next(filter(None, candidates), None)


def sentences(table: Table, source: Field, target: Field | None, ends: Ends) -> Iterator[Labelled]:
    def joined(rows: list[Record]) -> Labelled:
        fields = {name: [row.fields.get(name) for row in rows] for name in table.names}
        words, tags = (
            tuple(own.text(row).strip() for row in rows) if own else () for own in (source, target)
        )
        return Labelled(words if any(words) else (), tags if any(tags) else None, "", rows[0].line, fields)

    sentence: list[Record] = []
    for record in table:
        if sentence and ends.starts(sentence, record):
            yield joined(sentence)
            sentence = []
        sentence.append(record)
    yield joined(sentence)
