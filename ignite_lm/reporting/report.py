"""One self-contained HTML page about one run or several."""

import base64
import contextlib
import io
import itertools
import json
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import resources
from typing import Any

import jinja2

from ignite_lm.store.folder import TOTALS, RunFolder

_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#999999")
_DASHES = ("solid", "dashed", "dotted")
_SPLITS = {"baseline": "untrained", "train": "train", "valid": "valid", "test": "test", "speed": "speed"}
# Counts, constants and rescalings of what is drawn already.
_NOT_DRAWN = {*TOTALS, "majority_accuracy"}
_NOT_DRAWN |= {"unigram_nll", "first_sentence_rouge1", "bits_per_byte", "pseudo_word_ppl", "rougeLsum"}
_MOST_POINTS, _PREDICTIONS = 1000, 8


@dataclass(frozen=True)
class Stored:
    name: str
    settings: dict[str, Any]
    metrics: dict[str, Any]
    rows: list[dict[str, Any]]
    predictions: list[dict[str, Any]]
    data: dict[str, Any]

    def scores(self) -> dict[str, float]:
        return {
            f"{label} {name}": value
            for key, label in _SPLITS.items()
            for name, value in self.metrics.get(key, {}).items()
            if isinstance(value, int | float)
        }

    def curve(self, name: str) -> list[tuple[int, float]]:
        points = [(row["step"], row[name]) for row in self.rows if isinstance(row.get(name), int | float)]
        return points[:: -1 - len(points) // _MOST_POINTS][::-1]


def read(folder: RunFolder, metrics: dict[str, Any] | None = None) -> Stored:
    stored, predictions = folder.require(), []
    for split in ("valid", "test"):
        with contextlib.suppress(FileNotFoundError), folder.predictions(split).open("rb") as file:
            predictions = [json.loads(line) for line in itertools.islice(file, _PREDICTIONS)]
    settings = {"workload": stored["workload"], **stored["settings"]}
    del settings["run_dir"]
    return Stored(
        str(folder.path), settings, metrics or folder.result(), folder.rows(), predictions, stored["data"]
    )


def _style(number: int) -> tuple[str, str]:
    return _COLOURS[number % len(_COLOURS)], _DASHES[number // len(_COLOURS) % len(_DASHES)]


def _chart(runs: Sequence[Stored], name: str) -> str:
    """An SVG of numbers alone: all words are the page's, where they are escaped."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(4.2, 2.5))
    axes = figure.add_axes((0.18, 0.12, 0.78, 0.8))
    for number, run in enumerate(runs):
        if points := run.curve(name):
            colour, dashes = _style(number)
            axes.plot(
                *zip(*points, strict=True), color=colour, ls=dashes, lw=1.4, marker="." * (len(points) < 30)
            )
    axes.locator_params(nbins=5)
    axes.locator_params("x", integer=True)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    figure.savefig(svg := io.BytesIO(), format="svg", metadata={"Date": None})
    return base64.b64encode(svg.getvalue()).decode()


def _number(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:,.1f}" if 1000 <= abs(value) < 1e9 else f"{value:.4g}"
    return "" if value is None else f"{value:,}" if type(value) is int else str(value)


def _over_seeds(runs: Sequence[Stored]) -> list[dict[str, Any]]:
    """Mean and standard deviation, for each set of ended runs that differ by their seed alone."""
    groups: dict[str, dict[int, Stored]] = {}
    for run in runs:
        if run.metrics.get("status") in ("finished", "early_stopped"):
            groups.setdefault(json.dumps(run.settings | {"seed": None}), {})[run.settings["seed"]] = run
    found = []
    for group in (list(seeds.values()) for seeds in groups.values() if len(seeds) > 1):
        scores = [run.scores() for run in group]
        shared = {name: [s[name] for s in scores] for name in scores[0] if all(name in s for s in scores)}
        spread = {
            name: (statistics.fmean(v), statistics.stdev(v)) for name, v in shared.items() if len(set(v)) > 1
        }
        found.append({"names": [run.name for run in group], "scores": spread})
    return found


def differently_scored(runs: Sequence[Stored]) -> list[str]:
    """The splits whose scores are over other rows in one run than in another."""

    def rows_of(run: Stored, split: str) -> Any:
        if all("scored" in each.data for each in runs):
            return run.data["scored"].get(split)
        return run.data["fingerprint"], *map(run.settings.get, ("valid_size", "test_size", "eval_limit"))

    scored = {split: [run for run in runs if run.metrics.get(split)] for split in ("valid", "test")}
    return [split for split, own in scored.items() if len({rows_of(run, split) for run in own}) > 1]


def page(runs: Sequence[Stored]) -> str:
    logged = dict.fromkeys(name for run in runs for row in run.rows for name in row)
    drawn = [n for n in logged if n not in ("step", "epoch") and n.removeprefix("valid/") not in _NOT_DRAWN]
    scores = [run.scores() for run in runs]
    names = dict.fromkeys(name for run in runs for name in run.settings)
    settings = {name: [run.settings.get(name) for run in runs] for name in names}
    templates = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    templates.filters["number"] = _number
    return templates.from_string(
        resources.files(__package__).joinpath("report.html").read_text("utf-8")
    ).render(
        runs=runs,
        styles=[_style(number) for number in range(len(runs))],
        charts={name: _chart(runs, name) for name in drawn if any(len(run.curve(name)) > 1 for run in runs)},
        scores={name: [own.get(name) for own in scores] for own in scores for name in own},
        differing={name: row for name, row in settings.items() if row.count(row[0]) < len(row)},
        same={
            name: row[0]
            for name, row in settings.items()
            if row.count(row[0]) == len(row) and row[0] not in (None, [])
        },
        differently_scored=differently_scored(runs),
        seeds=_over_seeds(runs),
    )
