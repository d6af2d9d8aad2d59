"""Scores of answers that are right or wrong: as a whole, or for JSON field by field."""

import statistics
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from ignite_lm.data.paired.conversation import trimmed
from ignite_lm.data.paired.json_targets import parsed, parts

OF_JSON = ("field_f1", "valid_json")
Fields = Counter[tuple[str, Any]]  # of paths with their values


def matches(prediction: str, references: Sequence[str]) -> bool:
    value = parsed(prediction)
    return any(
        trimmed(text) == prediction or (value is not None and value == parsed(text)) for text in references
    )


def _fields(text: str) -> Fields:
    """A list's items count in any order. Null and empty values are no fields, since most may be null."""
    if (value := parsed(text)) is None:
        return Counter([("(no JSON)", text)])
    found = parts(value)
    return Counter((path, v) for path, v in found if v not in (None, "") and not isinstance(v, dict | list))


class Compared(NamedTuple):
    said: Fields
    wanted: Fields

    @property
    def sizes(self) -> tuple[int, int]:
        """Twice the right fields, and those of both sides."""
        return 2 * (self.said & self.wanted).total(), self.said.total() + self.wanted.total()


def compared(prediction: str, references: Sequence[str]) -> Compared:
    """With the reference that is nearest."""
    said = _fields(prediction)
    return max((Compared(said, _fields(text)) for text in references), key=lambda each: f1([each]))


def f1(rows: Sequence[Compared]) -> float:
    right, every = map(sum, zip(*(row.sizes for row in rows), strict=True))
    return right / every if every else 1.0


def json_scores(predictions: Sequence[str], references: Sequence[Sequence[str]]) -> dict[str, float]:
    return {
        "field_f1": f1(list(map(compared, predictions, references))),
        "valid_json": statistics.fmean(parsed(text) is not None for text in predictions),
    }


def by_field(rows: Sequence[Compared]) -> list[dict[str, Any]]:
    """Those with the most mistakes first."""
    right = Counter(path for row in rows for path, _ in (row.said & row.wanted).elements())
    missed = Counter(path for row in rows for path, _ in (row.wanted - row.said).elements())
    wrong = Counter(path for row in rows for path, _ in (row.said - row.wanted).elements())
    return [
        {"name": path, "f1": 2 * right[path] / (2 * right[path] + mistakes)}
        | {"right": right[path], "missed": missed[path], "wrong": wrong[path]}
        for path, mistakes in (missed + wrong).most_common()
    ]
