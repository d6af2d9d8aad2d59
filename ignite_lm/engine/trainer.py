"""The training Engine. One iteration is one optimizer update."""

import contextlib
import logging
import math
from collections.abc import Iterator
from typing import Any

from ignite.engine import Engine, Events

from ignite_lm.data.loaders import TrainingLoader
from ignite_lm.engine.events import EndOfStep, RunEvents
from ignite_lm.engine.update import Update
from ignite_lm.errors import InputError


def quieten(engine: Engine) -> None:
    """An Engine logs each error that passes through it, which is then shown again."""
    engine.logger.setLevel(logging.CRITICAL)


@contextlib.contextmanager
def raising(engine: Engine) -> Iterator[None]:
    """An Engine swallows errors once anything, a profiler too, has looked at its handlers for them."""

    def again(error: BaseException) -> None:
        raise error

    with engine.add_event_handler(Events.EXCEPTION_RAISED, again):
        yield


class Trainer(Engine):
    """ignite's Engine, but for `terminate`, which on one rank alone would leave the others waiting."""

    def __init__(self, update: Update, epoch_length: int, total: int) -> None:
        super().__init__(update)
        events = [*RunEvents, *EndOfStep]
        self.register_events(*events, event_to_attr=dict.fromkeys(events, "iteration"))
        quieten(self)
        self.update, self.epoch_length, self.total = update, epoch_length, total
        self.stop_requested = False
        self.seek(0)

    def seek(self, step: int) -> None:
        # ignite's progress bar counts to the epoch's length, even in a run that is shorter.
        self.state.epoch_length = max(1, min(self.epoch_length, self.total))
        self.state.max_iters = self.total
        self.state.max_epochs = math.ceil(self.total / self.epoch_length)  # which BasicTimeProfiler needs
        self.state.iteration, self.state.epoch = step, step // self.epoch_length
        self.update.completed = step

    def run(self, *arguments: Any, **options: Any) -> Any:
        raise InputError(
            "run.trainer cannot be run on its own, as FastaiLRFinder would: its data, schedule and "
            "checkpoints follow from its step. Call run.fit(). To sweep the learning rate, fit a short "
            "run with --schedule none and a scheduler."
        )

    def train(self, loader: TrainingLoader) -> None:
        with raising(self):
            super().run(loader)

    def terminate(self, skip_completed: bool = False) -> None:
        """Ask for an early stop. All ranks make it together, after the current update."""
        self.stop_requested = True

    def terminate_epoch(self, skip_epoch_completed: bool = False) -> None:
        raise NotImplementedError("A run's place in the data follows from its step. Use terminate().")

    def halt(self) -> None:
        super().terminate()
