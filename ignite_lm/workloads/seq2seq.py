"""An encoder-decoder model rewrites text."""

from functools import cached_property
from typing import Any

from ignite_lm.config.recipes.finetuning import Seq2SeqRecipe
from ignite_lm.config.schema import Seq2SeqConfig
from ignite_lm.data.tokenization import languages
from ignite_lm.workloads import finetuning, framings


class Seq2Seq(Seq2SeqRecipe, finetuning.Finetuning[Seq2SeqConfig]):
    best_metric = "chrf"  # BLEU is 0 for answers of under four words
    lm_type = "seq2seq"
    _simple_score = "copying_chrf"

    @classmethod
    def configure_tokenizer(cls, tokenizer: Any, config: Seq2SeqConfig) -> None:
        languages.set_languages(tokenizer, config.source_lang, config.target_lang)

    @cached_property
    def _framing(self) -> framings.Framing:
        return framings.EncoderDecoder(self.config, self.codec)
