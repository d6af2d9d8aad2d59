"""Tables of texts with one label, several, or a number."""

import math
from collections.abc import Sequence
from pathlib import Path

from ignite_lm.config.schema import ClassifyConfig
from ignite_lm.data.files.columns import Account, Table, report_skipped
from ignite_lm.data.files.fields import Field
from ignite_lm.data.files.records import Reading, Record
from ignite_lm.data.labelled.rows import Labelled, as_list
from ignite_lm.data.paired.conversation import trimmed
from ignite_lm.errors import InputError

_PAIRS = [(f"{name}1", f"{name}2") for name in ("sentence", "question", "text")]
_PAIRS += [("premise", "hypothesis"), ("question", "sentence"), ("text_a", "text_b"), ("text", "text_pair")]
_TEXTS = ("text", "sentence", "content", "review", "document", "source", "input")
_LABELS = ("label", "labels", "category", "class", "intent", "sentiment", "target", "score", "rating")
_NAME_THEM = "Name the text's with --source and the label's with --target."


def open_table(
    path: Path, config: ClassifyConfig, labelled: bool = True
) -> tuple[Table, list[Field], Field | None]:
    """The table, its texts and its labels."""
    specs = {
        "--source": config.source,
        "--second-source": config.second_source,
        "--target": config.target if labelled else None,
    }
    given = {option: Field(spec, option) for option, spec in specs.items() if spec}
    table = Table(
        path, Reading.of(config), [*_TEXTS, *_LABELS, *(n for f in given.values() for n in f.columns)]
    )
    for field in given.values():
        field.check(path, table.names)
    target, sources = given.pop("--target", None), list(given.values())
    if labelled and not target:
        likely = [name for name in map(table.find, _LABELS) if name]
        if not likely and len(table.names) == 2:
            table.check_header("--source and --target")
            likely = [name for name in table.names if table.holds(name) != "text"]
        if len(likely) != 1:
            raise table.doubt("Which one holds the labels?", _NAME_THEM)
        target = Field(likely[0], "--target")
    if not config.source:
        others = [name for name in table.names if not target or name not in map(table.find, target.columns)]
        names = next((pair for pair in _PAIRS if all(map(table.find, pair)) and not sources), None)
        wordy = [name for name in others if table.holds(name) == "text"]
        known = [name for name in map(table.find, _TEXTS) if name in others]
        # `source` and `input` may say where a row is from.
        known = [
            name for name in known if name and (name.lower() not in ("source", "input") or wordy == [name])
        ]
        one = known[0] if known else wordy[0] if len(wordy) == 1 else None
        if not (names or one):
            raise table.doubt("Which one holds the text?", _NAME_THEM)
        sources = [Field(table.find(name) or "", "--source") for name in names or [one or ""]] + sources
    return table, sources, target


def _labels(record: Record, target: Field, config: ClassifyConfig) -> tuple[str, ...] | None:
    """None for a row that has none. An empty list is a row to which none applies."""
    value = as_list(target.value(record))
    if config.label_separator and not isinstance(value, list):
        value = record.text(value, target.spec).split(config.label_separator)
    texts = (
        record.text(item, target.spec).strip() for item in (value if isinstance(value, list) else [value])
    )
    found = tuple(dict.fromkeys(filter(None, texts)))
    return found if found or isinstance(value, list) else None


def read_texts(path: Path, config: ClassifyConfig) -> tuple[list[Labelled], Account]:
    table, sources, target = open_table(path, config)
    assert target
    rows, skipped = [], []
    for record in table:
        texts, labels = (
            tuple(trimmed(field.text(record)) for field in sources),
            _labels(record, target, config),
        )
        if not all(texts) or labels is None:
            skipped.append((record.line, sources[texts.index("")].spec if "" in texts else target.spec))
        else:
            rows.append(Labelled(texts, labels, record.place))
    report_skipped(path, skipped, len(rows) + len(skipped))
    columns = {"source": " + ".join(field.spec for field in sources), "target": target.spec}
    unused = table.unused(name for field in (*sources, target) for name in field.columns)
    return rows, {"columns": columns, "unused_columns": unused, "rows": len(rows), "skipped": len(skipped)}


def number(text: str) -> float | None:
    try:
        return value if math.isfinite(value := float(text)) else None
    except ValueError:
        return None


def problem_of(rows: Sequence[Labelled], config: ClassifyConfig) -> str:
    """Whole numbers are classes, and fractions are a number to predict."""
    if config.label_separator or any(len(row.labels) != 1 for row in rows):
        return "multi"
    values = [number(row.labels[0]) for row in rows]
    return "regression" if None not in values and any(value % 1 for value in values if value) else "single"


def check_problem(rows: Sequence[Labelled], problem: str) -> None:
    for row in rows if problem != "multi" else ():
        if len(row.labels) != 1 or (problem == "regression" and number(row.labels[0]) is None):
            wanted = "a number" if problem == "regression" else "one label"
            raise InputError(
                f"{row.place}: {list(row.labels)} is not {wanted}. Mend it, or change --problem."
            )
