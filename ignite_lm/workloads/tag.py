"""Each word of a sentence gets a tag."""

import functools
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

from ignite.metrics import Metric
from torch import Tensor

from ignite_lm.config.recipes import TagRecipe
from ignite_lm.config.schema import TagConfig
from ignite_lm.data.batches import IGNORE, Batch, Example
from ignite_lm.data.files.columns import Account
from ignite_lm.data.labelled import sentences
from ignite_lm.data.labelled.rows import Labelled
from ignite_lm.errors import InputError
from ignite_lm.metrics import labels as scores
from ignite_lm.workloads import labelling

_SCORES = ("f1", "precision", "recall", "accuracy", "macro_f1", "majority_accuracy", "words")


class Tag(TagRecipe, labelling.LabellingWorkload):
    config: TagConfig
    best_metric = "f1"
    _sample = "tags"
    _separator = " "

    @staticmethod
    def _read(path: Path, config: Any) -> tuple[list[Labelled], Account]:
        return sentences.read_sentences(path, config)

    @staticmethod
    def _problem_of(config: Any) -> str:
        return "tags"

    @cached_property
    def _word_ids(self) -> Callable[[str, bool], list[int]]:
        """As in running text. A word that the tokenizer drops still needs a token, to be tagged at."""
        codec = self.codec
        fallback = [codec.end_id if codec.unknown_id is None else codec.unknown_id]
        return functools.cache(
            lambda word, first: codec.encode(" " * (codec.byte_level and not first) + word) or fallback
        )

    def _examples(self, texts: tuple[str, ...], labels: tuple[str, ...] | None) -> list[Example]:
        """A word is tagged at its first token. A long sentence is shared out over several examples."""
        prefix, suffix = self.codec.prefix, self.codec.suffix
        if (room := self.max_length - len(prefix) - len(suffix)) < 1:
            raise InputError(
                f"--max-length {self.max_length} leaves no room inside the special tokens. Raise it."
            )
        words = [self._word_ids(word, at == 0)[:room] for at, word in enumerate(texts)]
        total = sum(map(len, words))
        even = total / -(-total // room)  # so that no part is left with a word or two
        parts: list[list[int]] = [[]]
        size = 0
        for at, ids in enumerate(words):
            if size and (size >= even or size + len(ids) > room):
                parts, size = [*parts, []], 0
            parts[-1].append(at)
            size += len(ids)
        tags = labels or (self.config.label_names[0],) * len(texts)
        return [
            {
                "input_ids": [*prefix, *(id_ for at in part for id_ in words[at]), *suffix],
                "labels": [IGNORE] * len(prefix)
                + [id_ for at in part for id_ in (self._ids[tags[at]], *[IGNORE] * (len(words[at]) - 1))]
                + [IGNORE] * len(suffix),
                "actual": [tags[at] for at in part],
                "cut": 0,
            }
            for part in parts
        ]

    def _predicted(self, logits: Tensor, batch: Batch) -> list[list[str]]:
        tags = iter([self.config.label_names[id_] for id_ in logits.argmax(-1).tolist()])
        return [[next(tags) for _ in actual] for actual in batch["actual"]]

    def build_metrics(self) -> dict[str, Metric]:
        return scores.labelling_scores(scores.tag_scores, _SCORES, " ") | super().build_metrics()

    def _table(self, path: Path, config: Any) -> list[tuple[dict[str, Any], tuple[str, ...]]]:
        if sentences.is_conll(path, config.encoding):
            return [({}, row.texts) for row in self._read(path, config)[0]]
        table, (source,) = sentences.open_table(path, config, labelled=False)
        return [(record.fields, sentences.listed(record, source)) for record in table]

    def _split(self, text: str) -> tuple[str, ...]:
        return tuple(text.split())

    def _joined(self, labels: list[str]) -> str:
        return " ".join(labels)
