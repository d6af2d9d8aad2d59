"""Start-up, as a user's own workload meets it."""

import csv
import functools
import random
import re
import signal
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

import ignite_lm
import tiny
from ignite_lm import Objective, Workload


class Regression(Objective):
    def __init__(self, model):
        super().__init__(model)
        teacher = torch.nn.Sequential(torch.nn.Embedding(400, 1), torch.nn.Dropout(0.5))
        self.teacher = self.hold_frozen(teacher)

    def forward(self, inputs):
        assert not any(module.training for module in self.teacher.modules())
        logits = self.model(inputs["input_ids"], inputs["attention_mask"]).logits
        return {"loss": (logits - self.teacher(inputs["input_ids"][:, 1])).square().sum()}


class Distil(Workload):
    presets = {"quick": {"max_steps": 4, "vocab_size": 320, "tokenizer": "train", "max_length": 6}}

    def build_objective(self):
        self.early = self.encode(self.rows["train"][0]["source"] * 9)
        sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
        config = transformers.BertConfig(vocab_size=len(self.tokenizer), num_labels=1, **sizes)
        return Regression(transformers.BertForSequenceClassification(config))

    def build_datasets(self):
        return {
            split: [{"input_ids": self.encode(row["source"])} for row in rows]
            for split, rows in self.rows.items()
        }


def distil(**options):
    return ignite_lm.build(Distil, data=tiny.DATA["pairs"], device="cpu", precision="fp32", **options)


def test_rows_and_encode_can_be_used_in_build_objective():
    run = distil()
    text = tiny.lines(tiny.DATA["pairs"] / "train.jsonl")[0]["source"] * 9
    assert run._workload.early == run.tokenizer.encode(text, truncation=True, max_length=6)


def test_a_frozen_model_stays_in_eval_mode_and_out_of_checkpoints():
    whole, cut = distil(run_dir="whole"), distil(run_dir="cut")
    before = whole.objective.teacher[0].weight.clone()
    whole.fit()
    assert torch.equal(whole.objective.teacher[0].weight, before)
    assert set(tiny.last_weights("whole")) == {f"model.{name}" for name in whole.model.state_dict()}
    tiny.at_step(cut, 2, lambda: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        cut.fit()
    distil(run_dir="cut").fit()
    tiny.assert_same_run("whole", "cut")


def test_a_run_gives_the_global_state_back():
    def state():
        generators = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
        return generators, csv.field_size_limit(), torch.get_float32_matmul_precision()

    Path("rows.csv").write_text("source,target\n" + "".join(f"{word},red\n" for word in tiny.WORDS))
    limit, during = csv.field_size_limit(1000), []
    torch.set_float32_matmul_precision("high")
    try:
        before, run = state(), tiny.build("dialogue", data="rows.csv")
        tiny.at_step(run, 1, lambda: during.append(torch.get_float32_matmul_precision()))
        run.fit()
        assert state() == before and during == ["highest"]
    finally:
        csv.field_size_limit(limit)
        torch.set_float32_matmul_precision("highest")


def test_the_workload_of_the_first_release_still_learns(cli):
    """The file is the manual's example as it was released. A review's label is its first word."""
    rng = random.Random(0)
    rows = [f"{word} {tiny.sentence(rng, 2, 4)},{word}\n" for word in ("red", "old") * 60]
    Path("reviews.csv").write_text("text,label\n" + "".join(rows))
    start = tiny.build("mlm")
    start.objective.export(Path("start"), start.tokenizer)
    spec = tiny.ROOT / "tests/stored/classify.py"
    options = ["--model", "start", "--lr", 0.01, "--epochs", 8, "--valid-size", 20, "--precision", "fp32"]
    status, output, errors = cli(spec, "--data", "reviews.csv", "--run-dir", "run", *options)
    assert status == 0 and re.search(r"Valid .*accuracy 1\.000", output), output + errors
    assert cli("export", "run", "exported", "--workload", spec)[0] == 0
    assert transformers.pipeline("text-classification", "exported")("old man")[0]["label"] == "old"


def test_what_a_workload_keeps_for_itself_goes_on_working():
    @dataclass(frozen=True, kw_only=True)
    class Settings(ignite_lm.Config):
        teacher: str = ignite_lm.option("", "Its own.")

    class Keeping(Distil):
        schema, presets = Settings, {"quick": Distil.presets["quick"] | {"dropout": 0.1}}
        best_metric = property(lambda self: "loss")
        examples = functools.cached_property(Distil.build_datasets)

        def build_datasets(self):
            return self.examples

        def respond(self, texts, decoding):
            return [f"{self.config.model} {self.config.dropout}"]

    few, many = (tiny.pairs(f"{n}.jsonl", *((f"red {at}", "fox") for at in range(n))) for n in (20, 40))
    Path("mine").write_text("a teacher")
    run = ignite_lm.build(Keeping, data=[few, many], teacher="mine", run_dir="run")
    assert run.fit()["valid"]["examples"] == 1 + 2 and len(run._setup.datasets["train"].examples) == 19 + 38
    assert ignite_lm.load("run", Keeping).generate("red") == [f"{Path('run/best')} 0.1"]
