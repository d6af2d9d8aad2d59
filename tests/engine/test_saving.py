"""Checkpoints that are written while training goes on."""

import threading
from pathlib import Path

import pytest
import torch
from ignite.engine import Events
from safetensors.torch import load_file

import tiny
from ignite_lm import RunEvents
from ignite_lm.engine.handlers import saving
from ignite_lm.store import checkpoint

OPTIONS = {"save_every": 2, "eval_every": 100, "keep_checkpoints": "all", "dropout": 0.1}


@pytest.fixture(autouse=True)
def overlapping(monkeypatch):
    monkeypatch.setattr(saving, "LEAST_OVERLAPPED", 0)
    monkeypatch.setattr(saving, "free_memory_bytes", lambda: 1e9)


def saved(run):
    return [checkpoint.step_of(path) for path in checkpoint.listed(run.dir / "checkpoints")]


def test_training_goes_on_and_the_checkpoint_is_of_its_own_step(monkeypatch):
    plain = tiny.build(**OPTIONS)
    plain.trainer.add_event_handler(RunEvents.CHECKPOINT_SAVED, lambda: None)
    plain.fit()
    go, write, seen = threading.Event(), checkpoint.write_files, []
    monkeypatch.setattr(checkpoint, "write_files", lambda *arguments: go.wait(20) and write(*arguments))
    run = tiny.build(**OPTIONS)
    tiny.at_step(run, 4, lambda: (seen.append(saved(run)), go.set()))
    run.fit()
    assert seen == [[]] and saved(run) == [2, 4, 6]
    for step in (2, 4):
        one, other = (checkpoint.path_of(each.dir / "checkpoints", step) for each in (run, plain))
        torch.testing.assert_close(
            *(load_file(p / "weights.safetensors") for p in (one, other)), rtol=0, atol=0
        )
        states = [checkpoint.load_state(path)["optimizer"] for path in (one, other)]
        torch.testing.assert_close(*states, rtol=0, atol=0)


def test_a_handler_of_the_event_finds_the_run_at_the_checkpoints_step():
    run, seen = tiny.build(**OPTIONS), []
    run.trainer.add_event_handler(
        RunEvents.CHECKPOINT_SAVED, lambda e: seen.append((e.state.iteration, saved(run)[-1]))
    )
    run.fit()
    assert seen == [(2, 2), (4, 4), (6, 6)]


def test_without_memory_for_a_copy_the_run_waits(monkeypatch):
    monkeypatch.setattr(saving, "free_memory_bytes", lambda: 1000)
    run, seen = tiny.build(**OPTIONS), []
    run.trainer.add_event_handler(Events.ITERATION_STARTED(once=3), lambda: seen.append(saved(run)))
    run.fit()
    assert seen == [[2]]


def test_a_write_that_fails_ends_the_run_and_leaves_nothing(monkeypatch):
    def full(*_):
        raise OSError("No space left")

    monkeypatch.setattr(checkpoint, "write_files", full)
    with pytest.raises(OSError, match="No space left"):
        tiny.fit(run_dir="run", **OPTIONS)
    assert not list(Path("run/checkpoints").iterdir()) and tiny.metrics("run")["status"] == "failed"
