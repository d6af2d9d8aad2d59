"""What `prefer` and `reinforce` share: they go on from a model that replies, in whichever format it has."""

import json
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from ignite_lm.config.json_schema import KEYS
from ignite_lm.config.option import Values, flag
from ignite_lm.config.schema import FurtherTuningConfig
from ignite_lm.data.paired.chat_template import set_template
from ignite_lm.data.source import Source
from ignite_lm.data.tokenization import languages
from ignite_lm.data.tokenization.codec import Codec
from ignite_lm.errors import InputError
from ignite_lm.models import loading, scratch
from ignite_lm.store import exports
from ignite_lm.workloads import finetuning, framings

F = TypeVar("F", bound=FurtherTuningConfig)


class FurtherTuning(finetuning.Finetuning[F]):
    @classmethod
    def lm_type_for(cls, config: F) -> str:
        if config.model:
            return "seq2seq" if loading.read_architecture(config.model).is_encoder_decoder else "causal"
        return "seq2seq" if config.arch in scratch.ARCHS_OF["seq2seq"] else "causal"

    @classmethod
    def complete_tokenizer(cls, tokenizer: Any, config: F) -> None:
        if config.chat_template:
            set_template(tokenizer, config.chat_template)

    @classmethod
    def configure_tokenizer(cls, tokenizer: Any, config: F) -> None:
        languages.set_languages(tokenizer, config.source_lang, config.target_lang)

    @classmethod
    def settings_from_targets(cls, config: F, source: Source, codec: Codec) -> Values:
        """A model that has learnt to write JSON is still held to it."""
        parent = (
            exports.format_record(Path(config.model).expanduser()) if config.model and config.trains else {}
        )
        keys = json.loads(parent.get("remembered") or "{}").get(KEYS)
        return {} if keys is None else {"remembered": json.dumps({KEYS: keys})}

    @cached_property
    def _framing(self) -> framings.Framing:
        config, codec = self.config, self.codec
        if self.lm_type == "seq2seq":
            self._refuse("a decoder-only model", "system", "chat_template", "separator")
            return framings.EncoderDecoder(config, codec)
        self._refuse("an encoder-decoder", "prefix")
        if config.separator is None:
            return framings.Chat(config, codec, "last")
        self._refuse("a chat, and not for a format with --separator", "system", "chat_template")
        return framings.Summary(config, codec)

    def _refuse(self, purpose: str, *options: str) -> None:
        if given := [flag(name) for name in options if getattr(self.config, name)]:
            raise InputError(f"{given[0]} is for {purpose}. Drop it.")
