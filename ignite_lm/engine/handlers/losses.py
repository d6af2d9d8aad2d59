"""Training losses into the history, and the end of a run whose updates are no longer finite.

ignite's TerminateOnNan is not used: it reads the device at each step, acts on one rank, after the weights
are spoilt, and ends the run as a success.
"""

import math
import statistics
from typing import Any

import torch
from torch.optim import Optimizer

from ignite_lm import console
from ignite_lm.config.schema import Config
from ignite_lm.engine.handlers.history import History
from ignite_lm.engine.handlers.speed import Speed
from ignite_lm.engine.trainer import Trainer
from ignite_lm.errors import RunError


class Diverged(RunError):
    pass


class Losses:
    def __init__(
        self, history: History, speed: Speed, optimizer: Optimizer, config: Config, fp16: bool
    ) -> None:
        self._history, self._speed, self._optimizer, self._every = history, speed, optimizer, config.log_every
        # The scaler overflows on purpose while it looks for its scale.
        self._fp16, self._most_skipped = fp16, config.max_skipped or (25 if fp16 else 10)
        self._unread: list[tuple[int, list[str], torch.Tensor, dict[str, float]]] = []
        self._window: list[dict[str, float]] = []
        self._in_a_row = 0
        self.latest: float | None = None  # the last loss that was read

    def __call__(self, trainer: Trainer) -> None:
        step, output = trainer.state.iteration, trainer.state.output
        assert isinstance(output, dict)
        observed = {name: value for name, value in trainer.update.observed.items() if not math.isnan(value)}
        terms, logged = trainer.update.loss.names(), trainer.update.loss.objective.logged
        terms = [name for name in terms if name not in logged or output[logged[name]]]  # no mean of nothing
        names = [
            *dict.fromkeys(["loss", *(terms if len(terms) + len(observed) > 1 else [])]),
            "grad_norm",
            "skipped",
        ]
        self._unread.append((step, names, torch.stack([output[name] for name in names]), observed))
        if step % self._every == 0 or step == trainer.total:
            self._read()
            self._log(step, step == trainer.total)

    def _read(self) -> None:
        if self._unread:  # in one read
            values = iter(torch.cat([row for _, _, row, _ in self._unread]).tolist())
            for step, names, _, observed in self._unread:
                self._window.append(dict(zip(names, values, strict=False), step=step) | observed)
            self.latest = self._window[-1]["loss"]
        self._unread = []

    def _log(self, step: int, last: bool) -> None:
        window, self._window = self._window, []
        applied = [row for row in window if not row["skipped"]]
        skipped = [row["step"] for row in window if row["skipped"]]
        values: dict[str, Any] = {}
        for name in dict.fromkeys(name for row in window for name in row if name not in ("step", "skipped")):
            seen = [row[name] for row in applied if name in row]
            values[name] = statistics.fmean(seen) if seen else float("nan")
        values |= {"lr": self._optimizer.param_groups[0]["lr"], "tokens_per_second": self._speed.lately()}
        if skipped:
            values["skipped"] = len(skipped)
            if not self._fp16:
                console.notice(
                    f"Skipped update {console.some(skipped)}: the loss or gradient was not finite."
                )
        self._history.log({f"train/{name}": value for name, value in values.items()})
        for row in window:
            self._in_a_row = self._in_a_row + 1 if row["skipped"] else 0
            if self._in_a_row >= self._most_skipped or (last and self._in_a_row == step):
                remedy = "Use --precision bf16 or fp32" if self._fp16 else "Lower --lr, or check the data"
                raise Diverged(
                    f"{self._in_a_row} updates in a row, up to step {row['step']}, had a loss or gradient "
                    f"that was not finite. None of them reached the weights. {remedy}."
                )

    def state_dict(self) -> dict[str, Any]:
        self._read()
        return {"window": list(self._window), "in_a_row": self._in_a_row}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._window, self._in_a_row = list(state["window"]), state["in_a_row"]
