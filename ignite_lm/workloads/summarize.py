"""A decoder-only model generates summaries."""

from ignite.metrics import Metric

from ignite_lm.config.schema import SummarizeConfig
from ignite_lm.data.paired.formats import SummaryFormat
from ignite_lm.metrics.generated import generation_scores
from ignite_lm.metrics.sums import token_scores
from ignite_lm.workloads import finetuning

QUICK = finetuning.QUICK | {
    "model": "distilbert/distilgpt2",
    "max_length": 384,
    "epochs": 2,
    "lr": 2e-4,
    "max_new_tokens": 48,
    "eval_first": True,
}
REFERENCE = {
    "model": "openai-community/gpt2",
    "max_length": 512,
    "batch_size": 2,
    "epochs": 40,
    "min_epochs": 20,
    "lr": 3e-5,
    "schedule": "constant",
    "max_grad_norm": 10.0,
    "max_new_tokens": 128,
    "plateau_patience": 4,
    "patience": 6,
    "eval_first": True,
}


class Summarize(finetuning.Finetuning):
    config: SummarizeConfig
    schema = SummarizeConfig
    presets = {"quick": QUICK, "reference": REFERENCE}
    best_metric = "rouge1"

    def _format(self, prompt_length: int) -> SummaryFormat:
        return SummaryFormat(self.codec, self.max_length, prompt_length, self.config.separator)

    def build_metrics(self) -> dict[str, Metric]:
        return generation_scores(first_sentence=True) | token_scores()
