"""Labelled rows by split, with held-out parts that keep every class."""

import re
from array import array
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ignite_lm import console
from ignite_lm.data import held_out
from ignite_lm.data.files.columns import Account
from ignite_lm.data.labelled.layout import Labelled, Written
from ignite_lm.data.labelled.names import Names, declared_name, folded, number
from ignite_lm.data.rows import FileRows, Reader, Rows, divided, read_files
from ignite_lm.data.source import Source
from ignite_lm.errors import InputError


class LabelledData(NamedTuple):
    rows: dict[str, Rows]
    unlabelled: dict[str, Rows]
    accounts: dict[str, Account]


def meanings_of(file: FileRows, names: Names) -> dict[str, str | None]:
    written = Written(**file.account["written"])
    return names.of_file(list(written.labels), written.names)


def named_rows(files: Sequence[FileRows], names: Names) -> Rows:
    """With the model's names for their labels."""
    meanings = [meanings_of(file, names) for file in files]

    def named(row: Labelled, file: int) -> Labelled:
        labels = [meanings[file].get(label, label) for label in row.labels or ()]
        if row.labels is None or None in labels or not (labels or names.problem == "multi"):
            return row._replace(labels=None)
        return row._replace(
            labels=tuple(map(str, labels if names.problem == "tags" else dict.fromkeys(labels)))
        )

    return Rows(files, Labelled, finish=named)


def _check_numbers(path: Path, file: Written, meanings: dict[str, str | None], names: Names) -> None:
    """Numbers that stand for names must all be places among them."""
    numbers = {int(key) for label in file.labels if re.fullmatch(r"-?\d+", key := folded(label))}
    are_places = any(
        folded(label).isdecimal() and name != label and name in names.ids and not names.by_name(label)
        for label, name in meanings.items()
    )
    last = len(names.names) - 1
    if are_places and not file.names and (max(numbers) > last or min(numbers) < -1 or numbers == {-1, 1}):
        raise InputError(
            f"{path} has the labels {console.some(sorted(numbers), 12)}, and the names from "
            f"{names.origin} "
            f"stand for 0 to {last}: {console.some(names.names, 12)}. "
            "Number the labels from 0, and give each a name."
        )


def _check(rows: Rows, names: Names) -> None:
    """That the labels suit the problem. Those that are read under another name get a remark."""
    renamed = {}
    for each in rows.files:
        path, file, meanings = each.path, Written(**each.account["written"]), meanings_of(each, names)
        if names.problem in ("single", "regression") and file.several:
            raise InputError(
                f"{path}, line {file.several}: the row has several labels, and "
                f"--problem {names.problem} takes one. Mend it, or change --problem."
            )
        _check_numbers(path, file, meanings, names)
        for label, (_, line) in file.labels.items():
            if names.problem == "regression" and number(label) is None:
                raise InputError(
                    f"{path}, line {line}: {label!r} is not a number. Mend it, or change --problem."
                )
            if (name := meanings.get(label)) and name != (written := declared_name(label, file.names)):
                renamed[written] = name
    if renamed:
        shown = (f"{label or 'an empty tag'} is {name}" for label, name in sorted(renamed.items()))
        console.remark(f"Labels are matched to the names from {names.origin}: {console.some(shown, 12)}.")


def _marked(source: Source, rows: Rows, names: Names) -> dict[str, np.ndarray]:
    """The numbers of the rows that have labels, with their classes, and a key of each with its labels."""

    def build(folder: Path) -> None:
        numbers, answers, classes, ids = array("q"), array("q"), array("q"), dict[str, int]()
        for at, (row, key) in enumerate(zip(rows, rows.keys()[0], strict=True)):
            if row.labels is not None:
                for label in dict.fromkeys(row.labels if names.problem != "regression" else ()):
                    classes.extend((len(numbers), ids.setdefault(label, len(ids))))
                numbers.append(at)
                answers.append(held_out.key([f"{key} {' '.join(map(folded, row.labels))}"]))
        np.savez(folder / "marked", numbers=numbers, answers=answers, classes=np.reshape(classes, (-1, 2)))

    key = ("marked", rows.identity, names.identity)
    return dict(np.load(source.cache.entry("rows", key, build) / "marked.npz"))


def _every(source: Source, reader: Reader, names: Names) -> dict[str, tuple[Rows, dict[str, np.ndarray]]]:
    every = {split: named_rows(own, names) for split, own in source.read(read_files, reader).items()}
    for rows in every.values():
        _check(rows, names)
    return {split: (rows, _marked(source, rows, names)) for split, rows in every.items()}


def _keys(source: Source, reader: Reader, names: Names) -> dict[str, held_out.Keys]:
    def of(rows: Rows, marked: dict[str, np.ndarray]) -> held_out.Keys:
        labelled = rows.only(marked["numbers"])
        keys = labelled.keys()[0]
        return held_out.Keys(
            keys, keys, marked["classes"], lambda: [row.texts for row in labelled], marked["answers"]
        )

    return {split: of(*own) for split, own in source.read(_every, reader, names).items()}


def read_splits(source: Source, reader: Reader, names: Names) -> LabelledData:
    every = source.read(_every, reader, names)
    labelled = {split: rows.only(marked["numbers"]) for split, (rows, marked) in every.items()}
    found = divided(labelled, held_out.divide(source, "different texts", _keys, reader, names))
    unlabelled = {split: rows.only(slice(0)) for split, rows in found.rows.items()}
    for split, (rows, marked) in every.items():
        unlabelled[split] = rows.only(np.setdiff1d(rows.numbers, marked["numbers"]))
    return LabelledData(found.rows, unlabelled, found.accounts)
