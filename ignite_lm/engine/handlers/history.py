"""history.jsonl: one row for each step at which something was logged."""

import math
import os
from collections.abc import Mapping
from typing import Any

from ignite_lm import shards
from ignite_lm.engine.events import RunEvents
from ignite_lm.engine.trainer import Trainer
from ignite_lm.store import atomic
from ignite_lm.store.folder import RunFolder


class History:
    def __init__(self, trainer: Trainer, folder: RunFolder, is_main: bool) -> None:
        self._trainer, self._folder, self._is_main = trainer, folder, is_main
        self._pending: dict[str, float | str] = {}
        self._written = -1  # the last row's step

    def log(self, values: Mapping[str, Any]) -> None:
        self._pending |= {
            name: v if isinstance(v, str | int) else float(shards.whole(v)) for name, v in values.items()
        }

    def rewind(self) -> None:
        """Drop the rows after the checkpoint: they are about to be made again."""
        if self._is_main:
            self._replace([row for row in self._folder.rows() if row["step"] <= self._written])

    def _replace(self, rows: list[dict[str, Any]]) -> None:
        atomic.write_text(self._folder.history, "".join(map(atomic.json_line, rows)))

    def write_row(self) -> None:
        step = self._trainer.state.iteration
        if not self._pending or step <= self._written:
            return
        row = {"step": step, "epoch": math.ceil(step / self._trainer.epoch_length), **self._pending}
        if self._is_main:
            with self._folder.history.open("a", encoding="utf-8", newline="\n") as file:
                file.write(atomic.json_line(row))
        self._pending, self._written = {}, step
        self._trainer.state.row = row  # type: ignore[attr-defined]
        self._trainer.fire_event(RunEvents.LOGGED)

    def close(self) -> None:
        """Write what was logged after the last boundary, such as on COMPLETED."""
        self.write_row()
        if self._pending and self._is_main and (rows := self._folder.rows()):
            self._replace([*rows[:-1], rows[-1] | self._pending])

    def sync(self) -> None:
        """A checkpoint must not reach the disk before the rows that it counts on."""
        with self._folder.history.open("ab") as file:
            os.fsync(file.fileno())

    def state_dict(self) -> dict[str, Any]:
        return {"written": self._written, "pending": dict(self._pending)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._written, self._pending = state["written"], dict(state["pending"])
