"""A model as a folder for `from_pretrained`, with its card and what it knows of its run."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ignite_lm.models.decoding.settings import Decoding
from ignite_lm.models.loading import usable_positions
from ignite_lm.running import card
from ignite_lm.running.resume import exported
from ignite_lm.store import atomic, exports
from ignite_lm.workloads.base import Workload


def write_schema(workload: Workload, folder: Path) -> None:
    """For other programs, which have to be given it."""
    if schema := workload.output_schema(Decoding()):
        atomic.write_json(folder / exports.SCHEMA, json.loads(schema))


def write_folder(
    workload: Workload, data: dict[str, Any], folder: Path, step: int, scores: Mapping[str, Any]
) -> None:
    """`data` is from the run's config.json, and `scores` are on its validation split."""
    tokenizer, positions = workload.tokenizer, usable_positions(workload.objective.model)
    tokenizer.model_max_length = min(tokenizer.model_max_length, positions or 1 << 30)
    workload.objective.export(folder, tokenizer)
    write_schema(workload, folder)
    card.write(workload, folder, data["name"], step, {"valid": scores})
    exported.write(folder, workload, data)
