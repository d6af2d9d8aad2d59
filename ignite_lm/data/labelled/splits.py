"""Labelled rows by split, with held-out parts that keep every class."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from ignite_lm import console
from ignite_lm.config.schema import Config
from ignite_lm.data import on_disk, sampling
from ignite_lm.data.files.columns import Account, summed
from ignite_lm.data.labelled.names import Names, declared_name, folded, number
from ignite_lm.data.labelled.rows import FileRows, Reader, Rows, read_files
from ignite_lm.data.source import Source
from ignite_lm.errors import InputError


@dataclass
class LabelledData:
    rows: dict[str, Rows] = field(default_factory=dict)
    unlabelled: dict[str, Rows] = field(default_factory=dict)
    accounts: dict[str, Account] = field(default_factory=dict)


def _in_turn(groups: Sequence[frozenset[str]], count: int, left: Counter[str], free: list[int]) -> list[int]:
    """`count` of the `free` groups, or more to have every class. Each class keeps a group for training."""
    fraction, have = count / len(free), Counter[str]()
    taken: list[int] = []
    wanted = {name: fraction * total for name, total in left.items()}
    # First one of each class, then each class up to its fraction, then any.
    needs: list[Callable[[str], bool]] = [
        lambda c: not have[c],
        lambda c: have[c] + 0.5 < wanted[c],
        lambda c: True,
    ]
    for stage, is_needed in enumerate(needs):
        for at in list(free):
            if stage and len(taken) >= count:
                break
            classes = groups[at]
            if (any(map(is_needed, classes)) or (stage and not classes)) and all(
                left[c] > 1 for c in classes
            ):
                taken.append(at)
                have.update(classes)
                left.subtract(classes)
        chosen = set(taken)
        free[:] = [at for at in free if at not in chosen]
    return taken


def _held_out(
    rows: Rows, config: Config, present: list[str], has_classes: bool, scratch: Path
) -> dict[str, np.ndarray]:
    """The numbers of the rows that stay, and of those for each missing split. No text is on both sides."""
    kinds: dict[frozenset[str], frozenset[str]] = {}  # so that rows share their sets
    classes = []

    def keys() -> Iterator[bytes]:
        for row in rows:
            own = frozenset(row.labels or () if has_classes else ())
            classes.append(kinds.setdefault(own, own))
            yield on_disk.sortable(row.texts)

    ranks = on_disk.ranks(keys(), sum(file.rows.nbytes for file in rows.files), scratch)
    groups = [frozenset[str]()] * (int(ranks.max()) + 1)
    for rank, own in zip(ranks, classes, strict=True):
        groups[rank] = groups[rank] | own if groups[rank] else own
    left = Counter(name for group in groups for name in group)
    free = sampling.generator(sampling.HELD_OUT).permutation(len(groups)).tolist()
    held = sampling.held_out(len(groups), config, present, "different texts")
    taken = {split: _in_turn(groups, len(numbers), left, free) for split, numbers in held.items()}
    for split, own_groups in taken.items():
        if not own_groups:
            raise InputError(
                "No class has a row to spare for validation. Check --target, or give a --valid file."
            )
        if missing := sorted(set(left).difference(*(groups[at] for at in own_groups))):
            console.notice(
                f"{console.some(missing)} has too few rows for the held-out {split} split to have one."
            )
    return {split: rows.numbers[np.isin(ranks, own)] for split, own in ({"train": free} | taken).items()}


def _check_numbers(file: FileRows, meanings: dict[str, str | None], names: Names) -> None:
    """Numbers that stand for names must all be places among them."""
    numbers = {int(key) for label in file.labels if re.fullmatch(r"-?\d+", key := folded(label))}
    are_places = any(
        folded(label).isdecimal() and name != label and name in names.ids and not names.by_name(label)
        for label, name in meanings.items()
    )
    last = len(names.names) - 1
    if are_places and not file.names and (max(numbers) > last or min(numbers) < -1 or numbers == {-1, 1}):
        raise InputError(
            f"{file.path} has the labels {console.some(sorted(numbers), 12)}, and the names from "
            f"{names.origin} "
            f"stand for 0 to {last}: {console.some(names.names, 12)}. "
            "Number the labels from 0, and give each a name."
        )


def _check(rows: Rows, names: Names) -> None:
    """That the labels suit the problem. Those that are read under another name get a notice."""
    renamed = {}
    for file, meanings in zip(rows.files, rows.meanings, strict=True):
        if names.problem in ("single", "regression") and file.line_with_several:
            raise InputError(
                f"{file.path}, line {file.line_with_several}: the row has several labels, and "
                f"--problem {names.problem} takes one. Mend it, or change --problem."
            )
        _check_numbers(file, meanings, names)
        for label, (_, line) in file.labels.items():
            if names.problem == "regression" and number(label) is None:
                raise InputError(
                    f"{file.path}, line {line}: {label!r} is not a number. Mend it, or change --problem."
                )
            if (name := meanings.get(label)) and name != (written := declared_name(label, file.names)):
                renamed[written] = name
    if renamed:
        shown = (f"{label or 'an empty tag'} is {name}" for label, name in sorted(renamed.items()))
        console.notice(f"Labels are matched to the names from {names.origin}: {console.some(shown, 12)}.")


def read_splits(source: Source, read: Reader, names: Names) -> LabelledData:
    files, config, data = source.read(read_files, read), source.config, LabelledData()
    every = {split: Rows(own, names) for split, own in files.items()}
    for rows in every.values():
        _check(rows, names)
    holds_out = "train" in every and sampling.missing_splits(config, list(every))

    def build(folder: Path) -> None:
        for split, rows in every.items():
            has_labels = np.fromiter((row.labels is not None for row in rows), bool, len(rows))
            np.save(folder / f"unlabelled-{split}", rows.numbers[~has_labels])
            parts = {split: rows.numbers[has_labels]}
            if split == "train" and holds_out and has_labels.any():
                parts = _held_out(
                    rows.only(parts[split]), config, list(every), names.problem != "regression", folder
                )
            for name, numbers in parts.items():
                np.save(folder / name, numbers)

    key = (
        {split: rows.identity for split, rows in every.items()},
        names.problem,
        config.valid_size,
        config.test_size,
    )
    folder, _ = on_disk.accounted(source.cache, key, build)
    for split in ("train", "valid", "test"):
        if (folder / f"{split}.npy").exists():
            whole = every[split if split in every else "train"]
            data.rows[split] = whole.only(np.load(folder / f"{split}.npy"))
            unlabelled = np.load(folder / f"unlabelled-{split}.npy") if split in every else np.empty(0, int)
            data.unlabelled[split] = whole.only(unlabelled)
            data.accounts[split] = summed(file.account for file in files.get(split, ()))
    return data
