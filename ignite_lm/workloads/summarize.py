"""A decoder-only model generates summaries."""

from functools import cached_property

from ignite.metrics import Metric

from ignite_lm.config.recipes.finetuning import SummarizeRecipe
from ignite_lm.config.schema import SummarizeConfig
from ignite_lm.engine.metrics.generated import generation_scores
from ignite_lm.engine.metrics.sums import token_scores
from ignite_lm.workloads import finetuning, framings


class Summarize(SummarizeRecipe, finetuning.Finetuning[SummarizeConfig]):
    best_metric = "rouge1"

    @cached_property
    def _framing(self) -> framings.Framing:
        return framings.Summary(self.config, self.codec)

    def build_metrics(self) -> dict[str, Metric]:
        return generation_scores(first_sentence=True) | token_scores()
