"""A text, or a pair of texts, gets one label, several, or a number."""

import dataclasses
from collections import Counter
from pathlib import Path
from typing import Any

import torch
from ignite.metrics import Metric
from torch import Tensor

from ignite_lm import console
from ignite_lm.config.option import Values
from ignite_lm.config.recipes import ClassifyRecipe
from ignite_lm.config.schema import ClassifyConfig
from ignite_lm.data.batches import Batch, Example
from ignite_lm.data.files.columns import Account
from ignite_lm.data.labelled import texts as reading
from ignite_lm.data.labelled.rows import Labelled
from ignite_lm.data.paired.conversation import trimmed
from ignite_lm.data.source import Source
from ignite_lm.errors import InputError
from ignite_lm.metrics import labels as scores
from ignite_lm.models import classifier, loading
from ignite_lm.workloads import labelling
from ignite_lm.workloads.base import Prepared

_SCORES = {
    "single": ("accuracy", "macro_f1", "mcc", "majority_accuracy"),
    "multi": ("accuracy", "macro_f1", "micro_f1"),
    "regression": ("pearson", "spearman", "mse"),
}
_BEST = {"single": "accuracy", "multi": "micro_f1", "regression": "pearson"}


class Classify(ClassifyRecipe, labelling.LabellingWorkload):
    config: ClassifyConfig
    _sample = "labels"

    @staticmethod
    def _read(path: Path, config: Any) -> tuple[list[Labelled], Account]:
        return reading.read_texts(path, config)

    @staticmethod
    def _problem_of(config: Any) -> str:
        return config.problem

    @classmethod
    def settings_from_data(cls, config: Any, source: Source) -> Values:
        problem = config.problem
        if problem == "auto" and config.trains:
            problem = reading.problem_of(cls._training_rows(source), config)
        elif problem == "auto":
            problem = classifier.own_problem(loading.read_architecture(config.model))
        own: Values = {"problem": problem, "best_metric": config.best_metric or _BEST[problem]}
        return super().settings_from_data(dataclasses.replace(config, **own), source) | own

    def _weights(self) -> Tensor | None:
        spec, names = self.config.class_weights, self.config.label_names
        if not (spec and self.config.trains):
            return None
        if self._problem == "regression":
            raise InputError("--class-weights has no meaning for a number. Drop it, or change --problem.")
        if spec == "balanced":
            rows = self._data(self.data_source).rows.get("train", [])
            counts = Counter(label for row in rows for label in row.labels)
            if self._problem == "multi":  # the weight of a label's rows against all the others
                return torch.tensor(
                    [max(1, len(rows) - counts[name]) / max(1, counts[name]) for name in names]
                )
            return torch.tensor([len(rows) / len(counts) / max(1, counts[name]) for name in names])
        given = {
            name.strip(): reading.number(value)
            for name, _, value in (part.rpartition("=") for part in spec.split(","))
        }
        if not given.keys() <= set(names) or any(value is None or value < 0 for value in given.values()):
            raise InputError(
                f"--class-weights {spec} is not `balanced` or LABEL=WEIGHT,... "
                f"The labels are {console.some(names, 12)}."
            )
        return torch.tensor([given.get(name, 1.0) for name in names])

    def prepare_source(self, source: Source) -> Prepared:
        for rows in self._data(source).rows.values():
            reading.check_problem(rows, self._problem)
        return super().prepare_source(source)

    def _examples(self, texts: tuple[str, ...], labels: tuple[str, ...] | None) -> list[Example]:
        most = self.codec.most_characters(self.max_length)
        example = self.codec.with_pair([self.codec.encode(text[:most]) for text in texts], self.max_length)
        actual = sorted(labels or (), key=lambda label: self._ids.get(label, 0))
        target: Any = [float(name in actual) for name in self._ids]
        if self._problem != "multi":
            target = (
                (float(actual[0]) if self._problem == "regression" else self._ids[actual[0]]) if actual else 0
            )
        return [example | {"target": target, "actual": actual}]

    def _predicted(self, logits: Tensor, batch: Batch) -> list[list[str]]:
        names, rows = self.config.label_names, logits.tolist()
        if self._problem == "regression":
            return [[f"{row[0]:.6g}"] for row in rows]
        if self._problem == "multi":
            return [[name for name, logit in zip(names, row, strict=True) if logit > 0] for row in rows]
        return [[names[id_]] for id_ in logits.argmax(-1).tolist()]

    @property
    def _label_separator(self) -> str:
        return self.config.label_separator or ", "

    def build_metrics(self) -> dict[str, Metric]:
        scorer = scores.number_scores if self._problem == "regression" else scores.label_scores
        return (
            scores.labelling_scores(scorer, _SCORES[self._problem], self._label_separator)
            | super().build_metrics()
        )

    def _table(self, path: Path, config: Any) -> list[tuple[dict[str, Any], tuple[str, ...]]]:
        table, sources, _ = reading.open_table(path, config, labelled=False)
        return [(record.fields, tuple(trimmed(field.text(record)) for field in sources)) for record in table]

    def _split(self, text: str) -> tuple[str, ...]:
        """A pair has a tab between its texts."""
        return tuple(text.split("\t", 1))

    def _joined(self, labels: list[str]) -> str:
        return self._label_separator.join(labels)
