"""--metric: a function of the user's own scores what is generated."""

import json
import statistics
from pathlib import Path

import pytest
from ignite.engine import Events

import ignite_lm
import tiny
from chats import messages, on
from ignite_lm import InputError
from ignite_lm.running.reporting import report
from ignite_lm.running.reporting.stored import read
from ignite_lm.store.folder import RunFolder

SCORES = """
import json
from pathlib import Path

def short(completions, **rest):
    return [-len(text) for text in completions]

def some(completions, references):
    return [len(own[0]) if at % 2 else None for at, own in enumerate(references)]

def noting(trainer_state, log_extra, log_metric, **given):
    Path("given.json").write_text(json.dumps(given))
    return [0] * len(given["prompts"])

def raises(completions, prompts):
    return [1 / (prompt != PROMPT) for prompt in prompts]

def too_few(completions): return [1.0]
def mean(completions): return 0.5
def nan(completions): return [float("nan") for _ in completions]
def texts(completions): return completions
def needs(completions, answer): return []
def chrf(completions): return []
"""


@pytest.fixture(autouse=True)
def scores(own_folder):
    prompt = tiny.lines(tiny.DATA["pairs"] / "valid.jsonl")[1]["source"]
    Path("scores.py").write_text(f"PROMPT = {prompt!r}\n{SCORES}")


@pytest.mark.parametrize("name", ["summarize", "seq2seq", "dialogue"])
def test_it_picks_the_best_model_and_is_logged_by_its_name(name, cli):
    run = tiny.fit(name, metric=["scores.py:short", "scores.py:some"], eval_every=2, lr=0.03)
    found, rows = tiny.metrics(run.dir), tiny.lines(run.dir / "predictions/test.jsonl")
    assert run.config.best_metric == "short" and found["valid"]["short"] == max(
        tiny.curve(run.dir, "valid/short")
    )
    assert found["test"]["short"] == statistics.fmean(-len(row["prediction"]) for row in rows)
    assert found["test"]["some"] == statistics.fmean(len(row["references"][0]) for row in rows[1::2])
    assert [row["short"] for row in rows] == [-len(row["prediction"]) for row in rows]
    again = json.loads(cli("evaluate", run.dir, "--json", "--metric", "scores.py:short")[1])["test"]
    assert again["short"] == found["test"]["short"] and "some" not in again


def test_it_picks_the_best_model_with_few_rows_too_and_scores_a_run_that_had_none(cli):
    plain = tiny.fit("dialogue")
    assert "short" in cli("evaluate", plain.dir, "--metric", "scores.py:short")[1]
    assert (
        tiny.build("dialogue", model=plain.dir / "best", metric="scores.py:short").config.best_metric
        == "short"
    )


def test_it_gets_what_trl_gives_a_reward():
    tiny.fit("dialogue", **on({"prompt": "red", "completion": "fox", "level": 3}), metric="scores.py:noting")
    given = json.loads(Path("given.json").read_text())
    assert (given["prompts"], given["level"], given["references"]) == (["red"], [3], [["fox"]])
    assert type(given["completions"][0]) is str and type(given["completion_ids"][0]) is list
    chat = messages("red", "fox", "old", "man")
    tiny.fit("dialogue", **on({"messages": chat}), metric="scores.py:noting")
    given = json.loads(Path("given.json").read_text())
    assert given["prompts"] == [chat[:3]] and given["completions"][0][0]["role"] == "assistant"


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("raises", r"raised ZeroDivisionError in line \d+: .* The input was '\w"),
        ("too_few", "1 value"),
        ("mean", "a float"),
        ("nan", "returned nan"),
        ("texts", "returned '.*finite number"),
        ("needs", "'answer'. It can take source, target"),
        ("chrf", "already"),
        ("lacking", "names no function"),
    ],
)
def test_a_faulty_function_is_named_before_training(name, said):
    with pytest.raises(InputError, match=f"--metric scores.py:{name}.*{said}"):
        tiny.build("seq2seq", metric=f"scores.py:{name}", run_dir="run")
    assert not Path("run").exists()


def test_a_runs_files_never_have_it_called(cli):
    whole = tiny.fit("summarize", metric="scores.py:short", eval_every=2)
    run = tiny.build("summarize", metric="scores.py:short", eval_every=2, run_dir="run")
    tiny.interrupt(run, run.trainer, Events.ITERATION_COMPLETED(once=3))
    Path("scores.py").rename("moved.py")
    Path("scores.py").write_text("raise SystemExit('it was run')")
    status, _, errors = cli("summarize", "--run-dir", "run")
    assert status == 2 and "--metric scores.py:short. Name it again" in errors
    assert cli("evaluate", "run")[0] == 0 and ignite_lm.load("run").generate("red")
    assert cli("summarize", "--run-dir", "run", "--metric", "moved.py:short")[0] == 0
    tiny.assert_same_run("run", whole.dir)


def test_it_ranks_a_sweep(cli):
    pytest.importorskip("optuna")
    flags = tiny.flags("summarize", lr=None, metric="scores.py:short", run_dir="sweep")
    status, _, errors = cli("sweep", *flags, "--vary", "lr=0.001,0.1", "--trials", 2)
    assert status == 0, errors
    found = json.loads(Path("sweep/sweep.json").read_text())
    assert (found["metric"], found["better"]) == ("short", "higher") and "short" in found["best"]["test"]


def test_other_workloads_say_what_to_use(cli):
    assert "add_metric" in cli("classify", "--metric", "scores.py:short")[2]


def test_a_report_compares_runs_by_a_score_that_both_have(cli):
    runs = [tiny.fit("summarize", best_metric="nll", metric=own).dir for own in ("scores.py:short", None)]
    stored = [read(RunFolder(run)) for run in runs]
    assert [found["name"] for found in report._comparisons(stored)] == ["rouge1"]
