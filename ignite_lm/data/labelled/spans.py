"""Entities that are given by where they start and end, in words or in characters."""

import bisect
import itertools
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from ignite_lm import console
from ignite_lm.data.files.records import Record
from ignite_lm.data.labelled import words
from ignite_lm.errors import InputError

_KEYS = (
    ("start_offset", "start", "begin", "start_char"),
    ("end_offset", "end", "end_char"),
    ("type", "label", "labels", "entity", "entity_group", "tag"),
    ("text",),
)


class Span(NamedTuple):
    start: int
    end: int  # the first word or character after it
    type: str
    text: str | None = None


def are_spans(cell: Any) -> bool:
    return isinstance(cell, list) and bool(cell) and isinstance(cell[0], dict | list | tuple)


def parsed(record: Record, cell: Any) -> list[Span]:
    """Each is an object, or a list of start, end and type."""
    found = []
    try:
        for span in cell or ():
            if isinstance(span, dict):
                if span.get("answer") == "reject":  # by Prodigy's annotator
                    continue
                span = [
                    next((span[key] for key in keys if span.get(key) not in (None, "")), None)
                    for keys in _KEYS
                ]
            (name,) = span[2] if isinstance(span[2], list) else [span[2]]
            if name is None or isinstance(span, str):
                raise ValueError
            found.append(
                Span(int(span[0]), int(span[1]), str(name).strip(), span[3] if len(span) == 4 else None)
            )
    except (IndexError, TypeError, ValueError):
        raise InputError(f"{record.place}: each span needs one type, a start and an end.") from None
    return found


def count_characters(path: Path, rows: Iterable[tuple[Record, str, Any]]) -> bool:
    """Whether these spans count characters. Only objects with `start` and `end` may count words."""
    at_edges = True
    for record, text, cell in rows:
        if not (isinstance(cell[0], dict) and cell[0].keys() >= {"start", "end"}):
            return True
        split, (starts, ends) = text.split(), zip(*list(words.places(text)) or [(0, 0)], strict=True)
        for start, end, _, own in parsed(record, cell):
            if end > len(split) or (own == text[start:end] and own != " ".join(split[start:end])):
                return True
            at_edges &= start in starts and end in ends and own in (None, text[start:end])
    if at_edges:
        console.remark(
            f"{path}: the spans fit both characters and words, and are read as characters. "
            "For words, give the text as a list."
        )
    return at_edges


class Tagger:
    """Turns a file's spans into tags, and says at the end what could not be kept."""

    def __init__(self) -> None:
        self._overlapping: list[int] = []
        self._inside: list[str] = []
        self.rows = self.empty = 0

    def of_words(self, record: Record, spans: list[Span], count: int) -> tuple[str, ...]:
        """Of two that overlap, the longer is kept."""
        tags = ["O"] * count
        self.rows, self.empty = self.rows + 1, self.empty + (not spans)
        for start, end, name in sorted(
            dict.fromkeys(span[:3] for span in spans), key=lambda own: own[0] - own[1]
        ):
            if not 0 <= start < end <= count:
                raise InputError(
                    f"{record.place}: a span from {start} to {end} is outside its {count} words. "
                    "Count in words, or name the column with the raw text in --source."
                )
            if set(tags[start:end]) == {"O"}:
                tags[start:end] = [f"B-{name}", *[f"I-{name}"] * (end - start - 1)]
            else:
                self._overlapping.append(record.line)
        return tuple(tags)

    def of_characters(
        self, record: Record, spans: list[Span], text: str
    ) -> tuple[tuple[str, ...], tuple[str, ...]]:
        """The words and their tags."""
        spans = _checked(record, spans, text)
        places = list(words.places(text, {at for span in spans for at in span[:2]}))
        starts, ends = [start for start, _ in places], [end for _, end in places]
        cuts = {*starts} - {start for start, _ in words.places(text)}
        self._inside += [f"{text[s.start : s.end]!r} on line {record.line}" for s in spans if cuts & {*s[:2]}]
        in_words = [
            Span(bisect.bisect_left(starts, s.start), bisect.bisect_right(ends, s.end), s.type) for s in spans
        ]
        return tuple(text[start:end] for start, end in places), self.of_words(record, in_words, len(places))

    def report(self, path: Path) -> None:
        if self._overlapping:
            console.remark(
                f"{path}: {len(self._overlapping):,} spans overlap a longer one and are left out: "
                f"line {console.some(self._overlapping)}."
            )
        if self._inside:
            console.remark(
                f"{path}: {len(self._inside):,} spans start or end inside a word, which is split there: "
                f"{console.some(self._inside, 3)}. "
                "A span ends before its `end`, and `predict` finds whole words."
            )


def _misplaced(spans: list[Span], text: str) -> list[Span]:
    """Those that are outside the text, or are not where their own text is."""
    return [
        span
        for span in spans
        if not (0 <= span.start < span.end <= len(text) and (there := text[span.start : span.end].split()))
        or (isinstance(span.text, str) and there != span.text.split())
    ]


def _checked(record: Record, spans: list[Span], text: str) -> list[Span]:
    """Tools in a browser count an emoji as two and CRLF as one, which spans that have their text can show."""
    if not (wrong := _misplaced(spans, text)):
        return spans
    for emoji, carriage_return in ((2, 1), (2, 0), (1, 0)) if all(span.text for span in spans) else ():
        widths = (emoji if letter > "\uffff" else carriage_return if letter == "\r" else 1 for letter in text)
        counted = list(itertools.accumulate(widths, initial=0))
        moved = [
            s._replace(start=bisect.bisect_left(counted, s.start), end=bisect.bisect_left(counted, s.end))
            for s in spans
        ]
        if not _misplaced(moved, text):
            return moved
    start, end, _, own = wrong[0]
    raise InputError(
        f"{record.place}: {f'the span {own!r} is not' if own else 'a span cannot be'} from {start} to {end}. "
        f"The text has {len(text):,} characters, and {text[max(0, start) : end]!r} there. Mend the offsets."
    )
