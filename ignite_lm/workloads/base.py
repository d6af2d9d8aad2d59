"""What a workload says about its training. `running/startup/` shows when each method is called."""

import copy
import dataclasses
import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np
from ignite.metrics import Metric, MetricsLambda

from ignite_lm.config.groups import AdapterOptions
from ignite_lm.config.option import Trait, Values, flag, values_of
from ignite_lm.config.recipes.base import Recipe
from ignite_lm.data import sampling
from ignite_lm.data.batches import Batch, Example
from ignite_lm.data.cache import Cache
from ignite_lm.data.files.columns import Account
from ignite_lm.data.files.sample import sample_files
from ignite_lm.data.files.splits import Splits, find_splits
from ignite_lm.data.rows import Reader, read_files
from ignite_lm.data.source import Source, divide_rows, table_rows
from ignite_lm.data.tokenization.codec import Codec
from ignite_lm.data.tokenization.tokenizer import typed_token
from ignite_lm.engine.metrics.ranking import Retriever
from ignite_lm.engine.metrics.sums import Sum, count, mean
from ignite_lm.engine.metrics.whole_split import whole_split_scores
from ignite_lm.engine.objectives.base import Objective
from ignite_lm.errors import InputError
from ignite_lm.models import adapting, loading, scratch
from ignite_lm.workloads.in_use import C, InUse
from ignite_lm.workloads.queries import Texts

_OF_A_FILE = (
    "source",
    "second_source",
    "target",
    "rejected",
    "rating",
    "negative",
    "score_column",
    "class_column",
    "conversation_column",
    "sheet",
    "no_header",
    "encoding",
)
Examples = Mapping[str, Sequence[Example]]


class Prepared(NamedTuple):
    """What one source gave, by split."""

    examples: Examples
    accounts: dict[str, Account]  # the columns that are used and unused, and the rows kept, cut and skipped


class Workload(Recipe, InUse[C], ABC):
    """What differs between workloads."""

    best_metric = loss_metric = "loss"  # the second takes its place where validation has few rows
    # For scores whose direction is not known from their name: "lower" or "higher".
    better: Mapping[str, str] = {}
    lm_type = "masked"  # causal, masked or seq2seq; it decides a trained tokenizer's special tokens
    scores_by_training_data = True  # such as its labels, so `evaluate --test` reads that too
    _sample: ClassVar[str | None] = None
    _reader: ClassVar[Reader]

    # Start-up gives a workload these and its tokenizer, and last of all its objective.
    data_source: Source
    in_bf16: bool  # whether the model computes in bf16, and its own weights do not change
    objective: Objective
    open_retriever: Callable[[str], Retriever]  # by its name, while the examples are made

    def __init_subclass__(cls) -> None:
        cls.name = vars(cls).get("name", cls.__name__.lower())

    def __init__(self, config: C) -> None:
        self.config = config
        self.kept: dict[str, np.ndarray] = {}  # what decided its examples, which the run's folder keeps

    @classmethod
    def is_built_in(cls) -> bool:
        return cls.__module__.startswith(f"{__package__}.")

    # Before there is a model. These take what they need, and change nothing.

    @classmethod
    def find_data(cls, config: C) -> Splits:
        def sample() -> dict[str, list[Path]]:
            if cls._sample is None:
                raise InputError(
                    f"The {cls.name} workload has no built-in sample. Name your files with --data."
                )
            return sample_files(cls._sample, Cache(config.cache_dir))

        named = any(values_of(config, Trait.DATA).values())
        if not named and (columns := [name for name in _OF_A_FILE if name in config.chosen]):
            raise InputError(f"{flag(columns[0])} describes a file, and none is given. Name it with --data.")
        return find_splits(config if named else dataclasses.replace(config, data="sample"), sample)

    @classmethod
    def lm_type_for(cls, config: C) -> str:
        return cls.lm_type

    @classmethod
    def tokenizer_texts(cls, source: Source) -> Iterable[str]:
        """What a new tokenizer is trained on."""
        rows = source.read(table_rows)["train"]
        return (value for row in rows for value in row.values() if isinstance(value, str))

    @classmethod
    def sample_texts(cls, source: Source) -> Iterable[Texts]:
        """Of some rows of each split, for trying the tokenizer and for choosing the lengths."""
        return ()

    @classmethod
    def training_rows(cls, source: Source) -> int:
        """For a workload whose settings follow its data. Those that will be held out may count."""
        return sum(len(file.stored) for file in source.read(read_files, cls._reader)["train"])

    @classmethod
    def divide(cls, source: Source) -> None:  # noqa: B027
        """Hold rows out with no model at hand, which tells `source` its training rows."""

    @classmethod
    def complete_tokenizer(cls, tokenizer: Any, config: C) -> None:  # noqa: B027
        """Add what the workload needs to a new run's tokenizer, which is then saved."""

    @classmethod
    def configure_tokenizer(cls, tokenizer: Any, config: C) -> None:  # noqa: B027
        """Set what a saved tokenizer does not keep, at every start."""

    @classmethod
    def settings_from_data(cls, config: C, source: Source) -> Values:
        return {}

    @classmethod
    def settings_from_targets(cls, config: C, source: Source, codec: Codec) -> Values:
        """Unlike those from the data, these are decided only for a new run."""
        return {}

    # The model.

    @abstractmethod
    def build_objective(self) -> Objective:
        """The model, inside the module that computes its loss."""

    def build_to_answer(self) -> Objective:
        """For a model that is only asked, and so may do without what its loss needs."""
        return self.build_objective()

    def load_model(self, auto_class: Any, **config_values: Any) -> Any:
        """The model that the options ask for, as one of transformers' Auto classes."""
        if not self.config.loads_model:
            raise TypeError("load_model() needs a schema that is derived from ignite_lm.ModelConfig.")
        dtype = adapting.base_dtype(self.config, self.in_bf16)
        return loading.load_as(auto_class, self.config, self.tokenizer, dtype, config_values)

    @cached_property
    def _memory(self) -> dict[str, Any]:
        return json.loads(self.config.remembered or "{}")

    def remember(self, name: str, compute: Callable[[], Any]) -> Any:
        """What `compute` gave at the run's first start, as JSON has it. The run and its exports keep it."""
        if name not in self._memory:
            self._memory[name] = json.loads(json.dumps(compute()))
        return self._memory[name]

    def settings_from_model(self) -> Values:
        """A preset's length gives way to the model's positions, and the user's is refused."""
        config, model, adapters = self.config, self.objective.model, AdapterOptions.of(self.config)
        asked, usable = config.max_length, loading.usable_positions(model)
        if usable is not None and asked > usable and "max_length" in config.chosen:
            raise InputError(f"--max-length {asked}: the model has only {usable} usable positions. Lower it.")
        found: Values = {"max_length": min(asked, usable or asked)}
        found["remembered"] = json.dumps(self._memory) if self._memory else ""
        found["best_metric"] = config.best_metric or self.best_metric
        if "freeze_layers" not in config.chosen and adapters.freeze_layers >= max(1, adapting.depth(model)):
            found["freeze_layers"] = 0  # as in ALBERT, whose layers are all one
        arch = model.config.model_type
        if config.loads_model and not (config.model or config.weights):
            found["arch"] = config.arch or arch
            if any(arch in archs for archs in scratch.ARCHS_OF.values()):
                found["architecture"] = json.dumps(scratch.shape(config, arch))
        if (adapters.lora_rank or adapters.freeze_embeddings) and adapters.token_rows is None:
            found["token_rows"] = self._new_rows() if config.trains else ()
        return found

    def _new_rows(self) -> tuple[int, ...]:
        """The tokens whose embeddings have to learn, even where the rest are frozen."""
        return tuple(self.tokenizer.convert_tokens_to_ids(list(map(typed_token, self.config.add_token))))

    def code_files(self) -> dict[str, str]:
        """By name, the files of a user's functions that decide what is learnt."""
        return {}

    def teacher_classes(self, teacher: Any) -> Any:
        """Which of a teacher's outputs are learnt, as the objective's `learn_from` takes it."""
        return len(self.tokenizer)

    # The examples.

    @cached_property
    def rows(self) -> dict[str, list[dict[str, Any]]]:
        """The rows of each split's tables, with a part held out where there is no validation split."""
        return self.data_source.read(table_rows)

    @property
    def max_length(self) -> int:
        return self.config.max_length

    def encode(self, text: str) -> list[int]:
        """The ids of a user's text with the tokenizer's special tokens, cut to --max-length."""
        return self.codec.with_special_tokens(self.codec.encode(text), self.max_length)

    def build_datasets(self) -> Examples:
        """The examples of `train`, `valid` and perhaps `test`. Each is a dict with `input_ids`."""
        raise InputError(f"The {self.name} workload has no examples. Give it a build_datasets() method.")

    def prepare_source(self, source: Source) -> Prepared:
        """`build_datasets` takes no argument, so it is called on a workload whose `rows` are the source's."""
        reader = self
        if source.is_part:  # what one source leaves there must not reach the next
            reader = copy.copy(self)
            reader.config = dataclasses.replace(self.config, data=source.splits.name)
        if source is not self.data_source:
            reader.data_source = source
            vars(reader).pop("rows", None)
        examples = self._limited(reader.build_datasets())
        if "rows" not in vars(reader):
            return Prepared(examples, {})
        lost = source.read(divide_rows).counts
        return Prepared(
            examples, {split: {"rows": len(own)} | lost.get(split, {}) for split, own in reader.rows.items()}
        )

    def _limit_of(self, split: str) -> int | None:
        return self.config.train_limit if split == "train" else self.config.eval_limit

    def _limited(self, examples: Examples) -> Examples:
        return {split: sampling.limited(own, self._limit_of(split)) for split, own in examples.items()}

    def final_evaluations(self) -> Examples:
        """Examples to score at the end beside the test split, by name."""
        return {}

    def corrupt(self, example: Example, rng: np.random.Generator) -> Example:
        """The example as it is seen this time. `rng` follows the example's place in the run."""
        return example

    def data_facts(self) -> dict[str, dict[str, Any]]:
        """More for --dry-run to show, by split."""
        return {}

    def label_account(self) -> dict[str, Any]:
        """For --dry-run, in a workload that has labels."""
        return {}

    def opening_lines(self, accounts: Mapping[str, Account]) -> dict[str, str]:
        """More to say of the data before a run starts."""
        return {}

    def shown_parts(self, example: Example) -> list[tuple[str, Example]]:
        """For --dry-run: an example's rows, each with what it is."""
        return [("", example)]

    def shown_target(self, example: Example) -> str | None:
        """For --dry-run, where the target is no tokens."""
        return None

    # Evaluation.

    def build_metrics(self) -> dict[str, Metric]:
        """ignite metrics over the evaluator's output. By default, the mean of each term and logged sum."""
        objective = self.objective
        counts = {name: per for name, (_, per) in objective.terms.items()} | objective.logged
        if objective.compares:
            sums = whole_split_scores(objective.compare, counts)
            return {name: MetricsLambda(float, sums[name]) / Sum(per) for name, per in counts.items()}
        return {name: mean(name, per) for name, per in counts.items() if name not in objective.training_only}

    def all_metrics(self) -> dict[str, Metric]:
        return self.build_metrics() | {"examples": count("examples")}

    def infer(self, batch: Batch) -> dict[str, Any]:
        """What evaluation adds to the objective's output, such as generated text."""
        return {}

    def infer_from(self, batch: Batch, output: dict[str, Any]) -> dict[str, Any]:
        """The same, for a workload that needs the objective's `output` for it."""
        return {"described": self.objective.describe(batch)} | self.infer(batch)

    def review_validation(self, scores: Mapping[str, Any]) -> None:  # noqa: B027
        """Give notice of what a validation's scores show to be going wrong."""

    def scoring(self) -> dict[str, Any]:
        """The settings that the scores depend on, for metrics.json."""
        return {"max_length": self.max_length}
