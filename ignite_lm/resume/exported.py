"""What an export records of its run: the format of its inputs, and the data that it was trained on."""

from pathlib import Path
from typing import Any

from ignite_lm.config.option import Trait, Values, named, values_of
from ignite_lm.legacy import records
from ignite_lm.store import atomic, exports
from ignite_lm.workloads.base import Workload


def write(folder: Path, workload: Workload, data: dict[str, Any]) -> None:
    """`data` is from the run's config.json."""
    record = {
        "workload": workload.name if workload.is_built_in() else f"own {workload.name}",
        "settings": values_of(workload.config, Trait.FORMAT | Trait.SPLITTING),
        "rules": workload.config.rules,
        "remembered": workload.config.remembered,
        "data": {"train": data.get("contents", {}).get("train", []), "splits": list(data.get("files", ()))},
    }
    atomic.write_json(folder / exports.FORMAT_RECORD, record)


def read(model: str | None) -> dict[str, Any]:
    """Empty if `model` is no export."""
    folder = Path(model or "").expanduser()
    if not (model and folder.is_dir()):
        return {}
    try:
        return atomic.read_json(folder / exports.FORMAT_RECORD)
    except (OSError, ValueError):
        return records.export_record(folder)


def settings(record: dict[str, Any], schema: Any, traits: Trait) -> Values:
    return {name: record["settings"][name] for name in named(schema, traits) if name in record["settings"]}


def format_of(record: dict[str, Any], schema: Any) -> Values:
    return {
        name: value for name, value in settings(record, schema, Trait.FORMAT).items() if value is not None
    }
