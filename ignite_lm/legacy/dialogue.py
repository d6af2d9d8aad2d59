"""How a conversation was laid out in tokens."""

from dataclasses import dataclass
from typing import NamedTuple

import jinja2

from ignite_lm.data.batches import Example
from ignite_lm.data.paired.conversation import Context, Conversation, Turn
from ignite_lm.data.paired.formats import Format, causal_example
from ignite_lm.errors import InputError, first_line


class _Transcript(NamedTuple):
    ids: list[int]
    reply_of: list[int]  # for each token, the number of the assistant's turn that it is in, or -1


@dataclass(frozen=True)
class FirstDialogueFormat(Format):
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
        messages = [{"role": role, "content": self.codec.escape(content)} for role, content, *_ in turns]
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

    def examples(self, conversation: Conversation) -> list[Example]:
        context, target = conversation.context, conversation.replies[0].content
        (ids, reply_of), cut = self._fitted((*context, Turn("assistant", target)), self.max_length, False)
        if reply_of[0] == reply_of[-1]:
            return []
        wanted = {
            "replies": lambda at: at >= 0,
            "last": lambda at: at == reply_of[-1],
            "all": lambda at: True,
        }
        return [causal_example(ids, list(map(wanted[self.loss_on], reply_of)), cut)]

    def prompt(self, conversation: Conversation) -> list[int]:
        return self._fitted(conversation.context, self.prompt_length, True)[0].ids
