"""Which rows are trained on and which are scored, for every workload. No row is both.

A row is known by a hash of its texts. The hash also decides whether it is held out, so a row stays on its
side when the file grows or is put in another order.
"""

import hashlib
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ignite_lm.config.schema import Config
from ignite_lm.errors import InputError
from ignite_lm.store import migrate

if TYPE_CHECKING:
    from ignite_lm.data.source import Source

_FRACTION, _MOST = 0.05, 1000  # of the validation split, where --valid-size is not given
_TO_SPARE = 20  # groups that a class needs for one of them to be held out for certain
_KEYS = 1 << 63


def key(texts: Iterable[str]) -> int:
    """The same for texts that differ only in their order, their case and their spacing."""
    plain = "\0".join(sorted(" ".join(text.casefold().split()) for text in texts))
    digest = hashlib.blake2b(plain.encode(errors="surrogatepass"), digest_size=8).digest()
    return int.from_bytes(digest) >> 1


class Keys(NamedTuple):
    """Of the rows of one split's files."""

    rows: np.ndarray
    groups: np.ndarray  # rows that share one, such as the replies to a prompt, are held out together
    classes: np.ndarray | None = None  # [pairs, 2]: a row's number, and a class that it has
    # What a hold-out by position sorts, if not the rows' numbers.
    units: Callable[[], Sequence[Any]] | None = None
    answers: np.ndarray | None = None  # of each row with its labels, where `rows` has its text alone

    @property
    def taught(self) -> np.ndarray:
        """What a model has learnt from each row. A text with another task's label is new to it."""
        return self.rows if self.answers is None else self.answers


class Division(NamedTuple):
    numbers: dict[str, np.ndarray]  # of each split's rows. For one that has no files, among those of train
    counts: dict[str, dict[str, int]]  # of the rows that a split loses, for its account


def _sizes(config: Config, present: Iterable[str]) -> dict[str, float]:
    asked = {"valid": config.valid_size or _FRACTION, "test": config.test_size}
    return {split: size for split, size in asked.items() if size and split not in present}


def _counts(config: Config, present: Iterable[str], groups: int, unit: str) -> dict[str, int]:
    """About how many groups each missing split takes."""
    sizes = _sizes(config, present)
    counts = {split: max(1, round(size * groups)) if size < 1 else int(size) for split, size in sizes.items()}
    if "valid" in counts and not config.valid_size:
        counts["valid"] = min(counts["valid"], _MOST)
    if counts and sum(counts.values()) >= groups:
        raise InputError(
            f"The data has {groups:,} {unit}: too few to hold out {sum(counts.values()):,} and train on the "
            "rest. Give more data, a --valid file, or a smaller --valid-size."
        )
    return counts


def _taken(
    order: np.ndarray, within: np.ndarray, most: int, classes: np.ndarray, training: np.ndarray
) -> np.ndarray:
    """The first group of each large class, and then those `within` the split's share, up to the `most`.

    `order` has the groups that may be taken, and `training` says of each group whether it is still trained
    on. Every class keeps one that is.
    """
    place = np.full(len(training), len(order))
    place[order] = np.arange(len(order))
    classes = classes[training[classes[:, 0]]]
    groups, names = classes[np.argsort(place[classes[:, 0]], kind="stable")].T
    sizes = np.bincount(names)[names]
    order = order[~np.isin(order, groups[sizes == 1])]
    is_free = np.isin(groups, order) & (sizes >= _TO_SPARE)
    firsts = np.unique(groups[is_free][np.unique(names[is_free], return_index=True)[1]])
    rest = order[within[order] & ~np.isin(order, firsts)][: max(0, most - len(firsts))]
    taken = np.concatenate([firsts, rest]) if len(firsts) or len(rest) else order[:1]
    emptied = ~np.isin(names, names[~np.isin(groups, taken)])
    lasts = groups[emptied][::-1][np.unique(names[emptied][::-1], return_index=True)[1]]
    return np.setdiff1d(taken, lasts)


def _drawn(
    train: Keys, usable: np.ndarray, source: "Source", present: Sequence[str], unit: str
) -> dict[str, np.ndarray]:
    """The numbers of the rows for each missing split. Validation takes low hashes, and the test high ones."""
    config, found = source.config, {}
    hashes, group_of = np.unique(train.groups, return_inverse=True)
    training = np.isin(np.arange(len(hashes)), group_of[usable])
    unseen = ~np.isin(np.arange(len(hashes)), group_of[np.isin(train.taught, source.seen)])
    classes = (
        np.empty((0, 2), np.int64) if train.classes is None else train.classes[usable[train.classes[:, 0]]]
    )
    classes = np.unique(np.stack([group_of[classes[:, 0]], classes[:, 1]], 1), axis=0)
    _counts(config, present, int(training.sum()), unit)
    for split, size in _sizes(config, present).items():
        order, share = np.flatnonzero(training & unseen), hashes / _KEYS
        if not len(order):
            raise InputError(
                f"--model was trained on all the rows of {source.splits.name}, so none can be held out. "
                f"Name other rows with --{split}."
            )
        if split == "test":
            order, share = order[::-1], 1 - share
        most = int(size) if size >= 1 else int(training.sum()) - 1
        if split == "valid" and not config.valid_size:
            most = min(most, _MOST)
        within = share < size
        are_few = 2 * within[order].sum() < min(len(order), size * len(hashes))
        if are_few and not unseen.all():  # --model left others unseen
            within[order[: round(size * len(hashes))]] = True
        taken = _taken(order, within, most, classes, training)
        if not len(taken):
            raise InputError(f"No class has a row to spare. Check --target, or give a --{split} file.")
        training[taken] = False
        found[split] = np.flatnonzero(usable & np.isin(group_of, taken))
    return found


def _unseen(keys: Keys, numbers: np.ndarray, seen: np.ndarray, split: str) -> np.ndarray:
    left = numbers[~np.isin(keys.taught[numbers], seen)]
    if len(numbers) and not len(left):
        raise InputError(
            f"The model was trained on every row of the {split} split, so a score would flatter it. "
            f"Name other rows with --{split}."
        )
    return left


def _scored(source: "Source", unit: str, *reader: Any) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """The numbers of the rows that are scored, by split, and those rows' keys."""
    keys: dict[str, Keys] = source.read(*reader)
    numbers, scored = {}, [np.empty(0, np.int64)]
    for split in (split for split in keys if split != "train"):
        if split == "valid" and source.splits.validates_on_training:
            numbers[split] = np.arange(len(keys[split].rows))
            continue
        numbers[split] = _unseen(keys[split], np.arange(len(keys[split].rows)), source.seen, split)
        scored.append(keys[split].rows[numbers[split]])
    if "train" in keys and _sizes(source.config, keys):
        usable = ~np.isin(keys["train"].rows, np.concatenate(scored))
        drawn = _drawn(keys["train"], usable, source, list(keys), unit) if usable.any() else {}
        numbers |= drawn
        scored += [keys["train"].rows[own] for own in drawn.values()]
    return numbers, np.concatenate(scored)


def _by_position(keys: dict[str, Keys], source: "Source", unit: str) -> dict[str, np.ndarray]:
    """For a model that has been trained on all but the rows that an earlier release held out."""
    numbers, seen = {split: np.arange(len(own.rows)) for split, own in keys.items()}, source.seen
    if len(numbers.get("train", ())):
        train, config = keys["train"], source.config
        if _sizes(config, keys):
            units = train.units() if train.units else range(len(train.rows))
            held = migrate.held_out_by_position(
                units, train.classes, lambda n: _counts(config, keys, n, unit)
            )
            numbers |= held | {"train": np.setdiff1d(numbers["train"], np.concatenate(list(held.values())))}
        seen = np.concatenate([seen, train.taught[numbers["train"]]])
    whole = ("train", "valid") if source.splits.validates_on_training else ("train",)
    return {
        split: own if split in whole else _unseen(keys.get(split) or keys["train"], own, seen, split)
        for split, own in numbers.items()
    }


def divide(source: "Source", unit: str, *reader: Any) -> Division:
    """`source.read(*reader)` gives the Keys of each split that has files. `unit` is what the groups are."""
    keys: dict[str, Keys] = source.read(*reader)
    if source.config.hold_out == "position":
        numbers = _by_position(keys, source, unit)
    else:
        numbers = dict(source.read(_scored, unit, *reader)[0])
    counts = {
        split: {"seen": len(keys[split].rows) - len(numbers[split])} for split in keys if split != "train"
    }
    if "train" not in keys:
        return Division(numbers, counts)
    rows = keys["train"].rows
    if "train" not in numbers:
        scored = np.concatenate([each.read(_scored, unit, *reader)[1] for each in source.mixed_with()])
        numbers = {"train": np.flatnonzero(~np.isin(rows, scored))} | numbers
    if source.config.trains and len(rows) and not len(numbers["train"]):
        raise InputError(
            f"Every training row of {source.splits.name} is in the validation or test split too. "
            "Name other rows with --valid and --test, or drop them to have rows held out."
        )
    taken = sum(len(own) for split, own in numbers.items() if split == "train" or split not in keys)
    source.trained_rows = keys["train"].taught[numbers["train"]]
    fate = "seen" if source.config.hold_out == "position" else "scored_too"
    return Division(numbers, counts | {"train": {fate: len(rows) - taken}})
