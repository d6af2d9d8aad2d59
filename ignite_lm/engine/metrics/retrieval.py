"""How well each of a split's queries finds its answers among all the split's different passages."""

import math
import statistics
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ignite_lm.data.files.writing import beside
from ignite_lm.data.search.collection import Asked, Collection
from ignite_lm.engine.metrics import ranking

SCORES = ("ndcg_at_10", "recall_at_1", "recall_at_10", "mrr")
TOP = 10
_GAINS = 1 / np.log2(np.arange(2, 2 + TOP))


def measures(are_right: Sequence[bool], answers: int, has_a_class: bool) -> dict[str, float]:
    """Of one query, from its passages in the order in which they were found."""
    hits = np.array(are_right[:TOP], bool)
    # Of a class, any one text is an answer. Otherwise each of the query's passages should be found.
    wanted = 1 if has_a_class else answers
    rank = next((rank for rank, is_right in enumerate(are_right, 1) if is_right), math.inf)
    found = {"ndcg_at_10": float(_GAINS[: len(hits)] @ hits / _GAINS[:answers].sum())}
    found |= {f"recall_at_{k}": min(1.0, float(hits[:k].sum()) / wanted) for k in (1, TOP)}
    return found | {"mrr": 1 / rank}


def missing_loss(logits: np.ndarray, answers: np.ndarray) -> float:
    """-log of the probability that an answer is picked."""
    shares = np.exp(logits.astype(np.float64) - logits.max())
    return float(np.log(shares.sum()) - np.log(max(shares[answers].sum(), np.finfo(float).tiny)))


def means(each: Sequence[Mapping[str, Any]], names: Iterable[str], prefix: str = "") -> dict[str, float]:
    return {prefix + name: statistics.fmean(own[name] for own in each) for name in names}


def without_itself(collection: Collection, each: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    """From each query's scores of all the passages."""
    for query, scores in zip(collection.queries, each, strict=True):
        scores[collection.itself(query)] = -np.inf
        yield scores


def by_words(collection: Collection, words: ranking.Words) -> Iterator[np.ndarray]:
    return without_itself(collection, (words.scores(query.text) for query in collection.queries))


def of_places(collection: Collection, query: Asked, places: Iterable[int]) -> dict[str, float]:
    answers = collection.answers(query)
    return measures(np.isin(list(places), answers).tolist(), len(answers), bool(query.groups))


def of_scores(collection: Collection, query: Asked, scores: np.ndarray, scale: float = 1) -> dict[str, Any]:
    """Also with the `rank` of its best answer, however low, and the passage that comes `first`."""
    answers, top = collection.answers(query), ranking.best(scores, TOP)
    place = answers[scores[answers].argmax()]
    rank = int(1 + (scores > scores[place]).sum() + (scores[:place] == scores[place]).sum())
    more = {"mrr": 1 / rank, "rank": rank, "first": top[0], "loss": missing_loss(scale * scores, answers)}
    return of_places(collection, query, top) | more


def prediction(query: Asked, first: str, references: list[str], rank: int) -> dict[str, Any]:
    """As a run's folder keeps it."""
    own = {"source": query.text, "prediction": first, "references": references, "rank": rank}
    return beside(query.fields, own)
