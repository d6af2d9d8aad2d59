"""What the user gave, from a file and from options: each value under its main name, checked on its own."""

import difflib
import json
import math
import os
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ignite_lm import console
from ignite_lm.config import json_schema
from ignite_lm.config.option import Setting, Trait, Values, declared, flag, named
from ignite_lm.config.schema import Config
from ignite_lm.errors import InputError, first_line


def overlay(schema: type[Config], base: Mapping[str, Any], top: Mapping[str, Any]) -> Values:
    settings = declared(schema)
    replaced = {
        name
        for key in top
        for each in settings[key].rules.replaces
        for name in ([each] if isinstance(each, str) else named(schema, each))
    }
    return {name: value for name, value in base.items() if name not in replaced} | dict(top)


def _convert(name: str, setting: Setting, value: Any) -> Any:
    value_type, default, rules, _ = setting
    if name == "data" and isinstance(value, list | tuple):  # one source stays a string
        sources = tuple(_convert(name, setting, item) for item in value)
        return sources if len(sources) > 1 else sources[0]
    if name in ("data_weights", "matryoshka_dims", "reward_weights") and isinstance(value, list | tuple):
        value = ",".join(map(str, value))
    if name == "json_schema" and value != "":
        return json_schema.checked(value)
    if Trait.CODE in rules.traits and callable(value):
        value = f"{value.__module__}:{getattr(value, '__qualname__', '<object>')}"
        if not value.replace(":", "").replace(".", "").isidentifier():
            raise InputError(f"{flag(name)} needs a function with a name, at the top of a file or notebook.")
    if value_type is tuple:
        items = value if isinstance(value, list | tuple) else [value]
        return tuple(_convert(name, Setting(str, None, rules), item) for item in items)
    if value_type is str and (isinstance(value, os.PathLike) or type(value) in (int, float)):
        value = str(value)
    if value_type is float and type(value) is int:
        value = float(value)
    if not isinstance(value, value_type) or isinstance(value, bool) != (value_type is bool):
        wanted = {int: "a whole number", float: "a number", bool: "true or false"}.get(value_type, "text")
        raise InputError(f"{flag(name)} must be {wanted}, not {console.excerpt(repr(value), 60)}.")
    if Trait.NAME in rules.traits and default != "" and isinstance(value, str) and not value.strip():
        raise InputError(f"{flag(name)} is empty. Is a shell variable unset? Give it a value, or drop it.")
    if isinstance(value, str) and re.search("[\ud800-\udfff]", value):
        raise InputError(f"{flag(name)} {ascii(value)} is not UTF-8, which the libraries need. Rename it.")
    if rules.choices and value not in rules.choices:
        raise InputError(f"{flag(name)} {value} is unknown. Choose from {', '.join(rules.choices)}.")
    if isinstance(value, int | float):
        if type(value) is int and value >= 1 << 53:
            raise InputError(f"{flag(name)} is too large. Lower it.")
        if not math.isfinite(value):
            raise InputError(f"{flag(name)} must be a finite number, not {value}.")
        if rules.low is not None and value < rules.low:
            bound = "above 0" if 0 < rules.low < 1e-6 else f"at least {rules.low}"
            raise InputError(f"{flag(name)} must be {bound}, not {value}.")
        if rules.high is not None and value > rules.high:
            raise InputError(f"{flag(name)} must be at most {rules.high}, not {value}.")
    return value


def hint(schema: type[Config], key: str) -> str:
    """What to say of a setting that the workload does not have."""
    key, settings = key.lstrip("-").replace("-", "_"), declared(schema)
    for group, reason in schema.lacks_because.items():
        if key in declared(group):
            return reason
    if key == "metric" and not named(schema, Trait.CODE):
        return "It scores generated text. Here, add a score in a --handler, with run.add_metric()."
    names = {other: name for name, own in settings.items() for other in (name, *own.rules.elsewhere)}
    names |= {name: name for name in ("config", "dry_run", "prepare_only")}
    if names.get(key, key) != key:
        return f"Here that is {flag(names[key])}."
    close = difflib.get_close_matches(key, names, n=1, cutoff=0.7)
    return (
        f"Did you mean {flag(names[close[0]])}?"
        if close and close[0] != key
        else "--help lists the settings."
    )


def typed(schema: type[Config], values: Mapping[str, Any]) -> Values:
    """None means not given."""
    settings = declared(schema)
    names = {other: name for name, setting in settings.items() for other in (name, *setting.rules.also)}
    found: Values = {}
    for key, value in values.items():
        name = names.get(key.replace("-", "_"))
        if name is None:
            raise InputError(f"This workload has no setting {key!r}. {hint(schema, key)}")
        if value is not None and not (isinstance(value, list | tuple) and not value):
            value = _convert(name, settings[name], value)
            if Trait.DATA in settings[name].rules.traits and found.get(name, value) != value:
                raise InputError(f"{flag(name)} is given twice, once as {flag(key)}. Drop one.")
            found[name] = value
    return found


def _read_file(schema: type[Config], path: Path) -> Values:
    try:
        text = path.read_text(encoding="utf-8-sig")
        values = json.loads(text) if text.lstrip().startswith("{") else tomllib.loads(text)
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(
            f"Cannot read --config {path}: {first_line(error)}. Give a TOML file or a run's config.json."
        ) from None
    if isinstance(values.get("settings"), dict):
        # A copy of a run's settings starts a new run.
        dropped = {"run_dir", *named(schema, Trait.INFERRED)}.difference(
            {*values.get("chosen", ())} - {"run_dir"}
        )
        return {name: value for name, value in values["settings"].items() if name not in dropped}
    return values


def gather(schema: type[Config], options: Mapping[str, Any]) -> Values:
    """All that the user gave: the --config file, then the options."""
    options = dict(options)
    path = options.pop("config", None)
    if path == "":
        raise InputError("--config is empty. Is a shell variable unset? Give it a value, or drop it.")
    in_file = typed(schema, _read_file(schema, Path(path))) if path else {}
    given = overlay(schema, in_file, typed(schema, options))
    if "preset" in in_file and in_file["preset"] != given["preset"]:
        raise InputError(
            f"{path} was made for --preset {in_file['preset']}, and its settings would take the place of "
            f"{given['preset']}'s. Drop --config or --preset."
        )
    lists = (name for name in named(schema, Trait.LIST) if len(given.get(name, ())) == 1)
    return given | {name: tuple(part.strip() for part in given[name][0].split(",")) for name in lists}
