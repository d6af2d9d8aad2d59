"""The best model so far, in best/."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ignite_lm import console
from ignite_lm.handlers.evaluation import Result
from ignite_lm.parallel.strategies import Strategy
from ignite_lm.store import atomic, checkpoint
from ignite_lm.store.folder import RunFolder

RECORD = "training.json"
Export = Callable[[Path, int, dict[str, Any]], None]  # folder, step, scores


class BestModel:
    """A best/ that is replaced is kept beside the checkpoints while a recent one refers to it.

    A resume can then put back the best/ that agrees with its checkpoint.
    """

    def __init__(self, folder: RunFolder, export: Export, strategy: Strategy, metric: str) -> None:
        self._folder, self._export, self._strategy, self._ranks = folder, export, strategy, strategy.ranks
        self.metric, self.lower_is_better = metric, True
        self.step: int | None = None
        self.result = Result({}, [])
        self.stale = 0  # evaluations since the best

    def _improves(self, scores: dict[str, Any]) -> bool:
        # A model with a NaN loss can still generate text that scores.
        if not all(math.isfinite(scores.get(name, 0)) for name in (self.metric, "nll", "loss")):
            return False
        if self.step is None:
            return True
        gain = scores[self.metric] - self.result.scores[self.metric]
        return gain < 0 if self.lower_is_better else gain > 0

    def consider(self, step: int, result: Result) -> None:
        if step == 0:  # the baseline is no candidate
            return
        if not self._improves(result.scores):
            self.stale += 1
            return
        self._strategy.export(lambda: self._write(step, result))
        self.step, self.result, self.stale = step, result, 0

    def _write(self, step: int, result: Result) -> None:
        if self.step in self._referred_to() and self._folder.best.is_dir():
            atomic.clone_folder(self._folder.best, self._kept(self.step))
        with atomic.new_folder(self._folder.best) as aside:
            self._export(aside, step, result.scores)
            atomic.write_json(aside / RECORD, {"step": step, "valid": result.scores})
        self._folder.write_predictions("valid", result.predictions)

    def load(self) -> None:
        """Put the best model's weights into the objective."""
        self._strategy.load_export(self._folder.best)

    def _kept(self, step: int | None) -> Path:
        return self._folder.path / f".best-{step}"

    def _referred_to(self) -> set[int]:
        recent = checkpoint.listed(self._folder.checkpoints)[-3:]
        return {step for path in recent if (step := checkpoint.manifest(path).get("best_step"))}

    def prune(self) -> None:
        wanted = set(map(self._kept, self._referred_to() - {self.step}))
        for path in set(self._folder.path.glob(".best-*")) - wanted if self._ranks.is_main else ():
            atomic.remove_folder(path)

    def _record(self) -> dict[str, Any]:
        try:
            return atomic.read_json(self._folder.best / RECORD)
        except (FileNotFoundError, ValueError):
            return {}

    def reconcile(self) -> None:
        """Make best/ and the restored state agree."""
        if self._ranks.is_main and self._record().get("step") != self.step:
            if self.step is None:
                atomic.remove_folder(self._folder.best)
            elif self._kept(self.step).is_dir():
                atomic.clone_folder(self._kept(self.step), self._folder.best)
        record = self._ranks.broadcast(self._record())
        if record.get("step") != self.step:
            now = (
                f"the one of step {record['step']} stays" if record else "the next evaluation takes its place"
            )
            console.notice(f"The best model of step {self.step} is gone; {now}.")
            self.step, self.result = record.get("step"), Result(record.get("valid", {}), [])
        elif self._ranks.is_main:
            self._folder.write_predictions("valid", self.result.predictions)

    def state_dict(self) -> dict[str, Any]:
        return {"step": self.step, "stale": self.stale, **self.result._asdict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.step, self.stale = state["step"], state["stale"]
        self.result = Result(state["scores"], state["predictions"])
