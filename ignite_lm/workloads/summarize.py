"""A decoder-only model generates summaries."""

from functools import cached_property

from ignite_lm.config.recipes.finetuning import SummarizeRecipe
from ignite_lm.config.schema import SummarizeConfig
from ignite_lm.workloads import finetuning, framings


class Summarize(SummarizeRecipe, finetuning.Finetuning[SummarizeConfig]):
    best_metric = "rouge1"
    _simple_score = "first_sentence_rouge1"

    @cached_property
    def _framing(self) -> framings.Framing:
        return framings.Summary(self.config, self.codec)
