"""A workload that finds the answer to a question in a passage."""

from dataclasses import dataclass

from torch.nn import functional
from transformers import AutoModelForQuestionAnswering

from ignite_lm import ModelConfig, Objective, Workload, option


@dataclass(frozen=True, kw_only=True)
class Settings(ModelConfig):
    """Find answers in passages."""

    null_weight: float = option(1.0, "The weight of a row whose passage lacks the answer.", low=0)


class SpanFinder(Objective):
    logged = {"exact_match": "examples"}

    def __init__(self, model, null_weight):
        super().__init__(model)
        self.null_weight = null_weight

    def forward(self, inputs):
        output = self.model(inputs["input_ids"], inputs["attention_mask"])
        losses, exact = 0, True
        for logits, target in ((output.start_logits, inputs["start"]), (output.end_logits, inputs["end"])):
            logits = logits.float().masked_fill(inputs["attention_mask"] == 0, -1e4)
            losses += functional.cross_entropy(logits, target, reduction="none")
            exact = exact & (logits.argmax(-1) == target)
        losses = losses.where(inputs["end"] > 0, losses * self.null_weight)
        return {"loss": losses.sum(), "exact_match": exact.sum()}


class Answering(Workload):
    schema = Settings
    presets = {"quick": {"model": "distilbert/distilbert-base-uncased", "epochs": 2, "lr": 5e-5}}
    best_metric, better = "exact_match", {"exact_match": "higher"}

    def build_objective(self):
        return SpanFinder(self.load_model(AutoModelForQuestionAnswering), self.config.null_weight)

    def build_datasets(self):
        return {split: list(map(self.example, rows)) for split, rows in self.rows.items()}

    def example(self, row):
        """An answer that the kept text lacks points at the first token."""
        found = self.tokenizer(
            row["question"], row["context"], truncation=True, max_length=self.config.max_length
        )
        at = row["context"].find(row["answer"])
        ends = [
            found.char_to_token(n, sequence_index=1) for n in (at, at + len(row["answer"]) - 1) if at >= 0
        ]
        start, end = ends if ends and None not in ends else (0, 0)
        return {"input_ids": found["input_ids"], "start": start, "end": end}
