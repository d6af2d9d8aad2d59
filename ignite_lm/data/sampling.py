"""Every choice of examples. Each is a function of its position in the run, so there is no state to save."""

from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np

TRIED = 5000  # rows of a split that a tokenizer is tried on
T = TypeVar("T")
# Each use of randomness has a stream of its own.
ORDER, EXAMPLE, EVALUATION, HELD_OUT, LIMIT, DROPOUT, HANDLERS, SOURCE, RECUT, PARTNER, SWEEP, UPDATE = range(
    12
)


def generator(use: int, *position: int) -> np.random.Generator:
    return np.random.default_rng([use, *position, 1])  # trailing zeros would not count


def fixed_sample(size: int, count: int, use: int = LIMIT) -> list[int]:
    """`count` of `size` indices, from all over. They do not follow --seed, so that seeds compare."""
    return generator(use).choice(size, min(size, count), replace=False).tolist()


def in_pass(items: Sequence[T], index: int, seed: int, number: int) -> T:
    """An item as the `number`-th pass over them sees it. Most are the same in every pass."""
    own = getattr(items, "in_pass", None)
    return own(index, seed, number) if own else items[index]


def counted(items: Sequence[Any]) -> int:
    """The examples, without any that only serve the others, as the passages of a corpus do."""
    return getattr(items, "counted", len(items))


class Subset(Sequence[T]):
    def __init__(self, items: Sequence[T], indices: list[int]) -> None:
        self._items, self._indices = items, indices

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, index: Any) -> Any:
        return self._items[self._indices[index]]


def limited(items: Sequence[T], limit: int | None) -> Sequence[T]:
    if limit is None or limit >= len(items):
        return items
    return Subset(items, sorted(fixed_sample(len(items), limit)))
