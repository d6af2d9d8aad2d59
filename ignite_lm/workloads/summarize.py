"""A decoder-only model generates summaries."""

from ignite.metrics import Metric

from ignite_lm.config.recipes import SummarizeRecipe
from ignite_lm.config.schema import SummarizeConfig
from ignite_lm.data.paired.formats import SummaryFormat
from ignite_lm.metrics.generated import generation_scores
from ignite_lm.metrics.sums import token_scores
from ignite_lm.workloads import finetuning


class Summarize(SummarizeRecipe, finetuning.Finetuning):
    config: SummarizeConfig
    best_metric = "rouge1"

    def _format(self, prompt_length: int) -> SummaryFormat:
        return SummaryFormat(self.codec, self.max_length, prompt_length, self.config.separator)

    def build_metrics(self) -> dict[str, Metric]:
        return generation_scores(first_sentence=True) | token_scores()
