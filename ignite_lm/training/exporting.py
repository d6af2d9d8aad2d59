"""A run's model as a folder for `from_pretrained`, with its card and what it knows of its run."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ignite_lm.reporting import card
from ignite_lm.store import atomic, exports
from ignite_lm.training import inherited
from ignite_lm.workloads.base import Workload


def export(
    workload: Workload, data: dict[str, Any], folder: Path, step: int, scores: Mapping[str, Any]
) -> None:
    """`data` is from the run's config.json."""
    card.export(workload, folder, data["name"], step, scores)
    atomic.write_json(folder / exports.FORMAT_RECORD, inherited.description(workload, data))
