import contextlib
import sys
from pathlib import Path
from unittest.mock import MagicMock

import pytest
from ignite import handlers as stock
from tensorboardX.proto.event_pb2 import Event

import tiny
from ignite_lm import InputError
from tiny import interrupted


def test_tensorboard_has_each_step_once_after_a_resume():
    interrupted(3, run_dir="run")
    tiny.fit(run_dir="run")
    [file] = Path("run/tensorboard").iterdir()
    data, points = file.read_bytes(), []
    while data:
        size = int.from_bytes(data[:8], "little")
        event, data = Event.FromString(data[12 : 12 + size]), data[16 + size :]
        points += [
            (event.step, value.simple_value) for value in event.summary.value if value.tag == "train/loss"
        ]
    assert points == list(enumerate(map(pytest.approx, tiny.curve("run", "train/loss")), 1))


def test_mlflow_gets_one_run_across_a_resume(monkeypatch, tmp_path):
    mlflow = pytest.importorskip("mlflow")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/mlflow.db")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    interrupted(3, run_dir="run", tracker="mlflow")
    tiny.fit(run_dir="run", tracker="mlflow")
    [tracked] = mlflow.MlflowClient().search_runs(["0"])
    points = mlflow.MlflowClient().get_metric_history(tracked.info.run_id, "train/loss")
    assert [point.value for point in points] == tiny.curve("run", "train/loss")


def test_wandb_offline_and_no_credential_in_the_runs_files(monkeypatch):
    pytest.importorskip("wandb")
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setenv("WANDB_API_KEY", "5ec7e7" * 6 + "abcd")
    run = tiny.fit(tracker="wandb")
    assert b"valid/nll" in next(Path("wandb").glob("offline-run-*/*.wandb")).read_bytes()
    assert not any(b"5ec7e7" * 6 in content for content in tiny.contents(run.dir).values())


def test_a_tracker_that_refuses_leaves_the_run_as_it_was(monkeypatch):
    monkeypatch.setattr("ignite_lm.engine.handlers.trackers.check_installed", lambda config: None)
    monkeypatch.setattr(stock, "WandBLogger", lambda **options: 1 / 0)
    before = tiny.contents(tiny.fit(run_dir="run").dir)
    for folder in ("run", "new"):
        with pytest.raises(InputError, match="wandb did not start"):
            tiny.fit(run_dir=folder, max_steps=9, tracker="wandb")
    assert tiny.contents("run") == before and not Path("new").exists()


def test_a_tracker_that_is_not_installed(monkeypatch):
    monkeypatch.setitem(sys.modules, "neptune", None)
    with pytest.raises(InputError, match="pip install neptune"):
        tiny.build(tracker="neptune")


@pytest.mark.parametrize("fails", [False, True])
def test_a_failed_run_is_shown_as_failed(fails, monkeypatch):
    monkeypatch.setattr("ignite_lm.engine.handlers.trackers.check_installed", lambda config: None)
    monkeypatch.setattr(stock, "WandBLogger", wandb := MagicMock())
    monkeypatch.setattr(stock, "MLflowLogger", MagicMock())
    monkeypatch.setitem(sys.modules, "mlflow", mlflow := MagicMock())
    mlflow.start_run().info.run_id = "1"
    run = tiny.build(tracker=["wandb", "mlflow"])
    tiny.at_step(run, 2, lambda: 1 / (not fails))
    with contextlib.suppress(ZeroDivisionError):
        run.fit()
    wandb().finish.assert_called_once_with(exit_code=int(fails))
    mlflow.end_run.assert_called_once_with("FAILED" if fails else "FINISHED")
