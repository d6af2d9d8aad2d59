"""Multiple-choice questions and minimal pairs, from any table."""

import itertools
import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from ignite_lm import console
from ignite_lm.config.groups import ChoicesOptions
from ignite_lm.config.schema import Config
from ignite_lm.data.files.columns import Table
from ignite_lm.data.files.fields import Field, as_list
from ignite_lm.data.files.json_records import typed
from ignite_lm.data.files.records import Reading, Record, read_records
from ignite_lm.data.files.splits import find_splits
from ignite_lm.data.files.tables import normal
from ignite_lm.errors import InputError

_PAIRS = (("sentence_good", "sentence_bad"), ("good", "bad"), ("grammatical", "ungrammatical"))
_LISTS = ("choices", "endings", "options", "candidates")
_ONE_EACH = re.compile(r"[a-j]|(sol|option|choice|ending|answer)_?(\d+|[a-z])")
_QUESTIONS = ("question", "question_stem", "goal")
_CONTEXTS = ("ctx", "context", "query", "prompt", "premise")
_PASSAGES = ("passage", "article", "paragraph", "story", "support")
_ANSWERS = (
    "label",
    "answerkey",
    "answer_key",
    "answer_index",
    "gold",
    "answer",
    "correct",
    "correct_answer",
    "target",
)
_GROUPS = ("subject", "linguistics_term", "category", "group")


class Question(NamedTuple):
    context: str  # empty for a minimal pair
    choices: list[str]
    answer: int
    group: str
    fields: dict[str, Any]
    place: str


class _Row(NamedTuple):
    record: Record
    choices: list[str]
    names: list[str]  # of the choices, in lower case
    answer: str


def _choices(record: Record, columns: list[str]) -> tuple[list[str], list[str]]:
    value = as_list(record.get(columns[0])) if len(columns) == 1 else list(map(record.get, columns))
    names = None
    if isinstance(value, dict):
        value, names = (
            (value["text"], value.get("label")) if "text" in value else (list(value.values()), list(value))
        )
    elif (
        isinstance(value, list) and value and all(isinstance(item, dict) and "text" in item for item in value)
    ):
        value, names = [item["text"] for item in value], [item.get("label") for item in value]
    texts = [record.text(item, "a choice").strip() for item in value] if isinstance(value, list) else []
    while len(columns) > 1 and texts and not texts[-1]:  # this row has fewer choices than the table
        texts.pop()
    if len(texts) < 2 or not all(texts):
        raise InputError(f"{record.place}: a row needs two choices or more, and none of them empty.")
    return texts, [str(name).lower() for name in names or "abcdefghijklmnopqrstuvwxyz"[: len(texts)]]


def _place(items: list[str], item: str) -> int | None:
    return items.index(item) if item in items else None


_WAYS: dict[str, Callable[[_Row], int | None]] = {
    "letter": lambda row: _place(row.names, row.answer.lower().strip("().")),
    "from-0": lambda row: _place([str(n) for n in range(len(row.choices))], row.answer.removesuffix(".0")),
    "text": lambda row: _place(row.choices, row.answer),
    "from-1": lambda row: _place(
        [str(n + 1) for n in range(len(row.choices))], row.answer.removesuffix(".0")
    ),
}
_SAID = {"letter": "letter or label", "from-0": "number from 0", "text": "text", "from-1": "number from 1"}


def _answers(rows: list[_Row], asked: str | None, usual: str | None) -> list[int]:
    """A file gives all its answers in one way. `usual` is that of its layout, where several would do."""
    each: dict[str, Any] = {name: list(map(_WAYS[name], rows)) for name in ([asked] if asked else _WAYS)}
    best, path = min(each, key=lambda name: (each[name].count(None), name != usual)), rows[0].record.path
    if wrong := [row for row, answer in zip(rows, each[best], strict=True) if answer is None]:
        if len(wrong) == len(rows) > 1:
            raise InputError(
                f"{path} has no answers: {console.excerpt(wrong[0].answer, 40)!r} "
                f"on line {wrong[0].record.line} "
                "is no choice's letter, number or text, and no other row has one. Name a split with answers."
            )
        more = f", nor on line {console.some(row.record.line for row in wrong[1:])}" if wrong[1:] else ""
        raise InputError(
            f"{wrong[0].record.place}: the answer {console.excerpt(wrong[0].answer, 40)!r} is not a choice's "
            f"{_SAID[best]}{more}. Mend or remove such rows."
        )
    if others := [name for name, own in each.items() if None not in own and own != each[best]]:
        raise InputError(
            f"{path}: an answer may be a choice's {_SAID[best]}, or its {_SAID[others[0]]}. "
            f"Say which with --choices-key {best} or {others[0]}."
        )
    return each[best]


def _prompt(table: Table, spec: str | None) -> Callable[[Record], str]:
    if spec:
        return table.field(spec, "--choices-prompt").text
    question, context = table.find(*_QUESTIONS), table.find(*_CONTEXTS)
    if table.find(*_PASSAGES) or bool(question) == bool(context):
        raise table.doubt(
            "What comes before the choices?", "Give a column or a template with --choices-prompt."
        )
    own = Field(question or context or "", "--choices-prompt")
    return (
        (lambda record: own.text(record) and f"Question: {own.text(record)}\nAnswer:")
        if question
        else own.text
    )


def _in_order(name: str) -> tuple[int, str]:
    """`option2` comes before `option10`, and `a` before `B`."""
    return len(normal(name)), normal(name)


def _flat(record: Record, reading: Reading) -> Record:
    """With no header, a row is a question, its choices and its answer. AI2's question holds its choices."""
    fields = record.fields
    if reading.no_header and len(fields) > 3:
        question, *choices, answer = fields.values()
        return replace(record, fields={"question": question, "choices": choices, "answer": answer})
    if isinstance(inner := fields.get("question"), dict) and inner.keys() >= {"stem", "choices"}:
        return replace(record, fields=fields | {"question": inner["stem"], "choices": inner["choices"]})
    return record


def _read(path: Path, reading: Reading, options: ChoicesOptions) -> list[Question]:
    known = [*itertools.chain(*_PAIRS), *_LISTS, *_QUESTIONS, *_ANSWERS]
    table = Table(path, reading, records=(_flat(own, reading) for own in read_records(path, reading, known)))
    pair = next((list(own) for own in _PAIRS if all(map(table.find, own))), None)
    listed, answer = table.find(*_LISTS), table.find(*_ANSWERS)
    apart = sorted((n for n in table.names if _ONE_EACH.fullmatch(normal(n))), key=_in_order)
    columns = pair or ([listed] if listed else apart)
    if not (pair or (columns and answer)):
        raise table.doubt(
            "Which are the choices, and which is the answer?",
            "Name them question, choices and label, or for minimal pairs sentence_good and sentence_bad.",
        )
    prompt = None if pair and not options.choices_prompt else _prompt(table, options.choices_prompt)
    spec = options.choices_group or table.find(*_GROUPS)
    group = table.field(spec, "--choices-group") if spec else None
    rows = [
        _Row(
            record,
            *_choices(record, columns),
            "0" if pair else record.text(record.get(answer or ""), "the answer").strip(),
        )
        for record in table
    ]
    usual = "from-0" if listed and normal(answer or "") in ("label", "gold", "answer_index") else None
    usual = "letter" if normal(answer or "") in ("answerkey", "answer_key") else usual
    questions, key = [], "from-0" if pair else options.choices_key
    if prompt and not options.choices_prompt and all(" _ " in prompt(own.record) for own in rows[:20]):
        raise InputError(
            f"{path}: its questions have a blank, and a choice can only follow its question. Give what "
            "comes before the blank with --choices-prompt, and put the rest into the choices."
        )
    for (record, choices, *_), right in zip(rows, _answers(rows, key, usual), strict=True):
        if prompt and not prompt(record).strip():
            raise InputError(f"{record.place}: the question is empty. Mend or remove that row.")
        context, own = prompt(record) if prompt else "", group.text(record) if group else ""
        questions.append(Question(context, choices, right, own, typed(record.fields), record.place))
    return questions


def read_questions(options: ChoicesOptions, config: Config) -> list[Question]:
    is_folder = Path(options.choices or "").expanduser().is_dir()
    named: Any = {"data" if is_folder else "test": options.choices}
    only = replace(Config(), **named, eval_only=True, cache_dir=config.cache_dir)
    try:
        files = find_splits(only, dict).files
    except InputError as error:
        raise InputError(re.sub("--(test|data)", "--choices", str(error))) from None
    split = list(files)[-1]
    if is_folder and config.trains:  # training must not be steered by the test
        split = next(name for name in ("valid", "train", "test") if name in files)
        if split == "test" and config.best_metric == "choices_accuracy":
            raise InputError(
                f"{options.choices} has only a test split, and --best-metric would pick the model by it. "
                "Name validation questions with --choices."
            )
    if len(files) > 1:
        console.remark(f"Of the splits in {options.choices}, {split} is scored.")
    # In training, those two options describe the run's own data.
    reading = Reading(config.encoding) if config.data or config.train else Reading.of(config)
    return [question for path in files[split] for question in _read(path, reading, options)]
