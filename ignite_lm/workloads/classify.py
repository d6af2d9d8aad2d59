"""A text, or a pair of texts, gets one label, several, or a number."""

import dataclasses
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ignite_lm import console
from ignite_lm.config.option import Values
from ignite_lm.config.recipes.finetuning import ClassifyRecipe
from ignite_lm.config.schema import ClassifyConfig
from ignite_lm.data.batches import IGNORE, Batch, Example
from ignite_lm.data.files.columns import Input
from ignite_lm.data.labelled import deciding, texts
from ignite_lm.data.labelled.layout import Labelled, reader
from ignite_lm.data.labelled.names import number
from ignite_lm.data.paired.conversation import trimmed
from ignite_lm.data.source import Source
from ignite_lm.engine.metrics import calibration, simple
from ignite_lm.engine.metrics import labels as scores
from ignite_lm.errors import InputError
from ignite_lm.models import classifier, loading
from ignite_lm.models.decoding.settings import Decoding
from ignite_lm.store import exports
from ignite_lm.workloads.labelling import Guess, LabellingWorkload
from ignite_lm.workloads.queries import Query, Wanted

_BEST = {"single": "accuracy", "multi": "micro_f1", "regression": "pearson"}
_MOST_LIKELY = 100  # labels of a row that thresholds are tried on, and that a run's folder keeps


def _of_one(rows: list[Guess]) -> dict[str, Any]:
    candidates = [(row["scores"][0], row["predicted"] == row["actual"]) for row in rows]
    return scores.label_scores(rows) | calibration.of_one(candidates)


def _of_several(rows: list[Guess]) -> dict[str, Any]:
    candidates = [(score, label in row["actual"]) for row in rows for label, score in row["likely"]]
    return scores.label_scores(rows) | calibration.of_several(
        candidates, sum(len(row["actual"]) for row in rows)
    )


_SCORES = {
    "single": (
        _of_one,
        ("accuracy", "macro_f1", "mcc", "majority_accuracy", "calibration_error", "thresholds"),
    ),
    "multi": (_of_several, ("micro_f1", "accuracy", "macro_f1", "calibration_error", "thresholds")),
    "regression": (scores.number_scores, ("pearson", "spearman", "mse")),
}


class Classify(ClassifyRecipe, LabellingWorkload[ClassifyConfig]):
    _sample = "labels"
    _read = staticmethod(texts.read_texts)
    _reader = reader(texts.read_texts)

    @staticmethod
    def _problem_of(config: ClassifyConfig) -> str:
        return config.problem

    @classmethod
    def settings_from_data(cls, config: ClassifyConfig, source: Source) -> Values:
        problem = config.problem
        if config.trains and not config.label_origin:
            named = len(config.label_names) > 1
            problem = deciding.problem_of(cls._seen(source), problem, config.label_separator, named)
        elif problem == "auto" and config.model:
            trained_as = exports.format_record(Path(config.model).expanduser()).get("settings", {})
            problem = trained_as.get("problem") or classifier.own_problem(
                loading.read_architecture(config.model)
            )
        own: Values = {"problem": problem, "best_metric": config.best_metric or _BEST[problem]}
        return super().settings_from_data(dataclasses.replace(config, **own), source) | own

    def _weights(self) -> Tensor | None:
        spec, names = self.config.class_weights, self.config.label_names
        if not (spec and self.config.trains):
            return None
        if self._problem == "regression":
            raise InputError("--class-weights has no meaning for a number. Drop it, or change --problem.")
        if spec == "balanced":
            rows = self._data(self.data_source).rows["train"]
            counts = Counter(label for row in rows for label in row.labels or ())
            if self._problem == "multi":  # the weight of a label's rows against all the others
                return torch.tensor(
                    [max(1, len(rows) - counts[name]) / max(1, counts[name]) for name in names]
                )
            return torch.tensor([len(rows) / len(counts) / max(1, counts[name]) for name in names])
        parts = (part.rpartition("=") for part in spec.split(","))
        given = {self._names.read(name.strip(), True): number(value) for name, _, value in parts}
        if not given.keys() <= set(names) or any(value is None or value < 0 for value in given.values()):
            raise InputError(
                f"--class-weights {spec} is not `balanced` or LABEL=WEIGHT,... "
                f"The labels are {console.some(names, 12)}."
            )
        return torch.tensor([given.get(name, 1.0) for name in names])

    def _examples(self, row: Labelled) -> list[Example]:
        most, ids = self.codec.most_characters(self.max_length), self._names.ids
        example = self.codec.with_pair(
            [self.codec.encode(text[:most]) for text in row.texts], self.max_length
        )
        actual = sorted(row.labels or (), key=lambda label: ids.get(label, 0))
        target: Any = None if row.labels is None else [ids[label] for label in actual if label in ids]
        if self._problem == "regression":
            target = number(actual[0]) if actual else math.nan
            actual = [label.replace(",", ".") for label in actual]
        elif self._problem == "single":
            target = target[0] if target else IGNORE
        return [example | {"target": target, "actual": actual}]

    def _expanded(self, example: Example) -> Example:
        if self._problem != "multi":
            return example
        target = np.full(
            len(self.config.label_names), math.nan if example["target"] is None else 0, np.float32
        )
        target[example["target"] or []] = 1
        return example | {"target": target}

    def _guesses(
        self, logits: Tensor, batch: Batch, top_k: int | None, threshold: float | None
    ) -> list[Guess]:
        names, logits, targets = self.config.label_names, logits.cpu().double(), np.asarray(batch["target"])
        if self._problem == "regression":
            pairs = zip(logits[:, 0].tolist(), targets.tolist(), strict=True)
            return [
                {"predicted": [f"{value:.6g}"], "scores": [], "doubts": [abs(value - actual)]}
                for value, actual in pairs
            ]
        several, guesses = self._problem == "multi", []
        for own, target in zip(
            (logits.sigmoid() if several else logits.softmax(-1)).numpy(), targets, strict=True
        ):
            order = np.argsort(-own, kind="stable")
            ranked = [
                (names[at], float(own[at])) for at in order[: top_k or (_MOST_LIKELY if several else 0)]
            ]
            if several:
                chosen = np.flatnonzero(own > 0.5 if threshold is None else own >= threshold)
                doubt = np.abs(own - target).max()
            else:
                chosen, doubt = order[:1], 1 - (own[target] if target >= 0 else 0)
            guess = {
                "predicted": [names[at] for at in chosen],
                "scores": own[chosen].tolist(),
                "doubts": [float(doubt)],
            }
            guesses.append(
                guess
                | (
                    {"top": ranked}
                    if top_k
                    else {"likely": [item for item in ranked if item[1] >= calibration.LOWEST]}
                )
            )
        return guesses

    def prediction_of(self, guess: Guess, row: Labelled, threshold: float | None = None) -> dict[str, Any]:
        predicted, own = guess["predicted"], guess["scores"]
        if self._problem == "regression":
            return {"prediction": float(predicted[0])}
        top = (
            {"top": [{"label": label, "score": score} for label, score in guess["top"]]}
            if "top" in guess
            else {}
        )
        if self._problem == "multi":
            return {"prediction": predicted, "score": own} | top
        return {"prediction": None if own[0] < (threshold or 0) else predicted[0], "score": own[0]} | top

    def _scores(self) -> tuple[scores.Scorer, Sequence[str]]:
        return _SCORES[self._problem]

    def _simple_method(self, train: Sequence[Labelled]) -> Callable[[list[Labelled]], list[list[str]]]:
        names, targets = self.config.label_names, -torch.ones(len(train), len(self.config.label_names))
        for at, row in enumerate(train):
            if self._problem == "regression":
                targets[at] = number((row.labels or "0")[0]) or 0
            else:
                targets[at, [self._names.ids[label] for label in row.labels or ()]] = 1
        method = simple.WordsAndLinearHead(
            [" ".join(row.texts) for row in train], targets, self._problem != "regression"
        )

        def answer(outputs: np.ndarray) -> list[str]:
            if self._problem == "regression":
                return [str(outputs[0])]
            chosen = np.flatnonzero(outputs > 0) if self._problem == "multi" else [outputs.argmax()]
            return [names[at] for at in chosen]

        return lambda rows: list(map(answer, method([" ".join(row.texts) for row in rows]).numpy()))

    def _joined(self, labels: list[str]) -> str:
        return (self.config.label_separator or ", ").join(labels)

    def _kept(self, guess: Guess, row: Labelled) -> dict[str, Any]:
        references = [self._joined(guess["actual"])] if guess["labelled"] else []
        if self._problem != "multi":
            score = {"score": guess["scores"][0]} if guess["scores"] else {}
            return {"prediction": guess["predicted"][0], "references": references} | score
        likely = dict(guess["likely"])
        labels = [label for label in guess["predicted"] if label in likely]
        lists = {
            "score": [likely[label] for label in labels],
            "predicted_labels": labels,
            "actual_labels": guess["actual"],
        }
        return {"prediction": self._joined(labels), "references": references} | lists

    def infer_from(self, batch: Batch, output: dict[str, Any]) -> dict[str, Any]:
        found = super().infer_from(batch, output)
        if self._problem == "multi":  # an untrained model gives a row thousands, and `likely` has enough
            for guess in found["generated"]:
                guess["scores"] = []
        return found

    @property
    def _texts_wanted(self) -> int:
        """0 for a model that has no run, and may take one or two."""
        return max(map(len, texts.own_columns(self.config, self.source_columns)), default=0)

    def to_query(self, value: str | Sequence[str]) -> Query:
        """In a line, a pair has a tab between its texts."""
        wanted = self._texts_wanted
        text = value.rstrip("\n") if isinstance(value, str) else self._separator.join(value)
        parts = text.split("\t", 0 if wanted == 1 else 1) if isinstance(value, str) else value
        if text.strip() and len(parts) not in ((wanted,) if wanted else (1, 2)):
            advice = "a pair of texts. Put a tab between them" if wanted == 2 else "one text. Give it no more"
            raise InputError(f"{console.excerpt(text, 60)!r}: the model takes {advice}.")
        return Query(text, Labelled(tuple(map(trimmed, parts)), None))

    def file_queries(self, given: Input) -> Iterator[Query]:
        if not (given.has_columns(self.source_columns) or texts.has_label_first(given, self.source_columns)):
            return map(self.to_query, given.lines())
        return (Query(self._separator.join(row.texts), row, row.fields) for row in self._layout(given).rows)

    def row_of_text(self, text: str) -> Labelled:
        return Labelled((text,) * (self._texts_wanted or 1), None)

    def has_tokens(self, row: Labelled, tokenizer: Any) -> bool:
        return tokenizer.encode(*row.texts).ids == self._examples(row)[0]["input_ids"]

    def cuts(self, query: Query, decoding: Decoding) -> bool:
        return bool(self._examples(query.content._replace(labels=None))[0]["cut"])

    def prediction_form(self, decoding: Decoding, wanted: Wanted) -> dict[str, Any]:
        wanted.refuse_but(self.name, "threshold")
        if self._problem == "regression" and (decoding.top_k or wanted.threshold is not None):
            raise InputError(
                "--top-k and --threshold are for probabilities, and this model gives a number. Drop them."
            )
        made_up = {"predicted": ["0"], "scores": [1.0]} | ({"top": [("0", 1.0)]} if decoding.top_k else {})
        return self.prediction_of(made_up, Labelled((), None))

    def predict_queries(
        self, queries: Sequence[Query], decoding: Decoding, wanted: Wanted
    ) -> list[dict[str, Any]]:
        rows = [query.content._replace(labels=None) for query in queries]
        guesses = self.guess(rows, decoding.top_k, wanted.threshold)
        return [
            self.prediction_of(guess, row, wanted.threshold) for guess, row in zip(guesses, rows, strict=True)
        ]

    def answer_queries(self, queries: Sequence[Query], decoding: Decoding) -> list[str]:
        guesses = self.guess([query.content._replace(labels=None) for query in queries])
        return [self._joined(guess["predicted"]) for guess in guesses]
