"""Optuna's choice of the next trial, and of when to stop one.

The study is made anew from the ended trials each time, with a seed that follows the trial's number. A stored
study would suggest other settings after a kill, and cannot take a trial up again.
"""

import math
import warnings
from dataclasses import dataclass
from typing import Any

from ignite_lm.config.option import Trait, Values, named
from ignite_lm.config.schema import Config
from ignite_lm.data import sampling
from ignite_lm.tools.sweeping.space import Space, grid

Trial = dict[str, Any]  # as in sweep.json
_AT_RANDOM = 4  # first trials
_BEFORE_PRUNING = 3  # finished trials
_GUIDED, _ATTEMPTS = 5, 300  # at settings that have not been tried


@dataclass(frozen=True)
class Search:
    space: Space
    trials: int
    seed: int

    def _distributions(self) -> dict[str, Any]:
        from optuna import distributions

        def of(values: list[Any], is_range: bool) -> Any:
            if not is_range:
                return distributions.CategoricalDistribution(range(len(values)))
            kind = (
                distributions.IntDistribution if type(values[0]) is int else distributions.FloatDistribution
            )
            return kind(values[0], values[1], log=0 < 10 * values[0] <= values[1] * (1 + 1e-9))

        return {name: of(*varied) for name, varied in self.space.items()}

    def _params(self, settings: Values) -> Values:
        return {
            n: v if self.space[n].is_range else self.space[n].values.index(v) for n, v in settings.items()
        }

    def _study(self, ended: list[Trial], better: str, attempt: int = 0) -> Any:
        import optuna

        optuna.logging.set_verbosity(optuna.logging.ERROR)
        seed = int(sampling.generator(sampling.SWEEP, self.seed, len(ended), attempt).integers(1 << 31))
        study = optuna.create_study(
            direction="minimize" if better == "lower" else "maximize",
            # Among few whole numbers it keeps suggesting its favourite, so the later attempts are at random.
            sampler=optuna.samplers.TPESampler(
                n_startup_trials=_AT_RANDOM if attempt < _GUIDED else len(ended) + 1, seed=seed
            ),
            pruner=optuna.pruners.MedianPruner(n_startup_trials=_BEFORE_PRUNING),
        )
        for trial in ended:
            finished, states = trial["status"] == "finished", optuna.trial.TrialState
            scores = (math.nan if score is None else score for score in trial["curve"])
            study.add_trial(
                optuna.trial.create_trial(
                    # The sampler ignores a failed trial, and takes a pruned one with no scores for the worst.
                    state=states.COMPLETE if finished else states.PRUNED,
                    value=trial["score"] if finished else None,
                    params=self._params(trial["settings"]),
                    distributions=self._distributions(),
                    intermediate_values=dict(enumerate(scores)),
                )
            )
        return study

    def _setting(self, name: str, param: Any) -> Any:
        values, is_range = self.space[name]
        if not is_range:
            return values[param]
        if not isinstance(param, float):
            return param
        # Three digits, and more in a range that is narrow for the size of its values.
        digits = 3 + max(0, round(math.log10(max(map(abs, values)) / (values[1] - values[0]))))
        return min(max(float(f"{param:.{digits}g}"), values[0]), values[1])

    def next_settings(self, ended: list[Trial], better: str) -> Values | None:
        """The lists' combinations come first, each once, in an order that favours none."""
        combinations, tried = grid(self.space), [trial["settings"] for trial in ended]
        order = sampling.generator(sampling.SWEEP, self.seed).permutation(len(combinations))
        fixed = combinations[order[len(ended)]] if len(ended) < len(order) else {}
        for attempt in range(_ATTEMPTS if len(ended) < self.trials else 0):
            (study := self._study(ended, better, attempt)).enqueue_trial(self._params(fixed))
            params = study.ask(self._distributions()).params
            if (settings := {name: self._setting(name, params[name]) for name in self.space}) not in tried:
                return settings
        return None

    @property
    def may_prune(self) -> bool:
        """Not if the trials differ in length, since their evaluations then fall at other parts of the way."""
        return self.space.keys().isdisjoint((*named(Config, Trait.LENGTH), "eval_every", "budget"))

    def should_stop(self, ended: list[Trial], better: str, curve: list[float | None]) -> bool:
        """Whether the best of these scores is behind the finished trials' median at the same evaluation."""
        trial = self._study(ended, better).ask()
        with warnings.catch_warnings(action="ignore"):
            for number, score in enumerate(curve):
                trial.report(math.nan if score is None else score, number)
            return trial.should_prune()
