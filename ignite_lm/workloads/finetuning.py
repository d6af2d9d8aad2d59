"""What the fine-tuning workloads share: one path for paired data, and one for generation."""

import dataclasses
from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, ClassVar, TypeVar

import numpy as np
from ignite.metrics import Metric

from ignite_lm.config.groups import MetricOptions
from ignite_lm.config.json_schema import KEYS
from ignite_lm.config.option import Trait, Values, declared, values_of
from ignite_lm.config.schema import PairedConfig
from ignite_lm.data import sampling
from ignite_lm.data.batches import Batch, Example
from ignite_lm.data.files.columns import Account
from ignite_lm.data.paired import encoded
from ignite_lm.data.paired.conversation import Conversation, by_source, trimmed
from ignite_lm.data.paired.formats import Format
from ignite_lm.data.paired.reading import PAIRS
from ignite_lm.data.rows import Divided, read_splits
from ignite_lm.data.source import Source
from ignite_lm.data.tokenization.codec import Codec
from ignite_lm.engine.metrics.functions import Function
from ignite_lm.engine.metrics.generated import NAMES, generation_scores
from ignite_lm.engine.metrics.sums import token_scores
from ignite_lm.engine.objectives.base import Objective
from ignite_lm.engine.objectives.token_prediction import TokenPrediction
from ignite_lm.errors import InputError
from ignite_lm.models import adapting, loading
from ignite_lm.models.decoding.generation import Generated, generate
from ignite_lm.models.decoding.settings import Decoding, prompt_room, set_decoding
from ignite_lm.plugins import function_name
from ignite_lm.store.folder import TOTALS
from ignite_lm.workloads import json_outputs
from ignite_lm.workloads.base import Prepared, Workload
from ignite_lm.workloads.framings import Framing
from ignite_lm.workloads.in_use import MANY
from ignite_lm.workloads.queries import Cut, Query, Texts

_LONGEST_TEXT = 1 << 16  # characters of a cell that a tokenizer is trained on
_EVALUATED = 1 << 15  # tokens in a batch, if all its rows had the most
_TRIED = 8  # rows that a user's function is tried on


P = TypeVar("P", bound=PairedConfig)


class Finetuning(Workload[P]):
    lm_type, loss_metric = "causal", "nll"
    scores_by_training_data = continues_text = False
    marks_cuts = True
    _sample = "summaries"
    _reader = PAIRS
    _simple_score: ClassVar[str | None] = None

    @classmethod
    def tokenizer_texts(cls, source: Source) -> Iterable[str]:
        rows = source.read(read_splits, cls._reader).rows["train"]
        return (text[:_LONGEST_TEXT] for each in rows for text in (each.source, *each.references))

    @classmethod
    def sample_texts(cls, source: Source) -> Iterable[Texts]:
        for rows in source.read(read_splits, cls._reader).rows.values():
            for each in sampling.limited(rows, sampling.TRIED):
                inputs = [turn.content + turn.fields for turn in each.context]
                yield Texts([*inputs, each.variables] if each.variables else inputs, each.references)

    @classmethod
    def divide(cls, source: Source) -> None:
        source.read(read_splits, cls._reader)

    @classmethod
    def settings_from_targets(cls, config: P, source: Source, codec: Codec) -> Values:
        splits = [part.read(read_splits, cls._reader).rows for part in source.each]
        parts = [own["train"] if config.trains else [*own.values()][-1] for own in splits]
        found = json_outputs.settings(config, parts, codec)
        if "generate" in config.chosen and not values_of(config)["generate"]:
            found.pop("best_metric", None)
        if specs := MetricOptions.of(config).metric:
            found |= {"generate": True, "best_metric": function_name(specs[0])}
        open_ = {"remembered", *declared(config)} - config.chosen
        return {name: value for name, value in found.items() if name in open_}

    @cached_property
    def _functions(self) -> list[Function]:
        return self._named_apart(
            [Function.load("--metric", spec) for spec in MetricOptions.of(self.config).metric]
        )

    def _named_apart(self, functions: list[Function], *more: str) -> list[Function]:
        taken = {*NAMES, *TOTALS, *token_scores(), "source", "prediction", "references", "cut", *more}
        for function in functions:
            if function.name in taken:
                raise InputError(
                    f"{function.label}: there is a score named {function.name} already. Rename it."
                )
            taken.add(function.name)
        return functions

    @cached_property
    def better(self) -> Mapping[str, str]:  # type: ignore[override]
        return {function.name: "higher" for function in self._functions}

    def output_schema(self, decoding: Decoding) -> str | None:
        given, ends = (
            decoding.json_schema or self.config.json_schema,
            self.objective.model.generation_config.eos_token_id,
        )
        return json_outputs.schema_of(given, self._memory.get(KEYS), self.codec, ends)

    def queries_at_once(self) -> int:
        return MANY

    def _generate(self, prompts: Sequence[Sequence[int]], decoding: Decoding) -> list[Generated]:
        decoding = dataclasses.replace(decoding, json_schema=self.output_schema(decoding))
        return generate(self.objective.model, prompts, decoding, self.codec)

    @property
    @abstractmethod
    def _framing(self) -> Framing: ...

    @property
    def _generates(self) -> bool:
        return True

    def _load_model(self) -> Any:
        config = self.config
        model = loading.load_model(
            config, self.lm_type, self.tokenizer, adapting.base_dtype(config, self.in_bf16)
        )
        positions, new_tokens = loading.usable_positions(model), config.max_new_tokens
        if positions and new_tokens >= positions and "max_new_tokens" not in config.chosen:
            new_tokens = positions // 2
        decoding: Values = values_of(config, Trait.DECODING) | {"max_new_tokens": new_tokens}
        set_decoding(model, self.codec, Decoding(**decoding), **self._framing.generation_tokens(model))
        return model

    def build_objective(self) -> TokenPrediction:
        return TokenPrediction(self._load_model(), self.lm_type, self.config.max_length)

    def build_to_answer(self) -> Objective:
        return Objective(self._load_model())

    def _new_rows(self) -> tuple[int, ...]:
        return (*super()._new_rows(), *self._framing.unlearnt_tokens(self.objective.model, self.max_length))

    def settings_from_model(self) -> Values:
        new_tokens = self.objective.model.generation_config.max_new_tokens
        found, config = super().settings_from_model() | {"max_new_tokens": new_tokens}, self.config
        if self._generates and config.trains and "eval_batch_size" not in config.chosen:
            # A step of decoding reads all the weights, however few its rows.
            found["eval_batch_size"] = max(
                config.eval_batch_size, min(128, _EVALUATED // found["max_length"])
            )
        return found

    def _format_for(self, new_tokens: int | None = None) -> Format:
        model, length = self.objective.model, self.max_length
        return self._framing.format(model, length, prompt_room(model, length, new_tokens))

    @property
    def _data(self) -> Divided:
        return self.data_source.read(read_splits, self._reader)

    def _evaluated(self, rows: Sequence[Conversation], format_: Format) -> encoded.Encoded:
        rows = list(sampling.limited(by_source(rows), self.config.eval_limit))
        return encoded.for_scoring(rows, format_, self.data_source.cache, [each.references for each in rows])

    def _encoded(self, split: str, rows: Any, format_: Format) -> Any:
        if split == "train":
            examples = encoded.for_training(rows, self.config.train_limit, format_, self.data_source.cache)
        else:
            examples = self._evaluated(rows, format_)
            if self._functions:
                self._try_functions(
                    [row for row in sampling.limited(examples, 8 * _TRIED) if row["references"]]
                )
        self._check_fit(split, examples)
        return examples

    def _check_fit(self, split: str, examples: Any) -> None:
        if examples.too_long == examples.rows:
            raise InputError(f"No target of the {split} split fits --max-length {self.max_length}. Raise it.")

    def prepare_source(self, source: Source) -> Prepared:
        data, format_ = source.read(read_splits, self._reader), self._format_for()
        found = {split: self._encoded(split, rows, format_) for split, rows in data.rows.items()}
        counts = {split: {"cut": own.cut, "too_long": own.too_long} for split, own in found.items()}
        return Prepared(found, {split: data.accounts[split] | own for split, own in counts.items()})

    def build_metrics(self) -> dict[str, Metric]:
        if not self._generates:
            return token_scores()
        in_json = KEYS in self._memory
        return generation_scores(self._simple_score, in_json, self._functions) | token_scores()

    def infer(self, batch: Batch) -> dict[str, Any]:
        rows = [row for row, references in enumerate(batch.get("references", [])) if references]
        outputs = self._generate([batch["prompt"][row] for row in rows], Decoding())
        return {"generated": [self._output_row(batch, *each) for each in zip(rows, outputs, strict=True)]}

    def _output_row(self, batch: Batch, row: int, output: Generated) -> dict[str, Any]:
        found = {key: batch[key][row] for key in ("source", "messages", "fields")}
        found |= {"index": int(batch["index"][row]), "references": list(batch["references"][row])}
        return found | {"prediction": self._text_of(output), "ids": output.ids, "at_limit": output.at_limit}

    def _text_of(self, output: Generated) -> str:
        return trimmed(self.codec.decode(output.ids))

    def _try_functions(self, examples: Sequence[Example]) -> None:
        """On right answers, or else on the prompts, so that a fault shows before training and not in it."""
        tried = []
        for row in sampling.limited(examples, _TRIED):
            text = next(iter(row["references"]), row["source"])
            tried.append(
                row
                | {"prediction": text, "references": list(row["references"]), "ids": self.codec.encode(text)}
            )
        for function in self._functions if tried else ():
            function(tried)

    def scoring(self) -> dict[str, Any]:
        every = values_of(self.config, Trait.DECODING) | {"json_schema": self.output_schema(Decoding())}
        decoding = {name: value for name, value in every.items() if value}
        return super().scoring() | (decoding if self._generates else {})

    def opening_lines(self, accounts: Mapping[str, Account]) -> dict[str, str]:
        held_to = (
            "the --json-schema" if self.config.json_schema else "any JSON object, as all the targets are"
        )
        return {"Outputs": f"held to {held_to}"} if self.output_schema(Decoding()) else {}

    def data_facts(self) -> dict[str, dict[str, Any]]:
        sources = {split: rows.keys()[1] for split, rows in self._data.rows.items()}
        trained = sources.pop("train", ())
        return {
            split: {"shared_with_train": int(np.isin(own, trained).sum())} for split, own in sources.items()
        }

    def to_query(self, value: str | Sequence[str]) -> Query:
        return super().to_query(trimmed(value) if isinstance(value, str) else value)

    def next_query(self, asked: Query, reply: str, line: str) -> Query:
        turns = self._framing.following(asked.content.context, reply, self.to_query(line).content.context)
        return Query(Conversation(turns).source, Conversation(turns))

    def chat_format(self, literal: Callable[[str], str]) -> str | None:
        return self._framing.as_template(super().chat_format(literal), literal)

    def _pair_settings(self) -> PairedConfig:
        return self.config

    def validation_texts(self, examples: Sequence[Example]) -> Iterable[str]:
        rows = sampling.limited(self._data.rows["valid"], sampling.TRIED)
        return ("\n".join((each.source, *each.references[:1])) for each in rows)

    def prompt_ids(self, text: str) -> list[int]:
        roomy = dataclasses.replace(self._format_for(), prompt_length=1 << 16)
        return roomy.prompt(self.to_query(text).content)

    def cuts(self, query: Query, decoding: Decoding) -> bool:
        return self._format_for(decoding.max_new_tokens).cuts(query.content)

    def answer_queries(self, queries: Sequence[Query], decoding: Decoding) -> list[str]:
        format_ = self._format_for(decoding.max_new_tokens)
        prompts = [format_.prompt(query.content) for query in queries]
        return [
            (Cut if each.at_limit else str)(self._text_of(each)) for each in self._generate(prompts, decoding)
        ]
