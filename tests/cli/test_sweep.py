import json
import math
import shlex
import statistics
from pathlib import Path

import pytest
from ignite.engine import Events

import ignite_lm
import tiny
from ignite_lm.config.schema import WikitextConfig
from ignite_lm.store import atomic
from ignite_lm.tools.diagnostics.trials import Enough
from ignite_lm.tools.sweeping import space, trials
from ignite_lm.tools.sweeping.search import Search
from launching import torchrun

pytest.importorskip("optuna")
BASE = {"lr": None, "batch_size": None, "max_steps": 8, "eval_limit": 4, "dropout": 0.1}
VARY = ["--vary", "lr=1e-3..1", "--vary", "batch-size=4,8", "--trials", 7, "--seeds", 2]


def record(folder):
    return json.loads(Path(folder, "sweep.json").read_text().replace(f'"{folder}/', '"'))


def test_a_sweep_that_is_killed_five_times_ends_as_an_unbroken_one(cli, monkeypatch):
    status, output, errors = cli("sweep", *tiny.flags("wikitext", **BASE), *VARY, "--run-dir", "whole")
    found = record("whole")
    assert status == 0 and {trial["status"] for trial in found["trials"]} == {"finished", "pruned"}, errors
    assert all(trial["updates"] < 8 for trial in found["trials"] if trial["status"] == "pruned")
    finished = sorted(
        (t for t in found["trials"] if t["status"] == "finished"), key=lambda trial: trial["score"]
    )
    means = {
        trial["run"]: statistics.fmean(
            tiny.metrics(f"whole/{trial['run']}{end}")["valid"][found["metric"]] for end in ("", "-seed-1")
        )
        for trial in finished[:3]
    }
    assert found["best"]["run"] == min(means, key=means.get) and len(found["repeats"]) == 3
    assert sorted(path.parent.name for path in Path("whole").glob("trial-*/best")) == sorted(means)
    assert not any(tiny.metrics(path)["test"] for path in Path("whole").glob("trial-*"))
    assert not list(Path("whole").glob("*/checkpoints")) and ignite_lm.load("whole/best").generate("red")

    # The command that it prints repeats the winner.
    assert cli(*shlex.split(output.rpartition("Command")[2])[1:], "--run-dir", "again")[0] == 0
    assert (
        Path("again/best/model.safetensors").read_bytes() == Path("whole/best/model.safetensors").read_bytes()
    )
    assert found["best"]["test"] == pytest.approx(tiny.metrics("again")["test"])

    build, write, left = trials.build_run, atomic.write_json, {}

    def tick(kind):
        left[kind] = left.get(kind, 0) - 1
        if left[kind] == 0:
            raise Enough

    def built(*given, **more):
        (run := build(*given, **more)).trainer.add_event_handler(
            Events.ITERATION_COMPLETED, lambda: tick("update")
        )
        return run

    monkeypatch.setattr(trials, "build_run", built)
    monkeypatch.setattr(atomic, "write_json", lambda path, value: tick(path.name) or write(path, value))
    for kill in ({"update": 5}, {"sweep.json": 3}, {"update": 15}, {"metrics.json": 2}, {"update": 23}):
        left = kill
        with pytest.raises(Enough):
            cli("sweep", *tiny.flags("wikitext", **BASE), *VARY, "--run-dir", "cut")
    left = {}
    assert cli("sweep", *tiny.flags("wikitext", **BASE), *VARY, "--run-dir", "cut")[0] == 0
    assert record("cut") == found
    assert (
        Path("cut/best/model.safetensors").read_bytes() == Path("whole/best/model.safetensors").read_bytes()
    )
    assert (
        "holds a sweep with other seeds"
        in cli("sweep", *tiny.flags("wikitext", **BASE), *VARY, "--seeds", 1, "--run-dir", "cut")[2]
    )


def test_lists_are_tried_in_full_and_a_trial_that_diverges_is_recorded_on_any_ranks(cli):
    Path("poison.py").write_text(
        "def attach(run):\n"
        "    bad = float('nan') if run.config.lr > 0.5 else 0\n"
        "    run.add_loss('poison', lambda inputs, output: output['nll'] * bad)\n"
    )
    words = [
        "sweep",
        *tiny.flags("wikitext", lr=None, max_steps=4, eval_limit=4, handler="poison.py"),
        "--vary",
        "lr=0.001,1,0.01",
    ]
    assert cli(*words, "--run-dir", "one")[0] == 0
    status, output = torchrun(2, "-m", "ignite_lm.run", *words, "--run-dir", "two")
    assert status == 0, output
    for found in map(record, ("one", "two")):
        statuses = {trial["settings"]["lr"]: trial["status"] for trial in found["trials"]}
        assert statuses == {0.001: "finished", 1: "failed", 0.01: "finished"} and found["best"][
            "settings"
        ] == {"lr": 0.01}
    assert record("two")["best"]["test"] == pytest.approx(record("one")["best"]["test"], rel=1e-3)


@pytest.mark.parametrize(
    ("vary", "said"),
    [
        ("learning-rate=1,2", "Here that is --lr"),
        ("lr", "has no values"),
        ("lr=1e-3..1e-5", "lower end"),
        ("lr=0.1,fast", "--lr must be a number"),
        ("lr=1e-4...1e-2", "--lr must be a number"),
        ("eval-limit=2,4", "differ in their validation rows"),
        ("add-token=none,zebra", "differ in their tokenizer"),
        ("lr=1,1", "each value once"),
        ("max-steps=1,2", "given a second time"),
        ("seed=1,2", "Use --seeds"),
        ("schedule=cosine,step", "--schedule step is unknown"),
        ("lora-alpha=1..4", "Add --lora-rank. (The settings tried were lora-alpha=1.0"),
        ("mlm-probability=0.1,0.2", "changes what nll measures"),
        ("teacher=none-a,none-b", "were teacher=none-a"),
    ],
)
def test_a_bad_option_is_refused_before_the_first_trial(vary, said, cli, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    status, _, errors = cli(
        "sweep", *tiny.flags("wikitext", lr=None, best_metric="nll"), "--vary", vary, "--run-dir", "sweep"
    )
    assert status == 2 and said in errors and not Path("sweep").exists()


def test_a_range_is_searched_towards_its_best():
    later = []
    for seed in range(4):
        search, ended = Search(space.parse(["lr=1e-6..1"], WikitextConfig, {}), 24, seed), []
        while settings := search.next_settings(ended, "higher"):
            score = -abs(math.log10(settings["lr"]) + 4)
            ended.append({"settings": settings, "score": score, "status": "finished", "curve": [score]})
        later += [-trial["score"] for trial in ended[8:]]
    assert len(later) == 64 and statistics.fmean(later) < 1.2  # drawn evenly on the log scale, it is 1.67


def test_a_sweep_starts_from_a_file_passes_over_what_cannot_start_and_can_be_extended(cli):
    Path("base.toml").write_text("num_heads = 16\n")
    words = [
        "sweep",
        *tiny.flags("wikitext", num_heads=None, max_steps=2, eval_limit=2),
        "--config",
        "base.toml",
    ]
    for count in (1, 3):
        cli(*words, "--vary", "num-heads=2..4", "--trials", count, "--run-dir", "sweep")
    statuses = {trial["settings"]["num_heads"]: trial["status"] for trial in record("sweep")["trials"]}
    assert statuses == {2: "finished", 3: "failed", 4: "finished"} and record("sweep")["best"]["test"]
