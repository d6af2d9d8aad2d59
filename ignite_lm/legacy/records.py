"""What the records of earlier releases leave unsaid."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ignite_lm.config.option import Trait, declared, named
from ignite_lm.store import atomic

UNDECIDED = {"token_rows": (), "label_origin": "the run", "hold_out": "position"}  # or a resume would choose
_FIRST_WORKLOADS = ("wikitext", "electra", "summarize", "seq2seq", "dialogue")


def rules_of(stored: Mapping[str, Any]) -> int:
    return stored.get("rules", 1)


def settings_of(stored: Mapping[str, Any]) -> dict[str, Any]:
    """A classifier's labels stood beside its settings alone."""
    return ({"label_names": names} if (names := stored.get("label_names")) else {}) | stored["settings"]


def took_settings_from_its_model(stored: Mapping[str, Any]) -> bool:
    return "rules" in stored


def is_built_in(stored: Mapping[str, Any]) -> bool:
    """A user's own workload may have the name of a built-in one that came after it."""
    return stored.get("built_in", stored["workload"] in _FIRST_WORKLOADS)


def export_record(best: Path) -> dict[str, Any]:
    """For a best/ that has none, from the run around it."""
    try:
        stored = atomic.read_json(best.resolve().parent / "config.json")
        data = {"fingerprint": stored["data"]["fingerprint"]}
        return {
            "workload": stored["workload"],
            "settings": dict(stored["settings"]),
            "rules": 1,
            "data": data,
        }
    except (OSError, ValueError, KeyError, TypeError):
        return {}


def is_a_path(name: str) -> bool:
    """And so no name on the hub, which has one slash. It stands in for the fingerprints that a run lacks."""
    return name.startswith(("/", ".", "~")) or name.count("/") != 1 or name.endswith("/")


def origin_names(schema: Any) -> list[str]:
    """A user's own option with one of these names was known by its content, as ours are."""
    own = [name for name in ("generator", "chat_template", "adapter", "teacher") if name in declared(schema)]
    return list(dict.fromkeys([*named(schema, Trait.ORIGIN), *own]))
