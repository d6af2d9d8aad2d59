"""Rows that need only a prompt, and examples that are one."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ignite_lm.config.schema import PairedConfig
from ignite_lm.data import sampling
from ignite_lm.data.batches import Example
from ignite_lm.data.cache import Cache
from ignite_lm.data.files.columns import Columns, Input, Table
from ignite_lm.data.paired import layouts, reading
from ignite_lm.data.paired.chat_template import Refusal
from ignite_lm.data.paired.conversation import Conversation, Parser
from ignite_lm.data.paired.encoded import shown
from ignite_lm.data.paired.formats import Format
from ignite_lm.data.paired.turn_rows import TurnRows
from ignite_lm.data.rows import Empty, Layout, Reader, Rows, Skipped, layout_of
from ignite_lm.data.stored import tokenized
from ignite_lm.errors import InputError


def _asking(row: Conversation | Skipped, roles: dict[str, str]) -> Conversation | Skipped:
    if isinstance(row, Skipped):
        return row
    if not row.asks:
        return Skipped(row.line, Empty(roles["source"]))
    return row._replace(replies=reading.usable_replies(row))


def _parser(table: Table, config: PairedConfig) -> Parser:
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


def _layout(given: Input, config: PairedConfig, trained_on: Columns) -> Layout:
    if not given.is_table:
        lines = enumerate(given.lines(), 1)
        rows = (Conversation.saying(line)._replace(line=at) for at, line in lines if line.strip())
        return Layout({"source": "line"}, rows)
    table = given.table(reading.known_names(config))
    if config.conversation_column:
        turns = TurnRows(table, config)
        layout = Layout(turns.roles, turns.conversations(labelled=False))
    else:
        layout = layout_of(table, *_parser(table, config))
    found = (_asking(row, layout.roles) for row in layout.rows)
    # Every column reaches the reward, so none is unused.
    return Layout(
        {role: name for role, name in layout.roles.items() if name}, reading.without_markup(given.path, found)
    )


PROMPTS = Reader(Conversation, _layout, "prompts")


class Prompts(Sequence[Example]):
    too_long = 0  # a long prompt is cut

    def __init__(self, rows: Rows, limit: int | None, format_: Format, cache: Cache) -> None:
        self._rows = sample = sampling.limited(rows, limit)

        def encode(at: int) -> tuple[list[Any], dict[str, bool]]:
            row = sample[at]
            try:
                return [format_.prompt(row)], {"cut": format_.cuts(row)}
            except Refusal as error:
                raise InputError(f"{row.file}, line {row.line}: {error}") from None

        key = ("prompts", rows.identity, limit, repr(format_), format_.codec.identity)
        self._stored, counts = tokenized(cache, key, len(sample), encode, format_.codec.threadsafe)
        self.rows, self.cut = len(sample), counts["cut"]

    def __len__(self) -> int:
        return self.rows

    def __getitem__(self, index: Any) -> Any:
        ids, row = self._stored[index], self._rows[index]
        return {"input_ids": np.array(ids, np.int64)} | shown(row, row.references)
