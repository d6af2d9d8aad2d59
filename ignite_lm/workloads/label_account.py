"""The one account of a run's labels: their names, how they meet a trained head, and what each split has."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from ignite_lm import console
from ignite_lm.config.schema import LabellingConfig
from ignite_lm.data.files.columns import IS_GOOD, Account, Columns
from ignite_lm.data.labelled import deciding
from ignite_lm.data.labelled.names import (
    FILE,
    MODEL,
    MODELS_ROWS,
    OPTION,
    ROWS,
    Names,
    are_placeholders,
    folded,
)
from ignite_lm.data.labelled.splits import meanings_of
from ignite_lm.data.rows import Rows
from ignite_lm.errors import InputError
from ignite_lm.models import classifier, loading
from ignite_lm.store import exports

_KINDS = {"single": "one for each text", "multi": "any number for each text", "tags": "one for each word"}


def _head(model: str | None, problem: str) -> Names:
    """The labels that a model has been trained on, if any."""
    if not model:
        return Names((), problem)
    # Labels that came from a run's rows are in the alphabet's order, which numbers cannot stand for.
    record = exports.format_record(Path(model).expanduser())
    is_ordered = not record or record.get("label_origin") in (OPTION, FILE, MODEL)
    own = classifier.own_labels(loading.read_architecture(model), problem)
    if len(own) == 1 and problem == record.get("settings", {}).get("problem") == "single":
        own = tuple(record["inferred"]["label_names"])  # its one output is the second one's score
    return Names(own, problem, MODEL if is_ordered else MODELS_ROWS)


def decide(
    config: LabellingConfig, problem: str, workload: str, seen: Callable[[], deciding.Seen]
) -> tuple[tuple[str, ...], str]:
    """The names, and where they are from. `seen` reads the training files."""
    given, head = config.label_names, _head(config.model, problem)
    if given and config.adapter:
        return given, OPTION
    if not (config.trains or head.names):
        advice = "Give its labels with --label-names." if config.adapter else "Train it, or name another."
        raise InputError(f"{config.adapter or config.model} has no trained head for {workload}. {advice}")
    if given:
        deciding.check_given(given, seen() if config.trains else deciding.Seen([]), problem)
        if not config.trains and None in head.outputs_for(given, renamed=True):
            raise InputError(
                f"--label-names must match the model's labels, which are {console.some(head.names, 12)}."
            )
        is_named = not are_placeholders(head.names) and head.by_name(given[0])
        if is_named and classifier.keeps_one_output(head.names, given, problem, config):
            raise InputError(
                f"The one output of {config.model} rises for {given[0]}. Name that last in --label-names."
            )
        return given, OPTION
    if not config.trains or (problem == "regression" and len(head.names) == 1):
        return head.names, head.origin
    if problem == "regression":
        return ("value",), ROWS
    found, origin = deciding.names_of(seen(), problem, head)
    if classifier.keeps_one_output(head.names, found, problem, config):
        return _negative_first(found, head, str(config.model)), origin
    return found, origin


def _negative_first(labels: tuple[str, ...], head: Names, model: str) -> tuple[str, ...]:
    if not are_placeholders(head.names) and any(map(head.by_name, labels)):
        return tuple(sorted(labels, key=lambda label: bool(head.by_name(label))))
    if {IS_GOOD.get(folded(label)) for label in labels} != {True, False}:
        raise InputError(
            f"{model} has one output, and it is unclear whether that should rise for {labels[0]} or for "
            f"{labels[1]}. Name the negative class first, with --label-names."
        )
    return tuple(sorted(labels, key=lambda label: IS_GOOD[folded(label)]))


def teacher_outputs(config: LabellingConfig, names: Names, teacher: Any, train: Rows) -> list[int]:
    """For each label, the teacher's output, or one past its last for none. `teacher` is its settings."""
    theirs, declared = teacher.label_names, loading.read_architecture(teacher.model).problem_type
    is_other_problem = declared not in (None, classifier.PROBLEM_TYPES[names.problem])
    if is_other_problem:
        raise InputError(
            f"--teacher {config.teacher} was trained for {declared.replace('_', ' ')}, and this run has "
            f"--problem {names.problem}. Choose a teacher for the same problem."
        )
    if len(names.names) == len(theirs) == 1:  # a number, whatever its name
        return [0]
    renamed = are_placeholders(theirs) and names.origin in (OPTION, FILE)
    outputs = dict(
        zip(names.names, Names(theirs, names.problem).outputs_for(names.names, renamed), strict=True)
    )
    trained = {name for file in train.files for name in meanings_of(file, names).values()}
    if missing := [name for name, output in outputs.items() if output is None and name in trained]:
        raise InputError(
            f"--teacher {config.teacher} does not know the label {console.some(missing)}. "
            "Train it on this data."
        )
    return [len(theirs) if output is None else output for output in outputs.values()]


def check_inputs(trained_on: Columns, splits: Mapping[str, Rows]) -> None:
    """A model reads one text or a pair, and means nothing on the other."""
    files = [file for rows in splits.values() for file in rows.files]
    wanted = next(iter(trained_on), None) or files[0].account["inputs"][0]
    for file in files:
        if len(own := file.account["inputs"][0]) != len(wanted):
            raise InputError(
                f"{file.path} is read as {' + '.join(own)}, and the model takes {' + '.join(wanted)}. "
                "Give its rows the same texts."
            )


def check_split(
    config: LabellingConfig, names: Names, split: str, rows: Rows, counts: Mapping[str, int]
) -> None:
    """`counts` are of the labels that these rows have."""
    if names.problem == "regression":
        return
    if not (unknown := [label for label in counts if label not in names.ids]):
        return
    place, label = next((row.place, n) for row in rows for n in row.labels or () if n not in names.ids)
    said = f"{place}: the model has no label {label!r}. Its labels are {console.some(names.names, 12)}."
    if split == "train" and config.trains:
        if config.adapter:
            raise InputError(f"{said} Give --model the merged best/ of the adapter's run.")
        raise InputError(f"{said} Add it to --label-names, or mend the row.")
    if len(unknown) == len(counts) and (len(counts) > 1 or names.problem != "tags"):
        raise InputError(
            f"{said} It has none of the {split} split's. "
            "If they are its labels by number or under other names, give those with --label-names."
        )
    console.remark(
        f"{split}: the model has no label {console.some(unknown)}, which counts as a miss "
        f"{sum(counts[label] for label in unknown):,} times. The first is {place}."
    )


def opening_lines(names: Names, accounts: Mapping[str, Account]) -> dict[str, str]:
    counts, said = next(iter(accounts.values())).get("labels", {}), "a number for each text"
    if names.problem != "regression":
        commonest = sorted(names.names, key=lambda name: -counts.get(name, 0))
        shown = [f"{console.excerpt(name, 40)} {counts.get(name, 0):,}" for name in commonest]
        listed = ", ".join(shown if len(shown) <= 12 else [*shown[:4], "...", *shown[-4:]])
        said = f"{len(shown):,}, {_KINDS[names.problem]}, named by {names.origin}: {listed}"
    lacking = [f"{n:,} {split}" for split, account in accounts.items() if (n := account.get("unlabelled"))]
    return {"Labels": said} | ({"Unlabelled": f"{', '.join(lacking)} rows"} if lacking else {})
