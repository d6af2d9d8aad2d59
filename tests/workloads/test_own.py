"""A user's workload with a head of its own: what it remembers, and the mistakes that it is told of."""

import re
from pathlib import Path

import pytest
import torch
from ignite.metrics import Accuracy
from torch.nn import functional
from transformers import AutoModel

import ignite_lm
import tiny
from ignite_lm import InputError, ModelConfig, Objective, Workload

OPTIONS = {
    "arch": "bert",
    "embed_dim": 16,
    "num_layers": 1,
    "tokenizer": "train",
    "vocab_size": 300,
    "max_steps": 3,
}


class Head(Objective):
    def __init__(self, model, labels):
        super().__init__(model)
        self.head = torch.nn.Linear(model.config.hidden_size, labels)

    def logits(self, ids, mask=None):
        return self.head(self.model(ids, mask).last_hidden_state[:, 0])

    def forward(self, inputs):
        logits = self.logits(inputs["input_ids"], inputs["attention_mask"])
        return {"loss": functional.cross_entropy(logits, inputs["label"], reduction="sum")}


class Forgetful(Workload):
    schema = ModelConfig

    def find_labels(self):
        return sorted({row["label"] for row in self.rows["train"]})

    def build_objective(self):
        self.labels = self.find_labels()
        return Head(self.load_model(AutoModel), len(self.labels))

    def build_datasets(self):
        return {
            split: [
                {"input_ids": self.encode(row["text"]), "label": self.labels.index(row["label"])}
                for row in rows
            ]
            for split, rows in self.rows.items()
        }

    def respond(self, texts, decoding):
        return [
            f"{self.labels} {self.objective.logits(torch.tensor([self.encode(t)])).tolist()}" for t in texts
        ]


class Remembering(Forgetful):
    def find_labels(self):
        return self.remember("labels", super().find_labels)


def build(workload, labels="ab", **changes):
    rows = [{"text": word, "label": labels[at % len(labels)]} for at, word in enumerate(tiny.WORDS)]
    options = {"max_steps": 3} if "model" in changes else OPTIONS
    return ignite_lm.build(workload, data=tiny.write_rows("rows.jsonl", rows), **options | changes)


def test_what_is_remembered_needs_no_data_and_lora_reaches_a_bare_model():
    pytest.importorskip("peft")
    build(Remembering, run_dir="base").fit()
    run = build(Remembering, model="base/best", lora_rank=2, run_dir="run", precision="fp32", eval_every=3)
    trained = {name.split(".")[-3] for name, p in run.model.named_parameters() if p.requires_grad}
    run.fit()
    expected = run.generate("red")
    Path("rows.jsonl").unlink()
    Path("run/best").rename("exported")
    assert trained == {"lora_A", "lora_B"} and expected[0].startswith("['a', 'b']")
    for path in ("exported", "run/checkpoints/step-00000003"):
        found = ignite_lm.load(path, Remembering, precision="fp32").generate("red")
        numbers = [list(map(float, re.findall(r"-?\d\.\d+", each[0]))) for each in (found, expected)]
        assert found[0].startswith("['a', 'b']") and numbers[0] == pytest.approx(numbers[1], abs=1e-5)


def test_a_model_that_is_built_from_changed_data_is_refused():
    build(Forgetful, run_dir="run").fit()
    build(Forgetful, "ax")
    with pytest.raises(InputError, match="rows.jsonl has changed since the run.*remember"):
        ignite_lm.load("run", Forgetful)
    with pytest.raises(InputError, match=r"head.\w+ of shape \[2.*one of \[3"):
        build(Forgetful, "abc", model="run/best", eval_only=True, valid_size=3)
    Path("rows.jsonl").unlink()
    with pytest.raises(InputError, match="is not where it was.*remember"):
        ignite_lm.load("run", Forgetful)


@pytest.mark.parametrize(
    ("owner", "name", "value", "said"),
    [
        (Forgetful, "better", {"loss": "min"}, "`better` has 'min'"),
        (
            Forgetful,
            "build_datasets",
            lambda _: {"train": [{"ids": [1]}], "valid": [{"ids": [1]}]},
            "`input_ids`",
        ),
        (Forgetful, "build_metrics", lambda _: {"loss": Accuracy()}, "reads 'y_pred'"),
        (Head, "terms", {"loss": ("examples", 1.0)}, "`terms` gives each term"),
        (Head, "terms", {"loss": (1.0, "tokens")}, r"'tokens'.*count\(\)"),
        (Head, "logged", ["loss"], "`logged` gives each sum"),
        (Head, "logged", {"right": "examples"}, "'right'"),
        (Head, "forward", lambda self, inputs: self.head.bias.sum(), "Return a dict"),
        (Head, "forward", lambda self, inputs: {"loss": self.head.bias}, "a tensor of one number"),
        (Head, "forward", lambda self, inputs: {"loss": 1.0}, "a tensor of one number"),
    ],
)
def test_a_usual_mistake_is_named(owner, name, value, said, monkeypatch):
    monkeypatch.setattr(owner, name, value)
    with pytest.raises(InputError, match=said):
        build(Forgetful).fit()


@pytest.mark.parametrize("value", [False, {"loss": 0.5}])
def test_a_logged_sum_needs_its_count(value, monkeypatch):
    monkeypatch.setattr(Head, "logged", value)
    with pytest.raises(ignite_lm.InputError, match="gives each sum a count"):
        build(Forgetful).fit()
