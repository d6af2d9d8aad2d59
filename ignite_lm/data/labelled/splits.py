"""Labelled rows by split, with held-out parts that keep every class."""

import re
from array import array
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from ignite_lm import console
from ignite_lm.data import held_out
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
    """That the labels suit the problem. Those that are read under another name get a remark."""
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
        console.remark(f"Labels are matched to the names from {names.origin}: {console.some(shown, 12)}.")


def _marked(source: Source, rows: Rows, has_classes: bool) -> dict[str, np.ndarray]:
    """The numbers of the rows that have labels, with their keys and classes."""

    def build(folder: Path) -> None:
        numbers, keys, answers, classes = (array("q") for _ in range(4))
        ids: dict[str, int] = {}
        for at, row in enumerate(rows):
            if row.labels is not None:
                for label in dict.fromkeys(row.labels if has_classes else ()):
                    classes.extend((len(numbers), ids.setdefault(label, len(ids))))
                numbers.append(at)
                keys.append(held_out.key([" ".join(row.texts)] if len(row.texts) > 2 else row.texts))
                answers.append(held_out.key([f"{keys[-1]} {' '.join(map(folded, row.labels))}"]))
        np.savez(
            folder / "marked",
            numbers=numbers,
            keys=keys,
            answers=answers,
            classes=np.reshape(classes, (-1, 2)),
        )

    return dict(
        np.load(source.cache.entry("rows", ("marked", rows.identity, has_classes), build) / "marked.npz")
    )


def _every(source: Source, read: Reader, names: Names) -> dict[str, tuple[Rows, dict[str, np.ndarray]]]:
    every = {split: Rows(own, names) for split, own in source.read(read_files, read).items()}
    for rows in every.values():
        _check(rows, names)
    return {
        split: (rows, _marked(source, rows, names.problem != "regression")) for split, rows in every.items()
    }


def _keys(source: Source, read: Reader, names: Names) -> dict[str, held_out.Keys]:
    """A row is its text, whatever its label."""

    def of(rows: Rows, marked: dict[str, np.ndarray]) -> held_out.Keys:
        labelled, keys = rows.only(marked["numbers"]), marked["keys"]
        return held_out.Keys(
            keys, keys, marked["classes"], lambda: [row.texts for row in labelled], marked["answers"]
        )

    return {split: of(*own) for split, own in source.read(_every, read, names).items()}


def read_splits(source: Source, read: Reader, names: Names) -> LabelledData:
    every, data = source.read(_every, read, names), LabelledData()
    division = held_out.divide(source, "different texts", _keys, read, names)
    for split in (split for split in ("train", "valid", "test") if split in division.numbers):
        rows, marked = every[split if split in every else "train"]
        data.rows[split] = rows.only(marked["numbers"][division.numbers[split]])
        data.unlabelled[split] = rows.only(
            np.setdiff1d(rows.numbers if split in every else rows.numbers[:0], marked["numbers"])
        )
        data.accounts[split] = {}
        if split in every:
            data.accounts[split] = summed(file.account for file in rows.files) | division.counts[split]
    return data
