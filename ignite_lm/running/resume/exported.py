"""What an export records of its run: the format of its inputs, and the data that it was trained on."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ignite_lm.config.option import Trait, Values, named, values_of
from ignite_lm.models.loading import public_name
from ignite_lm.models.merging import ADAPTER
from ignite_lm.store import atomic, exports
from ignite_lm.store.folder import run_around
from ignite_lm.workloads.base import Workload


def source_columns(data: dict[str, Any]) -> list[list[str]]:
    """What a run read as its input, from the `data` of its config.json."""
    account: Any = next(
        (own for own in data.get("splits", {}).values() if "source" in own.get("columns", {})), {}
    )
    shown = account["columns"]["source"].split(" or ") if account else []
    return account.get("inputs") or [own.split(" + ", 1) for own in shown]


def _without_paths(workload: Workload) -> Values:
    """Its settings, and what it remembers. Of these, `prefer` has its reference's name."""
    settings = values_of(workload.config, Trait.FORMAT | Trait.SPLITTING)
    remembered = workload.config.remembered
    if workload.objective.reference is not None:
        memory = json.loads(remembered or "{}")
        if start := memory.get("reference"):
            # With --reference, rewards were not measured from where it started.
            name = None if settings["reference"] else public_name(start["name"])
            remembered = json.dumps(memory | {"reference": start | {"name": name}})
        settings["reference"] = public_name(settings["reference"])
    return {"settings": settings, "remembered": remembered}


def _trained_files(data: dict[str, Any]) -> list[str]:
    """From the `data` of an export's record, hashes of the files of its run and of the runs before that."""
    return [*data.get("train", ()), *data.get("before", ())]


def was_trained_on(data: dict[str, Any], contents: Iterable[str]) -> bool:
    """Whether a file with one of these hashes is among those."""
    return not set(_trained_files(data)).isdisjoint(contents)


def write(folder: Path, workload: Workload, data: dict[str, Any]) -> None:
    """`data` is from the run's config.json."""
    parent = read(workload.config.model)
    earlier = parent["data"] if parent.get("workload") == workload.name else {}
    record = {
        "workload": workload.name if workload.is_built_in() else f"own {workload.name}",
        **_without_paths(workload),
        "hold_out": workload.config.hold_out,
        "inferred": values_of(workload.config, Trait.INFERRED),
        "label_origin": workload.label_account().get("origin"),
        "source_columns": source_columns(data),
        "data": {
            "train": data.get("contents", {}).get("train", []),
            "before": _trained_files(earlier),
            "splits": list(data.get("files", ())),
        },
    }
    atomic.write_json(folder / exports.FORMAT_RECORD, record)


def write_for_adapter(folder: Path, best: Path, stored: dict[str, Any]) -> None:
    """From the record of the model that the adapter was merged into, and its run's config.json."""
    labels = {"label_names": stored["label_names"]} if stored.get("label_names") else {}
    if record := exports.format_record(best):
        atomic.write_json(folder / exports.FORMAT_RECORD, {"inferred": labels} | record)


def of_adapter(folder: Path) -> dict[str, Any]:
    """The record of an adapter that was exported alone, or that lies in its merged model's folder."""
    if (folder / exports.FORMAT_RECORD).is_file():
        return read(str(folder))
    return read(str(folder.parent)) if folder.name == ADAPTER else {}


def read(model: str | None) -> dict[str, Any]:
    """Empty if `model` is no export."""
    folder = Path(model or "").expanduser()
    if not (model and folder.is_dir()):
        return {}
    record = exports.format_record(folder)
    if "reference" in record.get("settings", {}) and (run := run_around(model)):  # it knows local names too
        stored = run.require()
        record["settings"]["reference"] = stored["settings"]["reference"]
        record["remembered"] = stored.get("remembered", "")
    return record


def settings(record: dict[str, Any], schema: Any, traits: Trait) -> Values:
    return {name: record["settings"][name] for name in named(schema, traits) if name in record["settings"]}


def format_of(record: dict[str, Any], schema: Any) -> Values:
    return {
        name: value for name, value in settings(record, schema, Trait.FORMAT).items() if value is not None
    }
