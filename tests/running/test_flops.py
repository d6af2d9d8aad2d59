"""`speed.train_flops`, against torch's counter."""

import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import tiny
from ignite_lm.data.batches import IGNORE
from ignite_lm.engine import acceleration, muon
from ignite_lm.engine.objectives.base import StepSettings
from ignite_lm.tools.diagnostics import throughput


@pytest.mark.parametrize(
    ("name", "arch"),
    [
        ("wikitext", "gpt2"),
        ("wikitext", "nanochat"),
        ("wikitext", "lfm2"),
        ("mlm", "bert"),
        ("electra", "electra"),
    ],
)
def test_the_count_is_that_of_torchs_counter(name, arch, monkeypatch):
    monkeypatch.setattr(acceleration, "StepSettings", lambda *own: StepSettings(*own[:3], whole_layers=True))
    run = tiny.build(
        name, arch=arch, optimizer="muon", num_layers=2, embed_dim=32, train_limit=8, max_steps=1
    )
    for model in run.objective.parts().values():
        model.set_attn_implementation("eager")
    counted = []
    tiny.at_step(run, 1, lambda: counted.append(throughput.flops_per_token(run)))
    expected = run.fit()["speed"]["train_flops"] / (8 * 32)
    assert counted[0] == pytest.approx(expected, rel=0.01 if name == "wikitext" else 0.04)


def test_muons_count_is_that_of_torchs_counter():
    with FlopCounterMode(display=False) as counter:
        muon.orthogonalize(torch.randn(1, 24, 10))
    assert counter.get_total_flops() == muon.orthogonalizing_flops(24, 10)


def by_the_stock_model(run):
    """One epoch, a text at a time, with the logits of the scored positions alone."""
    model = run.model.train()
    model.set_attn_implementation("eager")
    for part in (model, getattr(model, "encoder", None), getattr(model, "decoder", None)):
        if hasattr(part, "config"):
            part.config._attn_implementation = "eager"
    with FlopCounterMode(display=False) as counter:
        for example in run._setup.datasets["train"].examples:
            ids = {key: torch.tensor(example[key])[None] for key in example if key.endswith("input_ids")}
            if "about" in example:
                texts = ids["input_ids"].split(list(map(int, example["sizes"])), 1)
                sum(model(input_ids=text)[0].sum() for text in texts).backward()
            elif (head := model.get_output_embeddings()) is None:
                model(**ids).logits.sum().backward()
            else:
                # The replies of a pair share a row, which may be longer than the table of positions.
                ids |= {"position_ids": 0 * ids["input_ids"]} if "sizes" in example else {}
                scored = torch.from_numpy(np.flatnonzero(np.array(example["labels"]) != IGNORE))
                with head.register_forward_pre_hook(lambda _, given, at=scored: (given[0][:, at],)):
                    model(**ids).logits.sum().backward()
    model.zero_grad()
    return counter.get_total_flops()


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("summarize", {}),
        ("seq2seq", {}),
        ("seq2seq", {"arch": "bart"}),
        ("dialogue", {"arch": "llama"}),
        ("dialogue", {"freeze_layers": 1, "freeze_embeddings": True}),
        ("dialogue", {"lora_rank": 2}),
        ("prefer", {}),
        ("classify", {}),
        ("tag", {}),
        ("embed", {}),
    ],
)
def test_every_workload_records_what_the_stock_model_would_take(name, options):
    sizes = {"num_layers": 2, "embed_dim": 32, "train_limit": 12, "eval_limit": 2} | options
    expected = by_the_stock_model(tiny.build(name, max_steps=4, run_dir="counted", **sizes))
    speed = tiny.build(name, max_steps=4, **sizes).fit()["speed"]
    assert speed["train_flops"] == pytest.approx(2 * expected, rel=0.03)


def test_the_count_follows_the_updates_and_not_the_starts_or_the_passes():
    whole = tiny.fit("seq2seq", run_dir="whole", max_steps=10).dir
    run = tiny.build("seq2seq", run_dir="cut", max_steps=10)
    tiny.interrupt(run, run.trainer, tiny.Events.ITERATION_COMPLETED(once=5))
    half = tiny.metrics("cut")["speed"]["train_flops"]
    tiny.fit("seq2seq", run_dir="cut", max_steps=10, micro_batch_size=3, activation_checkpointing=True)
    assert (
        tiny.metrics("cut")["speed"]["train_flops"]
        == tiny.metrics(whole)["speed"]["train_flops"]
        == 2 * half
        > 0
    )
    assert (
        tiny.build("seq2seq", model=whole / "best", eval_only=True, max_steps=None).fit()["speed"][
            "train_flops"
        ]
        == 0
    )
