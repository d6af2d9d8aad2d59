"""--budget: the FLOPs are counted right, the user's options win, and a plan is made once."""

import json
import math
import re

import pytest
import torch

import ignite_lm
import tiny
from ignite_lm import workloads
from ignite_lm.engine import capacity
from ignite_lm.running.budget import flops, timing
from ignite_lm.running.budget import rule as scaling
from ignite_lm.running.budget import settings as budgeting
from ignite_lm.running.build import set_up_only

QUICK = {"lr": 0.006, "weight_decay": 0.1, "warmup_steps": 10, "init_std": 0.04}


def options(**changes):
    return {"data": str(tiny.DATA["text"]), "budget": 1e10, "device": "cpu", "precision": "fp32"} | changes


def planned(name="wikitext", **changes):
    masked = {"mlm": True} if name == "mlm" else {}
    return set_up_only(workloads.find(tiny.command(name)), options(**changes | masked))


def spent(setup):
    return budgeting.spent(setup.workload, setup.plan, setup.datasets["train"])


@pytest.mark.parametrize("name", ["wikitext", "mlm", "electra"])
def test_a_plan_spends_its_budget_to_the_last_update(name):
    setup = planned(name, budget=3e11)
    one = flops.cost(setup.workload, setup.datasets["train"]).total(1, 1000, setup.config)
    assert 3e11 - one < spent(setup) <= 3e11


@pytest.mark.parametrize(("width", "wanted"), [(128, 32), (160, 64), (192, 64), (256, 64)])
def test_electras_generator_has_about_a_third_of_the_heads_at_their_full_width(width, wanted):
    generator = planned("electra", budget=3e11, embed_dim=width).workload.objective.generator.config
    assert generator.hidden_size == wanted
    assert generator.hidden_size // generator.num_attention_heads == (64 if width == 256 else 32)


def test_a_given_size_of_generator_is_kept():
    assert planned("electra", budget=3e11, generator_size=0.7).config.generator_size == 0.7


def test_far_budgets_follow_the_published_law():
    for budget in (1e18, 1e19, 1e21):
        rule = scaling.Rule(budget, 10**13, "lfm2", 1.0, {})
        # FLOPs are 6 x parameters x tokens, and there are 20 tokens for each parameter.
        assert rule.parameters(rule.shape()) == pytest.approx((budget / 120) ** 0.5, rel=0.3)


def test_more_flops_never_give_a_smaller_model_and_less_text_is_regularised_more():
    rules = [scaling.Rule(10 ** (n / 4), 10**9, "lfm2", 1, {}) for n in range(24, 92)]
    sizes = [rule.parameters(rule.shape()) for rule in rules]
    assert sizes == sorted(sizes) and sizes[0] < 3e5 and sizes[-1] > 3e9
    rule = scaling.Rule(1e15, 10**7, "lfm2", 1, {})
    once, often = (rule.recipe(rule.shape(), 3e7, corpus, QUICK) for corpus in (10**9, 10**6))
    assert (once["dropout"], once["recut"], often["recut"]) == (0, False, True)
    assert often["dropout"] > 0 and often["weight_decay"] > 2 * once["weight_decay"]


@pytest.mark.parametrize(
    "given",
    [
        {"embed_dim": 40, "lr": 0.0123, "batch_size": 3, "max_length": 24, "vocab_size": 300},
        {"num_layers": 5, "num_heads": 3, "weight_decay": 0.0, "recut": False, "eval_every": 7},
        {"arch": "gpt2", "optimizer": "adamw", "dropout": 0.03, "hidden_dim": 50},
    ],
)
def test_given_options_win_and_the_updates_make_up_for_them(given):
    setup = planned(budget=3e11, **given)
    assert {name: getattr(setup.config, name) for name in given} == given
    assert spent(setup) == pytest.approx(3e11, rel=0.02)


@pytest.mark.parametrize("sampled_softmax", [0, 256])
def test_evaluation_takes_its_share_with_the_whole_vocabulary(sampled_softmax):
    setup = planned(data="sample", budget=3e11, vocab_size=4096, sampled_softmax=sampled_softmax)
    model, config = setup.workload.objective.model, setup.config
    matrices = sum(param.numel() for param in model.parameters() if param.ndim == 2)
    attention = 2 * config.max_length * config.embed_dim * model.config.layer_types.count("full_attention")
    each = 2 * (matrices + attention) * config.max_length * len(setup.datasets["valid"].examples)
    assert math.ceil(setup.plan.updates / config.eval_every) == int(0.05 * 3e11 / each) < 20


def test_given_updates_are_made_up_for_by_the_models_size():
    few, many = (planned(budget=2e12, max_steps=steps) for steps in (100, 1000))
    assert (few.plan.updates, many.plan.updates) == (100, 1000)
    assert [spent(few), spent(many)] == pytest.approx([2e12] * 2, rel=0.5)


@pytest.mark.parametrize(
    ("given", "copies", "scale"),
    [
        ({}, True, 0.125),
        ({"optimizer": "adamw"}, True, 1),
        ({"induction_init": False, "residual_lr_scale": 0.5}, False, 0.5),
        ({"num_layers": 1}, False, 1),
        ({"arch": "llama"}, False, 1),
        ({"mlm": True}, False, 1),
    ],
)
def test_what_was_tuned_for_lfm2_is_planned_only_where_it_fits(given, copies, scale):
    config = planned(**given).config
    assert (config.induction_init, config.residual_lr_scale) == (copies, scale)


def test_a_named_model_keeps_its_recipe():
    setup = planned(model=tiny.fit().dir / "best")
    config = setup.config
    assert (config.lr, config.optimizer, config.embed_dim) == (5e-5, "adamw", None)
    assert spent(setup) == pytest.approx(1e10, rel=0.01)


def test_a_mixture_is_planned_for_all_its_text():
    one, both = (
        planned(budget=5e10, data=data) for data in (tiny.DATA["text"], [tiny.DATA["text"], "sample"])
    )
    assert one.config.recut and not both.config.recut


def test_a_time_becomes_flops_that_repeat_the_run_and_a_resume_keeps_the_plan(monkeypatch, capsys):
    monkeypatch.setattr(timing, "seconds_per_update", lambda *_: 0.5)
    ignite_lm.build("wikitext", **options(budget="6s", run_dir="timed")).fit()
    assert tiny.metrics("timed")["step"] in (11, 12)
    again = re.search(r"--budget (\S+) repeats the run", capsys.readouterr().out)[1]
    monkeypatch.setattr(timing, "seconds_per_update", None)
    run = ignite_lm.build("wikitext", **options(budget=again, run_dir="counted"))
    tiny.interrupt(run, run.trainer, tiny.Events.ITERATION_COMPLETED(once=5))
    monkeypatch.setattr(scaling, "Rule", None)
    ignite_lm.build("wikitext", **options(budget=again, run_dir="counted")).fit()
    torch.testing.assert_close(tiny.last_weights("timed"), tiny.last_weights("counted"), rtol=0, atol=0)
    assert ignite_lm.build("wikitext", **options(budget="6s", run_dir="timed")).config.budget_flops == float(
        again
    )


def test_a_dry_run_shows_the_plan_and_its_time(cli, monkeypatch):
    monkeypatch.setattr(timing, "SECONDS", 0.01)
    status, output, _ = cli("electra", "--data", tiny.DATA["text"], "--budget", "1e11", "--dry-run", "--json")
    found = json.loads(output)
    assert status == 0 and {"Budget", "Recipe", "Time"} <= found["plan"].keys()
    assert found["flops"] == pytest.approx(1e11, rel=0.03) and found["estimated_seconds"] > 0


@pytest.mark.parametrize(
    ("given", "said"),
    [
        ({"budget": 1e7}, "only 1 update, too few"),
        ({"budget": 1e13}, "far more than this corpus"),
        ({"budget": 1e13, "max_steps": 12, "embed_dim": 64}, "With --max-steps this run takes"),
        ({"budget": 1e11, "epochs": 3}, "too large to learn from so few tokens"),
        ({"budget": 3e12, "data": "sample", "num_heads": 5}, None),
    ],
)
def test_a_budget_that_does_not_suit_is_said_so(given, said):
    errors = planned(**given).describe().get("Notes", "")
    assert said in errors if said else "--budget" not in errors


def test_a_teachers_flops_are_part_of_the_plan():
    teacher = tiny.fit(embed_dim=64, hidden_dim=2048, num_layers=4, max_steps=1, eval_limit=1).dir / "best"
    options = {"tokenizer": teacher, "budget": 5e11, "epochs": 100}
    taught, alone = planned(teacher=teacher, **options), planned(max_length=32, **options)
    assert taught.config.max_length == 32
    assert taught.config.embed_dim < alone.config.embed_dim
    assert spent(planned(teacher=teacher, budget=5e11)) == pytest.approx(5e11, rel=0.01)


def test_a_plan_too_large_to_time_is_still_shown(cli, monkeypatch):
    monkeypatch.setitem(timing._FIRST_GUESS, "cpu", 1.0)
    arguments = ("wikitext", "--data", tiny.DATA["text"], "--device", "cpu", "--budget")
    assert "not measured" in cli(*arguments, "1e11", "--dry-run")[1]
    assert "--prepare-only cannot know" in cli(*arguments, "1h", "--prepare-only")[2]


def test_a_large_plan_is_split_into_passes_that_fit(monkeypatch):
    monkeypatch.setattr(capacity, "_ACTIVATIONS", 3 * 128 * 2 * 64)
    assert planned().config.micro_batch_size == 2
    assert planned(micro_batch_size=3).config.micro_batch_size == 3


@pytest.mark.parametrize("budget", ["", "300", "0m", "5 min", "nan", "inf", "-1e14", "1e40"])
def test_what_is_no_budget_is_refused(budget):
    with pytest.raises(ignite_lm.InputError, match="neither a time nor a number of FLOPs"):
        planned(budget=budget)


@pytest.mark.parametrize(
    ("given", "said"),
    [
        ({"preset": "speedrun"}, "both choose the recipe"),
        ({"min_steps": 50}, "both choose the number of updates"),
        ({"recut": True, "train_limit": 4}, "outside the blocks of --train-limit"),
        ({"budget": 1e22, "epochs": 1, "num_layers": 4000}, "does not fit this machine's memory"),
    ],
)
def test_what_does_not_go_with_a_budget_is_refused(given, said):
    with pytest.raises(ignite_lm.InputError, match=said):
        planned(**given)
