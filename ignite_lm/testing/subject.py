"""A workload under test: its rows as files, and short runs on them."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from ignite_lm import workloads
from ignite_lm.config.option import Trait, named
from ignite_lm.errors import InputError
from ignite_lm.running.build import build
from ignite_lm.running.run import Run
from ignite_lm.store import atomic
from ignite_lm.tools.diagnostics.trials import silenced
from ignite_lm.workloads.base import Workload

UPDATES, HALF_WAY = 6, 3
_FEWEST_ROWS = 24
_DEFAULTS = {"batch_size": 4, "lr": 0.003, "adam_eps": 1e-4, "warmup_steps": 0}
_FIXED = {"max_steps": UPDATES, "eval_every": HALF_WAY, "keep_checkpoints": "all", "log_every": 1}
_FIXED |= {"patience": 0, "eval_first": False, "device": "cpu", "precision": "fp32"}  # type: ignore[dict-item]


class Subject:
    def __init__(
        self,
        workload: str | type[Workload],
        rows: Sequence[Mapping[str, Any]],
        texts: Sequence[str],
        options: Mapping[str, Any],
        folder: Path,
    ) -> None:
        self.workload, self.texts, self.folder = workloads.find(workload), texts, folder
        if len(rows) < _FEWEST_ROWS or not all(isinstance(row, Mapping) for row in rows):
            raise InputError(f"check_workload needs a list of {_FEWEST_ROWS} or more rows, each a dict.")
        own = {*_FIXED, "run_dir", *named(self.workload.schema, Trait.DATA | Trait.LENGTH)}
        if taken := sorted(own.intersection(options)):
            raise InputError(f"check_workload sets {taken[0]} itself. Drop it.")
        self.options = _DEFAULTS | {"cache_dir": folder / "cache"} | dict(options) | _FIXED
        self.options["data"] = folder / "joined"
        sixth = len(rows) // 6
        splits = {"train": rows[2 * sixth :], "valid": rows[:sixth], "test": rows[sixth : 2 * sixth]}
        halves = {"first": slice(0, None, 2), "second": slice(1, None, 2)}
        self.rows = {split: [*own[::2], *own[1::2]] for split, own in splits.items()}
        for split, own_rows in splits.items():
            for name, part in (
                {n: own_rows[half] for n, half in halves.items()} | {"joined": self.rows[split]}
            ).items():
                atomic.write_text(
                    self.file(name, split), "".join(atomic.json_line(dict(row)) for row in part)
                )

    def file(self, source: str, split: str) -> Path:
        return self.folder / source / f"{split}.jsonl"

    def build(self, name: str, **changes: Any) -> Run:
        """A `model` among the changes brings its own shape and tokenizer."""
        own = [
            *named(self.workload.schema, Trait.SCRATCH),
            "tokenizer",
            "vocab_size",
            "random_init",
            "weights",
        ]
        options = {
            key: value for key, value in self.options.items() if not ("model" in changes and key in own)
        }
        return build(self.workload, **options | changes, run_dir=self.folder / name)

    def fit(self, name: str, **changes: Any) -> Run:
        (run := self.build(name, **changes)).fit()
        return run

    @cached_property
    def plain(self) -> Run:
        """The run that the others are compared with."""
        return self.fit("plain")

    def passes(self, feature: str, check: Callable[["Subject"], str | None]) -> str:
        try:
            with silenced():
                return check(self) or "ok"
        except Exception as error:
            error.add_note(f"This happened in checking `{feature}` for the {self.workload.name} workload.")
            raise
