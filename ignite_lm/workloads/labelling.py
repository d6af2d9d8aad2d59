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
from ignite_lm.config.resolve import SCRATCH, Values
from ignite_lm.config.schema import LabellingConfig
from ignite_lm.data import sampling
from ignite_lm.data.batches import Batch, Example, collate, to_device
from ignite_lm.data.files.columns import Account
from ignite_lm.data.labelled import rows as labelled
from ignite_lm.data.labelled.rows import Labelled
from ignite_lm.data.tokenization.tokenizer import typed_token
from ignite_lm.errors import InputError
from ignite_lm.models import adapting, classifier, loading
from ignite_lm.objectives.labelling import Labelling
from ignite_lm.workloads.base import Workload

QUICK = {"model": "distilbert/distilbert-base-uncased", "max_length": 128, "schedule": "linear", "lr": 1e-4}
QUICK |= {"warmup_steps": 100, "max_warmup_share": 0.1, "weight_decay": 0.01, "eval_batch_size": 64}


class LabellingWorkload(Workload):
    config: LabellingConfig
    objective: Labelling
    limits_itself = True
    _separator = "\n"  # between a row's texts

    @classmethod
    def defaults(cls, given: Values) -> Values:
        values = super().defaults(given)
        if "model" not in given and not given.keys().isdisjoint(SCRATCH):
            del values["model"]
        # Newly initialised weights, a whole model's or an adapter's, need a higher learning rate.
        is_new = "model" not in values or "lora_rank" in given or given.get("random_init")
        return values | ({"lr": 1e-3} if is_new else {})

    @abstractmethod
    def _read(self, path: Path) -> tuple[list[Labelled], Account]: ...

    @abstractmethod
    def _problem(self) -> str:
        """single, multi, regression or tags."""

    @abstractmethod
    def _examples(self, texts: tuple[str, ...], labels: tuple[str, ...] | None) -> list[Example]:
        """Each has `cut`, and the `actual` labels as text. Without `labels` they are made up."""

    @abstractmethod
    def _predicted(self, logits: Tensor, batch: Batch) -> list[list[str]]: ...

    @abstractmethod
    def inputs(self, path: Path) -> list[tuple[dict[str, Any], tuple[str, ...]]]:
        """For `generate`: each row of a file, with its texts or words."""

    def _weights(self) -> Tensor | None:
        return None

    @cached_property
    def _whole(self) -> labelled.LabelledData:
        """Before any rows are held out."""
        return labelled.read_splits(self.splits, self._read)

    @cached_property
    def _data(self) -> labelled.LabelledData:
        data = dataclasses.replace(self._whole, rows=dict(self._whole.rows))
        labelled.hold_out(data, self.config, has_classes=self._problem() != "regression")
        return data

    def _training_texts(self) -> Iterable[str]:
        return (" ".join(row.texts) for row in self._whole.rows["train"])

    def adapt_tokenizer(self) -> None:
        self.tokenizer.pad_token = self.tokenizer.pad_token or self.tokenizer.eos_token
        self.tokenizer.padding_side = "right"

    def _label_names(self) -> tuple[str, ...]:
        """A model that knows all the labels keeps its own, and with them its head."""
        config, problem = self.config, self._problem()
        own = classifier.own_labels(loading.read_architecture(config.model), problem) if config.model else ()
        if not config.trains:
            if not own:
                raise InputError(
                    f"{config.model} has no trained head for {self.name}. Train it, or name another."
                )
            return own
        if problem == "regression":
            return own if len(own) == 1 else ("value",)
        found = {label for row in self._whole.rows["train"] for label in row.labels}
        if len(found) < 2 - (problem == "multi"):
            raise InputError(f"The training rows have only the label {console.some(found)}. Check --target.")
        in_order = sorted(found, key=int) if all(map(str.isdecimal, found)) else sorted(found)
        return own if found <= set(own) else tuple(in_order)

    def build_objective(self) -> Labelling:
        if not self.config.label_names:
            added = self.tokenizer.convert_tokens_to_ids(list(map(typed_token, self.config.add_token)))
            self.config = dataclasses.replace(
                self.config, label_names=self._label_names(), token_rows=tuple(added)
            )
        config, problem = self.config, self._problem()
        dtype = adapting.base_dtype(config, self.in_bf16)
        model = classifier.load_classifier(config, self.tokenizer, config.label_names, problem, dtype)
        objective = Labelling(model, problem, config.max_length, self._weights())
        adapting.choose_what_trains(objective, config)
        return objective

    @cached_property
    def _ids(self) -> dict[str, int]:
        return {name: id_ for id_, name in enumerate(self.config.label_names)}

    @cached_property
    def _encoded(self) -> dict[str, list[Example]]:
        found: dict[str, list[Example]] = {}
        for split, rows in self._data.rows.items():
            if self._problem() != "regression":
                labelled.check_known(rows, self.config.label_names)
            kept = sampling.limited(
                rows, self.config.train_limit if split == "train" else self.config.eval_limit
            )
            found[split] = [
                example | {"row": number, "source": self._separator.join(row.texts)}
                for number, row in enumerate(kept)
                for example in self._examples(row.texts, row.labels)
            ]
            if cut := sum(example["cut"] for example in found[split]):
                console.notice(
                    f"{split}: to fit --max-length {self.max_length}, {cut:,} of {len(kept):,} texts are cut."
                )
        return found

    def build_datasets(self) -> dict[str, list[Example]]:
        return self._encoded

    def data_accounts(self) -> dict[str, Account]:
        counted = {
            split: {"rows": len(rows), "cut": sum(e["cut"] for e in self._encoded[split])}
            for split, rows in self._data.rows.items()
        }
        return {split: self._data.accounts.get(split, {}) | counts for split, counts in counted.items()}

    def all_metrics(self) -> dict[str, Metric]:
        return self.build_metrics()

    def infer_from(self, batch: Batch, output: dict[str, Any]) -> dict[str, Any]:
        predicted = self._predicted(output["logits"], batch)
        keys = [
            {"index": int(batch["index"][at]), "row": int(batch["row"][at])} for at in range(len(predicted))
        ]
        return {
            "generated": [
                key | {"source": source, "predicted": labels, "actual": list(actual)}
                for key, source, labels, actual in zip(
                    keys, batch["source"], predicted, batch["actual"], strict=True
                )
            ]
        }

    @torch.no_grad()
    def predict(self, rows: Sequence[tuple[str, ...]]) -> list[list[str]]:
        parts = [
            example | {"row": at} for at, texts in enumerate(rows) for example in self._examples(texts, None)
        ]
        batch = collate(parts, self.codec.pad_id)
        inputs = to_device(self.objective.prepare(batch), self.objective.model.device)
        found: list[list[str]] = [[] for _ in rows]
        for part, labels in zip(parts, self._predicted(self.objective.logits(inputs), batch), strict=True):
            found[part["row"]] += labels
        return found
