"""The learning rate, as a function of the step.

ignite's warm-up and cosine schedulers are not used: the cosine is cyclic and jumps back to its peak, the
first update has learning rate 0, and groups lose their ratios.
"""

import math
from typing import Any

from torch.optim import Optimizer

from ignite_lm import console
from ignite_lm.config.schema import Config
from ignite_lm.engine.trainer import Trainer


def lr_factor(step: int, total: int, config: Config) -> float:
    """The fraction of the peak learning rate at update `step`, counted from 1. It is never zero."""
    peak = max(1, min(config.warmup_steps, int(config.max_warmup_share * total)))
    if step <= peak:
        return step / peak
    done = (step - peak) / (total - peak + 1)
    return {
        "constant": 1.0,
        "linear": 1 - done,
        "cosine": (1 + math.cos(math.pi * done)) / 2,
        "wsd": min(1.0, (1 - done) / config.decay_share),
    }[config.schedule]


class Schedule:
    """It sets the learning rate before each update, until a handler sets one between two updates."""

    def __init__(self, optimizer: Optimizer, config: Config) -> None:
        self._optimizer, self._config = optimizer, config
        self.halvings, self._by_handlers, self._warned = 0, config.schedule == "none", False
        self._set(1.0)

    def _current(self) -> list[float]:
        return [float(group["lr"]) for group in self._optimizer.param_groups]

    def _changed(self) -> bool:
        return self._current()[: len(self._expected)] != self._expected  # a handler may add a group

    def _set(self, factor: float) -> None:
        for group in self._optimizer.param_groups:
            group["lr"] = self._config.lr * factor * group.get("lr_scale", 1.0) / 2**self.halvings
        self._expected = self._current()

    def halve(self) -> None:
        self.halvings += 1
        for group in self._optimizer.param_groups if self._by_handlers else ():
            group["lr"] /= 2

    def __call__(self, trainer: Trainer) -> None:
        if not self._by_handlers and self._changed():
            self._by_handlers = True
            console.notice(
                f"A handler has set the learning rate, so from update {trainer.state.iteration} on "
                f"--schedule {self._config.schedule} leaves it alone. --schedule none does so from the start."
            )
        if not self._by_handlers:
            self._set(lr_factor(trainer.state.iteration, trainer.total, self._config))

    def note_changes(self) -> None:
        """After the handlers that change the rate for this update only."""
        if not self._by_handlers and self._changed():
            self._expected = self._current()
            if not self._warned:
                self._warned = True
                console.notice(
                    f"A handler sets the learning rate, and --schedule {self._config.schedule} sets it "
                    "anew at each update. A scheduler that builds on the last rate needs --schedule none."
                )

    def state_dict(self) -> dict[str, Any]:
        by_handlers = self._by_handlers or self._changed()
        return {"halvings": self.halvings} | ({"rates": self._current()} if by_handlers else {})

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.halvings, self._by_handlers = state["halvings"], self._by_handlers or "rates" in state
        for group, rate in zip(self._optimizer.param_groups, state.get("rates", ()), strict=False):
            group["lr"] = rate
