"""Targets that are JSON."""

import decimal
import graphlib
import itertools
import json
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

_MOST_KEYS = 256


def _number(text: str) -> tuple[decimal.Decimal]:
    return (decimal.Decimal(text),)  # so that 1 equals 1.0, and not true


def _refuse(constant: str) -> None:
    raise ValueError(constant)


_DECODER = json.JSONDecoder(parse_int=_number, parse_float=_number, parse_constant=_refuse)


def parsed(text: str) -> dict[str, Any] | list[Any] | None:
    """An object or an array, for comparing. None for any other text."""
    try:
        value = _DECODER.decode(text)
    except (ValueError, ArithmeticError, RecursionError):
        return None
    return value if isinstance(value, dict | list) else None


def is_an_object(text: str) -> bool:
    return isinstance(parsed(text), dict)


def parts(value: Any) -> Iterator[tuple[str, Any]]:
    """The value and all that it holds, each with its path, such as `items[].price`."""
    waiting = [("", value)]
    while waiting:
        path, part = waiting.pop()
        yield path, part
        if isinstance(part, dict):
            waiting += [(f"{path}.{key}" if path else key, item) for key, item in part.items()]
        elif isinstance(part, list):
            waiting += [(f"{path}[]", item) for item in part]


def key_order(texts: Iterable[str]) -> list[str]:
    """The commonest keys, in an order that all the objects keep. If none does, as they first come."""
    objects = [part for text in texts for _, part in parts(parsed(text)) if isinstance(part, dict)]
    counts = Counter(key for each in objects for key in each)
    common = dict(counts.most_common(_MOST_KEYS))
    before: dict[str, dict[str, None]] = {key: {} for key in counts if key in common}
    for each in objects:
        for first, second in itertools.pairwise(key for key in each if key in common):
            before[second][first] = None
    try:
        return list(graphlib.TopologicalSorter(before).static_order())
    except graphlib.CycleError:
        return list(before)
