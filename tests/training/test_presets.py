"""The pretraining presets are budgets, unless a command describes its own model."""

import json
from pathlib import Path

import pytest

import ignite_lm
import tiny
from ignite_lm import workloads
from ignite_lm.budget import settings as budgeting
from ignite_lm.config.option import values_of
from ignite_lm.config.recipes import BUILT_IN
from ignite_lm.training.build import set_up_only


def planned(name="wikitext", **given):
    given = {"data": "sample", "mlm": name == "mlm" or None} | given
    return set_up_only(workloads.find(tiny.command(name)), {k: v for k, v in given.items() if v is not None})


def shape(setup):
    return [getattr(setup.config, name) for name in ("arch", "embed_dim", "num_layers", "hidden_dim")]


@pytest.fixture
def small_budgets(monkeypatch):
    """So that the sample is a large text for them."""
    monkeypatch.setattr(BUILT_IN["wikitext"], "budgets", {"quick": 2e11, "speedrun": 3e11})


@pytest.mark.parametrize(
    ("name", "preset", "flops"), [("wikitext", None, 2e11), ("wikitext", "speedrun", 3e11)]
)
def test_a_preset_is_its_budget(name, preset, flops, small_budgets):
    by_name, by_amount = (  # with the vocabulary of a large text
        values_of(planned(name, vocab_size=4096, **given).config)
        for given in ({"preset": preset}, {"budget": flops})
    )
    assert {key for key in by_name if by_name[key] != by_amount[key]} <= {"budget", "preset"}


def test_a_length_keeps_the_presets_model_and_sets_the_regularisation():
    plain, short, long = planned(), planned(max_steps=60), planned(epochs=40)
    assert shape(plain) == shape(short) == shape(long) and plain.config.arch == "lfm2"
    assert (short.plan.updates, short.config.batch_size, short.config.max_length) == (60, 8, 256)
    assert long.plan.updates == 40 * long.plan.updates_per_epoch
    assert short.config.dropout == 0 < plain.config.dropout < long.config.dropout


def test_other_settings_keep_the_presets_model_and_it_can_be_quantized():
    plain = planned()
    for given in ({"sampled_softmax": 256}, {"optimizer": "adamw"}, {"batch_size": 64}, {"max_length": 32}):
        assert shape(planned(**given)) == shape(plain)
    assert shape(planned(data=tiny.DATA["text"])) == shape(plain)
    assert plain.config.embed_dim % 32 == planned(preset="speedrun").config.embed_dim % 32 == 0


def test_the_opening_lines_say_what_turned_the_budget_off():
    setup = planned(init_std=0.02, tokenizer="train", embedding_scale=1.0)  # the last two change nothing
    assert setup.describe()["Recipe"].startswith("fixed, because of --init-std; add --budget")
    assert "Recipe" not in planned(preset="reference", tokenizer="train", num_layers=1).describe()


def test_a_small_text_ends_a_preset_early_and_a_large_one_gets_a_notice(opening, monkeypatch):
    few, more = planned(data=tiny.DATA["text"], batch_size=2, max_length=64), planned()
    assert few.plan.updates == 300
    for each in (more, planned("mlm"), planned("electra"), planned(vocab_size=8192)):
        assert each.plan.updates == max(300, 10 * each.plan.updates_per_epoch)
    assert more.describe()["Budget"].endswith("FLOPs of the preset's 2.80e13")
    assert budgeting.spent(more.workload, more.plan, more.datasets["train"]) < 1e13
    assert "preset pays" not in opening()
    monkeypatch.setattr(BUILT_IN["wikitext"], "budgets", {"quick": 1e10})
    planned()
    assert "of the training text. For more, give a --budget" in opening()


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"embed_dim": 64}, ["nanochat", 64, 3, 128, 1, 0.006, 0.1]),
        ({"arch": "gpt2"}, ["gpt2", 192, 3, 384, 1, 0.002, 0.1]),
        ({"arch": "lfm2", "preset": "speedrun"}, ["lfm2", 192, 4, 384, 2, 0.006, 0.15]),
        ({"num_layers": 2, "mlm": True}, ["modernbert", 192, 2, 384, 1, 0.0035, 0.3]),
    ],
)
def test_a_command_that_names_sizes_means_what_it_did_when_it_was_released(given, expected):
    setup = planned(**given)
    config = setup.config
    assert [*shape(setup), config.epochs, config.lr, config.weight_decay] == expected
    assert not (config.sampled_softmax or config.recut or config.induction_init)


def test_a_presets_run_resumes_is_repeated_by_its_config_and_keeps_its_plan(cli, monkeypatch):
    given = {"data": tiny.DATA["text"], "max_steps": 4, "max_length": 32, "precision": "fp32", "log_every": 1}
    ignite_lm.build("wikitext", run_dir="whole", **given).fit()
    assert cli("wikitext", "--config", "whole/config.json", "--run-dir", "copy")[0] == 0
    tiny.assert_same_run("whole", "copy")
    run = ignite_lm.build("wikitext", run_dir="cut", **given)
    tiny.interrupt(run, run.trainer, tiny.Events.ITERATION_COMPLETED(once=2))
    monkeypatch.setattr(BUILT_IN["wikitext"], "budgets", {"quick": 1e15})
    ignite_lm.build("wikitext", run_dir="cut", **given).fit()
    tiny.assert_same_run("whole", "cut")
    assert json.loads(Path("cut/config.json").read_text())["settings"]["arch"] == "lfm2"
