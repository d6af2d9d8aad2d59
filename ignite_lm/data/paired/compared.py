"""A prompt with the replies that are compared, as one example.

Its tokens are those that the replies have in common, and then the rest of each. `sizes` has their numbers.
"""

import os
from collections.abc import Sequence
from typing import Any, NamedTuple

from ignite_lm.data import sampling
from ignite_lm.data.batches import IGNORE, Example
from ignite_lm.data.cache import Cache
from ignite_lm.data.paired.conversation import Conversation
from ignite_lm.data.paired.encoded import examples_of, shown
from ignite_lm.data.paired.formats import Format, Seq2SeqFormat, SummaryFormat
from ignite_lm.data.rows import Rows
from ignite_lm.data.stored import key_of, tokenized
from ignite_lm.errors import InputError

_SHOWN = 16  # prompts that evaluation generates for
_NEARBY = 64  # examples among which one with another prompt is looked for


class _Tokens(NamedTuple):
    row: int
    prompt: list[int]
    replies: list[list[int]]
    signs: list[int]  # 1 for a good reply, and -1 for a bad one


def _encode(row: int, conversation: Conversation, format_: Format) -> tuple[list[_Tokens], dict[str, int]]:
    prompts, replies, cut, turns = [], [], False, conversation.context + conversation.replies
    if isinstance(format_, SummaryFormat | Seq2SeqFormat) and any(
        "tool_calls" in turn.fields for turn in turns
    ):
        raise InputError(
            "The data has tool calls, and only a chat template can write them. Use a chat model."
        )
    for reply in conversation.replies:
        if not (found := examples_of(conversation._replace(replies=(reply._replace(scored=True),)), format_)):
            return [], {"too_long": 1}
        ids, labels = found[-1]["input_ids"], found[-1]["labels"]
        replies.append([label for label in labels if label != IGNORE])
        prompts.append(ids if "decoder_input_ids" in found[-1] else ids[: len(ids) - len(replies[-1]) + 1])
        cut |= found[-1]["cut"]
    if len(replies) == 2 and replies[0] == replies[1]:
        return [], {"equal": 1}
    signs = [1 if reply.scored else -1 for reply in conversation.replies]
    counts = {"cut": cut, "good": signs.count(1), "bad": signs.count(-1), "single": len(signs) == 1}
    # The longer reply has cut the prompt the most, and both get that one.
    return [_Tokens(row, min(prompts, key=len), replies, signs)], counts


def joined(prompt: list[int], replies: list[list[int]], decoder_start: int | None = None) -> Example:
    if decoder_start is not None:
        shared: list[int] = []  # a decoder's positions are relative, so a reply must follow its start
        last, opening = decoder_start, {"input_ids": prompt, "decoder_input_ids": [], "labels": []}
    else:
        shared = os.path.commonprefix([reply[:-1] for reply in replies]) if replies[1:] else []  # type: ignore
        *before, last = prompt + shared
        opening = {"input_ids": before, "labels": [IGNORE] * (len(prompt) - 1) + shared}
    sizes = [len(opening["labels"]), 0, *[0] * max(1, len(replies) - 1)]
    side = "input_ids" if decoder_start is None else "decoder_input_ids"
    for number, reply in enumerate(replies, 1):
        opening[side] += [last, *reply[len(shared) : -1]]
        opening["labels"] += reply[len(shared) :]
        sizes[number] = len(reply) - len(shared)
    return opening | {"sizes": sizes, "tokens": [*map(len, replies), 0][: len(sizes) - 1]}


def apart(example: Example) -> list[Example]:
    """Each reply with all that comes before it."""
    shared, first, second = example["sizes"]
    sides = ("decoder_input_ids" if "decoder_input_ids" in example else "input_ids", "labels")
    return [
        {"input_ids": example["input_ids"]}
        | {side: [*example[side][:shared], *example[side][start : start + size]] for side in sides}
        for start, size in ((shared, first), (shared + first, second))
        if size
    ]


class ComparedReplies(Sequence[Example]):
    """With `borrows`, an example also holds its prompt with the replies of an earlier one, for KTO."""

    def __init__(
        self, rows: Rows, limit: int | None, format_: Format, cache: Cache, borrows: bool, generates: bool
    ) -> None:
        sample, self._format, self._borrows = sampling.limited(rows, limit), format_, borrows
        key = ("compared", rows.identity, limit, repr(format_), format_.codec.identity)
        self._stored, self.counts = tokenized(
            cache, key, len(sample), lambda at: _encode(at, sample[at], format_), format_.codec.threadsafe
        )
        self.rows, self.cut, self.too_long = len(sample), self.counts["cut"], self.counts["too_long"]
        self._decoder_start = format_.decoder_start_id if isinstance(format_, Seq2SeqFormat) else None
        self._generates, picked = generates, dict[Any, Any]()
        for at in sampling.fixed_sample(len(self), _SHOWN * _NEARBY) if generates else ():
            if len(picked) < _SHOWN:
                picked.setdefault((row := sample[self._tokens(at).row]).context, (at, row))
        self._shown: dict[int, Conversation] = dict(picked.values())

    def __len__(self) -> int:
        return len(self._stored)

    def _tokens(self, index: int) -> _Tokens:
        return _Tokens(*self._stored[index])

    def _borrowed(self, index: int, prompt: list[int]) -> list[list[int]]:
        earlier = (self._tokens((index - back) % len(self)) for back in range(1, _NEARBY))
        other = next((each for each in earlier if each.prompt != prompt), None) or self._tokens(index - 1)
        room = self._format.max_length - len(prompt) * (self._decoder_start is None)
        return [reply[:room] for reply in other.replies]

    def __getitem__(self, index: Any) -> Any:
        _, prompt, replies, signs = self._tokens(index)
        borrowed = self._borrowed(index, prompt) if self._borrows else []
        example = joined(prompt, replies, self._decoder_start)
        example |= {"signs": [*signs, 0][:2], "key": key_of([prompt, replies, borrowed])}
        example |= {"borrowed": joined(prompt, borrowed, self._decoder_start)} if borrowed else {}
        if not self._generates:
            return example
        if not (row := self._shown.get(index)):
            return example | {"prompt": []} | shown(Conversation(()), ())
        return example | {"prompt": self._format.prompt(row)} | shown(row, row.references)
