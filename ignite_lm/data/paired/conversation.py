"""The one form that every layout of paired data is read into."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import starmap
from typing import Any, NamedTuple

from ignite_lm.data import held_out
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
    line: int = 0
    fields: Mapping[str, Any] = {}  # the row as its file has it
    file: str = ""

    @classmethod
    def restored(cls, context: list[Any], replies: list[Any], *rest: Any) -> "Conversation":
        return cls(tuple(starmap(Turn, context)), tuple(starmap(Turn, replies)), *rest)

    def keys(self) -> tuple[int, int, int]:
        texts = [turn.content + turn.fields for turn in self.context + self.replies]
        return held_out.key(texts), held_out.key(texts[: len(self.context)]), len(self.replies)

    @classmethod
    def saying(cls, line: str) -> "Conversation":
        """A line to the character, as a model that continues text needs it."""
        return cls((Turn("user", line.rstrip("\n")),))

    @classmethod
    def of_parts(cls, parts: Sequence[str]) -> "Conversation":
        return cls(tuple(Turn("user", part) for part in parts))

    @property
    def asks(self) -> bool:
        return any(turn.role != "system" for turn in self.context) and not any(
            turn.is_empty for turn in self.context
        )

    @property
    def source(self) -> str:
        return "\n".join(turn.content for turn in self.context)

    @property
    def references(self) -> tuple[str, ...]:
        return tuple(reply.content for reply in self.replies)


class Parser(NamedTuple):
    """How a record of one file becomes a conversation."""

    roles: dict[str, str]  # what is read as `source`, `target` and so on
    columns: Sequence[str]
    read: Callable[[Record], Conversation]


def trimmed(text: str) -> str:
    """Without blank lines before it and space after it. An indent stays, and one stray space does not."""
    space = text[: len(text) - len(text.lstrip())]
    text = text[space.rfind("\n") + 1 :].rstrip()
    return text if text.startswith(("  ", "\t")) or (text[:1] == " " and "\n" in text) else text.lstrip()


def one_by_one(conversations: Sequence[Conversation]) -> list[Conversation]:
    return [each._replace(replies=(reply,)) for each in conversations for reply in each.replies]


def by_source(conversations: Iterable[Conversation]) -> list[Conversation]:
    """One for each context, with all its replies, and with the fields of the first."""
    alike: dict[tuple[Context, str], list[Conversation]] = {}
    for each in conversations:
        alike.setdefault((each.context, each.variables), []).append(each)
    return [
        own[0]._replace(replies=tuple(turn for each in own for turn in each.replies))
        for own in alike.values()
    ]
