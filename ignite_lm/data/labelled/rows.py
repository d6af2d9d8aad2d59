"""Labelled rows by split, with held-out parts that keep every class."""

import ast
import contextlib
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from ignite_lm import console
from ignite_lm.data import sampling
from ignite_lm.data.files.columns import Account, summed
from ignite_lm.data.source import Source
from ignite_lm.errors import InputError


class Labelled(NamedTuple):
    texts: tuple[str, ...]  # one text or a pair; or a sentence's words
    labels: tuple[str, ...]
    place: str


@dataclass
class LabelledData:
    rows: dict[str, list[Labelled]] = field(default_factory=dict)
    accounts: dict[str, Account] = field(default_factory=dict)


def as_list(cell: Any) -> Any:
    """The list that a table's cell spells, as JSON or as pandas writes one. Any other cell stays as it is."""
    if isinstance(cell, str) and cell.startswith("[") and cell.endswith("]"):
        with contextlib.suppress(ValueError, SyntaxError, RecursionError, MemoryError):
            # numpy prints an array without commas, which Python would read as one string.
            return ast.literal_eval(
                cell if "," in cell.replace("','", "") else re.sub(r"(?<=['\"\d])\s+(?=['\"\d])", ",", cell)
            )
    return cell


def read_splits(source: Source, read: Callable[[Path, Any], tuple[list[Labelled], Account]]) -> LabelledData:
    data = LabelledData()
    for split, paths in source.splits.files.items():
        files = [read(path, source.config) for path in paths]
        data.rows[split] = [row for rows, _ in files for row in rows]
        data.accounts[split] = summed(account for _, account in files)
    return data


def _in_turn(groups: Sequence[set[str]], count: int, left: Counter[str], free: list[int]) -> list[int]:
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


def held_out(source: Source, read: Callable[..., Any], has_classes: bool) -> LabelledData:
    """With rows moved from the training split into those that are missing. No text is on both sides."""
    whole = source.read(read_splits, read)
    data = LabelledData(dict(whole.rows), whole.accounts)
    if not (train := data.rows.get("train")):
        return data
    classes: dict[tuple[str, ...], set[str]] = {}
    for row in train:
        classes.setdefault(row.texts, set()).update(row.labels if has_classes else ())
    texts = sorted(classes)
    groups = [classes[text] for text in texts]
    split_of: dict[tuple[str, ...], str] = {}
    left = Counter(name for group in groups for name in group)
    free = sampling.generator(sampling.HELD_OUT).permutation(len(texts)).tolist()
    held = sampling.held_out(len(texts), source.config, list(data.rows), "different texts")
    for split, numbers in held.items():
        split_of |= {texts[at]: split for at in _in_turn(groups, len(numbers), left, free)}
    for split in ("train", *held):
        data.rows[split] = [row for row in train if split_of.get(row.texts, "train") == split]
        if missing := sorted(set(left).difference(*(row.labels for row in data.rows[split]))):
            console.notice(
                f"{console.some(missing)} has too few rows for the held-out {split} split to have one."
            )
    return data


def check_known(rows: Sequence[Labelled], names: Sequence[str]) -> None:
    known = set(names)
    if unknown := [(row.place, label) for row in rows for label in row.labels if label not in known]:
        raise InputError(
            f"{unknown[0][0]}: the model was not trained on the label {unknown[0][1]!r}. Its labels are "
            f"{console.some(names, 12)}. Mend or remove such rows ({len(unknown):,}), or train on some."
        )
