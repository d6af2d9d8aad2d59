"""Conversations as examples."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ignite_lm.data import sampling
from ignite_lm.data.batches import Example
from ignite_lm.data.cache import Cache, digest
from ignite_lm.data.paired.chat_template import Refusal
from ignite_lm.data.paired.conversation import Conversation
from ignite_lm.data.paired.formats import Format
from ignite_lm.data.rows import Rows
from ignite_lm.data.stored import tokenized
from ignite_lm.errors import InputError


def examples_of(conversation: Conversation, format_: Format) -> list[Example]:
    """For its first reply. There are none if that cannot fit."""
    try:
        return format_.examples(conversation)
    except Refusal as error:
        raise InputError(f"{conversation.file}, line {conversation.line}: {error}") from None


def shown(row: Conversation, references: Sequence[str]) -> dict[str, Any]:
    """What the scores of an output need of its row."""
    messages = [{"role": turn.role, "content": turn.content} for turn in row.context]
    return {"source": row.source, "messages": messages, "references": references, "fields": row.fields}


class Encoded(Sequence[Example]):
    """The examples of `count` conversations, for each one's first reply.

    With `references`, an entry for each conversation, those that have some carry a prompt to generate from.
    Without, conversations whose reply cannot fit are left out.
    """

    def __init__(
        self,
        conversation: Callable[[int], Conversation],
        count: int,
        key: Any,
        format_: Format,
        cache: Cache,
        references: Sequence[tuple[str, ...]] | None = None,
    ) -> None:
        def encode(at: int) -> tuple[list[Any], dict[str, bool]]:
            row = conversation(at)
            examples = examples_of(row, format_) if row.replies else []
            cuts = [example.pop("cut") for example in examples]
            counts = {
                "rows": bool(row.replies),
                "cut": any(cuts),
                "too_long": bool(row.replies and not examples),
            }
            if references is not None:
                examples = examples or [format_.unscored()]
                examples[-1]["prompt"] = format_.prompt(row) if references[at] else []
            return [[at, example] for example in examples], counts

        self._conversation, self._references = conversation, references
        key = (key, [bool(own) for own in references or ()], repr(format_), format_.codec.identity)
        self._stored, counts = tokenized(cache, key, count, encode, format_.codec.threadsafe)
        self.rows, self.cut, self.too_long = counts["rows"], counts["cut"], counts["too_long"]

    def __len__(self) -> int:
        return len(self._stored)

    def __getitem__(self, index: Any) -> Any:
        number, stored = self._stored[index]
        example = {name: np.array(ids, np.int64) for name, ids in stored.items()}
        if self._references is None:
            return example
        row, references = self._conversation(number), self._references[number] if "prompt" in stored else ()
        return {"prompt": np.empty(0, np.int64)} | example | shown(row, references)


def for_training(rows: Rows, limit: int | None, format_: Format, cache: Cache) -> Encoded:
    """Of each reply that fits."""
    ends = rows.keys()[2].cumsum()
    replies = sampling.limited(range(ends[-1]), limit)

    def conversation(at: int) -> Conversation:
        number = ends.searchsorted(replies[at], "right")
        row = rows[number]
        return row._replace(replies=(row.replies[replies[at] - ends[number]],))

    return Encoded(conversation, len(replies), (rows.identity, limit), format_, cache)


def for_scoring(
    rows: Sequence[Conversation],
    format_: Format,
    cache: Cache,
    references: Sequence[tuple[str, ...]] | None = None,
) -> Encoded:
    key = digest([(row.context, row.replies, row.variables) for row in rows])
    return Encoded(rows.__getitem__, len(rows), key, format_, cache, references)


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
