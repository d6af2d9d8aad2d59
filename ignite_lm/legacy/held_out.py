"""Which rows were held out when that followed their places. A stored run must never score any others."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ignite_lm.data import sampling


def _in_turn(groups: Mapping[int, set[int]], count: int, left: Counter[int], free: list[int]) -> list[int]:
    """`count` of the `free` groups, or more to have every class. Each class keeps a group for training."""
    fraction, have = count / len(free), Counter[int]()
    taken: list[int] = []
    wanted = {name: fraction * total for name, total in left.items()}
    # First one of each class, then each class up to its fraction, then any.
    needs: list[Callable[[int], bool]] = [
        lambda c: not have[c],
        lambda c: have[c] + 0.5 < wanted[c],
        lambda c: True,
    ]
    for stage, is_needed in enumerate(needs):
        for at in list(free):
            if stage and len(taken) >= count:
                break
            classes = groups[at]
            is_wanted = any(map(is_needed, classes)) or (stage and not classes)
            if is_wanted and all(left[c] > 1 for c in classes):
                taken.append(at)
                have.update(classes)
                left.subtract(classes)
        chosen = set(taken)
        free[:] = [at for at in free if at not in chosen]
    return taken


def by_position(
    units: Sequence[Any], classes: np.ndarray | None, counts: Callable[[int], dict[str, int]]
) -> dict[str, np.ndarray]:
    """The numbers of the rows for each split. Rows with equal `units` go together, in sorted order."""
    rank_of = {unit: rank for rank, unit in enumerate(sorted(set(units)))}
    ranks, size = np.array([rank_of[unit] for unit in units]), len(rank_of)
    wanted = counts(size)
    if classes is None:
        picked, first = (
            sampling.fixed_sample(size, sum(wanted.values()), sampling.HELD_OUT),
            wanted.get("valid", 0),
        )
        taken = {split: picked[:first] if split == "valid" else picked[first:] for split in wanted}
    else:
        groups = defaultdict(set)
        for row, name in classes.tolist():
            groups[int(ranks[row])].add(name)
        left = Counter(name for group in groups.values() for name in group)
        free = sampling.generator(sampling.HELD_OUT).permutation(size).tolist()
        taken = {split: _in_turn(groups, count, left, free) for split, count in wanted.items()}
    return {split: np.flatnonzero(np.isin(ranks, own)) for split, own in taken.items()}
