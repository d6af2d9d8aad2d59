"""An encoder-decoder model rewrites text."""

from ignite_lm.config.schema import Seq2SeqConfig
from ignite_lm.data.paired.formats import Seq2SeqFormat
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

    def _format(self, prompt_length: int) -> Seq2SeqFormat:
        start = decoder_start(self.objective.model)
        return Seq2SeqFormat(self.codec, self.max_length, prompt_length, self.config.prefix, start)
