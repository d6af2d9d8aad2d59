"""The scores of a search with its reranker, and without."""

import itertools
import statistics
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ignite_lm.data.search.collection import Asked, Collection
from ignite_lm.data.search.examples import NONE, About
from ignite_lm.data.stored import key_of
from ignite_lm.engine.metrics import retrieval
from ignite_lm.engine.metrics.directions import RETRIEVED
from ignite_lm.engine.metrics.embeddings import OF_PAIRS, of_pairs

NAMES = [*retrieval.SCORES, *OF_PAIRS, "loss", *(RETRIEVED + name for name in retrieval.SCORES)]
NAMES += ["queries", "passages", "predictions"]


def from_0_to_1(scores: Sequence[Any]) -> np.ndarray:
    values = np.array(scores, float)
    return (values - values.min()) / (np.ptp(values) or 1)


def about(collection: Collection, query: Asked, found: Sequence[str]) -> About:
    """Of a query with the passages that were found for it."""
    answers = collection.answers(query)
    shown: dict[str, Any] = {
        "texts": [query.text, *found],
        "fields": query.fields,
        "references": collection.references(query),
    }
    shown |= {"answers": len(answers), "has_a_class": bool(query.groups), "among": len(collection.passages)}
    right = [key_of(text) for text in found if collection.places[text] in answers]
    return About(key_of(query.text), NONE, list(map(key_of, found)), NONE, None, right, shown)


def scores(logits: Tensor, described: list[Any]) -> dict[str, Any]:
    examples = list(itertools.starmap(About, described))
    if examples[0].score is not None:
        targets = torch.from_numpy(from_0_to_1([each.score for each in examples]))
        loss = functional.binary_cross_entropy_with_logits(logits[:, 0].double(), targets)
        return of_pairs(examples, logits[:, 0].sigmoid().numpy()) | {"loss": float(loss)}
    of_each = np.split(logits[:, 0].numpy(), np.cumsum([len(each.passages) for each in examples]))
    before, after, losses, predictions = [], [], [], []
    for each, own in sorted(zip(examples, of_each, strict=False), key=lambda pair: pair[0].shown["index"]):
        shown, are_right = each.shown, np.isin(each.passages, each.known)
        order, (query, *passages) = np.argsort(-own, kind="stable"), shown["texts"]
        before.append(retrieval.measures(are_right.tolist(), shown["answers"], shown["has_a_class"]))
        after.append(retrieval.measures(are_right[order].tolist(), shown["answers"], shown["has_a_class"]))
        losses += [retrieval.missing_loss(own, are_right)] if each.known else []
        rank = 1 + int(np.append(are_right[order], True).argmax())
        asked = Asked(query, shown["fields"])
        predictions.append(retrieval.prediction(asked, passages[order[0]], shown["references"], rank))
    found = retrieval.means(after, retrieval.SCORES) | retrieval.means(before, retrieval.SCORES, RETRIEVED)
    sizes = {"queries": len(examples), "passages": max(each.shown["among"] for each in examples)}
    return found | sizes | {"loss": statistics.fmean(losses or [0]), "predictions": predictions}
