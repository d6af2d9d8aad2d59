from dataclasses import dataclass
from functools import cached_property

from torch.nn import functional
from transformers import AutoModelForSequenceClassification

from ignite_lm import Config, Objective, Sum, Workload, option


@dataclass(frozen=True, kw_only=True)
class Settings(Config):
    """Classify sentences."""

    smoothing: float = option(0.0, "Label smoothing.", low=0, high=1)


class Classifier(Objective):
    def __init__(self, model, smoothing):
        super().__init__(model)
        self.smoothing = smoothing

    def forward(self, inputs):
        logits, label = self.model(inputs["input_ids"], inputs["attention_mask"]).logits, inputs["label"]
        loss = functional.cross_entropy(logits, label, reduction="sum", label_smoothing=self.smoothing)
        return {"loss": loss, "correct": (logits.argmax(-1) == label).sum()}


class Classify(Workload):
    schema = Settings
    presets = {"quick": {"model": "distilbert/distilbert-base-uncased", "epochs": 2, "lr": 5e-5}}
    best_metric = "accuracy"

    @cached_property
    def labels(self):
        return sorted({row["label"] for rows in self.rows.values() for row in rows})

    def build_objective(self):
        names = dict(enumerate(self.labels))
        model = AutoModelForSequenceClassification.from_pretrained(self.config.model, id2label=names)
        return Classifier(model, self.config.smoothing)

    def build_datasets(self):
        return {split: list(map(self.example, rows)) for split, rows in self.rows.items()}

    def example(self, row):
        return {"input_ids": self.encode(row["text"]), "label": self.labels.index(row["label"])}

    def build_metrics(self):
        return super().build_metrics() | {"accuracy": Sum("correct") / Sum("examples")}
