"""What the two pretraining workloads share: text as token streams, and the unigram model to beat."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

from ignite_lm import console
from ignite_lm.config.option import Trait, values_of
from ignite_lm.config.schema import PretrainingConfig
from ignite_lm.data.batches import IGNORE, Batch, Example
from ignite_lm.data.files.hub import HubUnavailable
from ignite_lm.data.files.splits import Splits
from ignite_lm.data.source import Source
from ignite_lm.data.text.blocks import EncoderBlocks
from ignite_lm.data.text.corpus import TokenStream, load_streams
from ignite_lm.data.text.passages import read_passages
from ignite_lm.workloads.base import Prepared, Workload
from ignite_lm.workloads.queries import Texts

_TELLING_LINE = 40  # characters; shorter lines recur by chance


def _texts(source: Source, split: str) -> Iterator[str]:
    for path in source.splits.files[split]:
        yield from (each.text for each in read_passages(path, source.config, source.splits.is_wikitext))


P = TypeVar("P", bound=PretrainingConfig)


class Pretraining(Workload[P]):
    _sample = "text"

    @classmethod
    def find_data(cls, config: P) -> Splits:
        if any(values_of(config, Trait.DATA).values()):
            return super().find_data(config)
        try:
            return super().find_data(dataclasses.replace(config, data="wikitext-2"))
        except HubUnavailable as error:
            console.remark(f"{error} Without WikiText-2, this run uses the built-in sample.")
            return super().find_data(config)

    def validation_texts(self, examples: Sequence[Example]) -> Iterable[str]:
        # Held-out passages are known only by their tokens, which may have lost some of the text.
        passages = _texts(self.data_source, "valid" if "valid" in self.data_source.splits.files else "train")
        return itertools.islice(
            (line for text in passages for line in text.splitlines(keepends=True)), 100_000
        )

    @classmethod
    def tokenizer_texts(cls, source: Source) -> Iterable[str]:
        return _texts(source, "train")

    @classmethod
    def sample_texts(cls, source: Source) -> Iterable[Texts]:
        with console.collected_remarks():  # tokenizing makes them, when it has read all
            passages = list(itertools.islice(_texts(source, next(iter(source.splits.files))), 100))
        return (Texts([text]) for text in passages)

    @classmethod
    def complete_tokenizer(cls, tokenizer: Any, config: P) -> None:
        if config.masks and tokenizer.mask_token is None:
            tokenizer.add_special_tokens({"mask_token": "<mask>"})

    def _blocks(self, stream: TokenStream, split: str) -> Sequence[Example]:
        return EncoderBlocks(stream, self.codec, self.max_length, self.config.recut)

    def prepare_source(self, source: Source) -> Prepared:
        streams, accounts = source.read(load_streams, self.codec)
        self._name_losses(streams.get("valid") or next(iter(streams.values())))
        return Prepared(
            self._limited({s: self._blocks(stream, s) for s, stream in streams.items()}), accounts
        )

    def _name_losses(self, scored: TokenStream) -> None:
        losses = ["changes case"] * (self.codec.decode(self.codec.encode("A")).strip() == "a")
        if self.codec.unknown_id is not None:
            unknown = scored.counts(len(self.tokenizer))
            if fraction := unknown[self.codec.unknown_id] / unknown.sum():
                losses.append(f"gives {fraction:.2%} unknown tokens")
        if losses:
            console.remark(f"The tokenizer {' and '.join(losses)}. Text that it loses flatters the scores.")

    @property
    def _streams(self) -> dict[str, TokenStream]:
        return self.data_source.read(load_streams, self.codec)[0]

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

    def takes_decoding(self) -> bool:
        return not self.config.masks

    def data_facts(self) -> dict[str, dict[str, Any]]:
        files = self.data_source.splits.files

        def lines(split: str) -> Iterator[str]:
            every = (line.strip() for text in _texts(self.data_source, split) for line in text.split("\n"))
            return (line for line in every if len(line) >= _TELLING_LINE)

        facts: dict[str, dict[str, Any]] = {
            split: {"tokens": len(stream), "words": stream.words} for split, stream in self._streams.items()
        }
        others = {split: set(lines(split)) for split in files if split != "train"}
        if others and "train" in files:
            shared = set().union(*others.values()).intersection(lines("train"))
            for split, own in others.items():
                facts[split]["shared_with_train"] = len(own & shared)
        return facts
