"""Scores of answers that are right or wrong: as a whole, or for JSON field by field."""

import itertools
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


def _fields(value: Any, path: str = "") -> Fields:
    """Null and empty values are no fields, since most may be null."""
    found = parts(value, path)
    return Counter((at, v) for at, v in found if v not in (None, "") and not isinstance(v, dict | list))


def _shared(said: Any, wanted: Any, path: str) -> Fields:
    if isinstance(said, dict) and isinstance(wanted, dict):
        found = Fields()
        for key in said.keys() & wanted.keys():
            found.update(_shared(said[key], wanted[key], f"{path}.{key}" if path else key))
        return found
    if isinstance(said, list) and isinstance(wanted, list):
        return _shared_by_items(said, wanted, path)
    return _fields(said, path) if said == wanted else Fields()


def _shared_by_items(said: list[Any], wanted: list[Any], path: str) -> Fields:
    """Items count in any order, but each is compared with only one of the other list's."""
    if not any(isinstance(item, dict | list) for item in said + wanted):
        return _fields(said, path) & _fields(wanted, path)
    free, others, found = set(range(len(said))), set(range(len(wanted))), Fields()
    places = itertools.product(range(len(said)), range(len(wanted)))
    pairs = [(_shared(said[one], wanted[other], f"{path}[]"), one, other) for one, other in places]
    for own, one, other in sorted(pairs, key=lambda pair: -pair[0].total()):
        if one in free and other in others:
            found.update(own)
            free.remove(one)
            others.remove(other)
    return found


class Compared(NamedTuple):
    said: Fields
    wanted: Fields
    right: Fields

    @property
    def sizes(self) -> tuple[int, int]:
        """Twice the right fields, and those of both sides."""
        return 2 * self.right.total(), self.said.total() + self.wanted.total()


def compared(prediction: str, references: Sequence[str]) -> Compared:
    """With the reference that is nearest."""
    values = ((parsed(text), text) for text in (prediction, *references))
    said, *wanted = ({"(no JSON)": text or " "} if value is None else value for value, text in values)
    fields = _fields(said)
    each = (Compared(fields, _fields(own), _shared(said, own, "")) for own in wanted)
    return max(each, key=lambda own: f1([own]))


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
    right = Counter(path for row in rows for path, _ in row.right.elements())
    missed = Counter(path for row in rows for path, _ in (row.wanted - row.right).elements())
    wrong = Counter(path for row in rows for path, _ in (row.said - row.right).elements())
    return [
        {"name": path, "f1": 2 * right[path] / (2 * right[path] + mistakes)}
        | {"right": right[path], "missed": missed[path], "wrong": wrong[path]}
        for path, mistakes in (missed + wrong).most_common()
    ]
