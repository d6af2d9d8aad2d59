"""The examples of several sources as one data set, and the order in which training draws them."""

import bisect
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ignite_lm.data import sampling
from ignite_lm.data.batches import Example


class Mixture(Sequence[Example]):
    """An epoch has as many draws as the sources have examples. `weights` share them out."""

    def __init__(
        self, parts: Mapping[str, Sequence[Example]], weights: Sequence[float] | None = None
    ) -> None:
        self.names, self._parts = list(parts), list(parts.values())
        self._starts = list(itertools.accumulate(map(len, self._parts), initial=0))
        self._draws = _shared_out(len(self), weights or list(map(len, self._parts)))

    def __len__(self) -> int:
        return self._starts[-1]

    def _number(self, index: int) -> int:
        return bisect.bisect_right(self._starts, range(len(self))[index]) - 1

    def __getitem__(self, index: Any) -> Any:
        number = self._number(index)
        return self._parts[number][index % len(self) - self._starts[number]]

    def in_pass(self, index: int, seed: int, pass_: int) -> Example:
        number = self._number(index)
        return sampling.in_pass(self._parts[number], index - self._starts[number], seed, pass_)

    @property
    def counted(self) -> int:
        return sum(map(sampling.counted, self._parts))

    def source_of(self, index: int) -> str:
        return self.names[self._number(index)]

    def ranges(self) -> list[range]:
        return list(itertools.starmap(range, itertools.pairwise(self._starts)))

    def order(self, seed: int, epoch: int) -> tuple[np.ndarray, np.ndarray]:
        """The index of each draw, and which pass over its source it belongs to.

        A source is gone through in a new order each time, and goes on in the next epoch where it stopped.
        """
        numbers = np.repeat(np.arange(len(self._parts), dtype=np.uint16), self._draws)
        sampling.generator(sampling.ORDER, seed, epoch).shuffle(numbers)
        indices, passes = np.empty(len(self), np.int64), np.empty(len(self), np.uint32)
        for number, (own, draws) in enumerate(zip(self.ranges(), self._draws, strict=True)):
            places, done = np.flatnonzero(numbers == number), (epoch - 1) * draws
            while len(places):
                pass_, first = divmod(done, len(own))
                shuffled = sampling.generator(sampling.SOURCE, seed, number, pass_).permutation(len(own))
                now, places = places[: len(own) - first], places[len(own) - first :]
                indices[now], passes[now] = own.start + shuffled[first : first + len(now)], pass_ + 1
                done += len(now)
        return indices, passes

    def describe(self) -> str:
        return ", ".join(
            f"{name} {draws / len(self):.1%} ({draws / max(1, len(part)):.3g} passes an epoch)"
            for name, part, draws in zip(self.names, self._parts, self._draws, strict=True)
        )


def _shared_out(total: int, weights: Sequence[float]) -> list[int]:
    """By the largest remainders. A weight above 0 gets at least one draw."""
    exact = total * np.asarray(weights, float) / (sum(weights) or 1)
    counts = np.maximum(exact.astype(int), exact > 0)
    while missing := total - counts.sum():
        counts[(exact - counts).argmax() if missing > 0 else counts.argmax()] += np.sign(missing)
    return counts.tolist()
