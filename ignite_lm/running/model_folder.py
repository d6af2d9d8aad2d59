"""A model as a folder for `from_pretrained`, with its card and what it knows of its run."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ignite_lm.models.loading import usable_positions
from ignite_lm.running import card
from ignite_lm.running.resume import exported
from ignite_lm.workloads.base import Workload


def write_folder(
    workload: Workload, data: dict[str, Any], folder: Path, step: int, scores: Mapping[str, Any]
) -> None:
    """`data` is from the run's config.json, and `scores` are on its validation split."""
    tokenizer, positions = workload.tokenizer, usable_positions(workload.objective.model)
    tokenizer.model_max_length = min(tokenizer.model_max_length, positions or 1 << 30)
    workload.objective.export(folder, tokenizer)
    card.write(workload, folder, data["name"], step, {"valid": scores})
    exported.write(folder, workload, data)
