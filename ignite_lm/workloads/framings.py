"""How a model reads a prompt and writes a reply: as a chat, as a summary, or through an encoder."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch

from ignite_lm import console
from ignite_lm.config.schema import (
    DialogueConfig,
    FurtherTuningConfig,
    PairedConfig,
    Seq2SeqConfig,
    SummarizeConfig,
)
from ignite_lm.data.paired.chat_template import ChatTemplate
from ignite_lm.data.paired.conversation import Context, Turn
from ignite_lm.data.paired.dialogue import PlainDialogue, TemplatedDialogue
from ignite_lm.data.paired.formats import Format, Seq2SeqFormat, SummaryFormat
from ignite_lm.data.tokenization import languages
from ignite_lm.data.tokenization.codec import Codec
from ignite_lm.models.decoding.settings import decoder_start
from ignite_lm.models.patches.probe import probing

_GREETING = (Turn("user", "Hello!"), Turn("assistant", "Hello! How can I help you today?"))
_ENDS_ITS_TURN = 0.02  # a chat model gives the end of that reply far more probability, a base model far less


class Framing(ABC):
    def __init__(self, config: PairedConfig, codec: Codec) -> None:
        self._config, self._codec, self._tokenizer = config, codec, codec.tokenizer

    @abstractmethod
    def format(self, model: Any, max_length: int, prompt_length: int) -> Format: ...

    def generation_tokens(self, model: Any) -> dict[str, Any]:
        """More arguments for `set_decoding`."""
        return {}

    def unlearnt_tokens(self, model: Any, max_length: int) -> list[int]:
        """Those of the format whose embeddings have to learn, even where the rest are frozen."""
        return []

    def as_template(self, own: str | None, literal: Callable[[str], str]) -> str | None:
        """The format in Jinja. `own` is the tokenizer's template, and `literal` quotes a text."""
        return own

    def following(self, asked: Context, reply: str, said: Context) -> Context:
        """On a terminal, what the model reads after it has replied and the user has `said` more."""
        return said


class Chat(Framing):
    _config: DialogueConfig | FurtherTuningConfig

    def __init__(self, config: PairedConfig, codec: Codec, loss_on: str) -> None:
        super().__init__(config, codec)
        self._loss_on = loss_on

    @cached_property
    def template(self) -> ChatTemplate | None:
        return ChatTemplate(self._codec) if self._tokenizer.chat_template else None

    def format(self, model: Any, max_length: int, prompt_length: int) -> Format:
        shared = (self._codec, max_length, prompt_length, self._loss_on)
        if self.template:
            return TemplatedDialogue(*shared, self._config.system, self.template)
        return PlainDialogue(*shared, self._config.system)

    def generation_tokens(self, model: Any) -> dict[str, Any]:
        return {"end_of_turn": self.template and self.template.end_id}

    def unlearnt_tokens(self, model: Any, max_length: int) -> list[int]:
        if (template := self.template) is None or template.end_id is None:
            return []
        ids = self._codec.encode_markup("".join(template.exchange(_GREETING, ""))).ids[-max_length:]
        with probing(model):
            probability = model(input_ids=torch.tensor([ids[:-1]])).logits[0, -1].softmax(-1)[ids[-1]]
        if probability > _ENDS_ITS_TURN and not self._config.chat_template:
            return []
        markers = console.some(self._tokenizer.convert_ids_to_tokens(template.marker_ids), 10)
        console.remark(
            f"The model has not learnt its chat template, so the embeddings of {markers} train too."
        )
        return template.marker_ids

    def following(self, asked: Context, reply: str, said: Context) -> Context:
        return (*asked, Turn("assistant", reply), *said)

    def as_template(self, own: str | None, literal: Callable[[str], str]) -> str | None:
        end = literal(self._tokenizer.convert_ids_to_tokens(self._codec.end_id))
        return own or f"{{% for message in messages %}}{{{{ message['content'] + {end} }}}}{{% endfor %}}"


class Summary(Framing):
    _config: SummarizeConfig

    def format(self, model: Any, max_length: int, prompt_length: int) -> Format:
        return SummaryFormat(self._codec, max_length, prompt_length, self._config.separator)

    def as_template(self, own: str | None, literal: Callable[[str], str]) -> str | None:
        """A summary has only its document before it."""
        return f"{{{{ messages[-1]['content'] + {literal(self._config.separator)} }}}}"


class EncoderDecoder(Framing):
    _config: Seq2SeqConfig | FurtherTuningConfig

    @cached_property
    def _around_target(self) -> tuple[list[int], list[int]]:
        return self._codec.around("text_target")

    def format(self, model: Any, max_length: int, prompt_length: int) -> Format:
        codec, start = self._codec, model.generation_config.decoder_start_token_id
        tag, own = languages.target_tag(self._tokenizer, self._config.target_lang), self._config.prefix
        prefix, around = tag * (tag.strip() not in own) + own, (codec.prefix, codec.suffix)
        return Seq2SeqFormat(codec, max_length, prompt_length, prefix, start, around, self._around_target)

    def generation_tokens(self, model: Any) -> dict[str, Any]:
        before, after = self._around_target
        if not getattr(self._tokenizer, "tgt_lang", None):
            return {}
        # mBART moves a target's last token to the start. Otherwise the language's token is the first label.
        start = decoder_start(model, [*before, self._codec.pad_id + 1, *after])
        return {"decoder_start": start, "first_token": before[0] if before else None}
