"""What `classify` and `tag` share: labels from the data, a model with a head for them, and predictions."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, TypeVar, cast

import numpy as np
import torch
from ignite.metrics import Metric, MetricsLambda
from torch import Tensor

from ignite_lm.config.option import Values
from ignite_lm.config.schema import LabellingConfig
from ignite_lm.data import sampling
from ignite_lm.data.batches import Batch, Example, collate, to_device
from ignite_lm.data.files.columns import Account, Columns, Input
from ignite_lm.data.files.writing import beside
from ignite_lm.data.labelled import deciding, names
from ignite_lm.data.labelled.examples import Examples
from ignite_lm.data.labelled.layout import Labelled, LabelledFile
from ignite_lm.data.labelled.splits import LabelledData, named_rows, read_splits
from ignite_lm.data.rows import Rows, read_files
from ignite_lm.data.source import Source
from ignite_lm.engine.metrics import labels as scores
from ignite_lm.engine.metrics.directions import SIMPLE
from ignite_lm.engine.metrics.sums import Sum
from ignite_lm.engine.objectives.labelling import Labelling
from ignite_lm.errors import InputError
from ignite_lm.models import adapting, classifier
from ignite_lm.workloads import label_account
from ignite_lm.workloads.base import Prepared, Workload
from ignite_lm.workloads.queries import Texts

# Of an example: the `predicted` labels, their `scores`, and `doubts` about the actual ones.
Guess = dict[str, Any]
_MOST_FITTED = 1000  # labels
_MOST_SIMPLE = 20_000  # rows that the simple method learns from
L = TypeVar("L", bound=LabellingConfig)


class LabellingWorkload(Workload[L]):
    objective: Labelling
    scores_by_training_data = continues_text = False
    _separator = "\n"  # between a row's texts

    @staticmethod
    @abstractmethod
    def _read(given: Input, config: L, labelled: bool, trained_on: Columns) -> LabelledFile: ...

    @staticmethod
    @abstractmethod
    def _problem_of(config: L) -> str:
        """single, multi, regression or tags."""

    @abstractmethod
    def _examples(self, row: Labelled) -> list[Example]:
        """As JSON can hold them. Each has `cut`, and the `actual` labels as text."""

    def _expanded(self, example: Example) -> Example:
        return example

    @abstractmethod
    def _guesses(
        self, logits: Tensor, batch: Batch, top_k: int | None, threshold: float | None
    ) -> list[Guess]: ...

    @abstractmethod
    def prediction_of(self, guess: Guess, row: Labelled, threshold: float | None = None) -> dict[str, Any]:
        """The fields that `predict` gives."""

    def judgement(self, guess: Guess, row: Labelled) -> dict[str, Any]:
        """The fields that `audit` gives."""
        return self.prediction_of(guess, row) | {"doubt": max(guess["doubts"])}

    @abstractmethod
    def _scores(self) -> tuple[scores.Scorer, Sequence[str]]: ...

    @abstractmethod
    def _kept(self, guess: Guess, row: Labelled) -> dict[str, Any]:
        """The prediction as a run's folder keeps it."""

    @abstractmethod
    def _simple_method(self, train: Sequence[Labelled]) -> Callable[[list[Labelled]], list[list[str]]]:
        """What it predicts for some rows, once it has learnt from these."""

    def _weights(self) -> Tensor | None:
        return None

    # The labels.

    @property
    def _problem(self) -> str:
        return self._problem_of(self.config)

    @cached_property
    def _names(self) -> names.Names:
        return names.Names(self.config.label_names, self._problem, self.config.label_origin)

    @classmethod
    def _seen(cls, source: Source) -> deciding.Seen:
        return deciding.Seen(source.read(read_files, cls._reader).get("train", []))

    @classmethod
    def settings_from_data(cls, config: L, source: Source) -> Values:
        if config.label_origin:
            return {}
        own, origin = label_account.decide(
            config, cls._problem_of(config), cls.name, lambda: cls._seen(source)
        )
        return {"label_names": own, "label_origin": origin}

    def label_account(self) -> dict[str, Any]:
        return {
            "problem": self._problem,
            "names": self.config.label_names,
            "origin": self.config.label_origin,
        }

    def opening_lines(self, accounts: Mapping[str, Account]) -> dict[str, str]:
        return label_account.opening_lines(self._names, accounts)

    # The model.

    @classmethod
    def tokenizer_texts(cls, source: Source) -> Iterable[str]:
        rows = named_rows(source.read(read_files, cls._reader)["train"], names.Names((), "tags"))
        return (" ".join(row.texts) for row in rows if row.labels is not None)

    @classmethod
    def sample_texts(cls, source: Source) -> Iterable[Texts]:
        for files in source.read(read_files, cls._reader).values():
            for row in sampling.limited(Rows(files, Labelled), sampling.TRIED):
                yield Texts([cls._separator.join(row.texts)])

    @classmethod
    def configure_tokenizer(cls, tokenizer: Any, config: L) -> None:
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        tokenizer.padding_side = "right"

    def build_objective(self) -> Labelling:
        config, dtype = self.config, adapting.base_dtype(self.config, self.in_bf16)
        model = classifier.load_classifier(config, self.tokenizer, self._problem, dtype)
        objective = Labelling(model, self._problem, config.max_length, self._weights())
        is_pretrained = bool(config.model) and not (config.random_init or config.adapter)
        can_fit = is_pretrained and model.has_new_head and len(config.label_names) <= _MOST_FITTED
        self._trains = config.trains  # an opened run's own settings say that it does
        objective.fits_head = config.trains and config.fit_head and can_fit
        objective.calibrates = config.trains and config.calibrate and self._problem != "regression"
        objective.background = self._names.ids.get("O") if self._names.mark_entities else None
        return objective

    def teacher_classes(self, teacher: Any) -> list[int]:
        train = self._data(self.data_source).rows["train"]
        return label_account.teacher_outputs(self.config, self._names, teacher.config, train)

    # The examples.

    def _data(self, source: Source) -> LabelledData:
        return source.read(read_splits, self._reader, self._names)

    @classmethod
    def divide(cls, source: Source) -> None:
        config = cast(L, source.config)
        read_splits(
            source, cls._reader, names.Names(config.label_names, cls._problem_of(config), config.label_origin)
        )

    def labelled_rows(self) -> list[tuple[str, Rows]]:
        """Of each split of each source."""
        sources = self.data_source.each
        every = {
            (split, rows.identity): rows
            for source in sources
            for split, rows in self._data(source).rows.items()
        }
        return [(split, rows) for (split, _), rows in every.items()]

    def prepare_source(self, source: Source) -> Prepared:
        data, found, accounts = self._data(source), dict[str, Examples](), {}
        key = (self.name, self.codec.identity, self.max_length, self._names.identity)
        label_account.check_inputs(self.source_columns, data.rows)
        for split, rows in data.rows.items():
            unlabelled, limit = data.unlabelled[split], self._limit_of(split)
            if not len(rows) and (split != "test" or len(data.rows) == 1):
                raise InputError(
                    f"No row of the {split} split has a label. Check --target, or use `predict` on it."
                )
            kinds = [rows] if split == "train" else [rows, unlabelled]
            samples = [own.numbers[list(sampling.limited(range(len(own)), limit))] for own in kinds]
            kept = named_rows(rows.files, self._names).only(np.sort(np.concatenate(samples)))
            found[split] = own = Examples(
                kept,
                self._examples,
                self._expanded,
                key,
                source.cache,
                self.codec.threadsafe,
                split != "train",
            )
            label_account.check_split(self.config, self._names, split, kept, own.labels)
            counts = {} if self._problem == "regression" else {"labels": own.labels}
            accounts[split] = data.accounts[split] | {"unlabelled": len(unlabelled), "cut": own.cut} | counts
        return Prepared(found, accounts)

    def shown_target(self, example: Example) -> str:
        return " ".join(example["actual"])

    # Evaluation.

    def all_metrics(self) -> dict[str, Metric]:
        return self.build_metrics()

    def build_metrics(self) -> dict[str, Metric]:
        def shown(guess: Guess) -> dict[str, Any]:
            row = Labelled(*guess["row"])
            return beside(row.fields, {"source": self._separator.join(row.texts)} | self._kept(guess, row))

        counted = Sum("loss"), Sum(self.objective.terms["loss"][1])
        loss = MetricsLambda(lambda total, count: total / count if count else None, *counted)
        scorer, names = self._scores()

        def with_simple(guesses: list[Guess]) -> dict[str, Any]:
            if not self._simple:
                return scorer(guesses)
            answers = zip(guesses, self._simple([Labelled(*guess["row"]) for guess in guesses]), strict=True)
            simple = [guess | {"predicted": own, "scores": [1.0] * len(own)} for guess, own in answers]
            return scorer(guesses) | {SIMPLE + names[0]: scorer(simple)[names[0]]}

        return scores.labelling_scores(with_simple, [*names, SIMPLE + names[0]], shown) | {"loss": loss}

    @cached_property
    def _simple(self) -> Callable[[list[Labelled]], list[list[str]]] | None:
        """A model that is only used has no training rows at hand."""
        if not (self._trains and len(self.config.label_names) <= _MOST_FITTED):
            return None
        each = [self._data(source).rows["train"] for source in self.data_source.each]
        most = min(self.config.train_limit or _MOST_SIMPLE, _MOST_SIMPLE // len(each))
        return self._simple_method([row for rows in each for row in sampling.limited(rows, most)])

    def infer_from(self, batch: Batch, output: dict[str, Any]) -> dict[str, Any]:
        guesses = self._guesses(output["logits"], batch, None, None)
        rows = batch.get("row") or [None] * len(guesses)
        own = zip(batch["index"].tolist(), batch["part"].tolist(), batch["actual"], rows, strict=True)
        keys = (
            {
                "index": index,
                "part": part,
                "actual": actual,
                "row": row,
                "labelled": row and row.labels is not None,
            }
            for index, part, actual, row in own
        )
        return {"generated": [guess | key for guess, key in zip(guesses, keys, strict=True)]}

    # Using the trained model.

    def takes_decoding(self) -> bool:
        return False

    def _layout(self, given: Input) -> LabelledFile:
        return self._read(given, self.config, False, self.source_columns)

    @abstractmethod
    def row_of_text(self, text: str) -> Labelled: ...

    @abstractmethod
    def has_tokens(self, row: Labelled, tokenizer: Any) -> bool:
        """Whether an export's tokenizer, from the tokenizers library, gives the row our tokens."""

    def main_score(self, guesses: list[Guess]) -> tuple[str, float]:
        """The one that picked the best model, or else the problem's usual one."""
        scorer, names = self._scores()
        name = self.config.best_metric if self.config.best_metric in names else names[0]
        return str(name), scorer(guesses)[str(name)]

    def _logits(self, batch: Batch) -> Tensor:
        return self.objective.logits(to_device(self.objective.prepare(batch), self.objective.model.device))

    @torch.no_grad()
    def guess(
        self,
        rows: Sequence[Labelled],
        top_k: int | None = None,
        threshold: float | None = None,
        logits: Callable[[Batch], Tensor] | None = None,
    ) -> list[Guess]:
        """`logits` stands in for the model."""
        parts = [
            self._expanded(example) | {"part": at}
            for row in rows
            for at, example in enumerate(self._examples(row))
        ]
        guesses: list[Guess] = []
        for start in range(0, len(parts), size := self.config.eval_batch_size):
            batch = collate(parts[start : start + size], self.codec.pad_id)
            guesses += self._guesses(
                self.objective.of_each_class((logits or self._logits)(batch)), batch, top_k, threshold
            )
        return scores.joined(
            guess | {key: part[key] for key in ("part", "actual")}
            for guess, part in zip(guesses, parts, strict=True)
        )
