"""A text, or a pair of texts, gets one label, several, or a number."""

import dataclasses
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from ignite.metrics import Metric
from torch import Tensor

from ignite_lm import console
from ignite_lm.config.schema import ClassifyConfig
from ignite_lm.data.batches import Batch, Example
from ignite_lm.data.files.columns import Account
from ignite_lm.data.labelled import texts as reading
from ignite_lm.data.labelled.rows import Labelled
from ignite_lm.data.paired.conversation import trimmed
from ignite_lm.errors import InputError
from ignite_lm.metrics import labels as scores
from ignite_lm.models import classifier, loading
from ignite_lm.models.generation import Decoding
from ignite_lm.workloads import labelling

_SCORES = {
    "single": ("accuracy", "macro_f1", "mcc", "majority_accuracy"),
    "multi": ("accuracy", "macro_f1", "micro_f1"),
    "regression": ("pearson", "spearman", "mse"),
}
_BEST = {"single": "accuracy", "multi": "micro_f1", "regression": "pearson"}


class Classify(labelling.LabellingWorkload):
    config: ClassifyConfig
    schema = ClassifyConfig
    presets = {"quick": labelling.QUICK | {"batch_size": 32, "epochs": 5}}
    best_metric = "accuracy"
    _sample = "labels"

    def _read(self, path: Path) -> tuple[list[Labelled], Account]:
        return reading.read_texts(path, self.config)

    def _problem(self) -> str:
        config = self.config
        if config.problem == "auto":
            if config.trains:
                problem = reading.problem_of(self._whole.rows["train"], config)
            else:
                architecture = loading.read_architecture(config.model or "")
                declared = [
                    name
                    for name, type_ in classifier.PROBLEM_TYPES.items()
                    if type_ and type_ == architecture.problem_type
                ]
                problem = (
                    "regression"
                    if architecture.num_labels == 1 and not declared
                    else (declared or ["single"])[0]
                )
            best = config.best_metric if "best_metric" in config.chosen else _BEST[problem]
            self.config = dataclasses.replace(config, problem=problem, best_metric=best)
        elif config.best_metric == "accuracy" and "best_metric" not in config.chosen:
            self.config = dataclasses.replace(config, best_metric=_BEST[config.problem])
        return self.config.problem

    def _weights(self) -> Tensor | None:
        spec, names = self.config.class_weights, self.config.label_names
        if not (spec and "splits" in vars(self)):  # a model that only predicts has no data, and needs none
            return None
        if self._problem() == "regression":
            raise InputError("--class-weights has no meaning for a number. Drop it, or change --problem.")
        if spec == "balanced":
            rows = self._data.rows.get("train", [])
            counts = Counter(label for row in rows for label in row.labels)
            if self._problem() == "multi":  # the weight of a label's rows against all the others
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

    def build_datasets(self) -> dict[str, list[Example]]:
        for rows in self._whole.rows.values():
            reading.check_problem(rows, self._problem())
        return super().build_datasets()

    def _examples(self, texts: tuple[str, ...], labels: tuple[str, ...] | None) -> list[Example]:
        most = self.codec.most_characters(self.max_length)
        example = self.codec.with_pair([self.codec.encode(text[:most]) for text in texts], self.max_length)
        actual = sorted(labels or (), key=lambda label: self._ids.get(label, 0))
        target: Any = [float(name in actual) for name in self._ids]
        if self._problem() != "multi":
            target = (
                (float(actual[0]) if self._problem() == "regression" else self._ids[actual[0]])
                if actual
                else 0
            )
        return [example | {"target": target, "actual": actual}]

    def _predicted(self, logits: Tensor, batch: Batch) -> list[list[str]]:
        names, rows = self.config.label_names, logits.tolist()
        if self._problem() == "regression":
            return [[f"{row[0]:.6g}"] for row in rows]
        if self._problem() == "multi":
            return [[name for name, logit in zip(names, row, strict=True) if logit > 0] for row in rows]
        return [[names[id_]] for id_ in logits.argmax(-1).tolist()]

    @property
    def _label_separator(self) -> str:
        return self.config.label_separator or ", "

    def build_metrics(self) -> dict[str, Metric]:
        scorer = scores.number_scores if self._problem() == "regression" else scores.label_scores
        return (
            scores.labelling_scores(scorer, _SCORES[self._problem()], self._label_separator)
            | super().build_metrics()
        )

    def inputs(self, path: Path) -> list[tuple[dict[str, Any], tuple[str, ...]]]:
        table, sources, _ = reading.open_table(path, self.config, labelled=False)
        return [(record.fields, tuple(trimmed(field.text(record)) for field in sources)) for record in table]

    def respond(self, texts: Sequence[Any], decoding: Decoding) -> list[str]:
        """A pair is a tuple, or two texts with a tab between them."""
        rows = (text.split("\t", 1) if isinstance(text, str) else text for text in texts)
        return list(map(self._label_separator.join, self.predict([tuple(map(trimmed, row)) for row in rows])))
