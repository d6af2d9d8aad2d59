"""What a sweep does, on every rank: the trials, the leaders' repeats, and the winner's test."""

import importlib.util
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ignite_lm import console
from ignite_lm.config.given import gather
from ignite_lm.config.option import Trait, Values, declared, named
from ignite_lm.engine.parallel.ranks import Ranks
from ignite_lm.errors import InputError, RunError
from ignite_lm.plugins import function_name
from ignite_lm.store import atomic
from ignite_lm.store.folder import SWEEP, RunFolder
from ignite_lm.tools import scoring
from ignite_lm.tools.sweeping import space as spaces
from ignite_lm.tools.sweeping.folder import SweepFolder
from ignite_lm.tools.sweeping.search import Search, Trial
from ignite_lm.tools.sweeping.trials import Trials
from ignite_lm.workloads.base import Workload

_USUAL_TRIALS = 12


def _number_of_trials(space: spaces.Space, asked: int | None) -> int:
    combinations = len(spaces.grid(space))
    if any(own.is_range for own in space.values()):
        return asked or max(_USUAL_TRIALS, combinations)
    return min(asked or combinations, combinations)


class Sweep:
    def __init__(
        self,
        workload: type[Workload],
        options: Values,
        vary: Sequence[str],
        trials: int | None,
        seeds: int,
        folder: Path,
        started: float,
    ) -> None:
        if not importlib.util.find_spec("optuna"):
            raise InputError("`sweep` needs Optuna. Run `pip install optuna`.")
        given, schema = gather(workload.schema, options), workload.schema
        space = spaces.parse(vary, schema, gather(schema, options | {"config": None}))
        self._search = search = Search(space, _number_of_trials(space, trials), given.get("seed", 0))
        self._seeds, self.ranks = seeds, Ranks.join(given.get("device", "auto"))
        defining = {name: value for name, value in given.items() if not declared(schema)[name].rules.free}
        defining |= {
            name: list(map(function_name, given[name])) for name in named(schema, Trait.CODE) if name in given
        }
        asked = {"workload": workload.name, "settings": defining, "vary": vary}
        self.folder = SweepFolder(folder, asked | {"trials": search.trials, "seeds": seeds}, self.ranks)
        self.record = self.folder.record
        self._trials = Trials(workload, given, search, self.record, self.ranks, started)

    def __call__(self) -> None:
        self._trials.check(whole=not self.folder.resumes)
        with self.folder.opened():
            ended = self.record["trials"]
            while settings := self._search.next_settings(ended, self.record["better"]):
                console.say(f"\nTrial {len(ended) + 1} of {self._search.trials}: {spaces.shown(settings)}")
                self._add("trials", f"trial-{len(ended) + 1:03}", settings)
            self.record["best"] = self.record["best"] or self._winner()
            self.folder.save()

    def _add(self, kind: str, name: str, settings: Values) -> None:
        trial = self._trials.run(
            RunFolder(self.folder.path / name), settings, may_stop=kind == "trials" and self._search.may_prune
        )
        self.record[kind].append(trial)
        self.folder.save()

    def _repeats(self, leader: Trial) -> list[Trial]:
        """The leader with each of its seeds."""
        first, runs = Path(leader["run"]).name, [leader]
        for seed in range(self._search.seed + 1, self._search.seed + self._seeds):
            name = f"{first}-seed-{seed}"
            if not any(Path(own["run"]).name == name for own in self.record["repeats"]):
                console.say(f"\nRepeating {first} with seed {seed}: {spaces.shown(leader['settings'])}")
                self._add("repeats", name, leader["settings"] | {"seed": seed})
            runs += (own for own in self.record["repeats"] if Path(own["run"]).name == name)
        return runs

    def _winner(self) -> dict[str, Any]:
        each = map(self._repeats, self.folder.leaders())
        if not (whole := [runs for runs in each if all(run["status"] == "finished" for run in runs)]):
            raise RunError(f"No trial finished, or none with every seed. See {self.folder.path / SWEEP}.")
        runs = min(whole, key=lambda own: self.folder.badness(statistics.fmean(run["score"] for run in own)))
        winner, scores = self.folder.run_of(runs[0]), [run["score"] for run in runs]
        if self.ranks.is_main:
            atomic.clone_folder(winner.best, self.folder.path / "best")
        best = {key: runs[0][key] for key in ("settings", "added")} | {"run": str(winner.path)}
        return best | {"score": statistics.fmean(scores), "scores": scores, "test": self._tested(winner)}

    def _tested(self, run: RunFolder) -> dict[str, Any]:
        given = self._trials.given
        if given.get("skip_test") or "test" not in run.require()["data"]["scored"]:
            return {}
        own: Values = {
            name: given[name] for name in ("device", "cache_dir", "metric", "reward") if name in given
        }
        return scoring.score(run.path, None, self._trials.workload, own, self.ranks, True).result.scores
