"""Ranking passages by their words, and fusing rankings."""

import logging
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ignite_lm.engine.metrics import overlap

_DEPTH, _DAMPING = 100, 60  # of reciprocal rank fusion (Cormack and others, 2009)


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
    least = np.partition(scores, -count)[-count] if count < len(scores) else -np.inf
    above, equal = np.flatnonzero(scores > least), np.flatnonzero(scores == least)
    places = np.concatenate([above, equal[: count - len(above)]])
    return places[np.argsort(-scores[places], kind="stable")]


def by_words(scores: np.ndarray, count: int) -> np.ndarray:
    """As `best`, of the passages that have a word of the query."""
    found = np.flatnonzero(scores > 0)
    return found[best(scores[found], count)]


def fused(cosines: np.ndarray, bm25: np.ndarray, count: int) -> dict[int, float]:
    """The best places with their scores, of which 1 means first in both rankings."""
    depth, sums = max(count, _DEPTH), dict[int, float]()
    rankings: Sequence[np.ndarray] = (best(cosines, depth), by_words(bm25, depth))
    for ranking in rankings:
        for rank, place in enumerate(ranking.tolist(), 1):
            sums[place] = sums.get(place, 0) + (_DAMPING + 1) / (_DAMPING + rank) / len(rankings)
    return dict(sorted(sums.items(), key=lambda own: -own[1])[:count])
