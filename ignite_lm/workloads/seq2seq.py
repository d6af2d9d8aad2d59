"""An encoder-decoder model rewrites text."""

from functools import cached_property
from typing import Any

from ignite_lm.config.recipes import Seq2SeqRecipe
from ignite_lm.config.schema import Seq2SeqConfig
from ignite_lm.data.paired.formats import Seq2SeqFormat
from ignite_lm.data.tokenization import languages
from ignite_lm.legacy import rules
from ignite_lm.models.generation import decoder_start
from ignite_lm.workloads import finetuning


class Seq2Seq(Seq2SeqRecipe, finetuning.Finetuning):
    config: Seq2SeqConfig
    best_metric = "bleu_rouge"
    lm_type = "seq2seq"

    @classmethod
    def configure_tokenizer(cls, tokenizer: Any, config: Any) -> None:
        if not rules.NO_LANGUAGE_TOKENS(config):
            languages.set_languages(tokenizer, config.source_lang, config.target_lang)

    @cached_property
    def _around_target(self) -> tuple[list[int], list[int]]:
        return self.codec.around("text" if rules.NO_LANGUAGE_TOKENS(self.config) else "text_target")

    def _generation_tokens(self, model: Any) -> dict[str, Any]:
        before, after = self._around_target
        if rules.NO_LANGUAGE_TOKENS(self.config) or not getattr(self.tokenizer, "tgt_lang", None):
            return {}
        # mBART moves a target's last token to the start. Otherwise the language's token is the first label.
        start = decoder_start(model, [*before, self.codec.pad_id + 1, *after])
        return {"decoder_start": start, "first_token": before[0] if before else None}

    def _format(self, prompt_length: int) -> Seq2SeqFormat:
        start = self.objective.model.generation_config.decoder_start_token_id
        tag = languages.target_tag(self.tokenizer, self.config.target_lang)
        prefix, around = (
            tag * (tag.strip() not in self.config.prefix) + self.config.prefix,
            (self.codec.prefix, self.codec.suffix),
        )
        return Seq2SeqFormat(
            self.codec, self.max_length, prompt_length, prefix, start, around, self._around_target
        )
