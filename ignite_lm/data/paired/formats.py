"""How a conversation is laid out in tokens. Training, evaluation and `generate` all go through these."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace

from ignite_lm.data.batches import IGNORE, Example
from ignite_lm.data.paired.conversation import Conversation
from ignite_lm.data.tokenization.codec import Codec
from ignite_lm.errors import InputError


@dataclass(frozen=True)
class Format(ABC):
    """Its repr holds all that decides its output, and keys the cache."""

    codec: Codec = field(repr=False)
    max_length: int
    prompt_length: int

    @abstractmethod
    def examples(self, conversation: Conversation) -> list[Example]:
        """For its first reply, with `cut` true if the context was shortened. None if the reply cannot fit."""

    @abstractmethod
    def prompt(self, conversation: Conversation) -> list[int]:
        """What generation starts from."""

    def cuts(self, conversation: Conversation) -> bool:
        """Whether its prompt lacks a part of it."""
        roomy = replace(self, max_length=64 * self.max_length, prompt_length=64 * self.max_length)
        return len(roomy.prompt(conversation)) > len(self.prompt(conversation))

    def unscored(self) -> Example:
        """What stands for a conversation that is only generated for."""
        return {"input_ids": [self.codec.end_id], "labels": [IGNORE]}

    def _opening(self, text: str) -> str:
        """More than can fit, and no more than is worth tokenizing."""
        return text[: self.codec.most_characters(self.max_length)]


def causal_example(ids: list[int], scored: list[bool], cut: bool) -> Example:
    labels = [id_ if counts else IGNORE for id_, counts in zip(ids[1:], scored[1:], strict=True)]
    return {"input_ids": ids[:-1], "labels": labels, "cut": cut}


@dataclass(frozen=True)
class SummaryFormat(Format):
    """Document, separator, summary, end token."""

    separator: str

    def _document(self, conversation: Conversation, room: int) -> tuple[list[int], bool] | None:
        document = self.codec.encode(self._opening(conversation.source))
        separator = self.codec.encode_markup(self.separator).ids
        room -= len(self.codec.prefix) + len(separator)
        return (self.codec.prefix + document[:room] + separator, len(document) > room) if room > 0 else None

    def examples(self, conversation: Conversation) -> list[Example]:
        # Byte-level vocabularies keep the space before a word in its token.
        space = " " if self.codec.byte_level and not self.separator[-1:].isspace() else ""
        summary = [*self.codec.encode(space + self._opening(conversation.references[0])), self.codec.end_id]
        if (found := self._document(conversation, self.max_length - len(summary))) is None:
            return []
        document, cut = found
        return [causal_example(document + summary, [False] * len(document) + [True] * len(summary), cut)]

    def prompt(self, conversation: Conversation) -> list[int]:
        if (found := self._document(conversation, self.prompt_length)) is None:
            raise InputError("The separator leaves no room for a document. Lower --max-new-tokens.")
        return found[0]


@dataclass(frozen=True)
class Seq2SeqFormat(Format):
    prefix: str
    decoder_start_id: int
    around_source: tuple[list[int], list[int]]  # special tokens, such as a language's
    around_target: tuple[list[int], list[int]]

    def _within(self, ids: list[int], before: list[int], after: list[int]) -> tuple[list[int], bool]:
        """And whether they were cut. A target must end, even if the tokenizer adds nothing after a text."""
        after = after or [self.codec.end_id]
        room = max(1, self.max_length - len(before) - len(after))
        return before + ids[:room] + after, len(ids) > room

    def _source(self, conversation: Conversation) -> tuple[list[int], bool]:
        markup = self.prefix + self.codec.escape(self._opening(conversation.source))
        return self._within(self.codec.encode_markup(markup).ids, *self.around_source)

    def examples(self, conversation: Conversation) -> list[Example]:
        target = self.codec.encode_target(self._opening(conversation.references[0]))
        labels, too_long = self._within(target, *self.around_target)
        if too_long:
            return []
        source, cut = self._source(conversation)
        shifted = [self.decoder_start_id, *labels[:-1]]
        return [{"input_ids": source, "decoder_input_ids": shifted, "labels": labels, "cut": cut}]

    def prompt(self, conversation: Conversation) -> list[int]:
        return self._source(conversation)[0]

    def unscored(self) -> Example:
        return super().unscored() | {"decoder_input_ids": [self.codec.end_id]}
