"""The model that an export for another runtime is of, and the rows that it is checked on."""

import contextlib
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from ignite_lm import console
from ignite_lm.data import sampling
from ignite_lm.data.batches import Example
from ignite_lm.errors import InputError, first_line
from ignite_lm.running.resume import identity
from ignite_lm.running.startup.datasets import build_datasets
from ignite_lm.running.using import opening
from ignite_lm.store.folder import RunFolder
from ignite_lm.tools.export import texts
from ignite_lm.tools.export.runs import export_run
from ignite_lm.workloads.base import Workload

MOST_ROWS = 1000


@dataclass
class Subject:
    """The model is in fp32 on the CPU, with any adapters merged in."""

    workload: Workload
    folder: RunFolder | None

    @property
    def model(self) -> Any:
        return self.workload.objective.model

    @cached_property
    def examples(self) -> Sequence[Example]:
        """Of the run's validation split. A model with no run, or whose data is gone, has none."""
        if not self.folder:
            return []
        try:
            with console.collected_remarks():  # the run has said it all
                identity.check_data(self.folder.require(), self.workload.data_source, self.folder)
                datasets = build_datasets(self.workload, self.workload.data_source).datasets
        except InputError as error:
            console.remark(f"The export is checked on built-in text. {first_line(error)}")
            return []
        return list(sampling.limited(datasets["valid"].examples, MOST_ROWS)) if "valid" in datasets else []

    @cached_property
    def texts(self) -> list[str]:
        own = list(filter(str.strip, self.workload.validation_texts(self.examples))) if self.examples else []
        return (
            list(sampling.limited(own, MOST_ROWS)) if own else texts.built_in(self.workload.data_source.cache)
        )

    @property
    def checked_on(self) -> str:
        if not self.examples:
            return "built-in text"
        is_running_text = self.workload.config.reads_running_text
        is_held_out = "valid" not in self.workload.data_source.splits.files
        return "training text" if is_running_text and is_held_out else "validation rows"


@contextlib.contextmanager
def opened(source: Path, spec: opening.Spec, base: str | None) -> Iterator[Subject]:
    """A run's best model, a checkpoint's, or any that `load` takes."""
    folder = opening.run_of(source)
    with tempfile.TemporaryDirectory() as scratch:
        if folder and opening.is_checkpoint(source):
            export_run(source, merged := Path(scratch, "merged"), spec, False, base)
            workload = opening.open_merged(folder, merged, spec, {})
        else:
            workload = opening.open_any(source, spec, {"model": base} if base else {})[0]
        workload.objective.eval()
        if workload.objective.needs_extras and (extras := workload.objective.extra_tensors()):
            raise InputError(
                f"The export would lose {console.some(extras)}, which the workload trains beside its model. "
                "Drop --format, and convert that folder yourself."
            )
        yield Subject(workload, folder)
