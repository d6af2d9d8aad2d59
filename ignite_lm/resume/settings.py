"""A stored run's settings, and what a command that resumes it may change in them."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any

from ignite_lm import console
from ignite_lm.config.given import typed
from ignite_lm.config.option import Trait, Values, declared, flag, named, undecided, values_of
from ignite_lm.config.schema import Config
from ignite_lm.errors import InputError
from ignite_lm.legacy import records


def _decided(schema: type[Config], stored: Mapping[str, Any]) -> Values:
    """What a run's first start decided, beside its settings."""
    values = {
        name: stored.get(name, records.UNDECIDED.get(name, own)) for name, own in undecided(schema).items()
    }
    found: Values = {name: tuple(v) if isinstance(v, list) else v for name, v in values.items()}
    data, settings = stored["data"], stored["settings"]
    pinned = tuple(
        (settings.get(split) or source["name"], split, path)
        for source in data.get("sources", [data])
        for split, paths in source.get("files", {}).items()
        for path in paths
    )
    return found | {"rules": records.rules_of(stored), "pinned": pinned}


def as_stored(schema: type[Config], stored: Mapping[str, Any], changes: Mapping[str, Any]) -> Config:
    """The settings in a run's config.json. One that was added since has its default."""
    names = declared(schema)
    known = {
        name: value for name, value in (records.settings_of(stored) | dict(changes)).items() if name in names
    }
    return schema(**typed(schema, known), chosen=frozenset(stored["chosen"]), **_decided(schema, stored))


def resumed(config: Config, stored: Mapping[str, Any], same_files: Collection[str]) -> Config:
    """Keep the run's own values where the user is silent, so that retuned presets strand no run.

    `same_files` are settings that name that run's files in another way, or in a new place.
    """
    settings = declared(config)
    length, data = named(config, Trait.LENGTH), named(config, Trait.DATA)
    before = values_of(as_stored(type(config), stored, {}))
    # Data is compared by content and the length in updates, once both are known.
    defining = [name for name, s in settings.items() if not s.rules.free and name not in length + data]
    restated = config.chosen.intersection(defining).difference(same_files)  # a new place alone states nothing
    chosen = config.chosen if restated else config.chosen | set(stored["chosen"])
    stated = config.chosen | set(stored["chosen"]) if restated else set()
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
    if before["handler"] and not config.handler:
        console.notice(f"The run had --handler {console.some(before['handler'])}, and this command has none.")
    if "precision" not in config.chosen and before["precision"] != config.precision:
        console.notice(f"The run had --precision {before['precision']}. Give it again to keep it.")
    return dataclasses.replace(
        config, **{name: before[name] for name in kept}, chosen=chosen, **_decided(type(config), stored)
    )
