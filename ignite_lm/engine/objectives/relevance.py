"""A cross-encoder's loss: whether a passage answers a query, for each passage of an example."""

import itertools
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from torch import Tensor

from ignite_lm.data.batches import Batch, collate, lengths, to_device
from ignite_lm.data.search.examples import NONE, About
from ignite_lm.engine.objectives.contrastive import abouts_of, texts_of
from ignite_lm.engine.objectives.labelling import Labelling

Join = Callable[[list[list[int]]], dict[str, Any]]  # from the ids of two texts, those of the pair


def targets_of(about: About) -> list[float]:
    if about.score is not None:
        return [about.score]
    classes = about.classes or [NONE] * len(about.passages)
    return [
        float(key == about.positive or key in about.known or group == about.group != NONE)
        for key, group in zip(about.passages, classes, strict=True)
    ]


class Relevance(Labelling):
    """To the model, each pair is a text with one label that it may have."""

    def __init__(self, model: Any, length: int, join: Join, pad_id: int) -> None:
        super().__init__(model, "multi", length)
        self.terms, self._join, self._pad_id = {"loss": (1.0, "pairs")}, join, pad_id

    def count(self, batch: Batch) -> dict[str, int]:
        return {"pairs": sum(len(about.passages) for about in batch["about"])}

    def pairs(self, ids: Iterable[list[list[int]]], targets: Iterable[float]) -> Batch:
        each = zip(ids, targets, strict=False)
        return collate(
            [self._join(own) | {"target": np.array([goal], np.float32)} for own, goal in each], self._pad_id
        )

    def pairs_of(self, batch: Batch) -> Batch:
        texts, ids, targets = iter(texts_of(batch)), [], []
        for about in batch["about"]:
            query, *passages = (own.tolist() for own in itertools.islice(texts, 1 + len(about.passages)))
            ids += [[query, passage] for passage in passages]
            targets += targets_of(about)
        return self.pairs(ids, targets)

    def text_lengths(self, batch: Batch) -> np.ndarray:
        return lengths(self.pairs_of(batch))

    def prepare(self, batch: Batch) -> Batch:
        return super().prepare(self.pairs_of(batch))

    def describe(self, batch: Batch) -> list[Any]:
        return abouts_of(batch)

    def judged(self, ids: Iterable[list[list[int]]]) -> Tensor:
        """The log-odds of each pair."""
        inputs = super().prepare(self.pairs(ids, itertools.repeat(0.0)))
        return self.logits(to_device(inputs, self.model.device))[:, 0]
