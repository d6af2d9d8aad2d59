"""A run destroys nothing that it cannot replace, needs only its data, and names damage."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from ignite.engine import Events

import tiny
from chats import base_model
from ignite_lm import InputError, RunError
from ignite_lm.models.patches import allocator


class Killed(BaseException):
    pass


def killed(step, **options):
    def kill():
        raise Killed

    run = tiny.build(**options)
    tiny.at_step(run, step, kill)
    with pytest.raises(Killed):
        run.fit()


def cut(path):
    Path(path).write_bytes(Path(path).read_bytes()[: Path(path).stat().st_size // 2])


def test_a_restart_keeps_the_model_that_it_cannot_yet_replace():
    options = {"eval_every": 2, "save_every": 100, "max_steps": 8}
    killed(5, run_dir="run", **options)
    model = Path("run/best/model.safetensors").read_bytes()
    killed(1, run_dir="run", **options)
    assert Path("run/best/model.safetensors").read_bytes() == model
    killed(3, run_dir="run", **options)
    assert Path("run/best-of-step-4/model.safetensors").read_bytes() == model
    tiny.fit(run_dir="run", **options)
    tiny.assert_same_run("run", tiny.fit(**options).dir)
    assert not list(Path("run").glob("best-*"))


def test_a_start_that_gets_nowhere_fails_and_so_does_one_that_is_refused(cli):
    tiny.interrupted(3, run_dir="run")
    with pytest.raises(RunError, match="still at step 3. Give it more time"):
        tiny.fit(run_dir="run", max_time="1")
    assert tiny.metrics("run")["status"] == "failed"
    tiny.interrupted(4, run_dir="run")
    assert cli(*tiny.flags("wikitext", run_dir="run", data="missing"))[0] == 2
    assert (tiny.metrics("run")["status"], tiny.metrics("run")["step"]) == ("failed", 4)
    tiny.assert_same_run(tiny.fit(run_dir="run").dir, tiny.fit().dir)
    assert cli(*tiny.flags("wikitext", run_dir="run", data="missing"))[0] == 2
    assert tiny.metrics("run")["status"] == "finished"


@pytest.mark.parametrize("name", ["dialogue", "seq2seq", "electra"])
@pytest.mark.parametrize("now", ["base/", "moved", None])
def test_the_starting_model_may_be_spelt_otherwise_move_or_go(name, now, cli):
    options = {"name": name, "model": base_model(name), "max_length": 32, "dropout": 0.1}
    whole = tiny.fit(**options).dir
    tiny.interrupted(2, run_dir="run", **options)
    if now != "base/":
        shutil.move("base", "moved")
    assert cli("export", "run", "exported")[0] == 0
    tiny.assert_same_run(tiny.fit(run_dir="run", **options | {"model": now or "base"}).dir, whole)


def test_another_model_is_still_refused():
    tiny.interrupted(2, name="dialogue", run_dir="run", model=base_model())
    with pytest.raises(InputError, match="--model: the run has 'base'"):
        tiny.build("dialogue", run_dir="run", model=tiny.fit("dialogue").dir / "best")


@pytest.mark.parametrize(
    "file",
    ["best/model.safetensors", "best/config.json", "config.json", "metrics.json", "tokenizer/tokenizer.json"],
)
@pytest.mark.parametrize("over", [False, True])
def test_a_cut_file_is_named_and_made_again(file, over, capsys):
    whole = tiny.fit(eval_every=3).dir
    tiny.fit(run_dir="run", eval_every=3) if over else tiny.interrupted(4, run_dir="run", eval_every=3)
    cut(f"run/{file}")
    tiny.assert_same_run(tiny.fit(run_dir="run", eval_every=3).dir, whole)
    assert f"run/{file} is damaged" in capsys.readouterr().err


def test_a_best_model_that_no_checkpoint_has_is_called_lost(cli):
    run = tiny.build(run_dir="run", eval_every=1, best_metric="score")
    tiny.scripted_scores(run, dict(enumerate([9, 1, 2, 3, 4, 5, 6])))
    run.fit()
    cut("run/best/model.safetensors")
    status, _, said = cli("generate", "run", "red")
    assert status == 2 and "run/best/model.safetensors is damaged" in said
    run = tiny.build(run_dir="run", eval_every=1, best_metric="score")
    tiny.scripted_scores(run, {})
    with pytest.raises(InputError, match="is lost.*export"):
        run.fit()


def test_a_blank_line_in_the_history_loses_nothing_more(capsys):
    tiny.interrupted(5, run_dir="run")
    lines = Path("run/history.jsonl").read_text().splitlines(keepends=True)
    Path("run/history.jsonl").write_text("".join([lines[0], "\n", *lines[1:]]))
    tiny.assert_same_run(tiny.fit(run_dir="run").dir, tiny.fit().dir)
    assert "line 2 is blank or damaged" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["wikitext", "dialogue"])
def test_zeroed_tokens_in_the_cache_are_made_again(name):
    expected = tiny.numbers(tiny.fit(name, cache_dir="cache").dir)
    for path in Path("cache").rglob("tokens.bin"):
        content = path.read_bytes()
        path.write_bytes(content[: len(content) // 2].ljust(len(content), b"\0"))
    assert tiny.numbers(tiny.fit(name, cache_dir="cache").dir) == expected


def test_a_hang_up_saves_unless_it_is_ignored():
    before = signal.signal(signal.SIGHUP, signal.SIG_DFL)  # the tests may themselves run under nohup
    try:
        run = tiny.build()
        tiny.interrupt(run, run.trainer, Events.ITERATION_COMPLETED(once=2), signal.SIGHUP)
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        run = tiny.build()
        tiny.at_step(run, 2, lambda: signal.raise_signal(signal.SIGHUP))
        assert run.fit()["status"] == "finished"
    finally:
        signal.signal(signal.SIGHUP, before)


def test_training_goes_on_when_its_output_is_closed_and_a_wrapper_runs_once():
    Path("wrapper.py").write_text("open('starts', 'a').write('x')\nfrom ignite_lm.run import main\nmain()")
    environment = {name: value for name, value in os.environ.items() if name != "GLIBC_TUNABLES"}
    command = [sys.executable, "wrapper.py", *tiny.flags("wikitext", run_dir="run")]
    process = subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    process.stdout.close()
    assert process.wait() == 0 and tiny.metrics("run")["status"] == "finished"
    assert Path("starts").read_text() == "x"


@pytest.mark.parametrize(
    ("start", "restarts"),
    [("-m ignite_lm.run", True), ("-u -X utf8 -m ignite_lm.run", True), ("/venv/bin/ignite-lm", True)]
    + [
        (start, False)
        for start in (
            "-m pdb -m ignite_lm.run",
            "-m pdb /venv/bin/ignite-lm",
            "-",
            "-i -m ignite_lm.run",
            "wrapper.py",
            "-c main()",
        )
    ],
)
def test_the_allocator_restarts_only_a_process_that_is_ours_alone(start, restarts, monkeypatch):
    calls = []
    monkeypatch.setattr(allocator, "_could_gain", lambda: True)
    monkeypatch.setattr(sys, "gettrace", lambda: None)
    monkeypatch.setattr(sys, "orig_argv", ["python", *start.split(), "wikitext", "--mlm"])
    monkeypatch.setattr(sys, "argv", ["program", "wikitext", "--mlm"])
    monkeypatch.setattr(os, "execve", lambda *arguments: calls.append(arguments))
    allocator.restart_tuned()
    assert bool(calls) == restarts


def test_a_python_user_is_told_once_how_to_get_the_allocators_speed(monkeypatch, capsys):
    monkeypatch.setattr(allocator, "_could_gain", lambda: True)
    monkeypatch.setattr(allocator, "_told", False)
    tiny.fit(), tiny.fit()
    assert capsys.readouterr().err.count(f"GLIBC_TUNABLES={allocator.TUNABLES}") == 1


@pytest.mark.parametrize(
    ("name", "extra", "said"),
    [
        ("wikitext", ["--valid", ""], "--valid is empty"),
        ("wikitext", ["--valid", "one", "--valid", "other"], "--valid is given 2 times"),
        ("wikitext", ["--dataset-path", "other"], "--data is given twice"),
        ("wikitext", ["--embed-dim", "10000000"], "does not fit this machine's memory"),
        ("wikitext", ["--vocab-size", "1" + "0" * 30], "--vocab-size is too large"),
        ("seq2seq", ["--beam-size", "99999999"], "--beam-size must be at most"),
        ("dialogue", ["--lora-rank", "99999999"], "--lora-rank must be at most"),
        ("wikitext", ["--run-dir", "caf\udce9"], "is not UTF-8"),
    ],
)
def test_an_option_that_cannot_be_meant_gets_one_message(name, extra, said, cli):
    status, _, errors = cli(*tiny.flags(name), *extra)
    assert status == 2 and said in errors and "Traceback" not in errors


@pytest.mark.parametrize("name", tiny.WORKLOADS)
def test_the_shortest_length_works_or_is_refused(name, cli):
    status, _, errors = cli(*tiny.flags(name, max_length=2))
    assert status == (0 if name in ("wikitext", "seq2seq") else 2) and "Traceback" not in errors


def test_report_and_generate_refuse_what_cannot_be_meant(cli):
    folder = tiny.fit().dir
    assert (
        cli("report", folder, "--output", ".")[0]
        == cli("generate", folder, "red", "--temperature", "nan")[0]
        == 2
    )


def test_mending_best_keeps_weights_that_a_handler_averaged():
    options = {"run_dir": "run", "handler": f"{tiny.ROOT}/handlers/weight_average.py"}
    weights = (tiny.fit(**options).dir / "best/model.safetensors").read_bytes()
    cut("run/best/config.json")
    assert (tiny.fit(**options).dir / "best/model.safetensors").read_bytes() == weights
