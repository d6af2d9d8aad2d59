"""One self-contained HTML page about one run or several."""

import base64
import contextlib
import io
import itertools
import json
import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from importlib import resources
from typing import Any

import jinja2

from ignite_lm.reporting import comparison
from ignite_lm.store.folder import TOTALS, RunFolder

_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#999999")
_DASHES = ("solid", "dashed", "dotted")
_SPLITS = {"baseline": "untrained", "train": "train", "valid": "valid", "test": "test", "speed": "speed"}
# Counts, constants and rescalings of what is drawn already.
_NOT_DRAWN = {*TOTALS, "majority_accuracy"}
_NOT_DRAWN |= {"unigram_nll", "first_sentence_rouge1", "bits_per_byte", "pseudo_word_ppl", "rougeLsum"}
_NOT_DRAWN |= {"ppl", "word_ppl", "rouge2", "distinct_1"}
_BASELINES = {
    "nll": {"token frequencies alone": "unigram_nll"},
    "rouge1": {"the first sentence": "first_sentence_rouge1"},
    "accuracy": {"the commonest label": "majority_accuracy"},
}
_LOSS = "training and validation loss"
_LABELLING = ("classify", "tag")
_MOST_POINTS, _PREDICTIONS, _MOST_SCORED = 1000, 4, 20_000


@dataclass(frozen=True)
class Stored:
    name: str
    settings: dict[str, Any]
    metrics: dict[str, Any]
    rows: list[dict[str, Any]]
    predictions: list[dict[str, Any]]
    data: dict[str, Any]
    chosen: list[str]
    predicted_split: str

    @property
    def labels_things(self) -> bool:
        """A user's own workload may have the same name, and other settings."""
        return self.settings["workload"] in _LABELLING and {"lora_rank", "teacher"} <= self.settings.keys()

    @cached_property
    def example_scores(self) -> list[float]:
        return comparison.example_scores(self.predictions, self.labels_things) if self.predictions else []

    @property
    def example_score(self) -> str:
        return "all labels right, %" if self.labels_things else "ROUGE-1"

    def extremes(self) -> dict[str, list[tuple[float, dict[str, Any]]]]:
        ranked = sorted(zip(self.example_scores, self.predictions, strict=True), key=lambda item: -item[0])
        count = min(_PREDICTIONS, (len(ranked) + 1) // 2)
        return {"Best": ranked[:count], "Worst": ranked[count:][::-1][:_PREDICTIONS]}

    def _labels(self, text: str) -> list[str]:
        if self.settings["workload"] == "tag":
            return text.split(" ")
        several = self.settings["problem"] == "multi"
        return list(filter(None, text.split(self.settings["label_separator"] or ", "))) if several else [text]

    @cached_property
    def label_pairs(self) -> list[tuple[list[str], list[str]]]:
        """Each row's predicted and actual labels, in a run that has classes."""
        if not self.labels_things or self.settings.get("problem") == "regression":
            return []
        return [
            (self._labels(row["prediction"]), self._labels(row["references"][0])) for row in self.predictions
        ]

    def classes(self) -> dict[str, dict[str, float]]:
        from ignite_lm.metrics import labels  # as in `comparison.example_scores`

        items = (
            labels.spans if self.settings["workload"] == "tag" else lambda names: {(name,) for name in names}
        )
        return labels.by_class((items(predicted), items(actual)) for predicted, actual in self.label_pairs)

    def confusion(self) -> tuple[list[str], Counter[tuple[str, str]]]:
        """The labels, and how often each actual one was predicted as each."""
        pairs = [] if self.settings.get("problem") == "multi" else self.label_pairs
        counts = Counter(pair for predicted, actual in pairs for pair in zip(actual, predicted, strict=False))
        return sorted({name for pair in counts for name in pair}), counts

    def headline(self) -> dict[str, Any]:
        """The score that picked the best model, and what it should be read against."""
        name, valid = self.settings.get("best_metric"), self.metrics.get("valid", {})
        against = {"untrained": self.metrics.get("baseline", {}).get(name)}
        against |= {label: valid.get(key) for label, key in _BASELINES.get(name or "", {}).items()}
        found = {"valid": valid.get(name), "test": self.metrics.get("test", {}).get(name)}
        return {"name": name, **found, "against": {label: v for label, v in against.items() if v is not None}}

    def losses(self) -> tuple[str, str]:
        """The training loss and its like in validation."""
        return "train/loss", "valid/loss" if self.curve("valid/loss") else "valid/nll"

    def scores(self) -> dict[str, float]:
        return {
            f"{label} {name}": value
            for key, label in _SPLITS.items()
            for name, value in self.metrics.get(key, {}).items()
            if isinstance(value, int | float)
        }

    def score_table(self) -> tuple[dict[str, dict[str, Any]], list[str]]:
        """The scores of each split, and the names of those that are numbers."""
        splits = {
            label: self.metrics[key]
            for key, label in _SPLITS.items()
            if key != "speed" and self.metrics.get(key)
        }
        names = (name for own in splits.values() for name, value in own.items() if not isinstance(value, str))
        return splits, list(dict.fromkeys(names))

    def curve(self, name: str) -> list[tuple[int, float]]:
        points = [(row["step"], row[name]) for row in self.rows if isinstance(row.get(name), int | float)]
        return points[:: -1 - len(points) // _MOST_POINTS][::-1]


def read(folder: RunFolder, metrics: dict[str, Any] | None = None) -> Stored:
    stored, predictions, predicted = folder.require(), [], ""
    for split in ("valid", "test"):
        with contextlib.suppress(FileNotFoundError, ValueError), folder.predictions(split).open("rb") as file:
            predictions, predicted = (
                [json.loads(line) for line in itertools.islice(file, _MOST_SCORED)],
                split,
            )
    settings, plan = {"workload": stored["workload"], **stored["settings"]}, stored["plan"]
    del settings["run_dir"]
    if plan["updates"]:  # as they came to be, after --min-steps and the smaller of the two limits
        epochs = round(plan["updates"] / plan["updates_per_epoch"], 2)
        settings |= {"epochs": int(epochs) if epochs.is_integer() else epochs, "max_steps": plan["updates"]}
    metrics = metrics or folder.result()
    return Stored(
        str(folder.path),
        settings,
        metrics,
        folder.rows(),
        predictions,
        stored["data"],
        stored["chosen"],
        predicted,
    )


def _style(number: int) -> tuple[str, str]:
    return _COLOURS[number % len(_COLOURS)], _DASHES[number // len(_COLOURS) % len(_DASHES)]


def _chart(runs: Sequence[Stored], name: str) -> str:
    """An SVG of numbers alone: all words are the page's, where they are escaped."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8.4, 3.2) if name == _LOSS else (4.2, 2.5))
    axes = figure.add_axes((0.07, 0.1, 0.91, 0.86) if name == _LOSS else (0.18, 0.12, 0.78, 0.8))
    for number, run in enumerate(runs):
        (colour, dashes), (training, drawn) = _style(number), run.losses() if name == _LOSS else ("", name)
        if points := run.curve(training):
            axes.plot(*zip(*points, strict=True), color=colour, ls=dashes, lw=1, alpha=0.45)
        if points := run.curve(drawn):
            axes.plot(
                *zip(*points, strict=True), color=colour, ls=dashes, lw=1.6, marker="." * (len(points) < 30)
            )
        for step, value in points if drawn.startswith("valid/") else ():
            if step == run.metrics.get("best_step"):
                axes.plot(step, value, "o", color=colour, markerfacecolor="none", markersize=11)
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


def _differences(runs: Sequence[Stored]) -> list[tuple[Stored, comparison.Difference]]:
    """Of each run from the first, where both have predictions for the same examples."""

    def examples(run: Stored) -> list[Any]:
        return [(row["source"], row["references"]) for row in run.predictions]

    alike = (run for run in runs[1:] if run.predictions and examples(run) == examples(runs[0]))
    return [(run, comparison.paired_bootstrap(runs[0].example_scores, run.example_scores)) for run in alike]


def page(runs: Sequence[Stored]) -> str:
    logged = dict.fromkeys(name for run in runs for row in run.rows for name in row)
    scored = {name: name.split("/")[1] for name in logged if name.startswith("valid/")}
    drawn = [n for n in logged if n not in ("step", "epoch") and scored.get(n, n) not in _NOT_DRAWN]
    best = {run.settings.get("best_metric") for run in runs}  # the one that is drawn for each source too
    drawn = [
        n
        for n in drawn
        if n not in scored or f"valid/{scored[n]}" not in set(logged) - {n} or scored[n] in best
    ]
    drawn = [name for name in drawn if not all(name in run.losses() for run in runs)]
    chosen = {"workload", *(name for run in runs for name in run.chosen)}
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
        loss_chart=_chart(runs, _LOSS) if any(run.curve("train/loss") for run in runs) else None,
        chosen=chosen,
        differences=_differences(runs),
        differently_scored=differently_scored(runs),
        seeds=_over_seeds(runs),
    )
