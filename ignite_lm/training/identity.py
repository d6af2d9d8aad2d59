"""Which run a command means, and config.json, which says what that run is."""

import contextlib
import dataclasses
import itertools
import os
import platform
import re
import socket
from importlib import metadata
from pathlib import Path
from typing import Any

from ignite_lm import __version__, console
from ignite_lm.config.resolve import values_of
from ignite_lm.config.schema import SCHEMAS, PretrainingConfig
from ignite_lm.data.cache import digest
from ignite_lm.data.files import hub
from ignite_lm.data.files.splits import Splits
from ignite_lm.errors import InputError
from ignite_lm.parallel.ranks import restarts
from ignite_lm.store.folder import FORMAT, RunFolder
from ignite_lm.training.plan import Plan
from ignite_lm.workloads.base import Workload

_LIBRARIES = ("torch", "pytorch-ignite", "transformers", "tokenizers")
_builds = itertools.count()  # a script may build several runs


def launch_id() -> str | None:
    """The same for a worker that torchrun has restarted, and for no other."""
    # The path holds a temporary folder of this torchrun's own, and then the attempt's number.
    if errors := os.environ.get("TORCHELASTIC_ERROR_FILE"):
        return digest(socket.gethostname(), os.getppid(), re.sub(r"attempt_\d+.*", "", errors), next(_builds))
    return None


def earlier_attempt(workload: str, launch: str | None) -> str | None:
    """The folder that this launch chose before torchrun restarted it."""
    for path in Path("runs").glob(f"{workload}-*") if launch else ():
        with contextlib.suppress(InputError):
            if (RunFolder(path).stored() or {}).get("launch") == launch:
                return str(path)
    if restarts():
        console.notice("torchrun restarted, and the run is not found: starting from zero. Give --run-dir.")
    return None


def versions() -> dict[str, str]:
    libraries = {name: metadata.version(name) for name in _LIBRARIES}
    return {"ignite_lm": __version__, "python": platform.python_version(), **libraries}


def _scored(workload: Workload) -> dict[str, str]:
    """For each evaluated split, a fingerprint of which rows it has. Scores compare only where these agree."""
    config, splits = workload.config, workload.splits
    if workload.sources:
        each = [_scored(source) for source in workload.sources.values()]
        return {
            s: digest([own.get(s) for own in each])
            for s in ("valid", "test")
            if any(s in own for own in each)
        }
    drawn = (
        isinstance(config, PretrainingConfig),
        config.valid_size,
        config.test_size,
        "valid" in splits.files,
    )
    return {
        split: digest(
            splits.contents(split if split in splits.files else "train", workload.cache),
            split in splits.files or drawn,
            config.eval_limit,
        )
        for split in ("valid", "test")
        if split in splits.files or "train" in splits.files and (split == "valid" or config.test_size)
    }


def _files(splits: Splits) -> dict[str, list[str]]:
    return {split: list(map(str, paths)) for split, paths in splits.files.items()}


def record(workload: Workload, fingerprint: str, plan: Plan, launch: str | None) -> dict[str, Any]:
    sources = [{"name": each.name, "files": _files(each)} for each in workload.splits.sources]
    every_file = itertools.chain(*workload.splits.files.values())
    return {
        "format": FORMAT,
        "workload": workload.name,
        "built_in": workload.is_built_in(),
        "settings": values_of(workload.config),
        "chosen": sorted(workload.config.chosen),
        "rules": workload.config.rules,
        **{name: getattr(workload.config, name, None) or [] for name in ("token_rows", "label_names")},
        "budget_flops": getattr(workload.config, "budget_flops", None),
        "data": {
            "name": workload.splits.name,
            "fingerprint": fingerprint,
            "files": _files(workload.splits),
            **({"sources": sources} if sources else {}),
            "revisions": {place[0]: place[1] for place in map(hub.place_of, every_file) if place},
            "contents": {"train": workload.splits.contents("train", workload.cache)}
            if "train" in workload.splits.files
            else {},
            "left_out": workload.splits.left_out,
            "scored": _scored(workload),
            "splits": workload.all_accounts(),
        },
        "plan": dataclasses.asdict(plan),
        "versions": versions(),
        "launch": launch,
    }


def is_built_in(stored: dict[str, Any]) -> bool:
    """A user's own workload may have the name of a built-in one that came after it."""
    return stored.get("built_in", stored["workload"] in set(SCHEMAS) - {"classify", "tag"})


def stored_run(folder: RunFolder, workload: type[Workload]) -> dict[str, Any] | None:
    """The config.json of the run to resume, if the folder holds one."""
    stored = folder.stored()
    if stored and stored["workload"] != workload.name:
        raise InputError(
            f"{folder.path} holds a {stored['workload']} run, not {workload.name}. Choose another --run-dir."
        )
    if stored and workload.is_built_in() and not is_built_in(stored):
        raise InputError(f"{folder.path} holds a run of your own {workload.name} workload. Name its file.")
    return stored


def check_data(stored: dict[str, Any], name: str, fingerprint: str, folder: RunFolder) -> None:
    if stored["data"]["fingerprint"] != fingerprint:
        raise InputError(
            f"The data in {name} is not what the run in {folder.path} started on "
            f"({stored['data']['name']}, as it was then). Restore it, or choose another --run-dir."
        )


def check_plan(stored: dict[str, Any], plan: Plan, folder: RunFolder) -> None:
    before = Plan(**stored["plan"])
    if plan.updates < before.updates or (plan.updates and not before.updates):
        raise InputError(
            f"{folder.path} holds a run of {before.updates:,} updates, and this command asks for "
            f"{plan.updates:,}. A run can only grow: ask for more, or choose another --run-dir."
        )
    if plan.updates_per_epoch != before.updates_per_epoch:
        raise InputError(
            f"An epoch of {folder.path} had {before.updates_per_epoch:,} updates and would now have "
            f"{plan.updates_per_epoch:,}. Has the model or the workload changed? Choose another --run-dir."
        )
    if plan.updates > before.updates and folder.result().get("status") != "early_stopped":
        console.notice(
            f"The run grows from {before.updates:,} to {plan.updates:,} updates. "
            "The schedule is recomputed, so the learning rate may rise."
        )
