"""A file's rows as conversations, for training and for generating."""

import contextlib
import itertools
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from ignite_lm.config.schema import PairedConfig
from ignite_lm.data.files.columns import Columns, Input, Table
from ignite_lm.data.files.fields import Field
from ignite_lm.data.paired import layouts
from ignite_lm.data.paired.conversation import Conversation, Parser
from ignite_lm.data.paired.json_targets import unescaped
from ignite_lm.data.paired.turn_rows import TurnRows
from ignite_lm.data.rows import Empty, Layout, Reader, Skipped, layout_of
from ignite_lm.errors import InputError

_OPENS_A_TURN = re.compile(r"\s*(?:<s>\s*|<bos>)?(<[|｜][\w▁]+[|｜]>|<start_of_turn>|\[INST\])")
_ENDS_A_TURN = re.compile(r"(<[|｜][\w▁]+[|｜]>|<end_of_turn>|</s>|<eos>)\s*\Z")


def known_names(config: PairedConfig) -> list[str]:
    specs = (config.source, config.target, config.conversation_column, config.role_column)
    named = [name for spec in specs if spec for name in Field(spec, "--source").columns]
    return [*named, *layouts.KNOWN_NAMES]


def read_inputs(given: Input, config: PairedConfig, trained_on: Columns) -> Iterable[Conversation]:
    """What to generate for. Targets are not needed."""
    asked = replace(config, source=given.source or config.source)
    own = [" + ".join(names) for names in trained_on]
    table = given.table([*known_names(asked), *own])
    if config.conversation_column and table.find(config.conversation_column):
        return (row for row in TurnRows(table, asked).conversations(False) if isinstance(row, Conversation))
    # A template's text is part of the run's format, so its columns must be there.
    spec = config.source or ""
    is_binding = spec and (Field(spec, "--source").is_template or table.find(spec, "translation"))
    if not (given.source or is_binding):
        asked = replace(config, source=table.find(*own))
    parser = layouts.choose(table, asked, labelled=False)
    if not (given.source or parser.roles["source"] == parser.roles.get("target")):  # messages need no name
        table.check_runs_columns(trained_on, parser.roles["source"])
    return layout_of(table, *parser).rows


def without_markup(path: Path, rows: Iterable[Any]) -> Iterator[Any]:
    """A marker here and there is text. In most rows it would be learnt in place of the model's own."""
    marks, rows = [], iter(rows)
    for row in itertools.islice(rows, 100):
        if isinstance(row, Conversation):
            marks.append(
                _OPENS_A_TURN.match(row.source) or _ENDS_A_TURN.search("".join(row.references)[-40:])
            )
        yield row
    if len(found := list(filter(None, marks))) > max(1, len(marks) / 2):
        raise InputError(
            f"{path} has been through a chat template: most rows have a marker such as {found[0][1]}. "
            "The model's format is added here, so give the plain texts, or lists of messages."
        )
    yield from rows


def _usable(row: Conversation | Skipped, roles: dict[str, str], needs_reply: bool) -> Conversation | Skipped:
    if isinstance(row, Skipped):
        return row
    if not row.asks:
        return Skipped(row.line, Empty(roles["source"]))
    replies = tuple(own._replace(content=unescaped(own.content)) for own in row.replies if not own.is_empty)
    if needs_reply and not replies:
        return Skipped(row.line, Empty(roles.get("target", "no reply")))
    return row._replace(replies=replies)


def _conversations(given: Input, config: PairedConfig, needs_reply: bool) -> Layout:
    table = given.table(known_names(config))
    if config.conversation_column:
        turns = TurnRows(table, config)
        layout = Layout(turns.roles, turns.conversations(needs_reply), lambda: table.unused(turns.columns))
    else:
        layout = layout_of(table, *(layouts.choose if needs_reply else _with_any_answers)(table, config))
    rows = (_usable(row, layout.roles, needs_reply) for row in layout.rows)
    return layout._replace(rows=without_markup(given.path, rows))


def _with_any_answers(table: Table, config: PairedConfig) -> Parser:
    """With the right answers, where the columns' names say which they are."""
    with contextlib.suppress(InputError):
        found = layouts.choose(table, config)
        source, target = found.roles["source"], found.roles["target"]
        is_guessed = table.find(target) and not (
            config.target or config.source_lang or table.find(*layouts.TARGETS)
        )
        if source != target and not is_guessed:  # a conversation may end in a question
            return found
    alone = layouts.choose(table, config, labelled=False)
    answer = config.target or table.find(*layouts.TARGETS)
    is_one_column = config.source or table.find(alone.roles["source"])
    if config.target or (answer and is_one_column and answer != alone.roles["source"]):
        return layouts.choose(
            table, replace(config, source=config.source or alone.roles["source"], target=answer)
        )
    return alone


def _prompts(given: Input, config: PairedConfig, trained_on: Columns) -> Layout:
    if not given.is_table:
        lines = enumerate(given.lines(), 1)
        rows = (Conversation.saying(line)._replace(line=at) for at, line in lines if line.strip())
        return Layout({"source": "line"}, rows)
    roles, found, *_ = _conversations(given, config, needs_reply=False)
    # Every column reaches the reward, so none is unused.
    return Layout({role: name for role, name in roles.items() if name}, found)


PAIRS = Reader(
    Conversation, lambda given, config, _: _conversations(given, config, needs_reply=True), "pairs"
)
PROMPTS = Reader(Conversation, _prompts, "prompts")
