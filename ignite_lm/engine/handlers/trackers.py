"""The history's rows, sent on to TensorBoard and to experiment trackers through ignite's loggers."""

import contextlib
import importlib.util
import math
import os
import textwrap
import uuid
from collections.abc import Callable
from typing import Any

from ignite import handlers

from ignite_lm import console
from ignite_lm.config.option import values_of
from ignite_lm.config.schema import Config
from ignite_lm.errors import InputError, first_line
from ignite_lm.store.folder import RunFolder

Row = dict[str, Any]
_OURS = ".ignite_lm"


def _numbers(row: Row) -> dict[str, float]:
    return {n: v for n, v in row.items() if n != "step" and isinstance(v, int | float) and math.isfinite(v)}


def check_installed(config: Config) -> None:
    if "neptune" in config.tracker:
        console.notice(
            "Neptune's hosted service is reported closed since March 2026, so it may need your own server."
        )
    for name in config.tracker:
        if importlib.util.find_spec(name) is None:
            raise InputError(f"--tracker {name} needs its client. Run `pip install {name}`.")


class Trackers:
    """Credentials are left to each client, which reads them from the environment."""

    def __init__(self, folder: RunFolder, config: Config) -> None:
        self._folder, self._config = folder, config
        self._senders: dict[str, Callable[[Row], Any]] = {}
        self._ids: dict[str, str] = {}  # so that a resume goes on in the same tracked run
        self._closers = contextlib.ExitStack()
        self._status = "failed"

    def connect(self) -> None:
        settings = {name: str(value) for name, value in values_of(self._config).items()}
        for name in self._config.tracker:
            try:
                self._senders[name] = getattr(self, f"_{name}")(settings)
            except Exception as error:  # each client has errors of its own
                raise InputError(
                    f"--tracker {name} did not start: {first_line(error)}. Check its set-up."
                ) from None

    def open_tensorboard(self) -> None:
        # Generated anew from the history, so that a resume leaves no step twice and none out.
        folder = self._folder.path / "tensorboard"
        for old in folder.glob(f"*{_OURS}"):
            old.unlink()
        logger = handlers.TensorboardLogger(str(folder), filename_suffix=_OURS)
        self._closers.enter_context(logger)
        writer = logger.writer

        def send(row: Row) -> None:
            for name, value in _numbers(row).items():
                writer.add_scalar(name, value, row["step"])
            for name, value in row.items():
                if isinstance(value, str):  # indented, or TensorBoard would read it as Markdown
                    writer.add_text(name, textwrap.indent(console.printable(value), "    "), row["step"])

        for row in self._folder.rows():
            send(row)
        self._senders["tensorboard"] = send

    def _wandb(self, settings: dict[str, str]) -> Callable[[Row], Any]:
        logger = handlers.WandBLogger(
            project=os.environ.get("WANDB_PROJECT", "ignite_lm"),
            name=self._folder.path.name,
            id=self._ids.setdefault("wandb", uuid.uuid4().hex[:12]),
            resume="allow",
            config=settings,
        )
        self._closers.callback(lambda: logger.finish(exit_code=int(self._status == "failed")))
        return lambda row: logger.log(_numbers(row), step=row["step"])

    def _mlflow(self, settings: dict[str, str]) -> Callable[[Row], Any]:
        import mlflow

        resumed = self._ids.get("mlflow")
        self._ids["mlflow"] = mlflow.start_run(resumed, run_name=self._folder.path.name).info.run_id
        logger = handlers.MLflowLogger()
        endings = {"failed": "FAILED", "interrupted": "KILLED"}
        self._closers.callback(lambda: mlflow.end_run(endings.get(self._status, "FINISHED")))
        if not resumed:  # its parameters cannot change
            logger.log_params(settings)
        return lambda row: logger.log_metrics(_numbers(row), step=row["step"])

    def _neptune(self, settings: dict[str, str]) -> Callable[[Row], Any]:
        run_id = self._ids.setdefault("neptune", uuid.uuid4().hex)
        logger = handlers.NeptuneLogger(name=self._folder.path.name, custom_run_id=run_id)
        self._closers.enter_context(logger)
        self._closers.callback(lambda: logger.__setitem__("sys/failed", self._status == "failed"))
        logger["settings"] = settings
        return lambda row: [logger[n].append(v, step=row["step"]) for n, v in _numbers(row).items()]

    def __call__(self, trainer: Any) -> None:
        for name, send in list(self._senders.items()):
            try:
                send(trainer.state.row)
            except Exception as error:  # a tracker's outage is no reason to lose a run
                console.notice(
                    f"{name} failed ({first_line(error)}) and gets no more. history.jsonl has it all."
                )
                del self._senders[name]

    def close(self, status: str) -> None:
        self._status = status
        self._senders.clear()
        self._closers.close()

    def state_dict(self) -> dict[str, str]:
        return dict(self._ids)

    def load_state_dict(self, state: dict[str, str]) -> None:
        self._ids = dict(state)
