"""A query with its passages as one example. Their tokens follow each other, and `sizes` has their numbers."""

import itertools
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ignite_lm.data import sampling
from ignite_lm.data.batches import Example
from ignite_lm.data.cache import Cache
from ignite_lm.data.search.layouts import Passages
from ignite_lm.data.stored import key_of, tokenized

# From a text and whether it gets the query's prompt, its ids and whether they were cut.
Encode = Callable[[str, bool], tuple[list[int], bool]]
NONE = -1  # in place of a hash


class About(NamedTuple):
    """What the loss and the scores know of an example beside its vectors. A text or a class is its hash."""

    query: int
    positive: int  # NONE for a text that has only a class
    passages: list[int]  # those that have a vector here. In training, the positive comes first
    group: int
    score: float | None
    known: list[int] = []  # all the query's positives
    shown: Any = None  # in evaluation: the example's number, its texts and its row's fields
    classes: list[int] = []  # in training: of each passage, as any row gives it


class _Stored(NamedTuple):
    row: int
    about: list[Any]
    ids: list[list[int]]


def _encode(number: int, row: Passages, encode: Encode) -> tuple[list[_Stored], dict[str, int]]:
    """An example for each positive."""
    score, group = row.score, NONE if row.group is None else key_of(row.group)
    query, cut = encode(row.query, not row.is_alone)
    right = list(dict.fromkeys(map(key_of, row.positives)))
    passages = {key_of(text): encode(text, score is not None or not right) for text in row.texts}
    wrong, found = [key for key in passages if key not in right], []
    for positive in right or [NONE]:
        keys = [positive] * bool(right) + wrong
        about = About(key_of(row.query), positive, keys, group, score)
        found.append(_Stored(number, list(about), [query, *(passages[key][0] for key in keys)]))
    is_cut = cut or any(own for _, own in passages.values())
    return found, {"cut": is_cut and not row.is_alone, "alone": row.is_alone}


def _queries_in(about: About, size: int) -> int:
    """How many of an example's first texts have the query's prompt, of `size` in all."""
    if about.positive == about.group == NONE:
        return 0
    return size if about.score is not None or about.positive == NONE else 1


def _nearest_class(classes: np.ndarray, of_the_query: int) -> int:
    """Of a passage, which rows may put in several."""
    return of_the_query if of_the_query in classes else int(classes.max(initial=NONE))


def joined(ids: list[list[int]], about: About, queries: int = 1) -> Example:
    tokens = {"input_ids": list(itertools.chain(*ids)), "sizes": list(map(len, ids))}
    return tokens | {"about": about, "queries": queries}


class _Examples(Sequence[Example]):
    def __init__(
        self, rows: Sequence[Passages], encode: Encode, key: Any, cache: Cache, threadsafe: bool
    ) -> None:
        """`key` holds all that decides the rows and their tokens."""
        self.rows, self._cache, self._key = rows, cache, key
        self._stored, self.counts = tokenized(
            cache, self._key, len(self.rows), lambda at: _encode(at, self.rows[at], encode), threadsafe
        )

    def __len__(self) -> int:
        return len(self._stored)

    def _read(self, index: int) -> tuple[int, About, list[list[int]]]:
        row, about, ids = self._stored[index]
        return row, About(*about), ids


class TrainingExamples(_Examples):
    """A text that has only a class gets another of that class as its positive, a new one in each pass."""

    @cached_property
    def _sorted(self) -> np.ndarray:
        """[6, examples]: sorted queries with positives, classes with examples, and passages with classes."""

        def write(folder: Path) -> None:
            each = (self._read(at)[1] for at in range(len(self)))
            keys = np.fromiter(((a.query, a.positive, a.group) for a in each), (np.int64, 3), len(self))
            groups = np.where(keys[:, 1] == NONE, keys[:, 2], NONE)
            by_query, by_group = keys[:, 0].argsort(kind="stable"), groups.argsort(kind="stable")
            passages = np.where(keys[:, 1] == NONE, keys[:, 0], keys[:, 1])
            by_passage = passages.argsort(kind="stable")
            classed = passages[by_passage], keys[by_passage, 2]
            np.save(
                folder / "sorted", np.stack([*keys[by_query, :2].T, groups[by_group], by_group, *classed])
            )

        return np.load(self._cache.entry("rows", ("sorted", self._key), write) / "sorted.npy")

    def _matching(self, row: int, key: int) -> np.ndarray:
        keys, values = self._sorted[row : row + 2]
        return values[keys.searchsorted(key) : keys.searchsorted(key, "right")]

    def in_pass(self, index: int, seed: int, pass_: int) -> Example:
        _, about, ids = self._read(index)
        queries = _queries_in(about, len(ids) + (about.positive == NONE))
        if about.positive == NONE:
            members = self._matching(2, about.group)
            step = sampling.generator(sampling.PARTNER, seed, pass_, index).integers(1, max(2, len(members)))
            _, other, theirs = self._read(int(members[(members.searchsorted(index) + step) % len(members)]))
            about = about._replace(positive=other.query, passages=[other.query, *about.passages])
            ids = [ids[0], theirs[0], *ids[1:]]
        known = np.unique(self._matching(0, about.query)).tolist()
        each = (self._matching(4, key) for key in about.passages[1:])
        classes = [about.group, *(_nearest_class(own, about.group) for own in each)]
        return joined(ids, about._replace(known=known, classes=classes), queries)

    def __getitem__(self, index: Any) -> Any:
        return self.in_pass(range(len(self))[index], 0, 0)


class EvaluatedExamples(_Examples):
    """A passage is in the first example that has it, and so is encoded once."""

    @property
    def counted(self) -> int:
        return len(self) - self.counts["alone"]

    @cached_property
    def _first(self) -> dict[int, int]:
        return {key: at for at in reversed(range(len(self))) for key in self._read(at)[1].passages}

    def __getitem__(self, index: Any) -> Any:
        number, about, ids = self._read(index := range(len(self))[index])
        row, is_pair = self.rows[number], about.score is not None
        own = {
            key: each
            for key, each in zip(about.passages, ids[1:], strict=True)
            if is_pair or self._first[key] == index
        }
        texts = {key_of(text): text for text in row.texts}
        shown = {"texts": [row.query, *map(texts.get, own)], "fields": row.fields}
        about = about._replace(passages=list(own), shown=shown)
        return joined([ids[0], *own.values()], about, _queries_in(about, 1 + len(own)))
