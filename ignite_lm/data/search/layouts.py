"""Rows for search: a query with its passages, a pair with its score, or a text with its class."""

import dataclasses
import itertools
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ignite_lm import console
from ignite_lm.config.schema import PassagesConfig
from ignite_lm.data import held_out
from ignite_lm.data.files.columns import Columns, Input, Table
from ignite_lm.data.files.fields import Field, as_list
from ignite_lm.data.files.records import Record, class_names
from ignite_lm.data.files.tables import normal
from ignite_lm.data.labelled.names import number
from ignite_lm.data.paired.conversation import trimmed
from ignite_lm.data.rows import Empty, Layout, Reader, Unusable, layout_of
from ignite_lm.data.search import judgments
from ignite_lm.errors import InputError

_QUERIES = ("query", "anchor", "question", "sentence1", "sentence_1", "question1", "text1", "sentence_a")
_POSITIVES = ("positive", "positives", "pos", "positive_passages", "positive_ctxs", "answer", "answers")
_PASSAGES = ("passage", "passages", "document", "context", "text")
ANSWERS = (*_PASSAGES, "positive", "answer")
_SECONDS = (*_PASSAGES, "sentence2", "sentence_2", "question2", "text2", "sentence_b")
_NEGATIVE = re.compile(r"(hard_)?neg(ative)?s?(_passages|_ctxs|_?\d+)?")
_JUDGEMENT = re.compile(
    r"(.*_)?(labels?|relevan(ce|t)|rel|quality|match|duplicate)|is_.*|(similar|related).*"
)
_CLASSES = ("label", "class", "category", "intent", "topic")
_GRADE = re.compile(r"(.*_)?(scores?|ratings?|stars|grades?|votes?)")
_SEARCH_THEM = "To search them as they are, use `search MODEL --corpus FILE`."
_NAME_THEM = "Name the query with --source, and its passage with --target or its class with --class-column."


class Passages(NamedTuple):
    query: str
    texts: Sequence[str]
    are_right: Sequence[bool]
    group: str | None = None  # its class
    score: float | None = None
    line: int = 0
    fields: Mapping[str, Any] = {}
    file: str = ""

    @classmethod
    def restored(cls, *values: Any) -> "Passages":
        return cls(*values)

    @property
    def positives(self) -> list[str]:
        return list(itertools.compress(self.texts, self.are_right))

    @classmethod
    def alone(cls, passage: str) -> "Passages":
        """A passage of the corpus, which is searched and asks nothing."""
        return cls(passage, (), ())

    @property
    def is_alone(self) -> bool:
        return not self.texts and self.group is None

    def keys(self) -> tuple[int, int, int]:
        return held_out.key([self.query, *self.texts]), held_out.key([self.query]), len(self.texts)


def _texts(record: Record, field: Field, several: bool, spells_lists: bool) -> list[str]:
    """A list is that many texts in a column that is known to have several. Elsewhere it is one, in parts."""
    value = as_list(field.value(record)) if several and spells_lists else field.value(record)
    items = value if several and isinstance(value, list) else [value]
    parts = ([i.get("title"), i["text"]] if isinstance(i, dict) and "text" in i else i for i in items)
    return [text for part in parts if (text := trimmed(record.text(part, field.spec)))]


def _pair(table: Table, config: PassagesConfig, taken: list[str]) -> tuple[str, str | None]:
    """The columns of the query and of its passage, if it has one."""
    source, target = config.source or table.find(*_QUERIES), config.target
    used = [name for spec in (source, target, *taken) if spec for name in Field(spec, "").columns]
    free = [name for name in table.others(*used) if normal(name) not in _CLASSES]
    known = [name for name in free if normal(name) in (*_POSITIVES, *_SECONDS)] or free
    has_class = config.class_column or table.find(*_CLASSES)
    if source and (target or len(known) == 1):
        return source, target or known[0]
    if source and has_class and not known:
        return source, None
    if not source and len(known) == 1 and (known == free if target else has_class):
        return known[0], target
    which = f" Is it {' or '.join(known)}?" if source and known else ""
    raise table.doubt(f"Which is the query, and what belongs with it?{which}", _NAME_THEM)


def _may_be_a_score(table: Table, name: str) -> bool:
    """Whole numbers such as a year or an offset are not taken for one, unless they are 0 and 1."""
    cells = (as_list(cell) for cell in table.values(name))
    values = {_score(str(item)) for cell in cells for item in (cell if isinstance(cell, list) else [cell])}
    if None in values or len(values) < 2:
        return False
    return bool(values == {0, 1} or _GRADE.fullmatch(normal(name)) or any((own or 0) % 1 for own in values))


def _rates_each_passage(table: Table, spec: str | None) -> bool:
    """Whether a score is a list, with a value for each of a row's passages."""
    field = Field(spec or "", "--score-column", structured=True)
    return bool(spec) and any(isinstance(as_list(field.value(record)), list) for record in table.head[:20])


def _score_column(table: Table, taken: list[str], target: str) -> str | None:
    """A column that may say which pairs do not match is never passed over, or they would be positives."""
    free = table.others(*taken)
    if not (name := next((own for own in free if _JUDGEMENT.fullmatch(normal(own))), None)):
        # Beside a passage that is called right, a score may be anything, such as its votes.
        name = None if normal(target) in _POSITIVES else table.find("score")
        doubted = (own for own in free if _may_be_a_score(table, own))
        if not name and (other := next(doubted, None)):
            raise table.doubt(
                f"Does {other} say which passages match?",
                f"If so, give --score-column {other}. If every passage matches, give --score-column none.",
            )
        return name
    if _rates_each_passage(table, name):
        return name
    each, named = [_score(str(value)) for value in table.values(name)], class_names(table.path, name)
    values = set(each) - {None}
    are_places = (
        "label" in normal(name) and len(values) > 2 and all(value == int(value or 0) for value in values)
    )
    if named or are_places or 2 * each.count(None) > len(each):
        match = f"{name} == {0 if named or values else repr(str(next(iter(table.values(name)), 'yes')))}"
        raise table.doubt(
            f"Does {name} say which pairs match?"
            + f" Its numbers stand for {console.some(named)}." * bool(named),
            f"If it rises with their similarity, give --score-column {name}. If one value means a match, "
            f'give a rule such as --score-column "{{{{ {match} }}}}". If every pair matches, give '
            "--score-column none.",
        )
    return name


def _score(text: str) -> float | None:
    found = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}.get(text.strip().lower(), number(text))
    return found if found is not None and math.isfinite(found) else None


def _marked(record: Record, passages: list[str], marks: Field) -> list[bool]:
    """A passage whose mark is 0 is a negative."""
    cell = as_list(marks.value(record))
    values = [_score(str(item)) for item in cell] if isinstance(cell, list) else []
    if len(values) != len(passages) or not set(values) <= {0, 1}:
        raise InputError(
            f"{record.place}: {marks.spec} needs 0 or 1 for each of the row's {len(passages)} passages. "
            "For other scores, give each passage a row of its own."
        )
    if not any(values):
        raise Unusable("in which no passage matches")
    return list(map(bool, values))


def _with_its_columns(table: Table, config: PassagesConfig) -> Any:
    """Other data that a model is scored on need not have the columns that its run had."""

    def is_there(spec: str) -> bool:
        if not (found := all(map(table.find, Field(spec, "").columns))):
            console.remark(f"{table.path} has no {spec}, and is scored without it.")
        return found

    options = ("source", "target", "score_column", "class_column")
    named = {name: spec for name in options if (spec := getattr(config, name))}
    lacking: dict[str, Any] = {name: None for name, spec in named.items() if not is_there(spec)}
    return dataclasses.replace(config, negative=tuple(filter(is_there, config.negative)), **lacking)


def _layout(given: Input, config: PassagesConfig, trained_on: Columns) -> Layout:
    if judged := judgments.read(given.path, given.reading):
        given = given._replace(rows=judged.rows())
    if not (given.is_table or config.source) and not any(
        "\t" in line for line in itertools.islice(given.lines(), 20)
    ):
        raise InputError(f"{given.path} holds texts alone, and training needs pairs. {_SEARCH_THEM}")
    specs = filter(None, (config.source, config.target, config.score_column, config.class_column))
    table = given.table([*specs, *_QUERIES, *_POSITIVES, *_SECONDS, *_CLASSES, "score"])
    is_unscored = config.score_column == "none"
    config = dataclasses.replace(config, score_column=None) if is_unscored else config
    config = config if config.trains else _with_its_columns(table, config)
    wrong = list(config.negative) or [name for name in table.names if _NEGATIVE.fullmatch(normal(name))]
    wrong = [name for name in wrong if name != config.target and not config.score_column]
    source, target = _pair(table, config, [*wrong, *filter(None, (config.score_column, config.class_column))])
    named = {"source": source, "target": target, "class": config.class_column, "score": config.score_column}
    if not target:
        named["class"] = config.class_column or table.find(*_CLASSES)
    elif not (wrong or config.class_column or config.score_column or is_unscored):
        named["score"] = _score_column(table, [source, target], target)
    options = {
        "source": "--source",
        "target": "--target",
        "class": "--class-column",
        "score": "--score-column",
    }
    fields = {role: table.field(spec, options[role], structured=True) for role, spec in named.items() if spec}
    negatives = [table.field(spec, "--negative", structured=True) for spec in wrong]
    if named["score"] and not target:
        raise table.doubt("Which is the pair's second text?", "Name it with --target.")
    cells = [cell for name in (source, target or "") for cell in table.values(name)]
    if target and cells and all(str(cell).isdecimal() for cell in cells):
        raise table.doubt(
            f"{source} and {target} hold ids.", "Put the texts that they stand for in their place."
        )
    if target and normal(target) in _CLASSES:
        raise table.doubt(f"{target} holds classes, and no passages.", f"Give it as --class-column {target}.")
    columns = [name for field in (*fields.values(), *negatives) for name in field.columns]
    marks = fields.pop("score") if _rates_each_passage(table, named["score"]) else None
    has_several = bool(marks) or ("score" not in fields and normal(target or "") in _POSITIVES)
    spells_lists = table.head[0].all_text

    def read(record: Record) -> Passages:
        texts = {
            role: _texts(record, field, has_several and role == "target", spells_lists)
            for role, field in fields.items()
        }
        if empty := [role for role, own in texts.items() if not own and not (role == "class" and target)]:
            raise Empty(fields[empty[0]].spec)
        score = _score(texts["score"][0]) if "score" in texts else None
        if "score" in texts and score is None:
            raise InputError(f"{record.place}: {named['score']} is {texts['score'][0]!r}. Write a number.")
        passages = texts.get("target", [])
        are_right = _marked(record, passages, marks) if marks else [True] * len(passages)
        others = [text for own in negatives for text in _texts(record, own, True, spells_lists)]
        group = next(iter(texts.get("class", ())), None)
        return Passages(
            texts["source"][0], passages + others, are_right + [False] * len(others), group, score
        )

    roles = {role: field.spec for role, field in fields.items()}
    roles |= {"matches": marks.spec} if marks else {}
    return layout_of(table, roles | ({"negatives": ", ".join(wrong)} if wrong else {}), columns, read)


def pairs(given: Input, config: PassagesConfig) -> Iterator[tuple[str, str, Mapping[str, Any]]]:
    """The query and the passage of each row that a reranker is asked about, with the row's fields."""
    table = given.table([*_QUERIES, *_POSITIVES, *_SECONDS])
    source = given.source or config.source or table.column(_QUERIES, "the queries", "--source")
    target = given.second_source or config.target
    target = target or table.column((*_SECONDS, *_POSITIVES), "the passages", "--second-source", source)
    fields = table.field(source, "--source", True), table.field(target, "--second-source", True)
    for record in table:
        query, passage = ("".join(_texts(record, field, False, False)) for field in fields)
        yield query, passage, record.fields


PASSAGES = Reader(Passages, _layout, "passages")
