"""A sweep's trials as ordinary runs: checked beforehand, stopped when behind, and allowed to fail."""

import json
import math
from dataclasses import dataclass
from typing import Any

from ignite_lm import console
from ignite_lm.config import resolve
from ignite_lm.config.given import gather
from ignite_lm.config.option import Trait, Values, declared, flag, named
from ignite_lm.engine.events import RunEvents
from ignite_lm.engine.metrics.directions import measured_on, redefining
from ignite_lm.engine.parallel.ranks import Ranks
from ignite_lm.errors import InputError, RunError
from ignite_lm.running.build import build_run
from ignite_lm.running.run import Run
from ignite_lm.running.startup.sequence import Setup, start_up
from ignite_lm.store import atomic
from ignite_lm.store.folder import RunFolder
from ignite_lm.tools.diagnostics.trials import silenced
from ignite_lm.tools.sweeping.search import Search, Trial
from ignite_lm.tools.sweeping.space import grid, shown
from ignite_lm.workloads.base import Workload

_EVALUATIONS = 4  # of a trial, at the least. It may be stopped once it is that part of the way
# A trial's own faults. Any other would strike the rest too.
_OF_THE_SETTINGS = ("was not finite", "gave a finite score", "Out of memory")


class Paused(Exception):
    """By --max-time."""


class _Curve(list):
    """A trial's validation scores so far."""

    def state_dict(self) -> dict[str, Any]:
        return {"scores": list(self)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self[:] = state["scores"]


@dataclass(frozen=True)
class Trials:
    workload: type[Workload]
    given: Values
    search: Search
    record: dict[str, Any]  # of the sweep
    ranks: Ranks
    started: float

    def _options(self, settings: Values) -> Values:
        return gather(self.workload.schema, self.given | settings)

    def check(self, whole: bool) -> None:
        """The first combination is started up, and for the `whole` check each that may give other data."""
        options, every = declared(self.workload.schema), grid(self.search.space, with_ranges=True)
        names = [
            name
            for name in (self.search.space if whole else ())
            if options[name].value_type is not float or Trait.SPLITTING in options[name].rules.traits
        ]
        unlike = {json.dumps([own[name] for name in names]): own for own in every[::-1]}.values()
        for settings in every:
            try:
                resolve.check(config := resolve.resolve(self.workload, self._options(settings)))
                if not config.trains:
                    raise InputError("A sweep needs runs that train.")
                if settings in unlike:
                    self._compare(self._start_up(settings))
            except InputError as error:
                raise InputError(f"{error} (The settings tried were {shown(settings)}.)") from None

    def _start_up(self, settings: Values) -> Setup:
        with silenced():
            return start_up(self.workload, self._options(settings), self.ranks)

    def _compare(self, setup: Setup) -> None:
        """Refuse a trial whose score would measure something other than the first's."""
        metric, remedy = setup.config.best_metric or "", "choose another --best-metric."
        if names := redefining(metric, self.search.space):
            raise InputError(f"{flag(names[0])} changes what {metric} measures. To vary it, {remedy}")
        files = {"training data": setup.record["data"]["fingerprint"]} | setup.record["origins"]
        if self.search.space.keys().isdisjoint(named(self.workload.schema, Trait.DATA | Trait.ORIGIN)):
            then = self.record.setdefault("files", files)
            if changed := [name for name in then if files.get(name) != then[name]]:
                raise InputError(
                    f"The sweep's {changed[0]} is not what it started on. "
                    "Restore it, or choose another --run-dir."
                )
        first = self.record.setdefault("basis", own := measured_on(metric, setup.record))
        if others := [name for name in first if own[name] != first[name]]:
            raise InputError(
                f"The trials would differ in their {others[0]}, so their {metric} would not compare. Keep "
                f"that the same, or {remedy}"
            )

    def _is_behind(self, curve: list[float | None]) -> bool:
        return self.search.should_stop(self.record["trials"], self.record["better"], curve)

    def _stop_when_behind(self, run: Run) -> None:
        run.track("sweep", curve := _Curve())

        def judge() -> None:
            if 0 < (step := run.trainer.state.iteration) < run.trainer.total:
                curve.append(atomic.strict(run.evaluator.state.metrics[str(run.config.best_metric)]))
                if step >= run.trainer.total // _EVALUATIONS and self._is_behind(curve):
                    console.say("This trial is behind the earlier ones: stopping.")
                    run.trainer.terminate()

        run.trainer.add_event_handler(RunEvents.EVALUATED, judge)

    def run(self, folder: RunFolder, settings: Values, may_stop: bool) -> Trial:
        trial: Trial = {"settings": settings, "score": None, "status": "failed", "run": str(folder.path)}
        try:
            setup = self._start_up(settings)
        except InputError as refusal:  # of a value inside a range, such as a number of heads
            return trial | self._failure(folder, str(refusal))
        self._compare(setup)
        plan, every = setup.plan, setup.config.eval_every
        is_asked = bool(setup.asked.eval_every)
        del setup  # with its model
        seldom = not is_asked and plan.updates < _EVALUATIONS * (every or plan.updates_per_epoch)
        trial["added"] = {"eval_every": math.ceil(plan.updates / _EVALUATIONS)} if seldom else {}
        return trial | self._outcome(folder, self._options(settings) | trial["added"], may_stop)

    def _failure(self, folder: RunFolder, error: str) -> Trial:
        console.notice(f"{folder.path.name} has failed, and the sweep goes on. {error}")
        return {"error": error, "curve": []}

    def _outcome(self, folder: RunFolder, options: Values, may_stop: bool) -> Trial:
        # On several ranks, running out of memory ends the process, and it is the next start that finds out.
        error = self.ranks.broadcast(folder.result()).get("error", "")
        if any(cause in error for cause in _OF_THE_SETTINGS):
            return self._failure(folder, error)
        options = options | {"run_dir": str(folder.path), "skip_test": True}
        run = build_run(self.workload, options, self.started, final=True, ranks=self.ranks)
        metric = str(run.config.best_metric)
        self.record.update(metric=metric, better="lower" if run.lower_is_better else "higher")
        if may_stop:
            self._stop_when_behind(run)
        try:
            metrics = run.fit()
        except RunError as failure:
            alone = self.ranks.size > 1 and "Out of memory" in str(failure)
            if alone or not any(cause in str(failure) for cause in _OF_THE_SETTINGS):
                raise
            return self._failure(folder, str(failure))
        if metrics["status"] == "interrupted":
            raise Paused
        key = f"valid/{metric}"
        curve = self.ranks.broadcast([row[key] for row in folder.rows() if key in row and row["step"]])
        pruned = may_stop and metrics["status"] == "early_stopped" and self._is_behind(curve)
        own = {"score": metrics["valid"][metric], "curve": curve, "updates": metrics["step"]}
        return own | {"status": "pruned" if pruned else "finished"}
