"""A stop is a request, which the ranks agree on between two updates or two evaluation batches."""

import contextlib
import math
import os
import signal
import threading
import time
from collections.abc import Iterator
from typing import Any

from ignite.engine import Engine

from ignite_lm.engine.parallel.ranks import Ranks
from ignite_lm.engine.trainer import Trainer

_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1") if hasattr(signal, name)]
_HANG_UP = getattr(signal, "SIGHUP", None)


class Interrupted(Exception):
    """Raised on every rank at once, to leave an evaluation."""


class Stopping:
    def __init__(self, trainer: Trainer, ranks: Ranks, deadline: float | None) -> None:
        self._trainer, self._ranks, self._deadline = trainer, ranks, deadline or math.inf
        self._received, self._asked_at = 0, time.monotonic()
        # Set by the checkpoint handler: how long a save takes, and when the next one is due.
        self.save_seconds, self.save_at = 0.0, math.inf
        # As agreed:
        self.early = self.out_of_time = self.save_due = False
        self.signal = 0

    @property
    def interrupted(self) -> bool:
        return bool(self.signal) or self.out_of_time

    @property
    def ending(self) -> bool:
        """Training is over for good."""
        return self.early or self._trainer.state.iteration >= self._trainer.total

    def agree(self) -> None:
        now = time.monotonic()
        # Room for one more step, a save that is slower than the last, and the exit.
        room = 1.5 * (now - self._asked_at) + 2 * self.save_seconds + 3
        self._asked_at = now
        early = self._trainer.stop_requested and self._trainer.state.iteration < self._trainer.total
        flags = [early or self.early, self.out_of_time or now + room > self._deadline, now > self.save_at]
        *agreed, self.signal = self._ranks.max([*flags, self._received])
        self.early, self.out_of_time, self.save_due = map(bool, agreed)

    def check(self) -> None:
        self.agree()
        if self.interrupted:
            raise Interrupted

    def check_between_batches(self, evaluator: Engine) -> None:
        loader: Any = evaluator.state.dataloader
        # Only as often as every rank can, and not if a handler runs the evaluator on data of its own.
        if evaluator.state.iteration <= getattr(loader, "common_length", 0):
            self.check()

    def halt_if_agreed(self) -> None:
        if self.early or (self.interrupted and not self.ending):
            self._trainer.halt()

    def _on_signal(self, number: int, frame: Any) -> None:
        if number == self._received == signal.SIGINT:
            os._exit(128 + number)
        self._received = number
        if number == signal.SIGINT and self._ranks.is_main:
            # Not print: the signal may have come in the middle of one.
            with contextlib.suppress(OSError):
                os.write(2, b"\nSaving, then stopping. Press Ctrl-C again to end at once.\n")

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        allowed = threading.current_thread() is threading.main_thread()
        # Not under nohup.
        hang_up = [_HANG_UP] if _HANG_UP and signal.getsignal(_HANG_UP) != signal.SIG_IGN else []
        before = {number: signal.signal(number, self._on_signal) for number in _SIGNALS + hang_up if allowed}
        self._asked_at = time.monotonic()
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler or signal.SIG_DFL)

    def state_dict(self) -> dict[str, Any]:
        return {"early": self.early}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.early = state["early"]
