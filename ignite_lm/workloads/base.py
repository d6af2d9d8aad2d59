"""What every workload has, and what it may override."""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from ignite.metrics import Metric

from ignite_lm.config.resolve import DATA, Values
from ignite_lm.config.schema import Config
from ignite_lm.data import sampling
from ignite_lm.data.batches import Batch, Example
from ignite_lm.data.cache import Cache, digest
from ignite_lm.data.files import records
from ignite_lm.data.files.sample import sample_files
from ignite_lm.data.files.splits import Splits, find_splits
from ignite_lm.data.loaders import Source
from ignite_lm.data.tokenization.codec import Codec
from ignite_lm.data.tokenization.tokenizer import load_tokenizer, train_tokenizer
from ignite_lm.errors import InputError
from ignite_lm.handlers.best import DIRECTIONS, check_metric
from ignite_lm.metrics.sums import mean
from ignite_lm.models import loading, scratch
from ignite_lm.models.generation import Decoding
from ignite_lm.objectives.base import Objective


class Workload(ABC):
    """Each part is built when it is first used, by its `build_` method."""

    name: ClassVar[str]
    schema: ClassVar[type[Config]] = Config
    presets: ClassVar[Mapping[str, Values]] = {"quick": {"epochs": 1}}
    best_metric = "loss"
    # For scores whose direction is not known from their name: "lower" or "higher".
    better: ClassVar[Mapping[str, str]] = {}
    kind = "masked"  # how a trained tokenizer frames text
    _sample: str | None = None

    def __init_subclass__(cls) -> None:
        cls.name = vars(cls).get("name", cls.__name__.lower())

    def __init__(self, config: Any, saved_tokenizer: Path | None = None) -> None:
        self.config, self._saved_tokenizer = config, saved_tokenizer
        self.settle(best_metric=config.best_metric or self.best_metric)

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
        return {name: mean(name, per) for name, (_, per) in self.objective.terms.items()}

    def corrupt(self, example: Example, rng: np.random.Generator) -> Example:
        """The example as it is seen this time. `rng` follows the example's place in the run."""
        return example

    def infer(self, batch: Batch) -> dict[str, Any]:
        """What evaluation adds to the objective's output, such as generated text."""
        return {}

    def respond(self, texts: Sequence[str], decoding: Decoding) -> list[str]:
        """What the `generate` command answers to each text."""
        raise InputError(f"The {self.name} workload writes nothing. Give it a respond() method.")

    def facts(self) -> dict[str, dict[str, Any]]:
        """More for --dry-run to show, by split."""
        return {}

    def scoring(self) -> dict[str, Any]:
        """The settings that the scores depend on, for metrics.json."""
        return {"max_length": self.max_length}

    def encode(self, text: str) -> list[int]:
        """The ids of a user's text, cut to --max-length and framed as the tokenizer frames text."""
        return self.codec.frame(self.codec.encode(text), self.max_length)

    @cached_property
    def rows(self) -> dict[str, list[dict[str, Any]]]:
        """The rows of each split's tables, with a part held out where there is no validation split."""
        rows = {
            split: [
                record.fields for path in paths for record in records.read_records(path, self.config.encoding)
            ]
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
        if not any(getattr(self.config, name) for name in DATA):
            return self._default_splits()
        return find_splits(self.config, self._sample_files)

    @cached_property
    def fingerprint(self) -> str:
        return digest({split: self._contents(split) for split in self.splits.files})

    @cached_property
    def tokenizer(self) -> Any:
        if self._saved_tokenizer:
            return load_tokenizer(str(self._saved_tokenizer))
        tokenizer = self._build_tokenizer()
        tokenizer.add_tokens(list(self.config.add_token))
        return tokenizer

    @cached_property
    def codec(self) -> Codec:
        return Codec(self.tokenizer)

    @cached_property
    def objective(self) -> Objective:
        torch.manual_seed(self.config.seed)
        return self.build_objective()

    @property
    def positions(self) -> int | None:
        return loading.usable_positions(self.objective.model)

    @cached_property
    def max_length(self) -> int:
        """--max-length. A preset's gives way to a model with fewer positions."""
        asked, usable = self.config.max_length, self.positions
        if usable is not None and asked > usable and "max_length" in self.config.chosen:
            raise InputError(f"--max-length {asked}: the model has only {usable} usable positions. Lower it.")
        return min(asked, usable or asked)

    @cached_property
    def sources(self) -> dict[str, Source]:
        limits = {"train": self.config.train_limit}
        return {
            split: Source(
                sampling.limited(examples, limits.get(split, self.config.eval_limit)),
                self.codec.pad_id,
                self.corrupt,
            )
            for split, examples in sorted(self.build_datasets().items(), key=lambda item: item[0] == "test")
        }

    def find_data(self) -> Splits:
        """Settles --data, where that was left to the default."""
        return self.splits

    def prepare(self, check_best: bool) -> None:
        """Build every part, with the quick checks before the slow work."""
        self.find_data()
        if not (self.config.model or self.config.weights):
            scratch.check_sizes(self.config)
        self.settle(max_length=self.max_length)
        if check_best:
            check_metric(self.config.best_metric, self.build_metrics(), DIRECTIONS | dict(self.better))
        for split in ("train", "valid") if self.config.trains else self.sources:
            if split not in self.sources or not self.sources[split].examples:
                raise InputError(f"The {split} split has no examples. Name some with --{split}.")

    def scored_sources(self) -> dict[str, Source]:
        """Those that are evaluated: `valid` as training goes, and the others once, at the end."""
        return {split: source for split, source in self.sources.items() if split != "train"}

    def settle(self, **values: Any) -> None:
        """Record what a setting came to, once data or model have had their say."""
        self.config = dataclasses.replace(self.config, **values)

    def _sample_files(self) -> dict[str, list[Path]]:
        if self._sample is None:
            raise InputError(f"The {self.name} workload has no built-in sample. Name your files with --data.")
        return sample_files(self._sample, self.cache)

    def _default_splits(self) -> Splits:
        self.settle(data="sample")
        return find_splits(self.config, self._sample_files)

    def _contents(self, split: str) -> list[str]:
        files = [side for path in self.splits.files[split] for side in (path, records.partner(path)) if side]
        return [self.cache.content(path) for path in files]

    def _training_texts(self) -> Iterable[str]:
        return (value for row in self.rows["train"] for value in row.values() if isinstance(value, str))

    def _build_tokenizer(self) -> Any:
        config = self.config
        name = config.tokenizer or (config.model and loading.model_name(config.model))
        if not name and config.weights:
            raise InputError(
                "--weights comes with no tokenizer. Name the one it was trained with in --tokenizer."
            )
        if name and name != "train":
            return load_tokenizer(name)
        if "train" not in self.splits.files:
            raise InputError("There is no training split to train a tokenizer on. Name one with --tokenizer.")
        size = config.vocab_size or 8192

        def train(folder: Path) -> None:
            train_tokenizer(self._training_texts(), size, self.kind).save_pretrained(folder)

        reading = [getattr(config, name, None) for name in ("source", "target", "encoding", "documents")]
        key = (self.name, self._contents("train"), list(self.splits.files), reading, size, self.kind)
        return load_tokenizer(
            str(self.cache.entry("tokenizers", (key, config.valid_size, config.test_size), train))
        )
