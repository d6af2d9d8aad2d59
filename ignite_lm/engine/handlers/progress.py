"""Progress as a bar on a terminal, and as a line now and then elsewhere.

ignite's ProgressBar is not used: it redraws twice an update, into files too, and misjudges a resume.
"""

import time
from collections.abc import Mapping
from typing import Any

from ignite.engine import Engine, Events
from tqdm import tqdm

from ignite_lm import console
from ignite_lm.engine.handlers.losses import Losses
from ignite_lm.engine.handlers.speed import Speed
from ignite_lm.engine.metrics.directions import OF_WORDS, OTHER_SEARCHES, SEPARATOR, SIMPLE
from ignite_lm.engine.trainer import Trainer
from ignite_lm.store.folder import TOTALS

BAR_SECONDS, LINE_SECONDS = 0.5, 15.0


def show_scores(scores: Mapping[str, Any]) -> str:
    def number(value: float) -> str:
        return f"{value:.3g}" if abs(value) >= 1e6 else f"{value:.{1 if abs(value) >= 100 else 3}f}"

    shown = {name: v for name, v in scores.items() if isinstance(v, int | float) and name not in TOTALS}
    shown = {name: v for name, v in shown.items() if not name.startswith(SIMPLE)}  # the last lines have it
    if "field_f1" in scores:  # words say little of JSON
        shown = {name: v for name, v in shown.items() if name not in OF_WORDS}
    if {"queries", "passages"} <= scores.keys():  # then the other searches have lines of their own
        shown = {name: v for name, v in shown.items() if not name.startswith(tuple(OTHER_SEARCHES))}
    # Of a mixture's sources, only the first score.
    rest = [name for name in scores if SEPARATOR not in name][1:]
    shown = {
        name: v
        for name, v in shown.items()
        if SEPARATOR not in name or name.partition(SEPARATOR)[0] not in rest
    }
    return "  ".join(f"{name} {number(value)}" for name, value in shown.items())


class _Meter:
    def __init__(self, label: str, total: int, done: int = 0) -> None:
        self._label, self._total, self._shown = label, total, time.monotonic()
        self._bar = console.progress(
            label, total, "", bar_format="{desc} {n}/{total} {bar}{postfix}", initial=done
        )

    def due(self) -> bool:
        seconds = LINE_SECONDS if self._bar.disable else BAR_SECONDS
        return console.speaks() and time.monotonic() - self._shown >= seconds

    def show(self, done: int, per_second: float, *details: str) -> None:
        self._shown = time.monotonic()
        left = [f"{tqdm.format_interval((self._total - done) / per_second)} left"] if per_second else []
        text = "  ".join([*details, *left])
        if self._bar.disable:
            console.say(f"{self._label} {done}/{self._total}  {text}")
        else:
            self._bar.n = done
            self._bar.set_postfix_str(text)

    def close(self) -> None:
        self._bar.close()


class Progress:
    def __init__(self, speed: Speed, losses: Losses, optimizer: Any) -> None:
        self._speed, self._losses, self._optimizer = speed, losses, optimizer
        self._meter: _Meter | None = None
        self.evaluation = EvaluationProgress()

    def training_started(self, trainer: Trainer) -> None:
        self._meter = _Meter("step", trainer.total, trainer.state.iteration)

    def trained(self, trainer: Trainer) -> None:
        if self._meter and self._meter.due():
            output: Any = trainer.state.output
            loss = float(output["loss"]) if output["loss"].is_cpu else self._losses.latest  # a GPU would wait
            name, value = ("reward", output["reward"]) if trainer.update.observed else ("loss", loss)
            self._meter.show(
                trainer.state.iteration,
                self._speed.per_second("updates"),
                *([] if value is None else [f"{name} {value:.3f}"]),
                f"lr {self._optimizer.param_groups[0]['lr']:.2e}",
                *([f"{rate:,.0f} tokens/s"] if (rate := self._speed.per_second("tokens")) else []),
            )

    def close(self) -> None:
        self.evaluation.close()
        if self._meter:
            self._meter.close()


class EvaluationProgress:
    def __init__(self) -> None:
        self._meter: _Meter | None = None
        self._since = 0.0

    def handlers(self) -> list[tuple[Any, ...]]:
        return [
            (Events.STARTED, self._started),
            (Events.ITERATION_COMPLETED, self._evaluated),
            (Events.EPOCH_COMPLETED, self.close),
        ]

    def _started(self, evaluator: Engine) -> None:
        self._meter = _Meter(
            getattr(evaluator.state, "split", "evaluation"), evaluator.state.epoch_length or 0
        )
        self._since = time.monotonic()

    def _evaluated(self, evaluator: Engine) -> None:
        if self._meter and self._meter.due():
            done = evaluator.state.iteration
            self._meter.show(done, done / (time.monotonic() - self._since))

    def close(self) -> None:
        if self._meter:
            self._meter.close()
