"""A model learns to prefer the better of two replies, or replies that were rated good."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from ignite.metrics import Metric
from torch import Tensor

from ignite_lm import console
from ignite_lm.config.option import Values
from ignite_lm.config.recipes.finetuning import PreferRecipe
from ignite_lm.config.schema import PreferConfig
from ignite_lm.data.batches import Example
from ignite_lm.data.files.columns import Account, Input
from ignite_lm.data.paired import compared, preferences
from ignite_lm.data.paired.formats import Format
from ignite_lm.data.rows import read_splits
from ignite_lm.data.source import Source
from ignite_lm.engine.metrics.generated import predictions
from ignite_lm.engine.metrics.preferences import SCORES, preference_scores
from ignite_lm.engine.metrics.whole_split import generated_scores, whole_split_scores
from ignite_lm.engine.objectives.preference import KTO, Compared, Preference
from ignite_lm.errors import InputError
from ignite_lm.models import weights
from ignite_lm.workloads.base import Prepared
from ignite_lm.workloads.further_tuning import FurtherTuning
from ignite_lm.workloads.queries import Query

_LESS_LIKELY = 0.05  # nats a token
_UNBALANCED = 2  # times as much weight on one kind of reply


class Prefer(PreferRecipe, FurtherTuning[PreferConfig]):
    objective: Preference
    _sample, _reader = "preferences", preferences.PREFERENCES
    _has_warned, loss_metric = False, "loss"

    @classmethod
    def settings_from_data(cls, config: PreferConfig, source: Source) -> Values:
        if (
            "reference" in json.loads(config.remembered or "{}")
            or "loss" in config.chosen
            or not config.trains
        ):
            return {}
        accounts = source.read(read_splits, cls._reader).accounts.values()
        return {"loss": "kto"} if any("rating" in account["columns"] for account in accounts) else {}

    def build_objective(self) -> Preference:
        config, model = self.config, self._load_model()
        if config.trains:  # for scoring best/ later, even where its run is not at hand
            name = None if config.adapter or config.weights or config.random_init else config.model
            self.remember("reference", lambda: {"name": name, "signature": weights.signature(model)})
        return (KTO if config.loss == "kto" else Preference)(model, self.lm_type, config)

    def _encoded(self, split: str, rows: Any, format_: Format) -> compared.ComparedReplies:
        config, kto = self.config, self.config.loss == "kto"
        found = compared.ComparedReplies(
            rows, self._limit_of(split), format_, self.data_source.cache, kto, generates=split != "train"
        )
        counts = found.counts
        if counts["single"] and not kto:
            raise InputError(
                f"--loss {config.loss} needs pairs, and the {split} split rates single replies. "
                "Use --loss kto."
            )
        self._check_fit(split, found)
        if found.too_long > found.rows / 2:
            raise InputError(
                f"Most replies of the {split} split do not fit --max-length {self.max_length}. Raise it."
            )
        if split == "valid" and config.best_metric in SCORES[1:] and not (counts["good"] and counts["bad"]):
            raise InputError(
                f"--best-metric {config.best_metric} needs good and bad validation replies. Drop it."
            )
        return found

    def prepare_source(self, source: Source) -> Prepared:
        prepared: Any = super().prepare_source(source)
        for split, examples in prepared.examples.items():
            prepared.accounts[split] |= {kind: examples.counts[kind] for kind in ("good", "bad")}
            prepared.accounts[split]["unusable"] = (
                prepared.accounts[split].get("unusable", 0) + examples.counts["equal"]
            )
        return prepared

    def _balance(self, train: Account) -> str:
        good, bad = train["good"], train["bad"]
        weights, said = (good, bad * self.config.rejected_weight), f"{good:,} good and {bad:,} bad"
        if good and bad and max(weights) > _UNBALANCED * min(weights):
            return f"{said}; --rejected-weight {good / bad:.2g} would balance them"
        return said

    def opening_lines(self, accounts: Mapping[str, Account]) -> dict[str, str]:
        config = self.config
        sft = f", and {config.sft_weight:g} of the chosen replies' NLL" if config.sft_weight else ""
        start = self.remember("reference", dict).get("name") or "the model as it starts"
        own = {name: getattr(config, name) for name in ("system", "prefix", "separator")}
        said = ", ".join(f"{name} {console.excerpt(repr(text), 60)}" for name, text in own.items() if text)
        lines = {
            "Loss": f"{config.loss} with beta {config.beta:g}{sft}",
            "Reference": config.reference or start,
        }
        lines |= (
            {"Replies": self._balance(accounts["train"])}
            if config.loss == "kto" and "train" in accounts
            else {}
        )
        return lines | ({"Format": said} if said else {})

    def shown_parts(self, example: Example) -> list[tuple[str, Example]]:
        names = ("chosen" if sign > 0 else "rejected" for sign in example["signs"])
        return list(zip(names, compared.apart(example), strict=False))

    def _scores(self, encoded: Tensor, described: list[Any]) -> dict[str, Any]:
        objective, replies = self.objective, Compared.of(encoded := encoded.double())
        counts = objective.counts(replies.signs.numpy(), replies.tokens.numpy()) | {"examples": len(encoded)}
        sums = objective.compare(encoded, described)
        terms = (weight * sums[name] / max(1, counts[per]) for name, (weight, per) in objective.terms.items())
        return {"loss": float(sum(terms))} | preference_scores(objective.rewards(replies), *replies[:4])

    def build_metrics(self) -> dict[str, Metric]:
        return whole_split_scores(self._scores, SCORES) | generated_scores(predictions, ["predictions"])

    def review_validation(self, scores: Mapping[str, Any]) -> None:
        now, before = scores.get("chosen_nll", 0), scores.get("reference_nll", 0)
        if now > before + _LESS_LIKELY and not self._has_warned:
            self._has_warned = True
            console.notice(
                f"The chosen replies are becoming less likely: their NLL is {now:.3f}, and the reference's "
                f"{before:.3f}. If the generations in the report get worse, raise --sft-weight or lower --lr."
            )

    def file_queries(self, given: Input) -> Iterator[Query]:
        """A file of pairs may have its prompts inside them."""
        table = given.table(preferences.NAMES) if given.is_table and not given.source else None
        if not (table and (read := preferences.prompts(table, self.config))):
            return super().file_queries(given)
        return (Query((asked := read(record)).source, asked, record.fields) for record in table)
