"""What every workload has, and what it may override."""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from ignite.metrics import Metric

from ignite_lm.config.resolve import DATA, Values
from ignite_lm.config.schema import Config
from ignite_lm.data import sampling
from ignite_lm.data.batches import Batch, Example
from ignite_lm.data.cache import Cache
from ignite_lm.data.files import records
from ignite_lm.data.files.columns import Account, summed
from ignite_lm.data.files.sample import sample_files
from ignite_lm.data.files.splits import Splits, find_splits
from ignite_lm.data.tokenization.codec import Codec
from ignite_lm.data.tokenization.tokenizer import load_tokenizer, train_tokenizer
from ignite_lm.errors import InputError
from ignite_lm.metrics.sums import count, mean
from ignite_lm.models import loading
from ignite_lm.models.generation import Decoding
from ignite_lm.objectives.base import Objective


class Workload(ABC):
    """What differs between workloads. `training/startup.py` calls these methods, and shows in which order."""

    name: ClassVar[str]
    schema: ClassVar[type[Config]] = Config
    presets: ClassVar[Mapping[str, Values]] = {"quick": {"epochs": 1}}
    best_metric = "loss"
    # For scores whose direction is not known from their name: "lower" or "higher".
    better: ClassVar[Mapping[str, str]] = {}
    lm_type = "masked"  # causal, masked or seq2seq; it decides a trained tokenizer's special tokens
    limits_itself = (
        False  # it applies --train-limit and --eval-limit to rows, each of which may be several examples
    )
    _sample: str | None = None
    # Start-up sets these, in this order.
    in_bf16 = False  # whether the step will compute in bf16
    tokenizer: Any
    codec: Codec
    objective: Objective
    sources: Mapping[str, "Workload"] = {}  # in a mixture, a workload like this one for each, by a short name

    def __init_subclass__(cls) -> None:
        cls.name = vars(cls).get("name", cls.__name__.lower())

    def __init__(self, config: Any) -> None:
        self.config = config

    @classmethod
    def is_built_in(cls) -> bool:
        return cls.__module__.startswith(f"{__package__}.")

    @classmethod
    def defaults(cls, given: Values) -> Values:
        """The settings that lie under those that the user gave."""
        preset = given.get("preset", "quick")
        if preset not in cls.presets:
            raise InputError(f"{cls.name} has no --preset {preset}. Choose from {', '.join(cls.presets)}.")
        return dict(cls.presets[preset])

    @abstractmethod
    def build_objective(self) -> Objective:
        """The model, inside the module that computes its loss."""

    @abstractmethod
    def build_datasets(self) -> Mapping[str, Sequence[Example]]:
        """The examples of `train`, `valid` and perhaps `test`. Each is a dict with `input_ids`."""

    def build_metrics(self) -> dict[str, Metric]:
        """ignite metrics over the evaluator's output. By default, the mean of each loss term."""
        terms, left_out = self.objective.terms, self.objective.training_only
        return {name: mean(name, per) for name, (_, per) in terms.items() if name not in left_out}

    def all_metrics(self) -> dict[str, Metric]:
        return self.build_metrics() | {"examples": count("examples")}

    def corrupt(self, example: Example, rng: np.random.Generator) -> Example:
        """The example as it is seen this time. `rng` follows the example's place in the run."""
        return example

    def infer(self, batch: Batch) -> dict[str, Any]:
        """What evaluation adds to the objective's output, such as generated text."""
        return {}

    def infer_from(self, batch: Batch, output: dict[str, Any]) -> dict[str, Any]:
        """The same, for a workload that needs the objective's `output` for it."""
        return self.infer(batch)

    def respond(self, texts: Sequence[str], decoding: Decoding) -> list[str]:
        """What the `generate` command answers to each text."""
        raise InputError(f"The {self.name} workload generates nothing. Give it a respond() method.")

    def facts(self) -> dict[str, dict[str, Any]]:
        """More for --dry-run to show, by split."""
        return {}

    def data_accounts(self) -> dict[str, Account]:
        """By split: the columns that are used and unused, and the rows that are kept, cut and skipped."""
        return {split: {"rows": len(rows)} for split, rows in vars(self).get("rows", {}).items()}

    def all_accounts(self) -> dict[str, Account]:
        if not self.sources:
            return self.data_accounts()
        each = [source.data_accounts() for source in self.sources.values()]
        splits = dict.fromkeys(split for own in each for split in own)
        return {split: summed(own[split] for own in each if own.get(split)) for split in splits}

    def data_as_read(self) -> Any:
        """A value that is equal for two workloads if they read the same from their files."""
        return self.splits.files

    def scoring(self) -> dict[str, Any]:
        """The settings that the scores depend on, for metrics.json."""
        return {"max_length": self.max_length}

    def encode(self, text: str) -> list[int]:
        """The ids of a user's text with the tokenizer's special tokens, cut to --max-length."""
        return self.codec.with_special_tokens(self.codec.encode(text), self.max_length)

    @cached_property
    def rows(self) -> dict[str, list[dict[str, Any]]]:
        """The rows of each split's tables, with a part held out where there is no validation split."""
        reading = records.Reading.of(self.config)
        rows = {
            split: [record.fields for path in paths for record in records.read_records(path, reading)]
            for split, paths in self.splits.files.items()
        }
        train = rows.get("train", [])
        held = sampling.held_out(len(train), self.config, list(rows), "rows") if train else {}
        moved = {number for numbers in held.values() for number in numbers}
        rows |= {split: [train[number] for number in numbers] for split, numbers in held.items()}
        return rows | ({"train": [row for at, row in enumerate(train) if at not in moved]} if held else {})

    @cached_property
    def cache(self) -> Cache:
        return Cache(self.config.cache_dir)

    @cached_property
    def splits(self) -> Splits:
        """Start-up sets it. For `generate` and `export` the files are looked for only if `rows` is read."""
        return self.find_data_files()

    def find_data_files(self) -> Splits:
        named = any(getattr(self.config, name) for name in DATA)
        return self._find(self.config.data) if named else self._default_splits()

    def find_tokenizer(self) -> Any:
        """The tokenizer of a new run: the named one, the model's own, or one trained on the data."""
        config = self.config
        name = config.tokenizer or (config.model and loading.locate(config.model))
        if not name and config.weights:
            raise InputError(
                "--weights comes with no tokenizer. Name the one it was trained with in --tokenizer."
            )
        if name and name != "train":
            return load_tokenizer(name, "--tokenizer" if config.tokenizer else "--model")
        if "train" not in self.splits.files:
            raise InputError("There is no training split to train a tokenizer on. Name one with --tokenizer.")
        size = config.vocab_size or 8192

        def train(folder: Path) -> None:
            train_tokenizer(self._training_texts(), size, self.lm_type).save_pretrained(folder)

        reading = [getattr(config, name, None) for name in ("source", "target", "documents")] + [
            records.Reading.of(config)
        ]
        data = (self.splits.contents("train", self.cache), list(self.splits.files), reading)
        key = ((self.name, *data, size, self.lm_type), config.valid_size, config.test_size)
        return load_tokenizer(str(self.cache.entry("tokenizers", key, train)))

    def adapt_tokenizer(self) -> None:  # noqa: B027
        """Change `tokenizer` in a way that a saved one may not keep. It is called at every start."""

    def fitted_lengths(self) -> Values:
        """The length settings as the model allows them. A preset's give way, and the user's are refused."""
        asked, usable = self.config.max_length, loading.usable_positions(self.objective.model)
        if usable is not None and asked > usable and "max_length" in self.config.chosen:
            raise InputError(f"--max-length {asked}: the model has only {usable} usable positions. Lower it.")
        return {"max_length": min(asked, usable or asked)}

    @property
    def max_length(self) -> int:
        return self.config.max_length

    def final_evaluations(self) -> Mapping[str, Sequence[Example]]:
        """Examples to score at the end beside the test split, by name."""
        return {}

    def _find(self, data: str | tuple[str, ...] | None) -> Splits:
        return find_splits(dataclasses.replace(self.config, data=data), self._sample_files)

    def _default_splits(self) -> Splits:
        return self._find("sample")

    def _sample_files(self) -> dict[str, list[Path]]:
        if self._sample is None:
            raise InputError(f"The {self.name} workload has no built-in sample. Name your files with --data.")
        return sample_files(self._sample, self.cache)

    def _training_texts(self) -> Iterable[str]:
        return (value for row in self.rows["train"] for value in row.values() if isinstance(value, str))
