"""The one way in which passages are ranked: by vectors, by words, or by both."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ignite_lm.engine.metrics import overlap

FUSED_DEPTH, _DAMPING = 100, 60  # of reciprocal rank fusion (Cormack and others, 2009)
_AT_ONCE = 1 << 24  # cosines
RERANKED = 20  # of a query's first passages


class Retriever(NamedTuple):
    """An embedding model that is ready for use."""

    embed: Callable[[Sequence[str], str], np.ndarray]  # from texts and their prompt's name, unit vectors
    identity: str = ""  # a hash of all that decides them
    gains_from_words: bool = True


def _library() -> Any:
    import bm25s

    logging.getLogger("bm25s").setLevel(logging.WARNING)  # it sets itself to DEBUG
    return bm25s


class Words:
    """BM25 over stemmed words."""

    def __init__(self, index: Any) -> None:
        self._index = index

    @classmethod
    def of(cls, texts: Iterable[str]) -> "Words":
        numbers: dict[str, int] = {}  # shared, since a million lists of strings would fill the memory
        ids = [
            [numbers.setdefault(word, len(numbers)) for word in overlap.words(text) or [" "]]
            for text in texts
        ]
        (index := _library().BM25()).index((ids, numbers), show_progress=False)
        return cls(index)

    @classmethod
    def load(cls, folder: Path) -> "Words":
        return cls(_library().BM25.load(folder, mmap=True, show_progress=False))

    def save(self, folder: Path) -> None:
        self._index.save(folder, show_progress=False)

    def scores(self, query: str) -> np.ndarray:
        return self._index.get_scores(overlap.words(query) or ["  "])


def best(scores: np.ndarray, count: int) -> np.ndarray:
    """The places of the highest, in order. Of equal ones the first comes first."""
    if np.isnan(scores.max()):  # of a model that has diverged, which its loss shows
        scores = np.nan_to_num(scores)
    least = np.partition(scores, -count)[-count] if count < len(scores) else -np.inf
    above, equal = np.flatnonzero(scores > least), np.flatnonzero(scores == least)
    places = np.concatenate([above, equal[: count - len(above)]])
    return places[np.argsort(-scores[places], kind="stable")]


def cosines(queries: np.ndarray, passages: np.ndarray) -> Iterator[np.ndarray]:
    """Of each query with all the passages."""
    size = max(1, _AT_ONCE // len(passages))
    for start in range(0, len(queries), size):
        yield from queries[start : start + size] @ passages.T


def _best_above(scores: np.ndarray, least: float, count: int) -> np.ndarray:
    places = best(scores, count)
    return places[scores[places] > least]


def found(by_vectors: np.ndarray | None, by_words: np.ndarray | None, count: int) -> dict[int, float]:
    """The best places with their scores. Fused, a score of 1 means first in both rankings.

    A passage is not found by words that it lacks, or with a score of minus infinity.
    """
    given: list[Any] = [own for own in ((by_vectors, -np.inf), (by_words, 0.0)) if own[0] is not None]
    each = [(scores, _best_above(scores, least, max(count, FUSED_DEPTH))) for scores, least in given]
    if len(each) == 1:
        [(scores, places)] = each
        return {place: float(scores[place]) for place in places[:count].tolist()}
    sums: dict[int, float] = {}
    for _, places in each:
        for rank, place in enumerate(places.tolist(), 1):
            sums[place] = sums.get(place, 0) + (_DAMPING + 1) / (_DAMPING + rank) / len(each)
    return dict(sorted(sums.items(), key=lambda own: -own[1])[:count])
