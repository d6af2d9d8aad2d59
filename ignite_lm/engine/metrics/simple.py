"""The simplest methods that learn labels, for a model's scores to be read against."""

import functools
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

_OPENING = 2000  # characters of a text
_PENALTY, _ROUNDS, _ITERATIONS = 0.7, 5, 8


@functools.lru_cache(1 << 16)
def _pieces(word: str) -> tuple[str, ...]:
    """The word, and its runs of two to four letters. Those stand in for words where there are no spaces."""
    spaced = f" {word} "
    return spaced, *(spaced[at : at + size] for size in (2, 3, 4) for at in range(len(spaced) - size + 1))


def _terms(text: str) -> Iterable[str]:
    words = re.findall(r"\w+|[^\w\s]", text[:_OPENING].casefold())
    pairs = (f"{first}\0{second}" for first, second in zip(words, words[1:], strict=False))
    return dict.fromkeys([*pairs, *(piece for word in words for piece in _pieces(word))])


def _product(
    rows: np.ndarray, columns: np.ndarray, values: np.ndarray, size: int
) -> Callable[[Tensor], Tensor]:
    """With the sparse matrix of `size` rows that has these entries."""
    order = rows.argsort(kind="stable")
    ids, starts, weights = map(
        torch.from_numpy, (columns[order], rows[order].searchsorted(range(size)), values[order])
    )
    return lambda dense: functional.embedding_bag(ids, dense, starts, mode="sum", per_sample_weights=weights)


def _solved(kernel: Callable[[Tensor], Tensor], wanted: Tensor, start: Tensor, counts: Tensor) -> Tensor:
    """A ridge regression for each column, on the rows that it `counts`, by conjugate gradients."""
    found = start * counts
    direction = rest = counts * (wanted - kernel(found)) - _PENALTY * found
    size = rest.square().sum(0)
    for _ in range(_ITERATIONS):
        moved = counts * kernel(direction) + _PENALTY * direction
        step = size / ((direction * moved).sum(0) + 1e-20)
        found, rest, before = found + step * direction, rest - step * moved, size
        size = rest.square().sum(0)
        direction = rest + size / (before + 1e-20) * direction
    return found


class WordsAndLinearHead:
    """On TF-IDF. `targets` is [texts, outputs]: 1 or -1 for a support vector machine, or else numbers."""

    def __init__(self, texts: Sequence[str], targets: Tensor, are_classes: bool) -> None:
        self._ids: dict[str, int] = {}
        each = [[self._ids.setdefault(term, len(self._ids)) for term in _terms(text)] for text in texts]
        self._rarity = 1 + np.log(len(texts) / np.bincount([id_ for own in each for id_ in own]))
        rows, columns, values = self._entries(each)
        forth, back = (
            _product(rows, columns, values, len(texts)),
            _product(columns, rows, values, len(self._ids)),
        )
        self._bias = targets.mean(0)
        # A weight for each text, since there are fewer texts than terms. One past the margin has none.
        found, counts = torch.zeros_like(targets), torch.ones_like(targets)
        for _ in range(_ROUNDS):
            found = _solved(lambda own: forth(back(own)), targets - self._bias, found, counts)
            self._weight = back(found)
            if are_classes:
                counts = (targets * (forth(self._weight) + self._bias) < 1).float()

    def _entries(self, each: list[list[int]]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        rows = np.repeat(np.arange(len(each)), list(map(len, each)))
        columns = np.array([id_ for own in each for id_ in own], np.int64)
        values = self._rarity[columns]
        return rows, columns, (values / np.sqrt(np.bincount(rows, values**2))[rows]).astype(np.float32)

    def __call__(self, texts: Sequence[str]) -> Tensor:
        each = [[self._ids[term] for term in _terms(text) if term in self._ids] for text in texts]
        return _product(*self._entries(each), len(texts))(self._weight) + self._bias


def commonest_tags(words_and_tags: Iterable[tuple[str, str]]) -> Callable[[str], str]:
    """A word that is new gets the commonest tag of all."""
    tags: dict[str, Counter[str]] = defaultdict(Counter)
    every = Counter[str]()
    for word, tag in words_and_tags:
        tags[word.casefold()][tag] += 1
        every[tag] += 1
    return lambda word: tags.get(word.casefold(), every).most_common(1)[0][0]
