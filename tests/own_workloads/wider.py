"""A user's workload with all that an Objective can have: a head of its own, statistics, the chunked loss."""

import torch
from torch.nn import functional
from transformers import AutoModelForCausalLM

from ignite_lm import ModelConfig, Objective, Workload, chunked_cross_entropy


class TextAndLength(Objective):
    terms = {"nll": (1.0, "tokens"), "error": (0.5, "examples")}
    logged = {"guess": "examples"}

    def __init__(self, model):
        super().__init__(model)
        self.head = torch.nn.Linear(model.config.hidden_size, 1)

    def count(self, batch):
        return {"tokens": int((batch["labels"] != -100).sum())}

    def forward(self, inputs):
        hidden = self.model.base_model(inputs["input_ids"]).last_hidden_state
        guess = self.head(hidden[:, 0])[:, 0]
        return {
            "nll": chunked_cross_entropy(hidden, self.model.get_output_embeddings(), inputs["labels"]),
            "error": functional.mse_loss(guess, inputs["words"].float(), reduction="sum"),
            "guess": guess.sum(),
        }


class Wider(Workload):
    schema, best_metric, lm_type = ModelConfig, "nll", "causal"

    def build_objective(self):
        return TextAndLength(self.load_model(AutoModelForCausalLM))

    def build_datasets(self):
        return {split: [self.example(row["text"]) for row in rows] for split, rows in self.rows.items()}

    def example(self, text):
        ids = self.encode(text)
        return {"input_ids": ids[:-1], "labels": ids[1:], "words": len(text.split())}

    def respond(self, texts, decoding):
        states = (self.objective.model.base_model(torch.tensor([self.encode(text)]))[0] for text in texts)
        return [f"{self.objective.head(hidden[0, 0]).item():.2f}" for hidden in states]
