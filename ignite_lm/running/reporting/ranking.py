"""Which settings did best on validation, over their seeds, and whether the lead is more than noise."""

import json
import math
import statistics
from collections.abc import Sequence
from typing import Any

from ignite_lm import console
from ignite_lm.config.groups import SavingOptions
from ignite_lm.config.option import declared
from ignite_lm.engine.metrics.directions import DIRECTIONS, measured_on, redefining
from ignite_lm.running.reporting import comparison
from ignite_lm.running.reporting.stored import Stored

Ranked = dict[str, Any]
_T = {
    1: 12.71,
    2: 4.303,
    3: 3.182,
    4: 2.776,
    5: 2.571,
    6: 2.447,
    8: 2.306,
    10: 2.228,
    15: 2.131,
    30: 2.042,
}  # at 97.5%
_INCIDENTAL = {"seed", "cache_dir", "num_workers", "eval_batch_size", "skip_test", "eval_every", "device"}
_INCIDENTAL |= declared(SavingOptions).keys() - {"handler"}


def _by_seeds(first: Sequence[float], second: Sequence[float]) -> float:
    """Half the width of Welch's 95% interval for the difference of the means."""
    parts = [(statistics.variance(own) / len(own), len(own) - 1) for own in (first, second)]
    if not (variance := sum(own for own, _ in parts)):
        return 0.0
    freedom = variance**2 / sum(own**2 / count for own, count in parts)
    return _T[max(count for count in _T if count <= max(1, freedom + 1e-9))] * math.sqrt(variance)


def _lead(first: list[Stored], second: list[Stored], metric: str) -> dict[str, Any]:
    scores = [[run.metrics["valid"][metric] for run in runs] for runs in (first, second)]
    found: dict[str, Any] = {
        "difference": abs(statistics.fmean(scores[0]) - statistics.fmean(scores[1])),
        "over": None,
    }
    if min(map(len, scores)) > 1:
        return found | {"over": "seeds", "beyond_noise": found["difference"] > _by_seeds(*scores)}
    if len(first) == len(second) == 1 and (first[0].predicted_rows or 0) == second[0].predicted_rows:
        (name, one), (_, other) = (runs[0].resampled(metric, [*first, *second]) for runs in (first, second))
        if name == metric:
            gap = comparison.paired_bootstrap(one, other, len(first[0].predicted["valid"]))
            return found | {"over": "examples", "beyond_noise": not gap.low <= 0 <= gap.high}
    return found | {"beyond_noise": None}


def rank(runs: Sequence[Stored], is_one_sweep: bool = False) -> Ranked:
    """By the first run's --best-metric. Runs that differ in their seed alone are one entry."""
    metric = runs[0].settings.get("best_metric") or ""
    scored = [run for run in runs if isinstance(run.metrics.get("valid", {}).get(metric), int | float)]
    ended = [run for run in scored if run.metrics["status"] in ("finished", "early_stopped")]
    own = (run.metrics.get("better") for run in ended if run.settings.get("best_metric") == metric)
    better = next(filter(None, own), DIRECTIONS.get(metric))
    groups: dict[str, dict[int, Stored]] = {}
    for run in ended if better else ():
        key = json.dumps({name: value for name, value in run.settings.items() if name not in _INCIDENTAL})
        same = groups.setdefault(key, {})
        (groups.setdefault(run.name, {}) if run.settings["seed"] in same else same)[run.settings["seed"]] = (
            run
        )
    chosen = dict.fromkeys(
        ["workload", *(name for run in ended for name in run.chosen if name not in _INCIDENTAL)]
    )
    differing = [name for name in chosen if len({json.dumps(run.settings.get(name)) for run in ended}) > 1]

    bases = [measured_on(metric, run.record) for run in ended]
    unshared = [name for name in bases[0] if len({own[name] for own in bases} - {None}) > 1] if bases else []

    def entry(group: list[Stored]) -> dict[str, Any]:
        scores = [run.metrics["valid"][metric] for run in group]
        return {
            "settings": {name: group[0].settings.get(name) for name in differing},
            "mean": statistics.fmean(scores),
            "spread": statistics.stdev(scores) if scores[1:] else None,
            "runs": [run.name for run in group],
            "stopped_early": any(run.metrics["status"] == "early_stopped" for run in group),
        }

    sign, each = 1 if better == "lower" else -1, (list(seeds.values()) for seeds in groups.values())
    ordered = sorted(each, key=lambda group: sign * entry(group)["mean"])
    if is_one_sweep:  # its winner is the best of the trials that it repeated. One seed's luck does not count
        ordered.sort(key=lambda group: -len(group))
    names = {run.name for group in ordered for run in group}
    return {
        "metric": metric,
        "better": better,
        "ranking": list(map(entry, ordered)),
        "lead": _lead(ordered[0], ordered[1], metric) if ordered[1:] else None,
        "redefined_by": list(dict.fromkeys([*redefining(metric, differing), *unshared])),
        "unranked": [run.name for run in runs if run.name not in names],
    }


def verdict(ranked: Ranked) -> str:
    if names := ranked["redefined_by"]:
        return f"The runs differ in {console.some(names)}, so their {ranked['metric']} does not compare."
    if not (lead := ranked["lead"]):
        return ""
    if not lead["difference"]:
        return "The first two tie."
    said = f"The first leads the second by {lead['difference']:.3g}"
    if lead["beyond_noise"] is None:
        return f"{said}. Runs with several seeds would show whether that is more than noise."
    return (
        f"{said}, which is {'beyond' if lead['beyond_noise'] else 'within'} the noise of the {lead['over']}."
    )


def as_text(ranked: Ranked) -> str:
    entries = ranked["ranking"]
    rows = [["", f"valid {ranked['metric']}", "seeds", *entries[0]["settings"], "run"]]
    for place, own in enumerate(entries, 1):
        score = f"{own['mean']:.4g}" + (f" ± {own['spread']:.2g}" if own["spread"] is not None else "")
        settings = (console.excerpt(str(value), 40) for value in own["settings"].values())
        name = own["runs"][0] + " (stopped early)" * own["stopped_early"]
        rows.append([str(place), score, str(len(own["runs"])), *settings, name])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    left = f"Not ranked, for lack of that score or of an end: {console.some(ranked['unranked'])}."
    return "\n".join(filter(None, [*lines, verdict(ranked), left * bool(ranked["unranked"])]))
