"""When validation runs, and where its scores go."""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from ignite_lm import console
from ignite_lm.config.schema import Config
from ignite_lm.data.loaders import EvaluationLoader
from ignite_lm.engine.evaluator import Evaluator
from ignite_lm.engine.events import RunEvents
from ignite_lm.engine.handlers.history import History
from ignite_lm.engine.handlers.speed import Speed
from ignite_lm.engine.handlers.stopping import Interrupted, Stopping
from ignite_lm.engine.head import Head
from ignite_lm.engine.trainer import Trainer


class Result(NamedTuple):
    scores: dict[str, Any]
    predictions: list[dict[str, Any]]
    thresholds: list[dict[str, float]] = []  # for a model with probabilities, what each one gains and loses


def result_of(metrics: dict[str, Any]) -> Result:
    predictions = metrics.pop("predictions", [])
    scores = {name: v for name, v in metrics.items() if isinstance(v, int | float | str)}
    return Result(scores, predictions, own if isinstance(own := metrics.get("thresholds"), list) else [])


def examples_of(predictions: list[dict[str, Any]], count: int = 3) -> str:
    return "\n\n".join(
        f"source:     {console.excerpt(row['source'])}\n"
        f"prediction: {console.excerpt(row['prediction'])}"
        + "".join(f"\nreference:  {console.excerpt(text)}" for text in row["references"][:1])
        for row in predictions[:count]
    )


@dataclass(eq=False)
class Evaluation:
    _trainer: Trainer
    _evaluator: Evaluator
    loaders: Mapping[str, EvaluationLoader]
    _stopping: Stopping
    _history: History
    _speed: Speed
    _config: Config

    def __post_init__(self) -> None:
        update = self._trainer.update
        self.head = Head(update.strategy, update.precision, self._config.eval_batch_size)
        self.last_step = -1
        self.latest = Result({}, [])
        self.baseline: dict[str, Any] = {}

    def score(self, split: str) -> Result:
        self._stopping.check()
        result = result_of(self._evaluator.score(split, self.loaders[split]))
        # A user's metric may differ between ranks, and all must take the same decisions.
        return result._replace(scores=self._trainer.update.strategy.ranks.broadcast(result.scores))

    def _due(self) -> bool:
        step, every = self._trainer.state.iteration, self._config.eval_every or self._trainer.epoch_length
        wanted = self._config.eval_first if step == 0 else step % every == 0 or self._stopping.ending
        return wanted and step != self.last_step

    def _validate(self, more: dict[str, float]) -> None:
        self.latest = scores, predictions, _ = self.score("valid")
        scores |= more
        self._history.log({f"valid/{n}": v for n, v in scores.items() if not isinstance(v, str)})
        if predictions:
            self._history.log({"valid/predictions": examples_of(predictions)})
        if self._trainer.state.iteration == 0:
            self.baseline = scores
        self._trainer.fire_event(RunEvents.EVALUATED)

    def __call__(self, trainer: Trainer) -> None:
        if not self._due() or self._stopping.interrupted:
            return
        # If it is cut short it stays due, and a resume makes it first.
        with self._speed.paused(), contextlib.suppress(Interrupted):
            # Handlers may swap the weights, which are the run's own again only once both events are through.
            trainer.update.whole = False
            trainer.fire_event(RunEvents.EVALUATION_STARTED)
            try:
                calibrates = trainer.update.strategy.objective.calibrates
                plain = contextlib.nullcontext(dict[str, float]())
                with self.head.calibrated(self.loaders["valid"].dataset) if calibrates else plain as found:
                    self._validate(found)
            finally:
                trainer.fire_event(RunEvents.EVALUATION_ENDED)
                trainer.update.whole = True
        self._stopping.agree()

    def mark_done(self, trainer: Trainer) -> None:
        self.last_step = trainer.state.iteration

    def state_dict(self) -> dict[str, Any]:
        return {"last_step": self.last_step, "baseline": self.baseline, "spread": self.head.spread}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.last_step, self.baseline = state["last_step"], state["baseline"]
        self.head.spread = state.get("spread", 0)
