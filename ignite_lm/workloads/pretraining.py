"""What the two pretraining workloads share: text as token streams, and the unigram model to beat."""

import itertools
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from ignite_lm import console
from ignite_lm.config.resolve import Values
from ignite_lm.config.schema import PretrainingConfig
from ignite_lm.data.batches import IGNORE, Batch, Example
from ignite_lm.data.files.columns import Account
from ignite_lm.data.files.hub_requests import HubUnavailable
from ignite_lm.data.files.splits import Splits
from ignite_lm.data.text.blocks import EncoderBlocks
from ignite_lm.data.text.corpus import TokenStream, load_streams
from ignite_lm.data.text.passages import is_table, read_passages
from ignite_lm.workloads.base import Workload

# With --model or --weights these take the place of a from-scratch preset, which would wreck what was learnt.
CONTINUING = {"epochs": 1, "lr": 5e-5, "schedule": "linear", "warmup_steps": 100, "max_warmup_share": 0.1}
_KEPT_WHEN_CONTINUING = ("max_length", "batch_size", "mlm_probability")
_TELLING_LINE = 40  # characters; shorter lines recur by chance


class Pretraining(Workload):
    config: PretrainingConfig
    _sample = "text"

    @classmethod
    def defaults(cls, given: Values) -> Values:
        preset = super().defaults(given)
        if ("model" in given or "weights" in given) and not given.get("random_init"):
            return CONTINUING | {name: preset[name] for name in _KEPT_WHEN_CONTINUING if name in preset}
        return preset | cls._recipe(given)

    @classmethod
    def _recipe(cls, given: Values) -> Values:
        """What a from-scratch preset changes for the objective or architecture that the user chose."""
        return {}

    @property
    @abstractmethod
    def scored_fraction(self) -> float:
        """Rows of logits for each token of training."""

    def _default_splits(self) -> Splits:
        try:
            return self._find("wikitext-2")
        except HubUnavailable as error:
            if error.status == 429:  # it passes, and a run on other text would be one to do again
                raise
            console.notice(f"{error} Without WikiText-2, this run uses the built-in sample.")
            return super()._default_splits()

    def _texts(self, split: str) -> Iterator[str]:
        return (
            passage.text for path in self.splits.files[split] for passage in read_passages(path, self.config)
        )

    def _training_texts(self) -> Iterable[str]:
        return self._texts("train")

    def find_tokenizer(self) -> Any:
        tokenizer = super().find_tokenizer()
        if self.lm_type == "masked" and tokenizer.mask_token is None:
            console.notice("The tokenizer has no mask token, so <mask> is added.")
            tokenizer.add_special_tokens({"mask_token": "<mask>"})
        return tokenizer

    @cached_property
    def _loaded(self) -> tuple[dict[str, TokenStream], dict[str, Account]]:
        return load_streams(self.splits, self.config, self.codec, self.cache)

    def data_accounts(self) -> dict[str, Account]:
        return self._loaded[1]

    def data_as_read(self) -> Any:
        tables = (
            path for paths in self.splits.files.values() for path in paths[:3] if is_table(path, self.config)
        )
        return self.splits.files, [
            list(itertools.islice(read_passages(path, self.config), 20)) for path in tables
        ]

    @cached_property
    def _streams(self) -> dict[str, TokenStream]:
        streams = self._loaded[0]
        scored = streams.get("valid") or next(iter(streams.values()))
        losses = ["changes case"] * (self.codec.decode(self.codec.encode("A")).strip() == "a")
        if self.codec.unknown_id is not None:
            unknown = scored.counts(len(self.tokenizer))
            if fraction := unknown[self.codec.unknown_id] / unknown.sum():
                losses.append(f"gives {fraction:.2%} unknown tokens")
        if losses:
            console.notice(f"The tokenizer {' and '.join(losses)}. Text that it loses flatters the scores.")
        return streams

    def training_tokens(self) -> int:
        return len(self._streams.get("train", ()))

    def _encoder_blocks(self) -> dict[str, Sequence[Example]]:
        return {
            split: EncoderBlocks(stream, self.codec, self.max_length, self.config.recut)
            for split, stream in self._streams.items()
        }

    @cached_property
    def _unigram_nll(self) -> np.ndarray:
        """Of each token, from its count in the training text plus one."""
        counts = self._streams["train"].counts(len(self.tokenizer)) + 1
        return -np.log(counts / counts.sum())

    def infer(self, batch: Batch) -> dict[str, Any]:
        sums = {name: batch[name].sum() for name in ("words", "bytes", "text_tokens")}
        labels = batch["labels"].numpy()
        return sums | (
            {"unigram_nll": self._unigram_nll[labels[labels != IGNORE]].sum()} if self.config.trains else {}
        )

    def facts(self) -> dict[str, dict[str, Any]]:
        def lines(split: str) -> Iterator[str]:
            every = (line.strip() for text in self._texts(split) for line in text.split("\n"))
            return (line for line in every if len(line) >= _TELLING_LINE)

        facts: dict[str, dict[str, Any]] = {
            split: {"tokens": len(stream), "words": stream.words} for split, stream in self._streams.items()
        }
        others = {split: set(lines(split)) for split in self.splits.files if split != "train"}
        if others and "train" in self.splits.files:
            shared = set().union(*others.values()).intersection(lines("train"))
            for split, own in others.items():
                facts[split]["shared_with_train"] = len(own & shared)
        return facts
