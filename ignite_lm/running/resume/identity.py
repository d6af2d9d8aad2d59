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
from ignite_lm.config.option import Trait, undecided, values_of
from ignite_lm.config.schema import Config
from ignite_lm.data.cache import digest
from ignite_lm.data.files import hub
from ignite_lm.data.files.splits import Splits
from ignite_lm.data.source import Source
from ignite_lm.engine.parallel.ranks import restarts
from ignite_lm.errors import InputError
from ignite_lm.running.resume.plan import Plan
from ignite_lm.store import migrate
from ignite_lm.store.folder import FORMAT, RunFolder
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


def _scored(config: Config, source: Source) -> dict[str, str]:
    """For each evaluated split, a fingerprint of which rows it has. Scores compare only where these agree."""
    if each := [_scored(config, part) for part in source.parts.values()]:
        present = (split for split in ("valid", "test") if any(split in own for own in each))
        return {split: digest([own.get(split) for own in each]) for split in present}
    splits = source.splits
    drawn: tuple[Any, ...] = (
        config.reads_running_text,
        config.valid_size,
        config.test_size,
        "valid" in splits.files,
    )
    drawn += (config.hold_out,) if config.hold_out != "position" else ()
    return {
        split: digest(
            splits.contents(split if split in splits.files else "train", source.cache),
            split in splits.files or drawn,
            config.eval_limit,
        )
        for split in ("valid", "test")
        if split in splits.files or "train" in splits.files and (split == "valid" or config.test_size)
    }


def _files(splits: Splits) -> dict[str, list[str]]:
    return {split: list(map(str, paths)) for split, paths in splits.files.items()}


def data_record(config: Config, source: Source, accounts: dict[str, Any]) -> dict[str, Any]:
    splits = source.splits
    sources = [{"name": each.name, "files": _files(each)} for each in splits.sources]
    places = map(hub.place_of, itertools.chain(*splits.files.values()))
    return {
        "name": splits.name,
        "fingerprint": splits.fingerprint(source.cache),
        "files": _files(splits),
        **({"sources": sources} if sources else {}),
        "revisions": {place[0]: place[1] for place in places if place},
        "contents": {"train": splits.contents("train", source.cache)} if "train" in splits.files else {},
        "left_out": splits.left_out,
        "scored": _scored(config, source),
        "splits": accounts,
    }


def record(workload: Workload, config: Config, data: dict[str, Any], plan: Plan) -> dict[str, Any]:
    decided: dict[str, Any] = {"token_rows": [], "label_names": [], "budget_flops": None}
    decided |= values_of(config, Trait.INFERRED)
    decided |= {name: value for name in undecided(config) if (value := getattr(config, name))}
    return {
        "format": FORMAT,
        "workload": workload.name,
        "built_in": workload.is_built_in(),
        "settings": values_of(config),
        "chosen": sorted(config.chosen),
        "rules": migrate.RULES,
        **decided,
        "data": data,
        "plan": dataclasses.asdict(plan),
        "versions": versions(),
        "started_in": os.getcwd(),
    }


def is_over(config: Config, stored: dict[str, Any], folder: RunFolder) -> bool:
    """Whether the run has ended, and this command asks for no more of it."""
    status, length = folder.result().get("status"), values_of(config, Trait.LENGTH)
    return status == "early_stopped" or (
        status == "finished" and length.items() <= stored["settings"].items()
    )


def stored_run(folder: RunFolder, workload: type[Workload]) -> dict[str, Any] | None:
    """The config.json of the run to resume, if the folder holds one."""
    stored = folder.stored()
    if stored and stored["workload"] != workload.name:
        raise InputError(
            f"{folder.path} holds a {stored['workload']} run, not {workload.name}. Choose another --run-dir."
        )
    if stored and workload.is_built_in() and not stored["built_in"]:
        raise InputError(f"{folder.path} holds a run of your own {workload.name} workload. Name its file.")
    return stored


def check_data(stored: dict[str, Any], source: Source, folder: RunFolder) -> None:
    """A migrated run may be given files in place of the rows that it held out."""
    splits = source.splits
    added = [{"valid"}, {"test"}, {"valid", "test"}] if "migrated" in stored else []
    found = (splits.without(names).fingerprint(source.cache) for names in [set(), *added])
    if stored["data"]["fingerprint"] not in found:
        raise InputError(
            f"The data in {splits.name} is not what the run in {folder.path} started on "
            f"({stored['data']['name']}, as it was then). Restore it, name its files with --train, --valid "
            "and --test, or choose another --run-dir."
        )


def rows_differ(stored: dict[str, Any], source: Source, accounts: dict[str, Any], plan: Plan) -> bool:
    """Whether a migrated run's scores are of other rows than today's. Rows that it may know are refused."""
    if "migrated" not in stored:
        return False
    shifted = stored["data"]["fingerprint"] != source.splits.fingerprint(source.cache)
    shifted |= migrate.trains_on_other_rows(stored, accounts.get("train", {}), plan.updates_per_epoch)
    wanted = ("valid", "test") if source.config.test_size else ("valid",)
    if shifted and (drawn := [split for split in wanted if split not in source.splits.files]):
        raise InputError(
            f"An earlier release read other rows from {source.splits.name} for this run, so it is unknown "
            f"which of today's it held out. Name rows that it has not seen with --{drawn[0]}."
        )
    lost = any(account.get("seen") for split, account in accounts.items() if split != "test")
    return shifted or lost or migrate.scores_otherwise(stored, accounts.get("valid", {}))


def check_plan(stored: dict[str, Any], plan: Plan, folder: RunFolder) -> None:
    before = Plan(**stored["plan"])
    if "migrated" in stored and plan.updates_per_epoch != before.updates_per_epoch:
        return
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
