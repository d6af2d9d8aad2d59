"""Tables of texts with one label, several, or a number."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

from ignite_lm.config.schema import ClassifyConfig
from ignite_lm.data.files import records
from ignite_lm.data.files.columns import Columns, Input, Table
from ignite_lm.data.files.fields import Field, as_list, spelt
from ignite_lm.data.files.records import Record
from ignite_lm.data.labelled import annotation_tools, label_first
from ignite_lm.data.labelled.layout import Labelled, LabelledFile
from ignite_lm.data.labelled.names import UNLABELLED, folded, number
from ignite_lm.data.paired.conversation import trimmed
from ignite_lm.data.rows import NoLabels
from ignite_lm.errors import InputError

_PAIRS = [(f"{name}1", f"{name}2") for name in ("sentence", "question", "text")]
_PAIRS += [("premise", "hypothesis"), ("question", "sentence"), ("text_a", "text_b"), ("text", "text_pair")]
_PAIRS += [(query, passage) for query in ("query", "question") for passage in ("passage", "document")]
_TEXTS = ("text", "sentence", "content", "review", "document", "message", "tweet", "comment", "utterance")
_LABELS = ("label", "labels", "category", "class", "intent", "sentiment", "target", "score", "rating")
_NAME_THEM = "Name the label's with --target, and the text's with --source."
_FLAGS = dict.fromkeys(("1", "true", "yes"), True) | dict.fromkeys(("0", "false", "no"), False)
Labels = tuple[str, ...] | None


class _Target(NamedTuple):
    spec: str
    columns: list[str]
    read: Callable[[Record], Labels]
    names: tuple[str, ...] = ()


def _are_flags(values: list[Any]) -> bool:
    return bool(values) and all(folded(str(value)) in _FLAGS for value in values)


def _places(record: Record, cells: list[Any], where: str) -> Labels:
    """The numbers of the cells that are set. An empty cell is not, unless all are empty."""
    texts = [folded(record.text(cell, where)) for cell in cells]
    if not any(texts) or set(texts) == {UNLABELLED}:
        return None
    if odd := [text for text in texts if text and text not in _FLAGS]:
        raise InputError(f"{record.place}: {where} has {odd[0]!r}, where each label needs 0 or 1. Mend it.")
    return tuple(str(at) for at, text in enumerate(texts) if _FLAGS.get(text))


def _unpacked(cell: Any) -> Any:
    """The labels of a tuple, a set or Label Studio's `choices`, also as a table's cell spells them."""
    if isinstance(cell, str) and re.fullmatch(r"[({\[].*[)}\]]", cell, re.S) and re.search("['\"]", cell):
        cell = spelt(cell.replace("np.str_(", "("))
    if isinstance(cell, dict) and list(cell) == ["choices"]:
        return cell["choices"]
    return sorted(cell, key=str) if isinstance(cell, set | tuple) else cell


def _in_cell(record: Record, field: Field, separator: str | None) -> Labels:
    """An empty list is a row to which no label applies."""
    value = _unpacked(as_list(field.value(record)))
    if isinstance(value, dict) and _are_flags(list(value.values())):  # as spaCy's `cats`
        value = [name for name, flag in value.items() if _FLAGS[folded(str(flag))]]
    if separator and not isinstance(value, list):
        value = record.text(value, field.spec).split(separator)
    texts = (
        record.text(item, field.spec).strip() for item in (value if isinstance(value, list) else [value])
    )
    found = tuple(dict.fromkeys(filter(None, texts)))
    return found if found or isinstance(value, list) else None


def _vector(table: Table, field: Field) -> _Target | None:
    """Lists of one length that hold only 0 and 1 have a place for each label."""
    cells = [cell for record in table.head if (cell := as_list(field.value(record))) not in (None, "")]
    size = len(cells[0]) if cells and isinstance(cells[0], list) else 0
    lists = [cell for cell in cells if isinstance(cell, list)]
    fractions = [item for cell in lists for item in cell if (number(str(item)) or 0) % 1]
    if fractions and size > 1 and all(len(cell) == size for cell in lists):
        raise table.doubt(
            f"{field.spec} holds lists of numbers such as {fractions[0]}.",
            "A row can have labels, or one number. Round them to 0 and 1, or name another --target.",
        )
    alike = [cell for cell in lists if len(cell) == size and _are_flags(cell)]
    if size < 2 or len(alike) < 0.9 * len(cells):
        return None

    def read(record: Record) -> Labels:
        if (cell := as_list(field.value(record))) in (None, ""):
            return None
        if not (isinstance(cell, list) and len(cell) == size):
            raise InputError(
                f"{record.place}: {field.spec} is no list of {size} zeros and ones, as in the other rows. "
                "Mend it."
            )
        return _places(record, cell, field.spec)

    return _Target(field.spec, field.columns, read, tuple(map(str, range(size))))


def _target_spec(table: Table, source: str | None) -> str:
    likely = [name for name in map(table.find, (*_LABELS, "cats")) if name]
    if table.find("prediction") and table.find("score"):  # as `predict` and `audit` write them
        likely = [name for name in (*likely, table.find("input_score")) if name and name != "score"]
    if not likely and (text := table.find(source or "", *_TEXTS)) and len(others := table.others(text)) == 1:
        likely = others
    if len(likely) == 1:
        return likely[0]
    flags = [name for name in table.names if _are_flags(table.values(name))]
    each = f" For a label in each 0/1 column, give --target {','.join(flags)}." * (len(flags) > 1)
    error = table.doubt("Which one holds the labels?", _NAME_THEM + each)
    raise error if likely else NoLabels(str(error))


def _target(given: Input, table: Table, config: ClassifyConfig) -> _Target:
    field = Field(config.target or _target_spec(table, config.source), "--target")
    is_list = "," in field.spec and not (field.is_template or table.find(field.spec))
    specs = [name.strip() for name in field.spec.split(",")] if is_list else [field.spec]
    try:
        fields = [table.field(spec, "--target") for spec in specs]
    except InputError as error:
        raise error if any(map(table.find, specs)) else NoLabels(str(error)) from None
    if is_list:
        columns = [table.find(each.spec) or "" for each in fields]
        return _Target(
            field.spec,
            columns,
            lambda row: _places(row, list(map(row.get, columns)), field.spec),
            tuple(columns),
        )
    names = records.class_names(given.path, table.find(field.spec) or "")
    vector = None if names else _vector(table, field)
    return vector or _Target(
        field.spec, field.columns, lambda row: _in_cell(row, field, config.label_separator), names
    )


def _named_texts(table: Table, taken: list[str], pairs: bool) -> list[str]:
    if pair := next((pair for pair in _PAIRS if pairs and all(map(table.find, pair))), None):
        return [table.find(name) or "" for name in pair]
    return [
        table.column(_TEXTS, "the text", "--source, and a pair's second text with --second-source", *taken)
    ]


def own_columns(config: ClassifyConfig, trained_on: Columns) -> Columns:
    return [list(filter(None, (config.source, config.second_source)))] if config.source else trained_on


def _texts_to_predict(given: Input, table: Table, own: Columns) -> list[str]:
    """Those that are named now, or the run's own. Others stand in for them only if there is no choice."""
    present = [
        specs for specs in own if all(Field(s, "--source").is_template or table.find(s) for s in specs)
    ]
    usual = list(next(iter([*present, *own]), ()))
    if given.source or given.second_source:
        first = [given.source] if given.source else usual[:1]
        specs = first + ([given.second_source] if given.second_source else usual[1:])
        if specs and len(specs) == len(usual or specs):
            return specs
        raise table.doubt(f"The run was trained on {' and '.join(usual)}.", "Name as many columns to read.")
    if present:
        return usual
    table.check_runs_columns(own, "")
    return _named_texts(table, [table.find(*_LABELS) or ""], pairs=True)


def has_label_first(given: Input, trained_on: Columns) -> LabelledFile | None:
    return label_first.find(given, [label_first.AFTER_NUMBER] in map(list, trained_on))


def read_texts(given: Input, config: ClassifyConfig, labelled: bool, trained_on: Columns) -> LabelledFile:
    own = own_columns(config, trained_on)
    if not (given.source or (labelled and (config.source or config.target))):
        found = label_first.find(given, numbered=True) if labelled else has_label_first(given, trained_on)
        if found:
            return found
    specs = [config.target, config.second_source, given.source, *(spec for each in own for spec in each)]
    table = annotation_tools.open_table(given, [*_TEXTS, *_LABELS], specs, "choices", config.target)
    if target := _target(given, table, config) if labelled else None:
        second = [config.second_source] if config.second_source else []
        texts = (
            [config.source] if config.source else _named_texts(table, target.columns + second, not second)
        ) + second
    else:
        texts = _texts_to_predict(given, table, own)
    sources = list(map(table.field, texts, ("--source", "--second-source")))
    used = [name for field in sources for name in field.columns] + (target.columns if target else [])
    heeds_answers = "answer" not in used

    def read(record: Record) -> Labelled:
        found = tuple(trimmed(field.text(record)) for field in sources)
        labels = (
            target.read(record)
            if target and not (heeds_answers and annotation_tools.is_unannotated(record))
            else None
        )
        return Labelled(found if all(found) else (), labels, "", record.line, record.fields)

    spec, names = (target.spec, target.names) if target else (None, ())
    return LabelledFile(texts, spec, map(read, table), lambda: table.unused(used), names)
