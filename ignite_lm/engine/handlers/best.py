"""The best model so far, in best/."""

import math
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ignite_lm import console
from ignite_lm.engine.handlers.evaluation import Result
from ignite_lm.engine.parallel.strategies import Strategy
from ignite_lm.models.merging import ADAPTER
from ignite_lm.store import atomic, checkpoint, exports
from ignite_lm.store.folder import RunFolder

_AHEAD = "best-of-step-"  # a best model from updates that a kill lost, until the run has made them again
Export = Callable[[Path, int, dict[str, Any]], None]  # folder, step, scores


class BestModel:
    """A best/ that is replaced is kept beside the checkpoints while a recent one refers to it.

    A resume can then put back the best/ that agrees with its checkpoint.
    """

    def __init__(self, folder: RunFolder, export: Export, strategy: Strategy, metric: str) -> None:
        self._folder, self._export, self._strategy, self._ranks = folder, export, strategy, strategy.ranks
        self.metric, self.lower_is_better = metric, True
        self.doubts_the_start = False  # for a loss or a reward over few rows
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
        gain *= -1 if self.lower_is_better else 1
        if self.step == 0 and self.doubts_the_start:
            # Training nearly always gains, so noise must not be enough to prefer the start.
            noise = abs(self.result.scores[self.metric]) / math.sqrt(
                scores.get("tokens") or scores["examples"]
            )
            return gain >= -noise
        if gain:
            return gain > 0
        loss = "loss" if "loss" in scores else "nll"  # it breaks a tie
        return scores.get(loss, 0) < (self.result.scores.get(loss) or 0)

    def consider(self, step: int, result: Result) -> None:
        if self._improves(result.scores):
            self._strategy.export(lambda: self._write(step, result))
            self.step, self.result, self.stale = step, result, 0
        else:
            self.stale += 1
        for path in (
            self._folder.path.glob(f"{_AHEAD}*") if self._ranks.is_main and self.step is not None else ()
        ):
            if exports.record(path).get("step", math.inf) <= step:
                atomic.remove_folder(path)

    def _write(self, step: int, result: Result) -> None:
        if self.step in self._referred_to() and self._folder.best.is_dir():
            atomic.clone_folder(self._folder.best, self._kept(self.step))
        self._replace(step, result.scores)
        self._folder.write_predictions("valid", result.predictions)

    def _replace(self, step: int, scores: dict[str, Any]) -> None:
        with atomic.new_folder(self._folder.best) as aside:
            self._export(aside, step, scores)
            exports.write_record(aside, step, scores)

    def load(self) -> None:
        """Put the best model's weights into the objective."""
        self._strategy.load_export(self._folder.best)

    def _kept(self, step: int | None) -> Path:
        return self._folder.path / f".best-{step}"

    def _referred_to(self) -> set[int]:
        recent = checkpoint.listed(self._folder.checkpoints)[-3:]
        steps = (checkpoint.manifest(path).get("best_step") for path in recent)
        return {step for step in steps if step is not None}

    def prune(self) -> None:
        self.keep_only(self._referred_to() - {self.step})

    def keep_only(self, steps: set[int]) -> None:
        wanted = set(map(self._kept, steps))
        for path in set(self._folder.path.glob(".best-*")) - wanted if self._ranks.is_main else ():
            atomic.remove_folder(path)

    def mend(self, step: int | None, scores: dict[str, Any]) -> bool:
        """Make a damaged or missing best/ again from its step's checkpoint. Whether its model is whole."""
        best, source = self._folder.best, checkpoint.path_of(self._folder.checkpoints, step or 0)
        is_main = self._ranks.is_main
        found = is_main and (exports.damaged_file(best) if best.is_dir() else best)
        if not (damaged := self._ranks.broadcast(found and str(found))):
            return True
        if not self._ranks.broadcast(is_main and checkpoint.is_whole(source)):
            console.notice(f"{damaged} is damaged or missing, and no checkpoint has that model.")
            return self._ranks.broadcast(
                is_main and best.is_dir() and not exports.damaged_file(best, ADAPTER)
            )
        console.notice(f"{damaged} is damaged or missing, and is made again from {source}.")
        now = {name: tensor.to("cpu", copy=True) for name, tensor in self._strategy.weights().items()}
        self._strategy.load_weights(checkpoint.read_weights(source, self._strategy.objective.saved_tensors()))
        self._strategy.objective.take_over(scores)
        self._strategy.export(lambda: self._remake(step or 0, scores))
        self._strategy.load_weights(now)
        return True

    def _remake(self, step: int, scores: dict[str, Any]) -> None:
        """Weights that are whole stay, since a handler may have swapped them for the evaluation."""
        best, sums = self._folder.best, exports.record(self._folder.best).get("crc32", {})
        with atomic.new_folder(best) as aside:
            self._export(aside, step, scores)
            for name, sum_ in sums.items():
                if (best / name).is_file() and atomic.checksum(best / name) == sum_:
                    shutil.copyfile(best / name, aside / name)
                elif (aside / name).is_file() and atomic.checksum(aside / name) != sum_:
                    console.notice(
                        f"The checkpoint's weights are not those that {best} had, so the run's scores are "
                        "not theirs. `evaluate` gives their own."
                    )
            exports.write_record(aside, step, scores)

    def _put_back(self, resumed_at: int) -> None:
        best, there = self._folder.best, exports.record(self._folder.best).get("step")
        if there == self.step:
            return
        if there is not None and there > resumed_at:
            atomic.clone_folder(best, ahead := self._folder.path / f"{_AHEAD}{there}")
            console.notice(f"The best model of step {there} is kept in {ahead} until the run is there again.")
        if self._kept(self.step).is_dir():
            atomic.clone_folder(self._kept(self.step), best)

    def reconcile(self, resumed_at: int) -> None:
        """Make best/ and the restored state agree. Before any evaluation, an earlier start's stays."""
        if self._ranks.is_main:
            self._put_back(resumed_at)
        if self.step is None:
            return
        whole = self.mend(self.step, self.result.scores)
        if not whole and self._ranks.is_main and self._folder.best.is_dir():
            atomic.clone_folder(self._folder.best, rest := self._folder.path / f"best-damaged-{self.step}")
            console.notice(f"What is left of it is kept in {rest}.")
        record = self._ranks.broadcast(whole and exports.record(self._folder.best)) or {}
        if record.get("step") != self.step:
            now = (
                f"the one of step {record['step']} stays" if record else "the next evaluation takes its place"
            )
            console.notice(f"The best model of step {self.step} is gone; {now}.")
            self.step, self.result = record.get("step"), Result(record.get("valid", {}), [])
        elif self._ranks.is_main:
            self._folder.write_predictions("valid", self.result.predictions)

    def start_anew(self) -> None:
        """For when its score can no longer be compared."""
        if self.step is not None and self._ranks.is_main:
            atomic.clone_folder(self._folder.best, kept := self._folder.path / f"earlier-best-{self.step}")
            console.say(f"The best model so far is kept in {kept}.")
        self.step, self.result, self.stale = None, Result({}, []), 0

    def state_dict(self) -> dict[str, Any]:
        return {"step": self.step, "stale": self.stale, **self.result._asdict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.step, self.stale = state["step"], state["stale"]
        self.result = Result(state["scores"], state["predictions"], state.get("thresholds", []))
