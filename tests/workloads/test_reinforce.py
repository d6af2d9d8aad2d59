"""`reinforce`, against a plain calculation and TRL, and through the faults that would be silent."""

import copy
import dataclasses
import json
import math
import random
import re
import statistics
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from ignite.engine import Events

import folders
import ignite_lm
import tiny
from chats import base_model, messages
from ignite_lm import InputError
from ignite_lm.engine.rollouts import advantages
from ignite_lm.workloads import reinforce
from launching import run_builds

REWARDS = """
import json, os
from pathlib import Path

def total(completion_ids, **rest):
    return [sum(ids) % 7 for ids in completion_ids]

def some(completion_ids, level, **rest):
    "The replies to every other prompt tie."
    return [sum(ids) % 7 if own % 2 else 0.1 for ids, own in zip(completion_ids, level)]

def short(completion_ids):
    return [-len(ids) for ids in completion_ids]

def flat(completions):
    return [0.1] * len(completions)

def noting(prompts, completions, completion_ids, trainer_state, **rest):
    with open(f"noted-{os.environ.get('RANK', 0)}.jsonl", "a") as file:
        for row in zip(prompts, completions, completion_ids):
            file.write(json.dumps([trainer_state.global_step, *row]) + "\\n")
    return total(completion_ids)

def fragile(completion_ids, trainer_state, prompts):
    if trainer_state.global_step == 3 and Path("broken").exists() and prompts[0] == max(prompts):
        raise KeyError("score")
    return total(completion_ids)
"""
STILL = {"lr": 0.0, "max_grad_norm": 0.0, "max_steps": 1, "freeze_embeddings": False, "freeze_layers": 0}


@pytest.fixture(autouse=True)
def files(own_folder):
    Path("rewards.py").write_text(REWARDS)
    rng = random.Random(0)
    for split, count in (("train", 22), ("valid", 5), ("test", 4)):
        rows = [{"prompt": f"{tiny.sentence(rng)} {split}", "level": at} for at in range(count)]
        tiny.write_rows(f"prompts/{split}.jsonl", rows)


def options(reward="total", **changes):
    rewards = [f"rewards.py:{name}" for name in reward.split()]
    return {"data": "prompts", "reward": rewards, "batch_size": 4, "max_length": 64} | changes


def lively(name="dialogue", **changes):
    """A model whose replies are of many lengths."""
    folder = base_model(name, **({"chat_template": "chatml"} if name == "dialogue" else {}) | changes)
    auto = transformers.AutoModelForSeq2SeqLM if name == "seq2seq" else transformers.AutoModelForCausalLM
    model = auto.from_pretrained(folder)
    ends = model.generation_config.eos_token_id
    torch.manual_seed(0)
    with torch.no_grad():
        for param in model.parameters():
            param += 0.1 * torch.randn_like(param)
        if hasattr(model, "final_logits_bias"):
            model.final_logits_bias[0, ends] += 4
        else:
            model.get_output_embeddings().weight[ends] *= 6
    model.save_pretrained(folder)
    return folder


@pytest.fixture
def drawn(monkeypatch):
    """The prompts and the outputs of each rollout."""
    seen, own = [], reinforce.generate

    def noting(model, prompts, decoding):
        seen.append((prompts, own(model, prompts, dataclasses.replace(decoding, log_probs=True))))
        return seen[-1][1]

    monkeypatch.setattr(reinforce, "generate", noting)
    return seen


def replies_of(rollout):
    prompts, outputs = rollout
    size = len(outputs) // len(prompts)
    return [
        (prompts[at // size], ids + [end] * (end is not None)) for at, (ids, end, _) in enumerate(outputs)
    ]


def log_probs(model, prompt, reply, temperature):
    if model.config.is_encoder_decoder:
        logits = model(torch.tensor([prompt]), labels=torch.tensor([reply])).logits[0]
    else:
        logits = model(torch.tensor([prompt + reply])).logits[0, len(prompt) - 1 : -1]
    return (logits / temperature).log_softmax(-1)[range(len(reply)), reply]


def one_update(**settings):
    """Its run and its gradients. The model has moved from its start before it."""
    run, gradients = tiny.build("reinforce", **STILL | settings), {}
    torch.manual_seed(1)
    with torch.no_grad():
        for param in (param for param in run.model.parameters() if param.requires_grad):
            param += 0.03 * torch.randn_like(param)
    weights = copy.deepcopy(run.model.state_dict())

    def note():
        gradients.update({n: p.grad.clone() for n, p in run.model.named_parameters() if p.grad is not None})

    tiny.at_step(run, 1, note)
    run.fit()
    return run, weights, gradients


@pytest.mark.parametrize("kl_weight", [0, 0.3])
@pytest.mark.parametrize("arch", ["llama", "gpt2", "nanochat", "lfm2", "t5", "bart"])
def test_the_loss_and_gradients_are_those_of_a_plain_calculation(arch, kl_weight, drawn):
    base = lively("seq2seq" if arch in ("t5", "bart") else "dialogue", arch=arch, num_layers=2)
    own = options("some", model=base, temperature=0.8, kl_weight=kl_weight, micro_batch_size=3, batch_size=6)
    run, weights, gradients = one_update(**own)
    start = type(run.model).from_pretrained(base).requires_grad_(False)
    (model := type(run.model).from_pretrained(base)).load_state_dict(weights)
    rows = {
        tuple(each["input_ids"]): each["fields"]["level"] for each in run._setup.datasets["train"].examples
    }
    replies, loss = replies_of(drawn[0]), 0
    rewards = [
        sum(output.ids) % 7 if rows[tuple(prompt)] % 2 else 0
        for (prompt, _), output in zip(replies, drawn[0][1], strict=True)
    ]
    for at, (prompt, reply) in enumerate(replies):
        group = rewards[at // 4 * 4 :][:4]
        gain = (rewards[at] - statistics.mean(group)) / (statistics.stdev(group) + 1e-4)
        now, before = (log_probs(each, prompt, reply, 0.8) for each in (model, start))
        assert drawn[0][1][at].log_probs == pytest.approx(now.tolist(), abs=1e-4)
        loss += (-gain * now + kl_weight * ((before - now).exp() - (before - now) - 1)).sum()
    (loss := loss / sum(len(reply) for _, reply in replies)).backward()
    assert tiny.curve(run.dir, "train/loss") == pytest.approx([loss.item()], abs=1e-5)
    assert 0 < tiny.curve(run.dir, "train/no_signal")[0] < 1
    expected = {name: param.grad for name, param in model.named_parameters()}
    torch.testing.assert_close(gradients, expected, atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize("kl_weight", [0.0, 0.3])
def test_the_gradients_are_trls_on_the_same_samples(kl_weight, drawn):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    base = lively(arch="llama")
    run, weights, gradients = one_update(**options(model=base, temperature=0.8, kl_weight=kl_weight))
    replies, outputs = replies_of(drawn[0]), drawn[0][1]
    assert {output.at_limit for output in outputs} == {True, False}
    settings = {
        "per_device_train_batch_size": 16,
        "num_generations": 4,
        "temperature": 0.8,
        "beta": kl_weight,
    }
    settings |= {"use_cpu": True, "bf16": False, "report_to": [], "gradient_checkpointing": False}
    settings |= {"max_steps": 1, "learning_rate": 0.0, "max_grad_norm": 0.0, "use_bias_correction_kl": False}

    def replayed(prompts, trainer):
        prompt_ids, completion_ids = map(list, zip(*replies, strict=True))
        return {"prompt_ids": prompt_ids, "completion_ids": completion_ids, "logprobs": None}

    found = {}

    class Noting(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, *arguments, model, **more):
            found.update({name: param.grad.clone() for name, param in model.named_parameters()})

    def reward(**given):
        return [float(sum(output.ids) % 7) for output in outputs]

    rows = datasets.Dataset.from_list([{"prompt": "red"}] * 4)
    trainer = trl.GRPOTrainer(
        base,
        reward,
        trl.GRPOConfig("trl", **settings),
        train_dataset=rows,
        callbacks=[Noting()],
        rollout_func=replayed,
    )
    trainer.model.load_state_dict(weights)
    trainer.train()
    torch.testing.assert_close(gradients, found, atol=1e-5, rtol=1e-3)


def test_under_lora_the_start_is_the_model_without_its_adapters(drawn):
    peft, base = pytest.importorskip("peft"), lively(arch="llama")
    run = tiny.build("reinforce", **options(model=base, lora_rank=2, kl_weight=0.1, lr=0.05, max_steps=3))
    assert sum(p.numel() for p in run.objective.parameters()) == sum(
        p.numel() for p in run.model.parameters()
    )
    tiny.at_step(run, 2, lambda: run.objective.export_adapter(Path("adapter")))
    run.fit()
    load = transformers.AutoModelForCausalLM.from_pretrained
    start, model = load(base), peft.PeftModel.from_pretrained(load(base), "adapter")
    gaps = torch.cat(
        [log_probs(start, *each, 1) - log_probs(model, *each, 1) for each in replies_of(drawn[2])]
    )
    drift = tiny.curve(run.dir, "train/drift")
    assert drift[0] == 0 and drift[2] == pytest.approx((gaps.exp() - gaps - 1).mean().item(), rel=1e-3)
    assert drift[2] > 1e-4


def test_nothing_but_the_temperature_shapes_the_samples(drawn):
    """Not the model's generation config, nor the run's penalties, nor dropout, nor recomputed layers."""
    base = lively(arch="gpt2")
    transformers.GenerationConfig(
        do_sample=True, top_k=1, temperature=0.01, min_new_tokens=5
    ).save_pretrained(base)
    more = {"dropout": 0.5, "activation_checkpointing": True, "repetition_penalty": 3.0, "beam_size": 2}
    for own in ({}, more | {"no_repeat_ngram_size": 1, "json_schema": {"type": "object"}}):
        tiny.fit("reinforce", **options(model=base, max_steps=1, **own))
    assert replies_of(drawn[0]) == replies_of(drawn[1]) and len({tuple(each.ids) for each in drawn[0][1]}) > 8


def test_a_reply_ends_at_any_of_the_models_end_tokens(drawn):
    base = lively(arch="llama")
    run = tiny.fit("reinforce", **options(model=base, max_steps=4, samples=16, lr=0.0))
    ends, outputs = run.model.generation_config.eos_token_id, [each for _, own in drawn for each in own]
    assert len(ends) == 2 and {each.end for each in outputs} == {*ends, None}
    assert not any(set(ends) & set(each.ids) for each in outputs)


def test_in_bf16_the_sampler_and_the_loss_agree(drawn):
    base = lively(arch="llama")
    run = tiny.fit("reinforce", **STILL | options(model=base, precision="bf16"))
    rewards = np.array([sum(each.ids) % 7 for each in drawn[0][1]], float).reshape(4, 1, 4)
    gains = np.concatenate([advantages(group, [1]) for group in rewards])
    sums, sizes = np.array([(sum(each.log_probs), len(each.log_probs)) for each in drawn[0][1]]).T
    assert tiny.curve(run.dir, "train/loss")[0] == pytest.approx(-gains @ sums / sizes.sum(), abs=0.01)


def test_no_opinion_is_no_zero_and_equal_rewards_leave_no_residue():
    found = advantages(np.array([[5, 7, math.nan]]), [1])
    assert found[2] == 0 and found[0] == -found[1] < 0
    assert not advantages(np.array([[0.1] * 7]), [1]).any()
    assert not advantages(np.array([[0.1, 0.3], [0.2, 0.0]]), [1, 1]).any()
    assert not advantages(np.array([[math.nan] * 3]), [1]).any()
    assert advantages(np.array([[0, 1], [1, 0], [math.nan] * 2]), [1, 3, 1])[0] > 0


def test_a_prompt_is_computed_once_and_a_tie_not_at_all(drawn):
    run, seen = tiny.build("reinforce", **options("some", arch="llama", max_steps=1, batch_size=8)), []
    run.objective.register_forward_pre_hook(lambda _, given: seen.append(given[0].get("segments")))
    run.fit()
    levels = {
        tuple(each["input_ids"]): each["fields"]["level"] for each in run._setup.datasets["train"].examples
    }
    trained = [(prompt, reply) for prompt, reply in replies_of(drawn[0]) if levels[tuple(prompt)] % 2]
    most = sum(len(reply) for _, reply in trained) + sum(len(prompt) - 1 for prompt, _ in trained[::4])
    assert 0 < len(trained) < 32 and 0.8 * most < (seen[0] >= 0).sum() <= most


def test_a_model_follows_its_reward_and_the_run_shows_it():
    own = options("short total", reward_weights=[1, 0.01], max_steps=40, samples=8, lr=0.02, eval_first=True)
    run = tiny.fit("reinforce", **own)
    found, rows = tiny.metrics(run.dir), tiny.history(run.dir)
    assert found["baseline"]["short"] == -6 and found["test"]["short"] > -1
    assert found["test"]["reward"] == pytest.approx(found["test"]["short"] + 0.01 * found["test"]["total"])
    logged = {"reward", "short", "total", "reply_tokens", "at_limit", "no_signal", "drift"}
    assert {f"train/{name}" for name in logged} <= rows[2].keys()
    page = Path(run.dir, "report.html").read_text()
    assert "<th>Before</th>" in page and tiny.lines("prompts/valid.jsonl")[0]["prompt"] in page


def test_a_run_with_no_signal_stops_early_and_says_why(cli):
    flags = tiny.flags("reinforce", **options("flat", max_steps=50, eval_first=True, run_dir="run"))
    status, _, errors = cli(*flags)
    found = tiny.metrics("run")
    assert (status, found["status"], found["step"], found["valid"]["reward"]) == (0, "early_stopped", 8, 0.1)
    assert "the same reward" in errors


@pytest.mark.parametrize("more", [{}, {"lora_rank": 2}])
def test_a_reward_that_raises_names_its_row_and_loses_nothing(more, cli):
    pytest.importorskip("peft")
    own = options("fragile", model=lively(), kl_weight=0.1, **more)
    whole, flags = tiny.fit("reinforce", **own), tiny.flags("reinforce", **own, run_dir="run")
    Path("broken").touch()
    Path("rewards.py").write_text(REWARDS.replace("prompts[0] == max(prompts)", "True"))
    status, _, errors = cli(*flags)
    assert status == 2 and re.search(r"rewards.py:fragile raised KeyError in line \d+.* was '\w+ ", errors)
    assert tiny.metrics("run")["step"] == 3 and Path("run/checkpoints/step-00000003").is_dir()
    Path("rewards.py").write_text(REWARDS.replace('raise KeyError("score")', "pass"))
    assert cli(*flags)[0] == 0
    tiny.assert_same_run("run", whole.dir)


def test_a_resume_needs_the_same_reward_by_name_and_by_content(cli):
    whole = tiny.fit("reinforce", **options())
    run = tiny.build("reinforce", **options(), run_dir="run")
    tiny.interrupt(run, run.trainer, Events.ITERATION_STARTED(once=3))
    resume = ["reinforce", "--run-dir", "run"]
    for more in ([], ["--reward", "rewards.py:short"]):
        assert "had --reward rewards.py:total. Name it again" in cli(*resume, *more)[2]
    Path("rewards.py").rename("moved.py")
    Path("rewards.py").write_text(REWARDS.replace("% 7", "% 5"))
    assert "has changed" in cli(*resume, "--reward", "rewards.py:total")[2]
    assert cli(*resume, "--reward", "moved.py:total")[0] == 0
    tiny.assert_same_run("run", whole.dir)
    Path("moved.py").rename("again.py")
    assert ignite_lm.load("run").generate("red") and "--reward" in cli("evaluate", "run")[2]
    scores = json.loads(cli("evaluate", "run", "--json", "--reward", "again.py:total")[1])["test"]
    assert scores["reward"] == tiny.metrics("run")["test"]["reward"]


def test_samples_and_rewards_are_the_same_on_any_ranks_and_at_any_micro_batch_size():
    def noted():
        files = list(Path().glob("noted-*"))
        rows = {json.dumps(row) for file in files for row in tiny.lines(file)}
        return rows, [file.unlink() for file in files]

    own = options(
        "noting", arch="llama", adam_eps=1e-3, kl_weight=0.1, max_steps=7
    )  # the sixth has 2 prompts
    one, expected = tiny.fit("reinforce", **own), noted()[0]
    tiny.fit("reinforce", **own, micro_batch_size=1, run_dir="passes")
    assert noted()[0] == expected
    jobs = [
        tiny.options("reinforce", **own, run_dir=name, shard=name == "sharded")
        for name in ("ranks", "sharded")
    ]
    run_builds(3, *(("reinforce", job, None) for job in jobs))
    assert noted()[0] == expected
    for name in ("passes", "ranks", "sharded"):
        torch.testing.assert_close(tiny.last_weights(name), tiny.last_weights(one.dir), atol=1e-5, rtol=0)
        for key in ("train/reward", "train/no_signal", "train/drift"):
            assert tiny.curve(name, key) == pytest.approx(tiny.curve(one.dir, key), rel=1e-3, abs=1e-7)


def test_chats_reach_a_reward_as_messages_and_a_text_file_as_lines():
    tiny.write_rows("chats.jsonl", [{"prompt": messages(word, system="sun")} for word in tiny.WORDS])
    Path("lines.txt").write_text("\n".join(tiny.WORDS))
    tiny.fit("reinforce", **options("noting", data="chats.jsonl", max_steps=1))
    _, prompt, completion, _ = tiny.lines("noted-0.jsonl")[-1]
    assert [turn["role"] for turn in prompt + completion] == ["system", "user", "assistant"]
    tiny.fit("reinforce", **options("noting", data="lines.txt", max_steps=1))
    assert tiny.lines("noted-0.jsonl")[-1][1] in tiny.WORDS


def test_the_reward_follows_the_targets_and_a_json_run_stays_one():
    rows = [{"prompt": word, "response": json.dumps({"word": word})} for word in tiny.WORDS]
    file = tiny.write_rows("rows.jsonl", rows)
    assert tiny.build("reinforce", reward=None).config.reward == ("rougeL",)
    assert tiny.build("reinforce", reward=None, data=file).config.reward == ("field_f1",)
    parent = tiny.fit("dialogue", data=file, system="sun", max_length=64)
    run = tiny.fit("reinforce", **options(model=parent.dir / "best", max_steps=1))
    assert run.config.system == "sun" and ignite_lm.load(run.dir).generate("red")[0].lstrip().startswith("{")


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"reward": None}, "no right answers"),
        ({"reward": "field_f1"}, "no right answers"),
        ({"reward": "length"}, "Choose from field_f1"),
        ({"reward_weights": "1,2"}, "a number for each"),
        ({"reward": ["rewards.py:total"] * 2}, "twice"),
        ({"samples": 1}, "at least 2"),
        ({"reward": lambda completions: []}, "with a name"),
    ],
)
def test_what_cannot_work_is_refused(changes, said):
    with pytest.raises(InputError, match=said):
        tiny.build("reinforce", **options() | changes)


def test_a_window_that_only_a_reply_passes_is_kept(drawn):
    folders.write("mistral", "ForCausalLM", sliding_window=34)
    run = tiny.fit("reinforce", **STILL | options(model="model", max_length=32, max_new_tokens=40))
    rewards = np.array([sum(each.ids) % 7 for each in drawn[0][1]], float).reshape(4, 1, 4)
    gains = np.concatenate([advantages(group, [1]) for group in rewards])
    sums, sizes = np.array([(sum(each.log_probs), len(each.log_probs)) for each in drawn[0][1]]).T
    assert tiny.curve(run.dir, "train/loss")[0] == pytest.approx(-gains @ sums / sizes.sum(), abs=1e-5)


async def late(completions, trainer_state):
    if trainer_state.global_step == trainer_state.max_steps - 1 > 0:
        raise SystemExit(0)
    return list(map(len, completions))


def test_a_reward_may_be_a_coroutine_from_python_and_cannot_end_the_process():
    with pytest.raises(InputError, match="late raised SystemExit"):
        tiny.fit("reinforce", **options() | {"reward": late, "run_dir": "run"})
    assert len(tiny.curve("run", "train/late")) == 5


@pytest.mark.parametrize(
    ("row", "more", "references"),
    [
        ({"answer": 4, "level": 1}, {}, ("4",)),
        ({"answer": 4, "level": 1}, {"source": "prompt"}, ("4",)),
        ({"answer": {"x": 4}}, {}, ('{"x": 4}',)),
        ({"tests": [{"from": 0, "to": 3}], "level": 1}, {}, ()),
        ({"chosen": "red", "rejected": "fox"}, {}, ()),
        ({}, {}, ()),
    ],
)
def test_any_other_columns_may_stand_beside_the_prompt(row, more, references):
    file = tiny.write_rows("rows.jsonl", [{"prompt": word} | row for word in tiny.WORDS])
    run = tiny.fit("reinforce", **options("noting", data=file, max_steps=1, **more))
    assert run._setup.datasets["train"].examples[0]["references"] == references
    assert tiny.lines("noted-0.jsonl")[-1][1] in tiny.WORDS


def test_a_batch_transform_changes_the_prompts(drawn):
    run = tiny.build("reinforce", **options(max_steps=1))
    run.add_batch_transform(lambda batch: batch | {"input_ids": torch.full_like(batch["input_ids"], 9)})
    run.fit()
    assert {token for prompt in drawn[0][0] for token in prompt} == {9}


def test_a_sweep_does_not_go_on_with_another_reward(cli):
    pytest.importorskip("optuna")

    def sweep(reward):
        flags = tiny.flags("reinforce", **options(reward, lr=None, max_steps=1, run_dir="sweep"))
        return cli("sweep", *flags, "--vary", "lr=0.001,0.1")

    assert sweep("total")[0] == 0 and sweep("short")[0] == 2
