"""When to save, and what: the weights, and every tracked object's state under its name."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from ignite.handlers import ReduceLROnPlateauScheduler
from torch.optim import Optimizer

from ignite_lm import console, shards
from ignite_lm.config.schema import Config
from ignite_lm.engine.events import RunEvents
from ignite_lm.engine.handlers.best import BestModel
from ignite_lm.engine.handlers.evaluation import Evaluation
from ignite_lm.engine.handlers.history import History
from ignite_lm.engine.handlers.saving import Saving, can_overlap
from ignite_lm.engine.handlers.speed import Speed
from ignite_lm.engine.handlers.stopping import Stopping
from ignite_lm.engine.parallel.strategies import Strategy
from ignite_lm.engine.trainer import Trainer
from ignite_lm.errors import InputError
from ignite_lm.models.patches.engine import count_handlers
from ignite_lm.plugins import NO_HANDLER
from ignite_lm.store import atomic, checkpoint

_DISK_SPEED = 100e6  # bytes a second, until a save has been timed


class Stateful(Protocol):
    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any, /) -> Any: ...


@dataclass(frozen=True)
class OptimizerState:
    strategy: Strategy
    optimizer: Optimizer

    def state_dict(self) -> dict[str, Any]:
        return self.strategy.optimizer_state(self.optimizer)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.strategy.load_optimizer_state(self.optimizer, state)


@dataclass(frozen=True)
class PlateauState:
    """ignite's own state of this scheduler holds Python objects, which a resume could not load."""

    handler: ReduceLROnPlateauScheduler

    def state_dict(self) -> dict[str, Any]:
        numbers = {k: v for k, v in vars(self.handler.scheduler).items() if isinstance(v, int | float)}
        return {"event_index": self.handler.event_index, "scheduler": numbers}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.handler.event_index = state["event_index"]
        vars(self.handler.scheduler).update(state["scheduler"])


@dataclass(eq=False)
class Checkpoints:
    _trainer: Trainer
    _folder: Path
    _stopping: Stopping
    _evaluation: Evaluation
    _best: BestModel
    _history: History
    _speed: Speed
    _config: Config

    def __post_init__(self) -> None:
        self._strategy = self._trainer.update.strategy
        self._ranks = self._strategy.ranks
        self.tracked: dict[str, Stateful] = {}
        self._unclaimed: dict[str, Any] = {}  # of handlers that this start does not have
        self._saved = self._moment()
        self._saving = False
        self._pending: Saving | None = None
        size = sum(shards.local(param).numel() for param in self._strategy.objective.parameters())
        self._stopping.save_seconds = 12 * size / _DISK_SPEED

    def _moment(self) -> tuple[int, int, bool]:
        return self._trainer.update.completed, self._evaluation.last_step, self._stopping.early

    def _wind_clock(self) -> None:
        minutes = self._config.save_minutes if self._ranks.is_main else 0
        self._stopping.save_at = time.monotonic() + (60 * minutes or math.inf)

    def restore(self) -> Path | None:
        if self._ranks.is_main:
            atomic.sweep(self._folder)
        newest = checkpoint.newest_whole(self._folder) if self._ranks.is_main else None
        name = self._ranks.broadcast(newest and newest.name)
        path = self._folder / name if name else None
        if path:
            self._strategy.load_weights(
                checkpoint.read_weights(path, self._strategy.objective.saved_tensors())
            )
            state = checkpoint.load_state(path, mapped=not self._strategy.is_whole)
            for key, holder in self.tracked.items():
                if key in state:
                    holder.load_state_dict(self._strategy.placed(state.pop(key), holder.state_dict))
            if state and NO_HANDLER not in self._config.handler:
                raise InputError(
                    f"The run had a handler that saved {console.some(state)}, and none claims it now. "
                    f"Attach that handler again, or go on without it with --handler {NO_HANDLER}."
                )
            self._unclaimed = self._strategy.placed(state, dict)
            self._trainer.seek(checkpoint.step_of(path))
            self._saved = self._moment()
        if self._ranks.is_main:
            for later in checkpoint.listed(self._folder):
                if checkpoint.step_of(later) > self._trainer.state.iteration:  # so, damaged
                    atomic.remove_folder(later)
        self._wind_clock()
        return path

    def __call__(self, trainer: Trainer) -> None:
        step, stopping, every = trainer.state.iteration, self._stopping, self._config.save_every
        regular = step % every == 0 if every else self._evaluation.last_step == step
        due = regular or stopping.ending or stopping.interrupted or stopping.save_due
        due = bool(due and step and self._moment() != self._saved)
        must_end = stopping.ending or stopping.interrupted
        if self._pending and (due or must_end or self._pending.is_written()):
            self.finish()
        if due:
            # A user's handler of the event expects the run to be where the checkpoint is.
            is_awaited = self._ranks.max(
                [must_end or count_handlers(trainer, RunEvents.CHECKPOINT_SAVED) > 1]
            )[0]
            with self._speed.paused():
                overlaps = self._start(lambda size: not is_awaited and can_overlap(size, self._ranks))
            if not overlaps:
                self.finish()

    def _start(self, may_overlap: Callable[[int], bool]) -> bool:
        self._saving, step, strategy = True, self._trainer.update.completed, self._strategy
        # On every rank: some state, such as an ignite metric's, is gathered from all.
        state = self._unclaimed | {name: holder.state_dict() for name, holder in self.tracked.items()}
        contents = checkpoint.Contents.of(strategy.weights(), state)
        contents = contents if self._ranks.rank < strategy.writers else checkpoint.Contents({}, {}, {})
        if self._ranks.is_main:
            self._history.sync()
        overlaps = may_overlap(contents.nbytes())
        self._pending = Saving(self._folder, step, self._best.step, strategy.writers, self._ranks)
        self._pending.start(contents, overlaps)
        self._saved, self._saving = self._moment(), False
        self._wind_clock()
        return overlaps

    def _commit(self) -> Path:
        saving, self._pending = self._pending, None
        assert saving
        saving.finish()
        if self._config.keep_checkpoints != "all":
            self.keep_newest(int(self._config.keep_checkpoints or 2))
        self._stopping.save_seconds = saving.seconds
        return saving.path

    def keep_newest(self, count: int) -> None:
        for old in checkpoint.listed(self._folder)[:-count] if self._ranks.is_main else ():
            atomic.remove_folder(old)

    def finish(self) -> None:
        """Wait for the checkpoint that is being written, if there is one."""
        if self._pending:
            with self._speed.paused():
                self._saving = True
                path, self._saving = self._commit(), False
                self._ranks.wait()
                self._trainer.state.checkpoint = path  # type: ignore[attr-defined]
                self._trainer.fire_event(RunEvents.CHECKPOINT_SAVED)

    def rescue(self) -> None:
        """After an error, save the last completed update, unless the error came in changing or saving it."""
        if not (self._ranks.is_main and self._strategy.is_whole) or self._saving:
            return
        if self._pending:
            self._commit()
        update = self._trainer.update
        is_new = update.completed and self._moment() != self._saved
        # A user's state_dict() may wait for the other ranks, which will not come.
        alone = self._ranks.size == 1 or not any(name.startswith("user/") for name in self.tracked)
        if is_new and alone and update.whole:
            self._start(lambda size: False)
            console.notice(f"Update {update.completed} is saved in {self._commit()}.")
