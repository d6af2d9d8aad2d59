"""How a pair is laid out in tokens. Training, evaluation and `generate` all go through these."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import NamedTuple

import jinja2

from ignite_lm.data.batches import IGNORE, Example
from ignite_lm.data.paired.pairs import Context, Turn, joined
from ignite_lm.data.tokenization.codec import Codec
from ignite_lm.errors import InputError, first_line


@dataclass(frozen=True)
class Format(ABC):
    """Its repr holds all that decides its output, and keys the cache."""

    codec: Codec = field(repr=False)
    max_length: int
    prompt_length: int

    @abstractmethod
    def example(self, context: Context, target: str) -> Example | None:
        """With `cut` true if the context was shortened. The target never is: None if it cannot fit."""

    @abstractmethod
    def prompt(self, context: Context) -> list[int]:
        """What generation starts from."""


def _causal(ids: list[int], scored: list[bool], cut: bool) -> Example:
    labels = [id_ if counts else IGNORE for id_, counts in zip(ids[1:], scored[1:], strict=True)]
    return {"input_ids": ids[:-1], "labels": labels, "cut": cut}


@dataclass(frozen=True)
class SummaryFormat(Format):
    """Document, separator, summary, end token."""

    separator: str

    def _opening(self, context: Context, room: int) -> tuple[list[int], bool] | None:
        document = self.codec.encode(joined(context))
        separator = self.codec.encode_markup(self.separator).ids
        room -= len(self.codec.prefix) + len(separator)
        return (self.codec.prefix + document[:room] + separator, len(document) > room) if room > 0 else None

    def example(self, context: Context, target: str) -> Example | None:
        # Byte-level vocabularies keep the space before a word in its token.
        space = " " if self.codec.byte_level and not self.separator[-1:].isspace() else ""
        summary = [*self.codec.encode(space + target), self.codec.end_id]
        if (found := self._opening(context, self.max_length - len(summary))) is None:
            return None
        opening, cut = found
        return _causal(opening + summary, [False] * len(opening) + [True] * len(summary), cut)

    def prompt(self, context: Context) -> list[int]:
        if (found := self._opening(context, self.prompt_length)) is None:
            raise InputError("The separator leaves no room for a document. Lower --max-new-tokens.")
        return found[0]


@dataclass(frozen=True)
class Seq2SeqFormat(Format):
    prefix: str
    decoder_start_id: int

    def _with_special_tokens(self, ids: list[int]) -> tuple[list[int], bool]:
        """And whether they were cut. A target must end, even if the tokenizer adds nothing after a text."""
        end = [] if self.codec.suffix else [self.codec.end_id]
        whole = self.codec.with_special_tokens(ids, self.max_length - len(end))
        return whole + end, len(whole) < len(self.codec.prefix + ids + self.codec.suffix)

    def _source(self, context: Context) -> tuple[list[int], bool]:
        markup = self.prefix + self.codec.escape(joined(context))
        return self._with_special_tokens(self.codec.encode_markup(markup).ids)

    def example(self, context: Context, target: str) -> Example | None:
        labels, too_long = self._with_special_tokens(self.codec.encode(target))
        if too_long:
            return None
        source, cut = self._source(context)
        shifted = [self.decoder_start_id, *labels[:-1]]
        return {"input_ids": source, "decoder_input_ids": shifted, "labels": labels, "cut": cut}

    def prompt(self, context: Context) -> list[int]:
        return self._source(context)[0]


class _Transcript(NamedTuple):
    ids: list[int]
    reply_of: list[int]  # for each token, the number of the assistant's turn that it is in, or -1


@dataclass(frozen=True)
class DialogueFormat(Format):
    """Turns joined by the end token, or by the tokenizer's chat template."""

    loss_on: str
    template: str | None

    def _plain(self, turns: Context) -> _Transcript:
        ids, reply_of = list(self.codec.prefix), [-1] * len(self.codec.prefix)
        for at, turn in enumerate(turns):
            encoded = [*self.codec.encode(turn.content), self.codec.end_id]
            ids += encoded
            reply_of += [at if turn.role == "assistant" else -1] * len(encoded)
        return _Transcript(ids, reply_of)

    def _render(self, turns: Context, opens_reply: bool) -> str:
        messages = [{"role": role, "content": self.codec.escape(content)} for role, content in turns]
        try:
            return self.codec.tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=opens_reply
            )
        except jinja2.TemplateError as error:
            raise InputError(
                f"The model's chat template refuses the conversation that starts {turns[0].content[:60]!r}: "
                f"{first_line(error)}. Mend or remove it."
            ) from None

    def _templated(self, turns: Context, opens_reply: bool) -> _Transcript:
        text = self._render(turns, opens_reply)
        encoding = self.codec.encode_markup(text)
        ids, offsets, special = encoding.ids, encoding.offsets, set(self.codec.special_ids)
        reply_of = [-1] * len(ids)
        for at, turn in enumerate(turns):
            if turn.role != "assistant" or at == 0 or opens_reply:
                continue
            content = self.codec.escape(turn.content)
            start = text.find(content, len(self._render(turns[:at], True).rstrip()))
            if start < 0:
                raise InputError("The model's chat template rewrites replies, so they cannot be scored.")
            for position, (first, last) in enumerate(offsets):
                if last > start:
                    reply_of[position] = at
                    # The token that closes the turn is scored too: it is how the model learns to stop.
                    if first >= start + len(content) and ids[position] in special:
                        break
        if not opens_reply:  # nothing after the last reply is of use
            end = max(position for position, at in enumerate(reply_of) if at >= 0) + 1
            ids, reply_of = ids[:end], reply_of[:end]
        return _Transcript(ids, reply_of)

    def _fitted(self, turns: Context, room: int, opens_reply: bool) -> tuple[_Transcript, bool]:
        """Drop the oldest turns, keeping a system turn, and then the oldest tokens."""
        cut = False
        while True:
            found = self._templated(turns, opens_reply) if self.template else self._plain(turns)
            first = int(turns[0].role == "system")
            if len(found.ids) <= room:
                return found, cut
            # Templates expect the user to open.
            later = range(first + 1, len(turns) - (not opens_reply))
            resume = next((at for at in later if not self.template or turns[at].role == "user"), None)
            if resume is None:
                return _Transcript(found.ids[-room:], found.reply_of[-room:]), True
            turns, cut = turns[:first] + turns[resume:], True

    def example(self, context: Context, target: str) -> Example | None:
        (ids, reply_of), cut = self._fitted((*context, Turn("assistant", target)), self.max_length, False)
        if reply_of[0] == reply_of[-1]:
            return None
        wanted = {
            "replies": lambda at: at >= 0,
            "last": lambda at: at == reply_of[-1],
            "all": lambda at: True,
        }
        return _causal(ids, list(map(wanted[self.loss_on], reply_of)), cut)

    def prompt(self, context: Context) -> list[int]:
        return self._fitted(context, self.prompt_length, True)[0].ids
