"""The pretraining presets are budgets."""

import json
from pathlib import Path

import pytest

import ignite_lm
import tiny
from ignite_lm import workloads
from ignite_lm.config.option import values_of
from ignite_lm.config.recipes import BUILT_IN
from ignite_lm.running.budget import settings as budgeting
from ignite_lm.running.build import set_up_only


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


def test_the_reference_preset_is_no_budget():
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


def test_a_size_that_is_named_keeps_the_recipe_and_the_amount_of_text(small_budgets):
    plain, wide = planned(), planned(embed_dim=128)
    assert (wide.config.arch, wide.config.embed_dim, wide.config.induction_init) == ("lfm2", 128, True)
    assert wide.config.num_layers > plain.config.num_layers and wide.config.budget_flops > 2e11
    tokens = [each.plan.updates * each.config.batch_size * each.config.max_length for each in (plain, wide)]
    assert tokens[1] == pytest.approx(tokens[0], rel=0.25)
    assert shape(planned(num_layers=plain.config.num_layers)) == shape(plain)
    assert planned(min_steps=5000).plan.updates == 5000 and planned(num_heads=5).config.embed_dim % 10 == 0


@pytest.mark.parametrize("heads", [3, 5, 7, 9, 11])
def test_a_number_of_heads_keeps_about_the_presets_width(heads, small_budgets):
    width, plain = planned(num_heads=heads).config.embed_dim, planned().config.embed_dim
    assert width % (8 * heads) == 0 and width < plain + 8 * heads


@pytest.mark.parametrize(("width", "heads"), [(100, 2), (200, 4), (300, 6)])
def test_an_unusual_width_gets_heads_of_a_usual_size(width, heads, small_budgets):
    assert planned(embed_dim=width, num_layers=2).config.num_heads == heads


def test_the_recipe_is_for_as_many_updates_as_min_steps_asks(small_budgets, capsys):
    assert planned(min_steps=5000).config.dropout > planned().config.dropout
    assert "no effect" not in capsys.readouterr().err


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
