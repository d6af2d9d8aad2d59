"""The one form that every layout of paired data is read into."""

import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ignite_lm.data.files.columns import Table
from ignite_lm.data.files.records import Record


class Turn(NamedTuple):
    role: str
    content: str
    fields: str = ""  # the rest of its message for a chat template, such as `tool_calls`, as JSON
    scored: bool = True  # false for a reply of weight 0, a rejected one, or a passage that is no answer

    @property
    def is_empty(self) -> bool:
        return not (
            self.content.strip()
            or re.search(r'"(tool_calls|tool_call_id|reasoning\w*|thinking)":', self.fields)
        )


Context = tuple[Turn, ...]


class Conversation(NamedTuple):
    """What the model reads, and what it should generate. A source with its target is the shortest one."""

    context: Context
    replies: tuple[Turn, ...] = ()  # each a next turn, and a right one if it is `scored`
    variables: str = ""  # for a chat template, such as `tools`, as JSON

    @classmethod
    def saying(cls, line: str) -> "Conversation":
        """A line to the character, as a model that continues text needs it."""
        return cls((Turn("user", line.rstrip("\n")),))

    @classmethod
    def of_parts(cls, parts: Sequence[str]) -> "Conversation":
        return cls(tuple(Turn("user", part) for part in parts))

    @property
    def source(self) -> str:
        return "\n".join(turn.content for turn in self.context)

    @property
    def references(self) -> tuple[str, ...]:
        return tuple(reply.content for reply in self.replies)


class Layout(NamedTuple):
    """How the records of one file become conversations."""

    roles: dict[str, str]  # what is read as `source`, `target` and so on
    columns: Sequence[str]
    read: Callable[[Record], Conversation]


class Layouts(NamedTuple):
    """A workload's own, in place of those for a source with its target."""

    names: frozenset[str]  # of the columns that it knows
    choose: Callable[[Table, Any], Layout]


class Empty(Exception):
    """Raised by such a layout, with the column, for a row that lacks a text."""


class Unusable(Exception):
    """Likewise for a row that teaches nothing, with the end of the sentence "Skipped rows ..."."""


def trimmed(text: str) -> str:
    """Without blank lines before it and space after it. An indent stays, and one stray space does not."""
    text = re.sub(r"\A\s*\n", "", text).rstrip()
    return text if text.startswith(("  ", "\t")) or (text[:1] == " " and "\n" in text) else text.lstrip()


def one_by_one(conversations: Sequence[Conversation]) -> list[Conversation]:
    return [each._replace(replies=(reply,)) for each in conversations for reply in each.replies]


def by_source(conversations: Sequence[Conversation]) -> list[Conversation]:
    """One for each context, with all its replies."""
    replies: dict[tuple[Context, str], list[Turn]] = {}
    for each in conversations:
        replies.setdefault((each.context, each.variables), []).extend(each.replies)
    return [Conversation(context, tuple(turns), variables) for (context, variables), turns in replies.items()]
