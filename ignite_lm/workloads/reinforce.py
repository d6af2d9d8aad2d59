"""A model learns from rewards for the replies that it samples."""

import json
import statistics
from collections.abc import Mapping
from functools import cached_property, partial
from typing import Any

from ignite.engine import State
from ignite.metrics import Metric

from ignite_lm.config.json_schema import KEYS
from ignite_lm.config.option import Values
from ignite_lm.config.recipes.finetuning import ReinforceRecipe
from ignite_lm.config.schema import ReinforceConfig
from ignite_lm.data import sampling
from ignite_lm.data.batches import Batch, Example, lengths
from ignite_lm.data.files.columns import Account
from ignite_lm.data.paired.encoded import Prompts
from ignite_lm.data.paired.formats import Format
from ignite_lm.data.paired.json_targets import is_an_object, key_orders
from ignite_lm.data.paired.reading import PROMPTS
from ignite_lm.data.rows import read_splits
from ignite_lm.data.source import Source
from ignite_lm.data.tokenization.codec import Codec
from ignite_lm.engine import rollouts
from ignite_lm.engine.metrics import answers, generated
from ignite_lm.engine.metrics.functions import Function
from ignite_lm.engine.metrics.whole_split import generated_scores
from ignite_lm.engine.objectives.base import RolledOut
from ignite_lm.engine.objectives.policy import Policy
from ignite_lm.errors import InputError
from ignite_lm.models import weights
from ignite_lm.models.decoding.generation import generate
from ignite_lm.models.decoding.settings import Decoding
from ignite_lm.workloads.further_tuning import FurtherTuning

_OBSERVED = ("reward", "reply_tokens", "no_signal", "policy", "kl", "drift", "loss", "grad_norm", "skipped")


class Reinforce(ReinforceRecipe, FurtherTuning[ReinforceConfig]):
    objective: Policy
    best_metric = loss_metric = "reward"
    _sample, _reader = "dialogues", PROMPTS

    @classmethod
    def settings_from_targets(cls, config: ReinforceConfig, source: Source, codec: Codec) -> Values:
        splits = [part.read(read_splits, cls._reader).rows for part in source.each]
        rows = (
            row for own in splits for split in own.values() for row in sampling.limited(split, sampling.TRIED)
        )
        targets = [text for row in rows for text in row.references]
        needing = [own for own in config.reward if own in generated.OF_A_ROW and own != "valid_json"]
        if not targets and (needing or not config.reward):
            raise InputError(
                "The data has no right answers to compare replies with. "
                "Name their column with --target, or give a --reward FILE.py:FUNCTION that needs none."
            )
        in_json = bool(targets) and all(map(is_an_object, targets))
        found: Values = {"reward": config.reward or ("field_f1" if in_json else "rougeL",)}
        own = {"remembered": json.dumps({KEYS: key_orders(targets)})} if in_json and config.trains else {}
        return found | own | super().settings_from_targets(config, source, codec)

    @cached_property
    def _functions(self) -> list[Function]:
        config = self.config
        if not config.reward:
            raise InputError("A run's files never name code to run. Name its reward again, with --reward.")
        if len(config.weights_of_rewards) != len(config.reward):
            raise InputError("--reward-weights needs a number for each --reward.")
        if unknown := [spec for spec in config.reward if ":" not in spec and spec not in generated.OF_A_ROW]:
            raise InputError(
                f"--reward {unknown[0]} is no score. Choose from {', '.join(generated.OF_A_ROW)}, "
                "or name a function as FILE.py:FUNCTION."
            )
        own = {spec: Function.load("--reward", spec) for spec in config.reward if ":" in spec}
        self._named_apart(list(own.values()), *_OBSERVED)
        if len(set(config.reward)) < len(config.reward):
            raise InputError("A --reward is given twice. Give it once, and weigh it with --reward-weights.")
        return [
            own.get(spec) or Function(spec, partial(_score, spec), f"--reward {spec}")
            for spec in config.reward
        ]

    def code_files(self) -> dict[str, str]:
        return {function.name: function.file for function in self._functions if function.file}

    def build_objective(self) -> Policy:
        config, model = self.config, self._load_model()
        start = weights.signature(model) if config.trains else None
        if start and self.remember("start", lambda: start) != start:
            raise InputError(f"{config.model} has other weights than the run started from. Restore it.")
        return Policy(model, self.lm_type, config, self._roll_out)

    def _new_rows(self) -> tuple[int, ...]:
        """A template's markers stay as they are, so that a model without its adapters is the start."""
        return super()._new_rows() if self.config.add_token else ()

    def _encoded(self, split: str, rows: Any, format_: Format) -> Prompts:
        found = Prompts(rows, self._limit_of(split), format_, self.data_source.cache)
        self._try_functions(found)
        return found

    def _roll_out(self, batch: Batch, state: State, gather: rollouts.Gather) -> RolledOut:
        """No penalty and no schema has a say, since the loss is for the model's own distribution."""
        config, model, batch = self.config, self.objective.model, _with_prompts(batch)
        free: Values = {
            "beam_size": 1,
            "repetition_penalty": 1,
            "no_repeat_ngram_size": 0,
            "min_new_tokens": 0,
        }
        drawn: Values = {"seed": (config.seed, state.iteration), "rows": batch["index"].tolist()}
        decoding = Decoding(
            temperature=config.temperature, num_return_sequences=config.samples, **free, **drawn
        )
        forced, start = (
            model.generation_config.forced_bos_token_id,
            model.generation_config.decoder_start_token_id,
        )
        rows = [
            self._output_row(batch, at // config.samples, output)
            | {"tokens": [token for token in (forced, *output.ids, output.end) if token is not None]}
            for at, output in enumerate(generate(model, batch["prompt"], decoding))
        ]
        return rollouts.Rollouts(self._functions, config, start)(batch, rows, state, gather)

    def infer(self, batch: Batch) -> dict[str, Any]:
        outputs = self._generate(_with_prompts(batch)["prompt"], Decoding())
        return {"generated": [self._output_row(batch, *each) for each in enumerate(outputs)]}

    def _scores(self, rows: list[dict[str, Any]]) -> dict[str, Any]:
        values = {function.name: function(rows) for function in self._functions}
        means = {name: generated.mean_of(own) for name, own in values.items()}
        found: dict[str, Any] = {
            "reward": rollouts.total_reward(means.values(), self.config.weights_of_rewards)
        } | means
        answered = [row for row in rows if row["references"]]
        if answered and (
            KEYS in self._memory or "field_f1" in values
        ):  # over all fields, as other workloads have it
            found |= answers.json_scores(
                *([row[key] for row in answered] for key in ("prediction", "references"))
            )
        found["reply_tokens"] = statistics.fmean(len(row["ids"]) + (not row["at_limit"]) for row in rows)
        found["at_limit"] = statistics.fmean(row["at_limit"] for row in rows)
        return found | generated.predictions(generated.with_scores(rows, values))

    def build_metrics(self) -> dict[str, Metric]:
        names = ["reward", *(function.name for function in self._functions), *answers.OF_JSON]
        return generated_scores(
            self._scores, dict.fromkeys([*names, "reply_tokens", "at_limit", "predictions"])
        )

    def scoring(self) -> dict[str, Any]:
        return super().scoring() | {"rewards": ", ".join(function.name for function in self._functions)}

    def opening_lines(self, accounts: Mapping[str, Account]) -> dict[str, str]:
        config = self.config
        weighted = zip(config.weights_of_rewards, self._functions, strict=True)
        said = " + ".join(f"{weight:g} x " * (weight != 1) + function.name for weight, function in weighted)
        samples = f"{config.samples} for each prompt, of at most {config.max_new_tokens} tokens"
        return (
            {"Reward": said}
            | ({"Samples": samples} if config.trains else {})
            | super().opening_lines(accounts)
        )

    def shown_target(self, example: Example) -> str:
        return "its own replies, by their reward"


def _with_prompts(batch: Batch) -> Batch:
    """From its ids as they are now, since a handler may have changed them."""
    return batch | {
        "prompt": [ids[:size] for ids, size in zip(batch["input_ids"].tolist(), lengths(batch), strict=True)]
    }


def _score(name: str, completions: list[Any], references: list[list[str]]) -> list[float | None]:
    texts = (own if isinstance(own, str) else own[0]["content"] for own in completions)
    rows = [{"prediction": text, "references": own} for text, own in zip(texts, references, strict=True)]
    return generated.by_row(rows, name)
