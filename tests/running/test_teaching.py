"""--teacher: the loss is a plain KL divergence, and the teacher leaves no trace in what is saved."""

import shutil
from dataclasses import dataclass, replace
from pathlib import Path

import pytest
import torch
import transformers
from torch.nn import functional

import ignite_lm
import tiny
from ignite_lm.data import sampling
from ignite_lm.data.batches import IGNORE, to_device
from ignite_lm.engine import acceleration
from ignite_lm.engine.objectives import cross_entropy
from ignite_lm.running.budget import settings as budgeting
from ignite_lm.running.resume.settings import resumed
from ignite_lm.running.startup import teacher as teaching

AUTO = {
    "wikitext": transformers.AutoModelForCausalLM,
    "mlm": transformers.AutoModelForMaskedLM,
    "dialogue": transformers.AutoModelForCausalLM,
    "seq2seq": transformers.AutoModelForSeq2SeqLM,
    "classify": transformers.AutoModelForSequenceClassification,
    "tag": transformers.AutoModelForTokenClassification,
}


def teacher(name="wikitext", **changes):
    """Wider than the student, and with dropout, which must not act."""
    options = {"embed_dim": 24, "init_std": 0.3, "dropout": 0.2, "max_steps": 2, "eval_limit": 4}
    return tiny.fit(name, run_dir="teacher", **options | changes).dir / "best"


def student(name="wikitext", **changes):
    return tiny.build(name, **{"teacher": "teacher/best", "tokenizer": None, "eval_limit": 4} | changes)


@pytest.mark.parametrize("name", AUTO)
def test_loss_and_gradients_are_those_of_a_plain_kl_divergence(name, monkeypatch):
    monkeypatch.setitem(cross_entropy.CHUNK, "cpu", 1)
    monkeypatch.setattr(cross_entropy, "MIN_ROWS", 5)
    # A BART teaches a T5, whose decoder starts from another token.
    theirs = AUTO[name].from_pretrained(teacher(name, **{"arch": "bart"} if name == "seq2seq" else {}))
    run = student(name, teacher_temperature=2.0, teacher_weight=0.7, init_std=0.3)
    run.objective.export(Path("start"), run.tokenizer)
    ours, dataset = AUTO[name].from_pretrained("start"), run._setup.datasets["train"]

    expected = 0
    for index in range(4):
        example = dataset.batch([index], sampling.EXAMPLE)
        inputs = {key: example[key] for key in ("input_ids", "decoder_input_ids") if key in example}
        targets = torch.as_tensor(example["target"] if name == "classify" else example["labels"])
        q = ours(**inputs).logits[targets != IGNORE]
        if name == "seq2seq":
            inputs["decoder_input_ids"] = theirs.prepare_decoder_input_ids_from_labels(targets)
        p = theirs(**inputs).logits[targets != IGNORE]
        hard = functional.cross_entropy(q, targets[targets != IGNORE], reduction="sum")
        p, q = (p.detach() / 2).softmax(-1), (q / 2).softmax(-1)
        expected += 0.3 * hard + 0.7 * 2**2 * (p * (p / q).log()).sum()
    expected.backward()

    output = run.objective.train()(run.objective.prepare(dataset.batch(range(4), sampling.EXAMPLE)))
    loss = sum(weight * output[term] for term, (weight, _) in run.objective.terms.items())
    loss.backward()
    assert output["kl"] > 0.01
    torch.testing.assert_close(loss, expected, rtol=1e-5, atol=0)
    gradients = [{n: p.grad for n, p in model.named_parameters()} for model in (run.model, ours)]
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("name", ["wikitext", "classify"])
def test_a_run_saves_and_scores_the_student_alone_and_resumes_exactly(name):
    teacher(name)
    whole, cut = (student(name, run_dir=folder, dropout=0.1) for folder in ("whole", "cut"))
    whole.fit()
    tiny.interrupt(cut, cut.trainer, tiny.Events.ITERATION_COMPLETED(once=3))
    ignite_lm.build(name, run_dir="cut", precision="fp32", device="cpu").fit()
    tiny.assert_same_run("whole", "cut")
    assert all(key.startswith("model.") for key in tiny.last_weights("whole"))
    assert len(tiny.curve("whole", "train/kl")) == 6
    shutil.rmtree("teacher")
    alone = tiny.build(name, model="whole/best", eval_only=True, eval_limit=4).fit()["valid"]
    score = "nll" if name == "wikitext" else "loss"
    assert alone[score] == pytest.approx(tiny.numbers("whole")[score], rel=1e-5)
    assert ignite_lm.load("whole").generate(["red fox"])


@pytest.mark.parametrize("name", ["dialogue", "tag"])
def test_a_pass_runs_on_a_device_that_holds_no_values(name, monkeypatch):
    teacher(name)
    monkeypatch.setattr(acceleration, "rounds_shapes", lambda config, device: True)
    run, meta = student(name), torch.device("meta")
    objective, batch = run.objective.to(meta).train(), run._setup.datasets["train"].batch([0, 1, 2], 0)
    objective(to_device(objective.prepare(batch), meta))["kl"].backward()
    assert run.model.get_input_embeddings().weight.grad.device == meta


def test_adapters_learn_from_a_teacher():
    base = teacher("dialogue")
    run = tiny.build("dialogue", model=base, teacher=base, lora_rank=2, dropout=0.0, lr=0.05)
    run.fit()
    first, *_, last = tiny.curve(run.dir, "train/kl")
    assert first == pytest.approx(0, abs=1e-6) and last > 1e-4  # new adapters change nothing
    assert not any("teacher" in key for key in tiny.last_weights(run.dir))


def test_a_resume_needs_the_same_teacher_wherever_it_is():
    teacher()
    run = student(run_dir="run")
    tiny.interrupt(run, run.trainer, tiny.Events.ITERATION_COMPLETED(once=3))
    shutil.move("teacher", "moved")
    with pytest.raises(ignite_lm.InputError, match="teacher, teacher/best, is gone or has changed"):
        ignite_lm.build("wikitext", run_dir="run")
    assert ignite_lm.build("wikitext", run_dir="run", teacher="moved/best").fit()["status"] == "finished"


def test_the_teachers_positions_limit_the_length():
    teacher(max_length=16)
    run = student(max_length=None, run_dir="run")
    assert run.config.max_length == 16
    tiny.interrupt(run, run.trainer, tiny.Events.ITERATION_COMPLETED(once=3))
    assert ignite_lm.build("wikitext", run_dir="run").fit()["status"] == "finished"
    with pytest.raises(ignite_lm.InputError, match="--teacher teacher/best: --max-length 32"):
        student()


def test_a_workload_of_ones_own_keeps_its_own_teacher_and_budget():
    @dataclass(frozen=True, kw_only=True)
    class Settings(ignite_lm.Config):
        teacher: str = ignite_lm.option("", "Its own.")
        budget: int = ignite_lm.option(3, "Its own.")

    stored = {"settings": {"teacher": "", "budget": 5, "epochs": 1}, "chosen": [], "data": {}}
    config = resumed(Settings(epochs=1), stored, (), ())
    assert (config.teacher, config.budget) == ("", 5)
    assert not teaching.teacher_of(replace(config, teacher="x")) and not budgeting.budget_of(config)


def test_what_cannot_teach_is_refused():
    teacher()
    with pytest.raises(ignite_lm.InputError, match="--teacher teacher/best: Its tokenizer lacks"):
        student(tokenizer="train", data="sample", vocab_size=300)
    with pytest.raises(ignite_lm.InputError, match="--teacher teacher/best: .*(masked|mlm)"):
        student("mlm")
    with pytest.raises(ignite_lm.InputError, match="--teacher teacher/best"):
        student("classify")
    with pytest.raises(ignite_lm.InputError, match="--teacher-weight describes distillation"):
        tiny.build(teacher_weight=0.9)


def test_a_run_that_is_over_needs_its_teacher_only_to_go_on(cli):
    teacher()
    student(run_dir="run").fit()
    Path("teacher").rename("elsewhere")
    status, output, _ = cli("wikitext", "--run-dir", "run")
    assert status == 0 and "nothing to do" in output
    assert "teacher/best, is gone" in cli("wikitext", "--run-dir", "run", "--max-steps", 9)[2]
