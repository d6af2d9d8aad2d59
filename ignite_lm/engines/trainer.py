"""The training Engine. One iteration is one optimizer update."""

import logging

from ignite.engine import Engine

from ignite_lm.engines.events import EndOfStep, RunEvents
from ignite_lm.engines.update import Update


def quieten(engine: Engine) -> None:
    """An Engine logs each error that passes through it, which is then shown again."""
    engine.logger.setLevel(logging.CRITICAL)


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
        self.state.epoch_length, self.state.max_iters = self.epoch_length, self.total
        self.state.iteration, self.state.epoch = step, step // self.epoch_length
        self.update.completed = step

    def terminate(self, skip_completed: bool = False) -> None:
        """Ask for an early stop. All ranks make it together, after the current update."""
        self.stop_requested = True

    def terminate_epoch(self, skip_epoch_completed: bool = False) -> None:
        raise NotImplementedError("A run's place in the data follows from its step. Use terminate().")

    def halt(self) -> None:
        super().terminate()
