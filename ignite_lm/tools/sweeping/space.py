"""What --vary asks for: a list of an option's values, or a range of them."""

import itertools
import json
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from ignite_lm.config.given import hint, typed
from ignite_lm.config.option import Values, declared, flag
from ignite_lm.config.schema import Config
from ignite_lm.errors import InputError

_FIXED = {"run_dir": "Drop it", "best_metric": "Scores would not compare", "seed": "Use --seeds"}
_RANGE = re.compile(r"([-+\d.e]*\d)\.\.([-+]?\d[-+\d.e]*)", re.I)


class Varied(NamedTuple):
    values: list[Any]  # of a range, its ends
    is_range: bool


Space = dict[str, Varied]


def _value(text: Any, value_type: type) -> Any:
    """What cannot be converted is left for the option's own check to refuse."""
    if not isinstance(text, str) or value_type not in (int, float, bool):
        return text
    try:
        return (
            {"true": True, "false": False}[text.strip().lower()] if value_type is bool else value_type(text)
        )
    except (ValueError, KeyError):
        return text


def _parse(spec: str, schema: type[Config]) -> tuple[str, Varied]:
    key, _, text = spec.partition("=")
    key, settings = key.lstrip("-").replace("-", "_"), declared(schema)
    if not text:
        raise InputError(f"--vary {spec} has no values. Write it as lr=1e-5..1e-3 or batch-size=16,32.")
    if not (name := next((own for own in settings if key in (own, *settings[own].rules.also)), None)):
        raise InputError(f"--vary {spec}: this workload has no such option. {hint(schema, key)}")
    if name in _FIXED:
        raise InputError(f"{flag(name)} cannot be varied. {_FIXED[name]}.")
    value_type = settings[name].value_type
    ends = _RANGE.fullmatch(text) if value_type in (int, float) else None
    try:
        items = ends.groups() if ends else json.loads(text) if text.startswith("[") else text.split(",")
    except ValueError:
        raise InputError(f'--vary {spec}: a list in brackets must be JSON, as in ["a,b", "c"].') from None
    may_lack = settings[name].default is None and not ends
    items = [None if may_lack and item == "none" else item for item in items]
    values = [typed(schema, {name: _value(item, value_type)}).get(name) for item in items]
    values = [list(value) if isinstance(value, tuple) else value for value in values]
    if ends and not values[0] < values[1]:  # type: ignore[operator]
        raise InputError(f"--vary {spec}: a range goes from its lower end to its higher.")
    if not values or any(values.count(value) > 1 for value in values):
        raise InputError(f"--vary {spec}: list each value once.")
    return name, Varied(values, bool(ends))


def parse(specs: Sequence[str], schema: type[Config], given: Values) -> Space:
    each = [_parse(spec, schema) for spec in specs]
    names = [name for name, _ in each]
    if twice := [name for name in names if names.count(name) > 1 or name in given]:
        raise InputError(f"{flag(twice[0])} is varied, and is given a second time. Drop one.")
    return dict(each)


def grid(space: Space, with_ranges: bool = False) -> list[Values]:
    """Every combination of the lists' values, and perhaps of the ranges' ends."""
    lists = {name: own.values for name, own in space.items() if with_ranges or not own.is_range}
    return [dict(zip(lists, values, strict=True)) for values in itertools.product(*lists.values())]


def shown(settings: Values) -> str:
    return " ".join(f"{flag(name)[2:]}={value}" for name, value in settings.items())
