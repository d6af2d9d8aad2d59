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
from ignite_lm.data.rows import Rows
from ignite_lm.data.search.layouts import Passages
from ignite_lm.data.stored import key_of, tokenized
from ignite_lm.errors import InputError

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


class _Stored(NamedTuple):
    row: int
    about: list[Any]
    ids: list[list[int]]


def _encode(number: int, row: Passages, encode: Encode) -> tuple[list[_Stored], dict[str, int]]:
    """An example for each positive."""
    score, group = row.score, NONE if row.group is None else key_of(row.group)
    query, cut = encode(row.query, True)
    passages = {key_of(text): encode(text, score is not None) for text in row.texts}
    right = list(dict.fromkeys(map(key_of, itertools.compress(row.texts, row.are_right))))
    wrong, found = [key for key in passages if key not in right], []
    for positive in right or [NONE]:
        keys = [positive] * bool(right) + wrong
        about = About(key_of(row.query), positive, keys, group, score)
        found.append(_Stored(number, list(about), [query, *(passages[key][0] for key in keys)]))
    return found, {"cut": cut or any(own for _, own in passages.values()), "scored": score is not None}


def _joined(ids: list[list[int]], about: About) -> Example:
    return {"input_ids": list(itertools.chain(*ids)), "sizes": list(map(len, ids)), "about": about}


class _Examples(Sequence[Example]):
    def __init__(
        self, rows: Rows, limit: int | None, encode: Encode, key: Any, cache: Cache, threadsafe: bool
    ) -> None:
        self.rows, self._cache, self._key = sampling.limited(rows, limit), cache, (rows.identity, limit, key)
        self._stored, self.counts = tokenized(
            cache, self._key, len(self.rows), lambda at: _encode(at, self.rows[at], encode), threadsafe
        )

    def __len__(self) -> int:
        return len(self._stored)

    def check(self, split: str) -> None:
        """Refuse rows that cannot be compared."""
        if 0 < self.counts["scored"] < len(self.rows):
            raise InputError(f"Only some files of the {split} split have a score. Train on one kind.")
        groups = (
            own.group if own.positive == NONE else NONE
            for own in (self._read(at)[1] for at in range(len(self)))
        )
        if split == "train" and (only := next(groups)) != NONE and all(group == only for group in groups):
            raise InputError(
                "All the texts have one class, so none can be told from another. Check --class-column."
            )
        first, scores = self._read(0)[1].score, (self._read(at)[1].score for at in range(len(self)))
        if first is not None and len(self) > 1 and all(score == first for score in scores):
            raise InputError(
                f"All the pairs of the {split} split have the same score, so none is more similar than "
                "another. Add --score-column none to use them as queries with their passages."
            )

    def _read(self, index: int) -> tuple[int, About, list[list[int]]]:
        row, about, ids = self._stored[index]
        return row, About(*about), ids


class TrainingExamples(_Examples):
    """A text that has only a class gets another of that class as its positive, a new one in each pass."""

    @cached_property
    def _sorted(self) -> np.ndarray:
        """[4, examples]: the queries in order with their positives, and the classes with their examples."""

        def write(folder: Path) -> None:
            each = (self._read(at)[1] for at in range(len(self)))
            keys = np.fromiter(((a.query, a.positive, a.group) for a in each), (np.int64, 3), len(self))
            groups = np.where(keys[:, 1] == NONE, keys[:, 2], NONE)
            by_query, by_group = keys[:, 0].argsort(kind="stable"), groups.argsort(kind="stable")
            np.save(folder / "sorted", np.stack([*keys[by_query, :2].T, groups[by_group], by_group]))

        return np.load(self._cache.entry("rows", ("sorted", self._key), write) / "sorted.npy")

    def _matching(self, row: int, key: int) -> np.ndarray:
        keys, values = self._sorted[row : row + 2]
        return values[keys.searchsorted(key) : keys.searchsorted(key, "right")]

    def in_pass(self, index: int, seed: int, pass_: int) -> Example:
        _, about, ids = self._read(index)
        if about.positive == NONE:
            members = self._matching(2, about.group)
            step = sampling.generator(sampling.PARTNER, seed, pass_, index).integers(1, max(2, len(members)))
            _, other, theirs = self._read(int(members[(members.searchsorted(index) + step) % len(members)]))
            about = about._replace(positive=other.query, passages=[other.query, *about.passages])
            ids = [ids[0], theirs[0], *ids[1:]]
        return _joined(ids, about._replace(known=np.unique(self._matching(0, about.query)).tolist()))

    def __getitem__(self, index: Any) -> Any:
        return self.in_pass(range(len(self))[index], 0, 0)


class EvaluatedExamples(_Examples):
    """A passage is in the first example that has it, and so is encoded once."""

    def check(self, split: str) -> None:
        super().check(split)
        seen, each = dict[int, int](), (self._read(at)[1] for at in range(len(self)))
        if not any(
            own.positive != NONE or seen.setdefault(own.group, own.query) != own.query for own in each
        ):
            raise InputError(
                f"No class has two texts in the {split} split, so there is nothing to find. "
                "Raise --valid-size, give it more rows, or check --class-column."
            )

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
        return _joined([ids[0], *own.values()], about._replace(passages=list(own), shown=shown))
