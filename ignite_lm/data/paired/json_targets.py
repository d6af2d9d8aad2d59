"""Targets that are JSON."""

import decimal
import graphlib
import itertools
import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

_MOST_KEYS, _MOST_PLACES = 256, 64
_ESCAPED = re.compile(r"\\\\|(?:\\u(?!00[0-9])[0-9a-f]{4})+", re.I)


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


def unescaped(text: str) -> str:
    """With an object's letters as themselves. `json.dumps` escapes them, and a model spells escapes badly."""

    def letters(match: re.Match[str]) -> str:
        found = json.loads(f'"{match[0]}"')
        return found if found != "\\" and found.isprintable() else match[0]

    return _ESCAPED.sub(letters, text) if "\\u" in text and is_an_object(text) else text


def parts(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """The value and all that it holds, each with its path, such as `items[].price`."""
    waiting = [(path, value)]
    while waiting:
        path, part = waiting.pop()
        yield path, part
        if isinstance(part, dict):
            waiting += [(f"{path}.{key}" if path else key, item) for key, item in part.items()]
        elif isinstance(part, list):
            waiting += [(f"{path}[]", item) for item in part]


def key_orders(texts: Iterable[str]) -> list[list[str]]:
    """One for each place that has objects, the commonest first."""
    by_path = defaultdict(list)
    for path, part in (each for text in texts for each in parts(parsed(text))):
        if isinstance(part, dict):
            by_path[path].append(part)
    return [_key_order(objects) for objects in sorted(by_path.values(), key=len, reverse=True)[:_MOST_PLACES]]


def _key_order(objects: list[dict[str, Any]]) -> list[str]:
    """The commonest keys, in an order that all the objects keep. If none does, as they first come."""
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
