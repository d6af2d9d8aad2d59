"""A decoder-only model learns to reply."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch

from ignite_lm import console
from ignite_lm.config.recipes import DialogueRecipe
from ignite_lm.config.schema import DialogueConfig
from ignite_lm.data import sampling
from ignite_lm.data.paired.chat_template import ChatTemplate, Refusal, set_template
from ignite_lm.data.paired.conversation import Conversation, Turn, by_source, one_by_one
from ignite_lm.data.paired.dialogue import PlainDialogue, TemplatedDialogue
from ignite_lm.data.paired.encoded import EncodedConversations
from ignite_lm.data.paired.formats import Format
from ignite_lm.data.paired.reading import read_file
from ignite_lm.data.source import Source
from ignite_lm.errors import InputError
from ignite_lm.legacy import rules
from ignite_lm.legacy.dialogue import FirstDialogueFormat
from ignite_lm.objectives.output_layer import probing
from ignite_lm.workloads import finetuning
from ignite_lm.workloads.base import Prepared, Query

_GREETING = (Turn("user", "Hello!"), Turn("assistant", "Hello! How can I help you today?"))
_ENDS_ITS_TURN = 0.02  # a chat model gives the end of that reply far more probability, a base model far less


class Dialogue(DialogueRecipe, finetuning.Finetuning):
    config: DialogueConfig
    best_metric = "ppl"
    _sample = "dialogues"

    @property
    def _generates(self) -> bool:
        return self.config.generate

    @classmethod
    def complete_tokenizer(cls, tokenizer: Any, config: Any) -> None:
        if config.chat_template:
            set_template(tokenizer, config.chat_template)

    @cached_property
    def _template(self) -> ChatTemplate | None:
        has_one = self.tokenizer.chat_template and not rules.FIRST_DIALOGUE(self.config)
        return ChatTemplate(self.codec) if has_one else None

    def _generation_tokens(self, model: Any) -> dict[str, Any]:
        return {"end_of_turn": self._template and self._template.end_id}

    def _new_rows(self) -> tuple[int, ...]:
        rows, template, model = super()._new_rows(), self._template, self.objective.model
        if template is None or template.end_id is None:
            return rows
        ids = self.codec.encode_markup("".join(template.exchange(_GREETING, ""))).ids[-self.max_length :]
        with probing(model):
            probability = model(input_ids=torch.tensor([ids[:-1]])).logits[0, -1].softmax(-1)[ids[-1]]
        if probability > _ENDS_ITS_TURN and not self.config.chat_template:
            return rows
        markers = console.some(self.tokenizer.convert_ids_to_tokens(template.marker_ids), 10)
        console.notice(
            f"The model has not learnt its chat template, so the embeddings of {markers} train too."
        )
        return (*rows, *template.marker_ids)

    def _format(self, prompt_length: int) -> Format:
        shared = (self.codec, self.max_length, prompt_length, self.config.loss_on)
        if rules.FIRST_DIALOGUE(self.config):
            return FirstDialogueFormat(*shared, self.tokenizer.chat_template)
        if self._template:
            return TemplatedDialogue(*shared, self.config.system, self._template)
        return PlainDialogue(*shared, self.config.system)

    def prepare_source(self, source: Source) -> Prepared:
        try:
            return super().prepare_source(source)
        except Refusal:  # the cache keeps no lines, so the files are read again to find it
            format_ = self._format_for()
            for path in (path for paths in source.splits.files.values() for path in paths):
                for line, each in read_file(path, source.config, {}):
                    try:
                        format_.examples(each)
                    except Refusal as error:
                        raise InputError(f"{path}, line {line}: {error}") from None
            raise

    def next_query(self, asked: Query, reply: str, line: str) -> Query:
        turns = (*asked.content.context, Turn("assistant", reply), *self.to_query(line).content.context)
        return Query(Conversation(turns).source, Conversation(turns))

    def final_evaluations(self) -> dict[str, EncodedConversations]:
        wanted = self.config.eval_train and "train" in self._data.conversations
        return (
            {"train": self._evaluated(self._data.conversations["train"], self._format_for())}
            if wanted
            else {}
        )

    def _evaluated(self, conversations: Sequence[Conversation], format_: Format) -> EncodedConversations:
        """Every reply is scored. A context is generated for once, with all its replies as references."""
        every, limit = list(conversations), self.config.eval_limit
        if rules.FIRST_DIALOGUE(self.config):
            scored = list(sampling.limited(one_by_one(every), limit))
        else:  # the sample that the other workloads take
            sampled = {each.context for each in sampling.limited(by_source(every), limit)}
            scored = [each for each in one_by_one(every) if each.context in sampled]
        if not self.config.generate:
            return EncodedConversations(scored, format_, self.data_source.cache)
        unseen = {(each.context, each.variables): each.references for each in by_source(every)}
        rows, references = [], []
        for each in scored:
            wanted = unseen.pop((each.context, each.variables), ())
            for at, turn in enumerate(
                each.context if wanted and self.config.generate_on == "replies" else ()
            ):
                if at and turn.role == "assistant" and turn.scored:
                    rows.append(Conversation(each.context[:at], (), each.variables))
                    references.append(self._as_generated(each.context[: at + 1], each.variables))
            rows.append(each)
            calls = wanted and each.replies[0].fields
            references.append(
                self._as_generated(each.context + each.replies, each.variables) if calls else wanted
            )
        return EncodedConversations(rows, format_, self.data_source.cache, references)

    def _as_generated(self, turns: tuple[Turn, ...], variables: str) -> tuple[str, ...]:
        """The last turn as a reference. A call of a tool has no text but what the template makes of it."""
        if not (self._template and "tool_calls" in turns[-1].fields):
            return (turns[-1].content,)
        return (
            self.codec.decode(self.codec.encode_markup(self._template.exchange(turns, variables)[1]).ids),
        )
