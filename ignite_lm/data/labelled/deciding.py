"""The kind of problem and the labels' names, from the training files. Real doubt stops the run."""

import re
from collections import Counter
from collections.abc import Sequence

from ignite_lm import console
from ignite_lm.data.labelled import names, tags
from ignite_lm.data.labelled.layout import Written
from ignite_lm.data.labelled.names import UNLABELLED, Names, folded, number
from ignite_lm.data.rows import FileRows
from ignite_lm.errors import InputError

_MISSING = ("n/a", "na", "nan", "null", "none", "#n/a", "-", "?")
_AS_CLASSES = "If each is a class of its own, add --problem single."


class Seen:
    """The labels of the training files, by the files' own names."""

    def __init__(self, files: Sequence[FileRows]) -> None:
        self.counts, self.places = Counter[str](), dict[str, str]()
        each = [Written(**file.account["written"]) for file in files]
        for file, own in zip(files, each, strict=True):
            for written, (count, line) in own.labels.items():
                label = names.declared_name(written, own.names)
                self.counts[label] += count
                self.places.setdefault(label, f"{file.path}, line {line}")
        self.declared = list(dict.fromkeys(name for own in each for name in own.names))
        self.several = any(own.several for own in each)
        self.empty_lists = sum(own.empty for own in each)
        self.mark_ends = {any(map(tags.marks_an_end, own.labels)) for own in each}

    def cell(self, label: str) -> str:
        return f"{self.places[label]}: the label is {console.excerpt(label, 60)!r}"


def _check_not_joined(seen: Seen, advice: str) -> None:
    for separator in ",;|#+/ ":
        parts = {
            label: [part.strip() for part in label.split(separator)]
            for label in seen.counts
            if separator in label
        }
        orders = Counter(frozenset(own) for own in parts.values())
        joined = [
            label
            for label, own in parts.items()
            if all(part in seen.counts for part in own) or orders[frozenset(own)] > 1
        ]
        decimals = separator == "," and parts and all(number(label) is not None for label in parts)
        remedy = f"If that is several labels, add --label-separator '{separator}'."
        # One name may well be made of two others, as Science Fiction is.
        if decimals or (2 * len(joined) >= len(parts) and len(joined) > (separator in "+/ ")):
            as_number = " If it is a number, add --problem regression." * bool(decimals)
            raise InputError(f"{seen.cell((joined or list(parts))[0])}. {remedy}{as_number} {advice}".strip())
        shared = Counter(part for own in parts.values() for part in own) + Counter(seen.counts.keys())
        if separator in ",;|#" and (
            odd := [label for label, own in parts.items() if all(shared[p] > 1 for p in own)]
        ):
            raise InputError(f"{seen.cell(odd[0])}. {remedy} {advice}".strip())


def problem_of(seen: Seen, problem: str, separator: str | None, named: bool) -> str:
    """Whole numbers are classes, and fractions are a number to predict. `named` labels are classes."""
    if separator and not seen.several:
        raise InputError(f"--label-separator {separator!r} is in no training row's label. Change or drop it.")
    if problem == "multi" and not (separator or seen.several or named or seen.declared):
        _check_not_joined(seen, "")
    if problem != "auto":
        return problem
    if seen.empty_lists and not (separator or seen.several):
        raise InputError(
            f"{seen.empty_lists:,} rows have an empty list of labels. If no label applies to them, add "
            "--problem multi. If nobody has labelled them yet, add --problem single."
        )
    if separator or seen.several:
        return "multi"
    if named or seen.declared:
        return "single"
    _check_not_joined(seen, _AS_CLASSES)
    values = {label: number(label) for label in seen.counts}
    words = [label for label, value in values.items() if value is None]
    has_fractions = any(value % 1 for value in values.values() if value)
    mostly_numbers = len(values) - len(words) > max(1, len(words))
    if words and mostly_numbers and (has_fractions or all(folded(word) in _MISSING for word in words)):
        raise InputError(
            f"{seen.cell(words[0])}, and most are numbers. Empty the cells of rows that have no label. "
            f"{_AS_CLASSES}"
        )
    if marks := [
        label for label in seen.counts if folded(label) in (*_MISSING, "-100") and folded(label) != "none"
    ]:
        raise InputError(
            f"{seen.cell(marks[0])}. If it means that the row has no label, empty those cells. "
            "If it is a class, add --problem single."
        )
    if not (words or has_fractions) and len(values) > max(20, seen.counts.total() / 4):
        raise InputError(
            f"{seen.counts.total():,} rows have {len(values):,} different numbers as labels. If they are "
            f"amounts, add --problem regression. {_AS_CLASSES}"
        )
    return "regression" if has_fractions and not words else "single"


def _classes(seen: Seen) -> list[str]:
    """-1 is a class on a scale that has both signs, and otherwise marks a row that has no label."""
    others = [label for label in seen.counts if folded(label) != UNLABELLED]
    if len(others) == len(seen.counts) or seen.declared:
        return others
    if not ({*map(folded, others)} <= {"0", "1"} or any((number(label) or 0) < 0 for label in others)):
        return others
    if {*map(folded, others)} == {"0", "1"}:
        raise InputError(
            "The labels are -1, 0 and 1. If -1 is a class, add --label-names=-1,0,1. If it marks rows that "
            "have no label, add --label-names 0,1."
        )
    return list(seen.counts)


def _once_each(seen: Seen, found: Sequence[str]) -> list[str]:
    """Labels that look alike, such as `Spam` and `spam`, are one class under their commonest spelling."""
    spelling: dict[str, str] = {}
    for label in sorted(found, key=lambda label: (label not in seen.declared, -seen.counts[label], label)):
        spelling.setdefault(folded(label), label)
    return [label for label in found if spelling[folded(label)] == label or label in seen.declared]


def _fits(head: Names, found: Sequence[str]) -> bool:
    """Whether a trained head has all these labels. Numbers must be just those of its outputs."""
    if all(label in head.ids for label in found):
        return True
    numbers = head.origin == names.MODEL and {*map(folded, found)} == set(map(str, range(len(head.names))))
    return not names.are_placeholders(head.names) and (numbers or all(map(head.by_name, found)))


def names_of(seen: Seen, problem: str, head: Names) -> tuple[tuple[str, ...], str]:
    """And where they are from. A model that knows all the labels keeps its own."""
    found = _once_each(seen, list(seen.counts) if problem == "tags" else _classes(seen))
    if len(found) < 2 - (problem == "multi"):
        have = f"only the label {found[0]}" if found else "no labels"
        raise InputError(f"The training rows have {have}. Check --target.")
    if seen.declared and (
        extra := [label for label in found if label not in seen.declared and folded(label).isdecimal()]
    ):
        raise InputError(
            f"{seen.cell(extra[0])}, and the file names only {len(seen.declared)} labels. "
            "Mend it, or give all the names with --label-names."
        )
    found = list(dict.fromkeys([*seen.declared, *found]))
    if entities := problem == "tags" and tags.mark_entities(found):
        found = list(dict.fromkeys(map(tags.standard, found)))
        if len(seen.mark_ends) > 1:  # some files mark the ends of entities, and some do not
            found = list(dict.fromkeys(map(tags.as_begin_or_inside, found)))
    if "" in found:
        raise InputError(f"{seen.places['']}: a word has no tag. Give it one.")
    if head.names and _fits(head, found):
        return head.names, head.origin
    every = tags.completed(found) if entities else set(found)
    if seen.declared and not names.are_placeholders(seen.declared):
        return (*found, *sorted(every.difference(found))), names.FILE
    in_order = (
        sorted(every, key=lambda label: (int(label), label))
        if all(re.fullmatch(r"-?\d+", label) for label in every)
        else sorted(every)
    )
    return tuple(in_order), names.ROWS


def check_given(given: Sequence[str], seen: Seen, problem: str) -> None:
    """--label-names must name each label of the training rows once."""
    if problem == "regression" and len(given) > 1:
        raise InputError("--label-names names classes, and --problem regression has none. Drop one of them.")
    if "" in given or len(set(given)) < len(given) or (len(given) < 2 and problem in ("single", "tags")):
        raise InputError(f"--label-names {','.join(given)} needs each label once, as in A,B,C.")
    own = Names(given, problem, names.OPTION)
    if seen.declared and len(seen.declared) != len(given) and not any(map(own.by_name, seen.declared)):
        raise InputError(
            f"--label-names has {len(given)} names for the file's {len(seen.declared)} labels. "
            "Give one for each."
        )
