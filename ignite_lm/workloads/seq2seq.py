"""An encoder-decoder model rewrites text."""

from functools import cached_property
from typing import Any

from ignite_lm.config.schema import Seq2SeqConfig
from ignite_lm.data.paired.formats import Seq2SeqFormat
from ignite_lm.data.tokenization import languages
from ignite_lm.models.generation import decoder_start
from ignite_lm.workloads import finetuning

QUICK = finetuning.QUICK | {
    "model": "google-t5/t5-small",
    "max_length": 384,
    "epochs": 3,
    "lr": 5e-4,
    "beam_size": 2,
    "eval_first": True,
}
REFERENCE = {
    "model": "facebook/bart-base",
    "max_length": 512,
    "batch_size": 8,
    "epochs": 100,
    "lr": 1e-5,
    "adam_beta2": 0.98,
    "adam_eps": 1e-6,
    "weight_decay": 0.01,
    "max_grad_norm": 10.0,
    "schedule": "linear",
    "warmup_steps": 400,
    "max_warmup_share": 0.1,
    "patience": 5,
    "beam_size": 5,
    "max_new_tokens": 250,
}


class Seq2Seq(finetuning.Finetuning):
    config: Seq2SeqConfig
    schema = Seq2SeqConfig
    presets = {"quick": QUICK, "reference": REFERENCE}
    best_metric = "bleu_rouge"
    lm_type = "seq2seq"

    def adapt_tokenizer(self) -> None:
        if self.config.rules > 1:
            languages.set_languages(self.tokenizer, self.config.source_lang, self.config.target_lang)

    @cached_property
    def _around_target(self) -> tuple[list[int], list[int]]:
        return self.codec.around("text_target" if self.config.rules > 1 else "text")

    def _generation_tokens(self, model: Any) -> dict[str, Any]:
        before, after = self._around_target
        if self.config.rules == 1 or not getattr(self.tokenizer, "tgt_lang", None):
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
