"""A stored run's workload, for the commands that use its model."""

from typing import Any

from ignite_lm import workloads
from ignite_lm.config import resolve
from ignite_lm.config.schema import SCHEMAS
from ignite_lm.errors import InputError
from ignite_lm.store.folder import RunFolder
from ignite_lm.workloads.base import Workload


def reopen(folder: RunFolder, spec: str | None, **changes: Any) -> Workload:
    """`spec` names a user's own workload. A run's files never do, so opening a run executes nothing."""
    stored = folder.require()
    if not spec and stored["workload"] not in SCHEMAS:
        raise InputError(
            f"{folder.path} is a {stored['workload']} run. Name that workload's file with --workload."
        )
    kind = workloads.find(spec or stored["workload"])
    if kind.name != stored["workload"]:
        raise InputError(f"{folder.path} is a {stored['workload']} run, not {kind.name}. Change --workload.")
    config = resolve.as_stored(kind.schema, stored, changes)
    return kind(config, folder.tokenizer if folder.tokenizer.is_dir() else None)
