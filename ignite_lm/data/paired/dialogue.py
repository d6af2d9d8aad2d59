"""A conversation in tokens, such that each scored reply follows just what it would follow in use."""

import bisect
import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from ignite_lm.data.batches import IGNORE, Example
from ignite_lm.data.paired.chat_template import ChatTemplate
from ignite_lm.data.paired.conversation import Context, Conversation, Turn
from ignite_lm.data.paired.formats import Format, causal_example
from ignite_lm.errors import InputError

_NEARBY = 8  # turns; past these a reply is placed by its neighbours, which keeps the time linear
Size = Callable[[Context], int]


def _opening(turns: Context) -> int:
    """How many turns at the start are instructions, which are never dropped."""
    return next((at for at, turn in enumerate(turns) if turn.role not in ("system", "developer")), len(turns))


def _newest_turns(turns: Context, starts: list[int], size: Size, room: int) -> Context:
    """The instructions and the turns from the earliest of `starts` that fits, or else from the last."""
    after = list(itertools.accumulate(len(turn.content) + len(turn.fields) + 8 for turn in reversed(turns)))[
        ::-1
    ]

    def window(at: int) -> Context:
        return turns[: _opening(turns)] + turns[starts[at] :]

    def first_within(characters: float) -> int:
        return min(len(starts) - 1, bisect.bisect_left(starts, -characters, key=lambda start: -after[start]))

    # From a guess by characters, so that the dropped turns are never tokenized.
    at = first_within(5 * room)
    at = first_within(after[starts[at]] * room / max(1, size(window(at))))
    while at and size(window(at - 1)) <= room:
        at -= 1
    while at < len(starts) - 1 and size(window(at)) > room:
        at += 1
    return window(at)


def _ends_of_users_text(turns: Context, characters: int) -> Context:
    cut = ("user", "tool")
    return tuple(t._replace(content=t.content[-characters:]) if t.role in cut else t for t in turns)


@dataclass(frozen=True)
class _DialogueFormat(Format):
    loss_on: str
    system: str | None

    def _turns(self, conversation: Conversation, with_reply: bool) -> Context:
        turns = conversation.context + conversation.replies[:with_reply]
        turns = (Turn("system", self.system), *turns) if self.system and not _opening(turns) else turns
        most = self.codec.most_characters(self.max_length)
        return tuple(t._replace(content=t.content[-most:]) if len(t.content) > most else t for t in turns)


@dataclass(frozen=True)
class PlainDialogue(_DialogueFormat):
    """For a model with no chat template: each turn's text, and the end token."""

    def _fitted(
        self, conversation: Conversation, room: int, with_reply: bool
    ) -> tuple[list[int], list[int], bool]:
        """The ids, their places, and whether any were cut.

        A place is a reply's turn counted from the end, negative for one of weight 0, and 0 for other turns.
        """
        turns = self._turns(conversation, with_reply)
        if "tools" in conversation.variables or any(
            t.role == "tool" or "tool_calls" in t.fields for t in turns
        ):
            raise InputError(
                "The data has tools, and the model no chat template for them. Add --chat-template chatml."
            )
        encode = functools.cache(lambda turn: [*self.codec.encode(turn.content), self.codec.end_id])
        first = min(_opening(turns), len(turns) - 1)
        head = self.codec.prefix + [id_ for turn in turns[:first] for id_ in encode(turn)]
        starts = list(range(first, max(first + 1, len(turns) - with_reply)))
        kept = _newest_turns(
            turns, starts, lambda w: len(head) + sum(len(encode(t)) for t in w[first:]), room
        )
        marked = [
            (id_, (len(kept) - at) * (turn.role == "assistant") * (1 if turn.scored else -1))
            for at, turn in enumerate(kept[first:], first)
            for id_ in encode(turn)
        ]
        left = marked[max(0, len(marked) + len(head) - room) :]
        ids, places = head + [id_ for id_, _ in left], [0] * len(head) + [place for _, place in left]
        if with_reply and (not left or left[0][1] == 1):  # the reply would be cut, or follow no question
            return [], [], True
        return ids[-room:], places[-room:], len(kept) < len(turns) or len(left) < len(marked)

    def examples(self, conversation: Conversation) -> list[Example]:
        ids, places, cut = self._fitted(conversation, self.max_length, True)
        least, most = {"replies": (1, len(ids)), "last": (1, 1), "all": (0, len(ids))}[self.loss_on]
        return [causal_example(ids, [least <= place <= most for place in places], cut)] if ids else []

    def prompt(self, conversation: Conversation) -> list[int]:
        return self._fitted(conversation, self.prompt_length, False)[0]


class _Exchange(NamedTuple):
    prompt: str
    encoded: Any  # the prompt's ids and offsets
    reply: list[int]


@dataclass(frozen=True)
class TemplatedDialogue(_DialogueFormat):
    """A reply is scored after its own generation prompt. It shares an example with a later reply only if
    that one's prompt holds both, token for token. Where a template rewrites earlier turns, it gets its own.
    """

    template: ChatTemplate

    def _exchange(self, turns: Context, variables: str) -> _Exchange:
        prompt, reply = self.template.exchange(turns, variables)
        encoded, whole = self.codec.encode_markup(prompt), self.codec.encode_markup(prompt + reply).ids
        if whole[: len(encoded.ids)] == encoded.ids:
            ids = whole[len(encoded.ids) :]
        else:  # a token would span both, which the model can never generate after this prompt
            line, after = (self.codec.encode_markup(text).ids for text in ("\n", "\n" + reply))
            ids = after[len(line) :] if after[: len(line)] == line else self.codec.encode_markup(reply).ids
        return _Exchange(prompt, encoded, ids + [self.codec.end_id] * (self.template.end_id is None))

    def _fitted(self, turns: Context, size: Size, room: int) -> Context | None:
        """Drop the oldest turns, so that a user still opens, and then the start of what the user said."""
        first = min(_opening(turns), len(turns) - 1)
        starts = [first, *(at for at in range(first + 1, len(turns)) if turns[at].role == "user")]
        kept = _newest_turns(turns, starts, size, room)
        if size(kept) <= room:
            return kept
        lengths = range(1, max(len(turn.content) for turn in kept))
        fitting = bisect.bisect_right(lengths, room, key=lambda n: size(_ends_of_users_text(kept, n)))
        shorter = (_ends_of_users_text(kept, n) for n in range(fitting, 0, -1))
        return next((each for each in shorter if size(each) <= room), None)

    def _earlier(
        self, turns: Context, variables: str, prompt: str, wanted: list[int]
    ) -> Iterator[tuple[int, int]]:
        """Where in `prompt` the `wanted` replies are, newest first, while it holds them as they were."""
        later, later_start = len(turns) - 1, len(prompt)
        for at in wanted:
            span = None
            if at > _NEARBY:
                asked = max((n for n in range(at - _NEARBY, at) if turns[n].role == "user"), default=0)
                near = turns[: _opening(turns)] * bool(asked) + turns[asked : at + 1]
                before, reply = self.template.exchange(near, variables)
                following = self.template.render(near + turns[at + 1 : later], variables, opens_reply=True)
                start = later_start - len(following) + len(before)
                if (
                    following.startswith(before + reply)
                    and prompt[start:later_start] == following[len(before) :]
                ):
                    span = start, start + len(reply)
            if span is None:
                before, reply = self.template.exchange(turns[: at + 1], variables)
                if not prompt.startswith(before + reply):
                    return
                span = len(before), len(before) + len(reply)
            yield span
            later, later_start = at, span[0]

    def _example(
        self, turns: Context, variables: str, last: _Exchange, cut: bool
    ) -> tuple[Example, list[int]]:
        """The example that ends with the last turn, and the earlier replies that it could not take."""
        everything, ids, offsets = self.loss_on == "all", last.encoded.ids, last.encoded.offsets
        example = causal_example(ids + last.reply, [everything] * len(ids) + [True] * len(last.reply), cut)
        # When all is scored, the replies to find are those that are not.
        replies = range(len(turns) - 2, 0, -1) if self.loss_on != "last" else ()
        wanted = [at for at in replies if turns[at].role == "assistant" and turns[at].scored != everything]
        labels, starts, done = example["labels"], [start for start, _ in offsets or ()], 0
        for span in self._earlier(turns, variables, last.prompt, wanted if offsets else []):
            start, end = (bisect.bisect_left(starts, place) for place in span)
            opens = offsets[start - 1][1] <= span[0] and ids[start - 1] == ids[-1]
            closes = self.template.end_id is not None or offsets[end - 1][1] <= span[1]
            if not (everything or (opens and closes)):
                break
            labels[start - 1 : end - 1] = [IGNORE] * (end - start) if everything else ids[start:end]
            if self.template.end_id is None and not everything:
                labels[end - 1] = self.codec.end_id  # the model stops here, though the text goes on
            done += 1
        return example, [] if everything else wanted[done:]

    def examples(self, conversation: Conversation) -> list[Example]:
        turns, variables = self._turns(conversation, True), conversation.variables
        self.template.check(turns, variables)
        exchange = functools.cache(functools.partial(self._exchange, variables=variables))

        def size(turns: Context) -> int:
            return len(exchange(turns).encoded.ids) + len(exchange(turns).reply)

        found: list[Example] = []
        while turns:
            if (kept := self._fitted(turns, size, self.max_length)) is None:
                return [example | {"cut": True} for example in found]
            example, left = self._example(kept, variables, exchange(kept), kept != turns)
            found.insert(0, example)
            turns = kept[: left[0] + 1] if left else ()
        return found

    def prompt(self, conversation: Conversation) -> list[int]:
        turns, variables = self._turns(conversation, False), conversation.variables
        self.template.check(turns, variables)

        @functools.cache
        def ids(turns: Context) -> list[int]:
            return self.codec.encode_markup(self.template.render(turns, variables, opens_reply=True)).ids

        if (kept := self._fitted(turns, lambda each: len(ids(each)), self.prompt_length)) is None:
            raise InputError(
                f"The chat template and system prompt leave no room for a question in {self.prompt_length} "
                "tokens. Raise --max-length, or lower --max-new-tokens."
            )
        return ids(kept)
