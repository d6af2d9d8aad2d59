"""A decoder-only model learns to reply."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

from ignite_lm.config.json_schema import FREE
from ignite_lm.config.recipes.finetuning import DialogueRecipe
from ignite_lm.config.schema import DialogueConfig
from ignite_lm.data import sampling
from ignite_lm.data.paired.chat_template import set_template
from ignite_lm.data.paired.conversation import Conversation, Turn, by_source, one_by_one
from ignite_lm.data.paired.encoded import Encoded, for_scoring
from ignite_lm.data.paired.formats import Format
from ignite_lm.workloads import finetuning, framings


class Dialogue(DialogueRecipe, finetuning.Finetuning[DialogueConfig]):
    best_metric = "ppl"
    _sample = "dialogues"

    @property
    def _generates(self) -> bool:
        config = self.config
        has_schema = config.json_schema not in (None, FREE) and "generate" not in config.chosen
        return bool(config.generate or config.metric or has_schema)

    @classmethod
    def complete_tokenizer(cls, tokenizer: Any, config: DialogueConfig) -> None:
        if config.chat_template:
            set_template(tokenizer, config.chat_template)

    @cached_property
    def _framing(self) -> framings.Chat:
        return framings.Chat(self.config, self.codec, self.config.loss_on)

    def final_evaluations(self) -> dict[str, Encoded]:
        wanted = self.config.eval_train and "train" in self._data.rows
        return {"train": self._evaluated(self._data.rows["train"], self._format_for())} if wanted else {}

    def _evaluated(self, conversations: Sequence[Conversation], format_: Format) -> Encoded:
        """Every reply is scored. A context is generated for once, with all its replies as references."""
        every, limit = list(conversations), self.config.eval_limit
        sampled = {each.context for each in sampling.limited(by_source(every), limit)}
        scored = [each for each in one_by_one(every) if each.context in sampled]
        if not self._generates:
            return for_scoring(scored, format_, self.data_source.cache)
        unseen = {(each.context, each.variables): each.references for each in by_source(every)}
        rows, references = [], []
        for each in scored:
            wanted = unseen.pop((each.context, each.variables), ())
            for at, turn in enumerate(
                each.context if wanted and self.config.generate_on == "replies" else ()
            ):
                if at and turn.role == "assistant" and turn.scored:
                    rows.append(each._replace(context=each.context[:at], replies=()))
                    references.append(self._as_generated(each.context[: at + 1], each.variables))
            rows.append(each)
            calls = wanted and each.replies[0].fields
            references.append(
                self._as_generated(each.context + each.replies, each.variables) if calls else wanted
            )
        return for_scoring(rows, format_, self.data_source.cache, references)

    def _as_generated(self, turns: tuple[Turn, ...], variables: str) -> tuple[str, ...]:
        """The last turn as a reference. A call of a tool has no text but what the template makes of it."""
        if not ((template := self._framing.template) and "tool_calls" in turns[-1].fields):
            return (turns[-1].content,)
        return (self.codec.decode(self.codec.encode_markup(template.exchange(turns, variables)[1]).ids),)
