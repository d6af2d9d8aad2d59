"""What a report knows of one run."""

import contextlib
import itertools
import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ignite_lm import console
from ignite_lm.engine.metrics import answers
from ignite_lm.engine.metrics.directions import SIMPLE_METHODS
from ignite_lm.plugins import function_name
from ignite_lm.running.reporting import comparison
from ignite_lm.running.reporting.labels import Labels
from ignite_lm.store.folder import RunFolder

_SPLITS = {"baseline": "start", "train": "train", "valid": "valid", "test": "test", "speed": "speed"}
_BASELINES = SIMPLE_METHODS | {"chosen_nll": {"the reference": "reference_nll"}}
_LABELLING = ("classify", "tag")
_MOST_POINTS, _PREDICTIONS, _MOST_SCORED = 1000, 4, 20_000


@dataclass(frozen=True)
class Stored:
    name: str
    settings: dict[str, Any]
    metrics: dict[str, Any]
    rows: list[dict[str, Any]]
    predicted: dict[str, list[dict[str, Any]]]  # by split, the predictions that have a reference
    data: dict[str, Any]
    chosen: list[str]
    record: dict[str, Any]  # its config.json
    built_in: str | None  # the workload's name, unless it is a user's own

    @property
    def predicted_split(self) -> str:
        return "test" if self.predicted["test"] else "valid"

    @property
    def predictions(self) -> list[dict[str, Any]]:
        return self.predicted[self.predicted_split]

    @property
    def labels_things(self) -> bool:
        """A user's own workload may have the same name, and other settings."""
        return self.settings["workload"] in _LABELLING and {"lora_rank", "teacher"} <= self.settings.keys()

    @property
    def generates(self) -> bool:
        """Whether its predictions are texts that should be like their references."""
        return not (self.labels_things or self.built_in in ("prefer", "reinforce", "embed", "rerank"))

    @cached_property
    def predicted_rows(self) -> str | None:
        """Equal for runs whose validation predictions can be resampled together."""
        examples = [(row["source"], row["references"]) for row in self.predicted["valid"]]
        usable = examples and (self.generates or self.labels_things)
        return (
            json.dumps([self.labels_things and self.settings.get("problem", "tags"), examples])
            if usable
            else None
        )

    def before_and_after(self) -> list[tuple[dict[str, Any], dict[str, Any]]]:
        """The validation rows that were predicted before training too."""
        before = {row["source"]: row for row in self.predicted["baseline"]}
        return [(before[row["source"]], row) for row in self.predicted["valid"] if row["source"] in before]

    def moved(self) -> dict[str, list[tuple[dict[str, Any], dict[str, Any]]]]:
        """The queries whose answer training has moved up, and down, the furthest first."""
        ranked = (pair for pair in self.before_and_after() if "rank" in pair[1])
        rows = sorted(ranked, key=lambda pair: pair[1]["rank"] / pair[0]["rank"])
        return {
            "better": [(old, new) for old, new in rows if new["rank"] < old["rank"]],
            "worse": [(old, new) for old, new in rows[::-1] if new["rank"] > old["rank"]],
        }

    @cached_property
    def labels(self) -> Labels | None:
        return Labels(self.predictions, self.settings) if self.labels_things and self.predictions else None

    @property
    def score_of_a_row(self) -> str:
        """The name of the score that tells good predictions from bad ones."""
        own = map(function_name, self.settings.get("metric") or ())
        usual = "field_f1" if "field_f1" in self.metrics.get(self.predicted_split, {}) else "rouge1"
        return next((name for name in own if name in self.predictions[0]), usual)

    def worst_fields(self) -> list[dict[str, Any]]:
        if "field_f1" not in self.metrics.get(self.predicted_split, {}):
            return []
        return answers.by_field(
            [answers.compared(row["prediction"], row["references"]) for row in self.predictions]
        )

    def extremes(self) -> dict[str, list[tuple[float, dict[str, Any]]]]:
        scores = comparison.by_example(self.predictions, self.score_of_a_row)
        scored = (
            (score, row) for score, row in zip(scores, self.predictions, strict=True) if score is not None
        )
        ranked = sorted(scored, key=lambda item: -item[0])
        count = min(_PREDICTIONS, (len(ranked) + 1) // 2)
        return {"Best": ranked[:count], "Worst": ranked[count:][::-1][:_PREDICTIONS]}

    def resampled(self, name: str, among: Sequence["Stored"]) -> tuple[str, comparison.Scores]:
        """A score on the validation predictions that all those runs have, and its name."""
        rows, own = self.predicted["valid"], {run.score_of_a_row for run in among}
        usual = own.pop() if len(own) == 1 else "rouge1"
        return (
            comparison.of_labels(Labels(rows, self.settings), name)
            if self.labels_things
            else comparison.of_texts(rows, name, usual)
        )

    def headline(self) -> dict[str, Any]:
        """The run's main score, and what it should be read against."""
        name, valid = self.settings.get("best_metric"), self.metrics.get("valid", {})
        if name in ("loss", "nll") and "best_metric" not in self.chosen:  # as with few validation rows
            compared = (own for own, methods in SIMPLE_METHODS.items() if valid.keys() & methods.values())
            name = next(compared, name)
        against = {"the start": self.metrics.get("baseline", {}).get(name)}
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
    stored = folder.require()
    predicted = {split: list[dict[str, Any]]() for split in ("baseline", "valid", "test")}
    for split in predicted:
        with contextlib.suppress(FileNotFoundError, ValueError), folder.predictions(split).open("rb") as file:
            rows = (
                row for row in map(json.loads, file) if row["references"] or stored["workload"] == "reinforce"
            )
            predicted[split] = list(itertools.islice(rows, _MOST_SCORED))
    settings, plan = {"workload": stored["workload"], **stored["settings"]}, stored["plan"]
    del settings["run_dir"]
    if isinstance(names := settings.get("label_names"), list):
        settings["label_names"] = console.some(names, 12) or None
    if plan["updates"]:  # as they came to be, after --min-steps and the smaller of the two limits
        epochs = round(plan["updates"] / plan["updates_per_epoch"], 2)
        settings |= {"epochs": int(epochs) if epochs.is_integer() else epochs, "max_steps": plan["updates"]}
    metrics = metrics or folder.result()
    own = (stored["data"], stored["chosen"], stored, stored["workload"] if stored["built_in"] else None)
    return Stored(str(folder.path), settings, metrics, folder.rows(), predicted, *own)


def differently_scored(runs: Sequence[Stored]) -> list[str]:
    """The splits whose scores are over other rows in one run than in another."""

    def rows_of(run: Stored, split: str) -> Any:
        if all("scored" in each.data for each in runs):
            return run.data["scored"].get(split)
        return run.data["fingerprint"], *map(run.settings.get, ("valid_size", "test_size", "eval_limit"))

    scored = {split: [run for run in runs if run.metrics.get(split)] for split in ("valid", "test")}
    return [split for split, own in scored.items() if len({rows_of(run, split) for run in own}) > 1]
