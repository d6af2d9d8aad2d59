"""Taking a workload through the features that all workloads share, in one process."""

import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ignite_lm.testing.checks import CHECKS
from ignite_lm.testing.subject import Subject
from ignite_lm.workloads.base import Workload

__all__ = ["check_workload"]


def check_workload(
    workload: str | type[Workload],
    rows: Sequence[Mapping[str, Any]],
    texts: Sequence[str] = (),
    **options: Any,
) -> dict[str, str]:
    """For each feature, "ok" or why the workload does not have it. A wrong result raises AssertionError.

    `rows` are some dozens of the workload's rows, and `options` are those of `build`, for a small model.
    `texts` are inputs for `generate`, where the rows will not do.
    """
    with tempfile.TemporaryDirectory() as folder:
        subject = Subject(workload, rows, texts, options, Path(folder))
        return {name: subject.passes(name, check) for name, check in CHECKS.items()}
