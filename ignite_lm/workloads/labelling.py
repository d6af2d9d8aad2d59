"""What `classify` and `tag` share: labels from the data, a model with a head for them, and predictions."""

import dataclasses
from abc import abstractmethod
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from ignite.metrics import Metric
from torch import Tensor

from ignite_lm import console
from ignite_lm.config.option import Values
from ignite_lm.config.schema import LabellingConfig
from ignite_lm.data import sampling
from ignite_lm.data.batches import Batch, Example, collate, to_device
from ignite_lm.data.files.columns import Account
from ignite_lm.data.labelled import rows as labelled
from ignite_lm.data.labelled.rows import Labelled
from ignite_lm.data.paired.conversation import trimmed
from ignite_lm.data.source import Source
from ignite_lm.errors import InputError
from ignite_lm.models import adapting, classifier, loading
from ignite_lm.models.generation import Decoding
from ignite_lm.objectives.labelling import Labelling
from ignite_lm.workloads.base import Prepared, Query, Workload


class LabellingWorkload(Workload):
    config: LabellingConfig
    objective: Labelling
    scores_by_training_data = continues_text = False
    _separator = "\n"  # between a row's texts

    @staticmethod
    @abstractmethod
    def _read(path: Path, config: Any) -> tuple[list[Labelled], Account]: ...

    @staticmethod
    @abstractmethod
    def _problem_of(config: Any) -> str:
        """single, multi, regression or tags."""

    @property
    def _problem(self) -> str:
        return self._problem_of(self.config)

    @abstractmethod
    def _examples(self, texts: tuple[str, ...], labels: tuple[str, ...] | None) -> list[Example]:
        """Each has `cut`, and the `actual` labels as text. Without `labels` they are made up."""

    @abstractmethod
    def _predicted(self, logits: Tensor, batch: Batch) -> list[list[str]]: ...

    @abstractmethod
    def _split(self, text: str) -> tuple[str, ...]:
        """A typed line's texts or words."""

    @abstractmethod
    def _joined(self, labels: list[str]) -> str: ...

    @abstractmethod
    def _table(self, path: Path, config: Any) -> list[tuple[dict[str, Any], tuple[str, ...]]]:
        """Each row of a file that needs no labels, with its texts or words."""

    def _weights(self) -> Tensor | None:
        return None

    @classmethod
    def _training_rows(cls, source: Source) -> list[Labelled]:
        """Before any are held out."""
        return source.read(labelled.read_splits, cls._read).rows["train"]

    def _data(self, source: Source) -> labelled.LabelledData:
        return source.read(labelled.held_out, self._read, self._problem != "regression")

    @classmethod
    def tokenizer_texts(cls, source: Source) -> Iterable[str]:
        return (" ".join(row.texts) for row in cls._training_rows(source))

    @classmethod
    def configure_tokenizer(cls, tokenizer: Any, config: Any) -> None:
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        tokenizer.padding_side = "right"

    @classmethod
    def settings_from_data(cls, config: Any, source: Source) -> Values:
        return {"label_names": config.label_names or cls._label_names(config, source)}

    @classmethod
    def _label_names(cls, config: Any, source: Source) -> tuple[str, ...]:
        """A model that knows all the labels keeps its own, and with them its head."""
        problem = cls._problem_of(config)
        own = classifier.own_labels(loading.read_architecture(config.model), problem) if config.model else ()
        if not config.trains:
            if not own:
                raise InputError(
                    f"{config.model} has no trained head for {cls.name}. Train it, or name another."
                )
            return own
        if problem == "regression":
            return own if len(own) == 1 else ("value",)
        found = {label for row in cls._training_rows(source) for label in row.labels}
        if len(found) < 2 - (problem == "multi"):
            raise InputError(f"The training rows have only the label {console.some(found)}. Check --target.")
        in_order = sorted(found, key=int) if all(map(str.isdecimal, found)) else sorted(found)
        return own if found <= set(own) else tuple(in_order)

    def build_objective(self) -> Labelling:
        config, dtype = self.config, adapting.base_dtype(self.config, self.in_bf16)
        model = classifier.load_classifier(config, self.tokenizer, config.label_names, self._problem, dtype)
        return Labelling(model, self._problem, config.max_length, self._weights())

    def teacher_classes(self, teacher: Any) -> list[int]:
        ours, theirs = self.config.label_names, teacher.config.label_names
        if len(ours) == len(theirs) == 1:  # a number, whatever its name
            return [0]
        if missing := [label for label in ours if label not in theirs]:
            raise InputError(
                f"--teacher {self.config.teacher} does not know the label {console.some(missing)}. "
                "Train it on this data."
            )
        return [theirs.index(label) for label in ours]

    @cached_property
    def _ids(self) -> dict[str, int]:
        return {name: id_ for id_, name in enumerate(self.config.label_names)}

    def prepare_source(self, source: Source) -> Prepared:
        data, found, accounts = self._data(source), dict[str, list[Example]](), {}
        for split, rows in data.rows.items():
            if self._problem != "regression":
                labelled.check_known(rows, self.config.label_names)
            kept = sampling.limited(rows, self._limit_of(split))
            found[split] = [
                example | {"part": part, "source": self._separator.join(row.texts)}
                for row in kept
                for part, example in enumerate(self._examples(row.texts, row.labels))
            ]
            if cut := sum(example["cut"] for example in found[split]):
                console.notice(
                    f"{split}: to fit --max-length {self.max_length}, {cut:,} of {len(kept):,} texts are cut."
                )
            accounts[split] = data.accounts.get(split, {}) | {"rows": len(rows), "cut": cut}
        return Prepared(found, accounts)

    def shown_target(self, example: Example) -> str:
        return " ".join(example["actual"])

    def all_metrics(self) -> dict[str, Metric]:
        return self.build_metrics()

    def infer_from(self, batch: Batch, output: dict[str, Any]) -> dict[str, Any]:
        predicted = self._predicted(output["logits"], batch)
        keys = [
            {"index": int(batch["index"][at]), "part": int(batch["part"][at])} for at in range(len(predicted))
        ]
        return {
            "generated": [
                key | {"source": source, "predicted": labels, "actual": list(actual)}
                for key, source, labels, actual in zip(
                    keys, batch["source"], predicted, batch["actual"], strict=True
                )
            ]
        }

    def takes_decoding(self) -> bool:
        return False

    def to_query(self, value: str | Sequence[str]) -> Query:
        parts = self._split(value) if isinstance(value, str) else tuple(value)
        return Query(value.rstrip("\n") if isinstance(value, str) else self._separator.join(parts), parts)

    def table_queries(self, path: Path, column: str | None, encoding: str | None) -> list[Query]:
        config = dataclasses.replace(self.config, source=column or self.config.source, encoding=encoding)
        return [self.to_query(parts)._replace(fields=fields) for fields, parts in self._table(path, config)]

    @torch.no_grad()
    def answer_queries(self, queries: Sequence[Query], decoding: Decoding) -> list[str]:
        rows = [tuple(map(trimmed, query.content)) for query in queries]
        parts = [
            example | {"row": at} for at, texts in enumerate(rows) for example in self._examples(texts, None)
        ]
        batch = collate(parts, self.codec.pad_id)
        inputs = to_device(self.objective.prepare(batch), self.objective.model.device)
        found: list[list[str]] = [[] for _ in rows]
        for part, labels in zip(parts, self._predicted(self.objective.logits(inputs), batch), strict=True):
            found[part["row"]] += labels
        return list(map(self._joined, found))
