"""The losses of text embeddings: each query against all the global batch's passages, and CoSENT."""

import itertools
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ignite_lm.data.batches import Batch, to_device
from ignite_lm.data.search.examples import NONE, About
from ignite_lm.engine.objectives.base import GlobalObjective
from ignite_lm.engine.objectives.pooling import Pooling
from ignite_lm.models.sentence_modules import Modules


def texts_of(batch: Batch) -> list[np.ndarray]:
    return [
        text
        for ids, sizes in zip(batch["input_ids"].numpy(), batch["sizes"], strict=True)
        for text in np.split(ids, np.cumsum(sizes))[:-1]
    ]


def abouts_of(batch: Batch) -> list[About]:
    each = zip(batch["about"], batch["index"].numpy(), strict=True)
    return [own._replace(shown=own.shown and own.shown | {"index": int(index)}) for own, index in each]


def _on(device: torch.device, **arrays: Any) -> Batch:
    return to_device({name: torch.from_numpy(np.asarray(own)) for name, own in arrays.items()}, device)


def _false_negatives(examples: list[About], positives: np.ndarray, device: torch.device) -> Tensor:
    """[queries, passages]: true where the passage is the query, answers it, or is of its class."""
    distinct, texts = np.unique([key for each in examples for key in each.passages], return_inverse=True)
    numbers = {key: number for number, key in enumerate(distinct.tolist())}
    classes = np.array([own for each in examples for own in each.classes])
    groups, by_group = np.unique([*(each.group for each in examples), *classes], return_inverse=True)
    by_group, by_class = np.split(by_group, [len(examples)])
    pairs = [
        (at, numbers[key])
        for at, each in enumerate(examples)
        for key in (each.query, each.positive, *each.known)
        if key in numbers
    ]
    classed = np.flatnonzero(classes != NONE)
    own = _on(
        device,
        pairs=np.array(pairs).T,
        members=np.stack([by_class[classed], texts[classed]]),
        by_group=by_group,
        texts=texts,
        positives=np.stack([np.arange(len(examples)), positives]),
    )
    true = torch.ones((), dtype=torch.bool, device=device)
    of_group = true.new_zeros(len(groups), len(distinct)).index_put_(tuple(own["members"]), true)
    related = of_group[own["by_group"]].index_put_(tuple(own["pairs"]), true)
    return related[:, own["texts"]].index_put_(tuple(own["positives"]), ~true)


def cosent(cosines: Tensor, scores: np.ndarray) -> Tensor:
    """log(1 + the sum of exp(c_i - c_j) over the pairs where i has the lower score), with no n x n table."""
    order = np.argsort(scores, kind="stable")
    own = _on(cosines.device, order=order, lower=scores[order].searchsorted(scores[order]))
    rising = cosines.index_select(0, own["order"])
    below = functional.pad(rising.logcumsumexp(0), (1, 0), value=-math.inf).index_select(0, own["lower"])
    return functional.pad(below - rising, (1, 0)).logsumexp(0)


class Contrastive(Pooling, GlobalObjective):
    logged = {"candidates": "examples"}

    def __init__(self, model: Any, modules: Modules, length: int, smaller: list[int], scale: float) -> None:
        """The loss is summed over the whole vector and its `smaller` starts."""
        super().__init__(model, modules, length)
        self.sizes = list(dict.fromkeys([self.width, *smaller]))
        self.scale = scale

    def text_lengths(self, batch: Batch) -> np.ndarray:
        return np.concatenate(batch["sizes"])

    def prepare(self, batch: Batch) -> Batch:
        return self.rows(texts_of(batch), self.prompt_sizes_of(batch))

    def prompt_sizes_of(self, batch: Batch) -> list[int]:
        """For each text, how many of its first tokens are not pooled."""
        each = zip(batch["queries"].numpy(), batch["sizes"], strict=True)
        names = ("query" if at < queries else "passage" for queries, own in each for at in range(len(own)))
        return [self.sentence_modules.unpooled.get(name, 0) for name in names]

    def forward(self, inputs: Batch) -> dict[str, Tensor]:
        return {"encoded": self.vectors(inputs)}

    def describe(self, batch: Batch) -> list[Any]:
        return abouts_of(batch)

    def compare(self, encoded: Tensor, described: list[Any]) -> dict[str, Any]:
        examples, device = list(itertools.starmap(About, described)), encoded.device
        counts = np.array([len(each.passages) for each in examples])
        positives = counts.cumsum() - counts
        queries = positives + np.arange(len(examples))
        own = _on(
            device, queries=queries, passages=np.delete(np.arange(len(encoded)), queries), positives=positives
        )
        sides = [
            [
                functional.normalize(encoded[:, :size].index_select(0, own[name]))
                for name in ("queries", "passages")
            ]
            for size in self.sizes
        ]
        if examples[0].score is not None:
            scores = np.array([each.score for each in examples])
            loss = sum(cosent(self.scale * (first * second).sum(1), scores) for first, second in sides)
            return {"loss": loss * len(examples), "candidates": encoded.new_full((), len(examples) ** 2)}
        masked = _false_negatives(examples, positives, device)
        each_size = (
            (self.scale * first @ second.T).masked_fill_(masked, -math.inf) for first, second in sides
        )
        loss = sum(
            functional.cross_entropy(logits, own["positives"], reduction="sum") for logits in each_size
        )
        return {"loss": loss, "candidates": (~masked).sum()}
