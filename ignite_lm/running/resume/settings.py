"""A stored run's settings, and what a command that resumes it may change in them."""

import dataclasses
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from ignite_lm.config.given import typed
from ignite_lm.config.option import Trait, Values, declared, flag, named, undecided, values_of
from ignite_lm.config.schema import Config
from ignite_lm.data.files import hub
from ignite_lm.errors import InputError
from ignite_lm.plugins import NO_HANDLER, function_name


def _decided(schema: type[Config], stored: Mapping[str, Any]) -> Values:
    """What a run's first start decided, beside its settings."""
    values = {name: stored.get(name, own) for name, own in undecided(schema).items()}
    found: Values = {name: tuple(v) if isinstance(v, list) else v for name, v in values.items()}
    data, settings = stored["data"], stored["settings"]
    pinned = tuple(
        (settings.get(split) or source["name"], split, path)
        for source in data.get("sources", [data])
        for split, paths in source.get("files", {}).items()
        for path in paths
        if "migrated" in stored or hub.place_of(Path(path))
    )
    return found | {"pinned": pinned}


def as_stored(schema: type[Config], stored: Mapping[str, Any], changes: Mapping[str, Any]) -> Config:
    """The settings in a run's config.json. One that was added since has its default."""
    names = declared(schema)
    known = {name: value for name, value in (stored["settings"] | dict(changes)).items() if name in names}
    return schema(**typed(schema, known), chosen=frozenset(stored["chosen"]), **_decided(schema, stored))


def resumed(
    config: Config, stored: Mapping[str, Any], same_files: Collection[str], inherited: Collection[str]
) -> Config:
    """Keep the run's own values where the user is silent, so that retuned presets strand no run.

    `same_files` are settings that name that run's files in another way, or in a new place.
    `inherited` are those that may have come with its --model, and so need not be given again.
    """
    settings = declared(config)
    length, data = named(config, Trait.LENGTH), named(config, Trait.DATA)
    before = values_of(as_stored(type(config), stored, {}))
    # Data is compared by content and the length in updates, once both are known.
    defining = [name for name, s in settings.items() if not s.rules.free and name not in length + data]
    added = [name for name in stored.get("may_add", ()) if name in config.chosen and before[name] is None]
    defining = [name for name in defining if name not in added]
    restated = config.chosen.intersection(defining).difference(same_files)  # a new place alone states nothing
    earlier = set(stored["chosen"])
    chosen = config.chosen | (earlier.intersection(inherited) if restated else earlier)
    stated = config.chosen | earlier.difference(inherited) if restated else set()
    differences = [
        f"  {flag(name)}: the run {'leaves it out' if before[name] is None else f'has {before[name]!r}'}, "
        + "this command "
        + (repr(getattr(config, name)) if name in config.chosen else "leaves it out")
        for name in defining
        if name in stated and getattr(config, name) not in (before[name], "auto") and name not in same_files
    ]
    if differences:
        raise InputError(
            f"{config.run_dir} holds a run with other settings:\n"
            + "\n".join(differences)
            + "\nResume with the same settings (or none), or choose another --run-dir."
        )
    kept = [name for name in defining if name not in same_files]
    kept += [n for group in (length, data) if config.chosen.isdisjoint(group) for n in group]
    kept += [name for name in named(config, Trait.STICKY) if name not in config.chosen]
    return dataclasses.replace(
        config, **{name: before[name] for name in kept}, chosen=chosen, **_decided(type(config), stored)
    )


def _short(spec: str) -> str:
    """A handler by any path to its file, and with any arguments."""
    return re.split(r"[/\\]", re.split(r",(?=\w+=)", spec)[0])[-1]


def handlers(config: Config, stored: Mapping[str, Any], is_over: bool) -> tuple[str, ...]:
    """Those of a resume. One of the run's may add to its loss, so it is dropped only on purpose."""
    before, named_now = stored["settings"].get("handler", ()), set(map(_short, config.handler))
    dropped = [spec for spec in before if spec != NO_HANDLER and _short(spec) not in named_now]
    if dropped and not (is_over or NO_HANDLER in config.handler):
        raise InputError(
            f"The run in {config.run_dir} had --handler {' --handler '.join(dropped)}. "
            f"Name it again, or go on without it with --handler {NO_HANDLER}."
        )
    # What a dropped handler saved stays in the checkpoints, so the choice to drop it stays too.
    return tuple(dict.fromkeys([*config.handler, *(spec for spec in before if spec == NO_HANDLER)]))


def without_code(schema: type[Config], stored: Mapping[str, Any]) -> Values:
    """A run's files never name code to run. These changes to its settings leave its functions out."""
    own = {name: stored["settings"].get(name, ()) for name in named(schema, Trait.CODE)}
    return {name: None for name, specs in own.items() if any(":" in spec for spec in specs)}


def functions(config: Config, stored: Mapping[str, Any]) -> Values:
    """Those of a resume. The run's rewards are named again, and so is what picks its best model."""
    found: Values = {}
    for option in named(config, Trait.CODE):
        before, now = tuple(stored["settings"].get(option, ())), getattr(config, option)
        found[option] = now = now or (() if option in without_code(type(config), stored) else before)
        names_before, names_now = (list(map(function_name, own)) for own in (before, now))
        lacks_best = config.best_metric in set(names_before).difference(names_now)
        if lacks_best or (option == "reward" and names_now != names_before):
            given = " ".join(f"{flag(option)} {spec}" for spec in before)
            raise InputError(
                f"The run in {config.run_dir} had {given}. Name it again, or choose another --run-dir."
            )
    return found
