"""A run is never lost."""

import errno
import json
import math
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from ignite.engine import Events

import ignite_lm
import tiny
from ignite_lm import InputError, RunEvents
from ignite_lm.data.loaders import Dataset
from ignite_lm.store import atomic, checkpoint
from ignite_lm.store.folder import RunFolder
from tiny import interrupt

NOISY = {"dropout": 0.1, "micro_batch_size": 4, "max_steps": 12, "log_every": 4, "optimizer": "muon"}


@pytest.mark.parametrize("name", tiny.WORKLOADS)
def test_a_resumed_run_is_the_same_run(name):
    whole = tiny.fit(name, **NOISY)
    epoch_end = whole.trainer.state.epoch_length
    for step, number in ((3, signal.SIGUSR1), (epoch_end, signal.SIGTERM), (12, signal.SIGTERM)):
        run = tiny.build(name, run_dir="cut", **NOISY)
        interrupt(run, run.trainer, Events.ITERATION_STARTED(once=step), number)
        assert tiny.metrics("cut")["step"] == step
    tiny.fit(name, run_dir="cut", **NOISY)
    tiny.assert_same_run(whole.dir, "cut")


@pytest.mark.parametrize("split", ["valid", "test"])
def test_a_signal_during_generation_loses_nothing(split):
    options = NOISY | {"eval_batch_size": 1}
    run = tiny.build("summarize", run_dir="cut", **options)
    batches = []

    def during(module, inputs):
        if not module.training and run.evaluator.state.split == split:
            batches.append(run.evaluator.state.iteration)
            if len(batches) == 2:
                signal.raise_signal(signal.SIGTERM)

    run.objective.register_forward_pre_hook(during)
    with pytest.raises(SystemExit):
        run.fit()
    assert batches == [1, 2] and tiny.metrics("cut")["status"] == "interrupted"
    tiny.fit("summarize", run_dir="cut", **options)
    tiny.assert_same_run(tiny.fit("summarize", **options).dir, "cut")


def test_a_resume_seeks_and_loads_no_skipped_batch(monkeypatch):
    run = tiny.build(run_dir="run")
    interrupt(run, run.trainer, Events.ITERATION_COMPLETED(once=4))
    loaded, trained = [], Dataset.trained
    monkeypatch.setattr(Dataset, "trained", lambda self, *more: loaded.append(self) or trained(self, *more))
    run = tiny.fit(run_dir="run")
    train = run._setup.datasets["train"]
    assert (
        len(train.examples) == 41
    )  # so the two updates left have a batch of 8, and the epoch's last example
    assert sum(source is train for source in loaded) == 8 + 1


def test_patience_and_the_best_score_survive_restarts():
    options = {"run_dir": "run", "eval_every": 1, "best_metric": "score", "patience": 2}

    def start():
        run = tiny.build(**options)
        tiny.scripted_scores(run, {1: 3, 2: 2, 3: 2.5, 4: 2.6})
        return run

    for _ in range(3):
        run = start()
        interrupt(run, run.trainer, RunEvents.EVALUATED)
    result = start().fit()
    assert (result["status"], result["step"], result["best_step"], result["valid"]["score"]) == (
        "early_stopped",
        4,
        2,
        2,
    )
    before, options["max_steps"] = tiny.contents("run"), 20
    assert start().fit() == result and tiny.contents("run") == before


def test_nan_is_never_the_best_score():
    run = tiny.build(eval_every=1, max_steps=4, best_metric="score")
    tiny.scripted_scores(run, {1: math.nan, 2: 5, 3: 4, 4: math.nan})
    assert run.fit()["best_step"] == 3 and run._handlers.best.stale == 1
    json.loads((run.dir / "metrics.json").read_text(), parse_constant=pytest.fail)


@pytest.mark.parametrize(("then", "used"), [(None, "fp32"), ("bf16", "bf16")])
def test_a_resume_keeps_the_runs_precision_unless_it_names_another(then, used):
    tiny.interrupted(2, run_dir="run", precision="fp32")
    assert tiny.build(run_dir="run", precision=then).config.precision == used


def test_a_finished_run_does_nothing_until_its_budget_grows(cli):
    assert cli(*tiny.flags("wikitext", run_dir="run"))[0] == 0
    before = tiny.contents("run")
    for arguments in (tiny.flags("wikitext", run_dir="run"), ["wikitext", "--run-dir", "run"]):
        status, output, _ = cli(*arguments)
        assert status == 0 and "nothing to do" in output and tiny.contents("run") == before
    status, _, errors = cli(
        *tiny.flags("wikitext", run_dir="run", max_steps=9, precision="bf16", log_every=3)
    )
    assert status == 0 and "grows from 6 to 9" in errors
    assert (
        tiny.curve("run", "step") == sorted(set(tiny.curve("run", "step")))
        and tiny.metrics("run")["step"] == 9
    )


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"lr": 0.5, "seed": 3}, r"(?s)--lr: the run has 0.003, this command 0.5.*--seed"),
        ({"eval_limit": 2}, "--eval-limit: the run leaves it out, this command 2"),
        ({"max_steps": 3}, "can only grow"),
        ({"valid": "other.txt"}, "is not what the run in run started on"),
    ],
)
def test_another_run_is_refused_and_the_folder_untouched(changes, said):
    Path("other.txt").write_text("red fox\n")
    before = tiny.contents(tiny.fit(run_dir="run").dir)
    with pytest.raises(InputError, match=said):
        tiny.build(run_dir="run", **changes)
    with pytest.raises(InputError, match="holds a wikitext run"):
        tiny.build("electra", run_dir="run")
    assert tiny.contents("run") == before


def test_a_bare_resume_keeps_the_checkpoints_that_were_to_be_kept(cli):
    tiny.fit(run_dir="run", save_every=1, keep_checkpoints="all")
    assert cli("wikitext", "--run-dir", "run", "--max-steps", 8)[0] == 0
    assert len(os.listdir("run/checkpoints")) == 8


def test_data_is_known_by_its_content():
    shutil.copytree(tiny.DATA["text"], "moved")
    tiny.fit(run_dir="run")
    assert tiny.build(run_dir="run", data="moved", max_steps=7).fit()["step"] == 7
    Path("moved/train.txt").write_text(Path("moved/train.txt").read_text().replace("fox", "fix", 1))
    with pytest.raises(InputError, match="is not what the run"):
        tiny.build(run_dir="run", data="moved", max_steps=8)


def test_a_foreign_or_live_folder_is_refused():
    tiny.write_rows("mine/config.json", [{"model_type": "gpt2"}])
    with pytest.raises(InputError, match="something other than a run"):
        tiny.build(run_dir="mine")
    assert os.listdir("mine") == ["config.json"]
    with RunFolder(tiny.build(run_dir="run").dir).locked(), pytest.raises(InputError, match="A live run"):
        tiny.build(run_dir="run")


def test_a_full_disk_leaves_the_checkpoint_before(monkeypatch, cli):
    flags, save = tiny.flags("wikitext", run_dir="run", save_every=2, keep_checkpoints=1), torch.save

    def fill_up(state, file):
        if state["history"]["written"] == 4:
            file.write(b"half")
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        save(state, file)

    with monkeypatch.context() as patch:
        patch.setattr(torch, "save", fill_up)
        status, _, errors = cli(*flags)
    assert status == 1 and "No space left" in errors and "Traceback" not in errors
    assert os.listdir("run/checkpoints") == ["step-00000002"]
    assert cli(*flags)[0] == 0
    tiny.assert_same_run("run", tiny.fit().dir)


def test_a_kill_between_any_two_writes(monkeypatch):
    """Every rename is a moment at which the folder could be left. Each is copied, and then resumed."""
    options = {"max_steps": 4, "eval_every": 1, "save_every": 2, "keep_checkpoints": 1, "dropout": 0.1}
    moments, sync = [], atomic.sync

    def copy(path):
        if path in (Path("run"), Path("run/checkpoints")):
            moments.append(shutil.copytree("run", f"moment-{len(moments)}"))
        sync(path)

    with monkeypatch.context() as patch:
        patch.setattr(atomic, "sync", copy)
        tiny.fit(run_dir="run", **options)
    assert len(moments) > 10
    for moment in moments:
        if Path(moment, "best").exists():
            transformers.AutoModelForCausalLM.from_pretrained(Path(moment, "best"))
        tiny.fit(run_dir=moment, **options)
        tiny.assert_same_run("run", moment)


def test_a_damaged_checkpoint_falls_back_to_the_one_before(capsys):
    options = {"save_every": 2, "eval_every": 1}
    run = tiny.build(run_dir="run", **options)
    interrupt(run, run.trainer, Events.ITERATION_COMPLETED(once=4))
    os.truncate("run/checkpoints/step-00000004/weights.safetensors", 100)
    tiny.fit(run_dir="run", **options)
    assert (
        "step-00000004 is damaged. Falling back to run/checkpoints/step-00000002" in capsys.readouterr().err
    )
    tiny.assert_same_run("run", tiny.fit(**options).dir)
    assert torch.load("run/checkpoints/step-00000006/state.pt", weights_only=True)["best"]["step"] == 6


def test_neither_missing_nor_unreadable_checkpoints_cost_the_best_model(monkeypatch):
    before = tiny.contents(tiny.fit(run_dir="run").dir)

    def unreadable(path, checksum=checkpoint.atomic.checksum):
        if "checkpoints" not in path.parts:
            return checksum(path)
        raise OSError(errno.EIO, os.strerror(errno.EIO))

    monkeypatch.setattr(checkpoint.atomic, "checksum", unreadable)
    with pytest.raises(ignite_lm.RunError, match="Cannot read"):
        tiny.fit(run_dir="run", max_steps=9)
    Path("run/checkpoints").rename("elsewhere")
    with pytest.raises(InputError, match="checkpoints are gone"):
        tiny.fit(run_dir="run", max_steps=9)
    Path("elsewhere").rename("run/checkpoints")
    assert tiny.contents("run") == before


def test_best_may_be_moved_away_during_a_run():
    run = tiny.build(eval_every=1, run_dir="run")
    tiny.at_step(run, 3, lambda: Path("run/best").rename("mine"))
    assert run.fit()["best_step"] == 6


def test_an_error_saves_the_last_completed_update():
    run = tiny.build(run_dir="run", **NOISY)
    run.add_batch_transform(lambda batch: 1 / (run.trainer.state.iteration - 4) and batch)
    with pytest.raises(ZeroDivisionError):
        run.fit()
    assert tiny.metrics("run")["status"] == "failed" and os.listdir("run/checkpoints") == ["step-00000003"]
    tiny.assert_same_run(tiny.fit(run_dir="run", **NOISY).dir, tiny.fit(**NOISY).dir)


def test_out_of_time_saves_and_exits_zero(monkeypatch):
    from ignite_lm.engine.handlers import stopping

    run, now = tiny.build(max_time="1h", run_dir="run"), stopping.time.monotonic
    tiny.at_step(run, 2, lambda: monkeypatch.setattr(stopping.time, "monotonic", lambda: now() + 3590))
    result = run.fit()
    assert (result["status"], result["step"]) == ("interrupted", 2)
    assert checkpoint.step_of(checkpoint.newest_whole(Path("run/checkpoints"))) == 2


def test_a_run_saves_by_the_clock():
    run = tiny.fit(save_minutes=1e-9, keep_checkpoints="all", eval_every=100)
    assert len(os.listdir(run.dir / "checkpoints")) == 6


def test_a_second_ctrl_c_ends_at_once():
    Path("twice.py").write_text(
        "import signal\n"
        "def attach(run):\n"
        "    run.add_batch_transform(lambda batch: signal.raise_signal(2) or signal.raise_signal(2))\n"
    )
    command = [
        sys.executable,
        "-m",
        "ignite_lm.run",
        *tiny.flags("wikitext", run_dir="run", handler="twice.py"),
    ]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.returncode == 130 and "Ctrl-C again" in done.stderr and not Path("run/checkpoints").exists()


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.slow
def test_a_short_soak():
    script = [
        sys.executable,
        tiny.ROOT / "benchmarks/soak.py",
        "--kills",
        "8",
        "--work",
        "wikitext",
        "seq2seq",
    ]
    done = subprocess.run(script, capture_output=True, text=True, timeout=280)
    assert done.returncode == 0 and done.stdout.count("kills, identical") == 2, done.stdout + done.stderr
    assert all(int(count) >= 6 for count in re.findall(r"(\d+) kills", done.stdout))
