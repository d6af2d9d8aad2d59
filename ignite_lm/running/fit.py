"""What `Run.fit` does: resume, train, score the best model, and record how it ended."""

import contextlib
import math
import signal
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ignite_lm import console
from ignite_lm.data.loaders import TrainingLoader
from ignite_lm.engine.handlers.evaluation import Result
from ignite_lm.engine.handlers.losses import Diverged
from ignite_lm.engine.handlers.order import Handlers
from ignite_lm.engine.handlers.stopping import Interrupted
from ignite_lm.engine.metrics.calibration import threshold_record
from ignite_lm.engine.parallel.ranks import Ranks
from ignite_lm.engine.precision import Precision
from ignite_lm.engine.trainer import Trainer
from ignite_lm.errors import InputError, RunError
from ignite_lm.models.patches import allocator, global_state
from ignite_lm.plugins import blame
from ignite_lm.running import card
from ignite_lm.running.budget import flops
from ignite_lm.running.reporting import report, stored, summary
from ignite_lm.running.resume import origins, trained_rows
from ignite_lm.running.startup.sequence import Setup
from ignite_lm.store import atomic
from ignite_lm.store.folder import FORMAT, RunFolder


def _has_failed(metrics: Mapping[str, Any]) -> bool:
    return metrics.get("earlier_status", metrics["status"]) == "failed"


@dataclass(frozen=True)
class Fitting:
    _setup: Setup
    _trainer: Trainer
    _loader: TrainingLoader
    _handlers: Handlers
    _folder: RunFolder
    _ranks: Ranks
    _precision: Precision

    def __call__(self) -> dict[str, Any]:
        stopping = self._handlers.stopping
        lock = self._folder.locked() if self._ranks.is_main else contextlib.nullcontext()
        with (
            lock,
            self._ranks.watching(self._record_loss),
            stopping.listening(),
            console.quiet_libraries(),
            global_state.preserved(self._ranks.device),
            self._precision.backend_settings(),
        ):
            metrics = self._earlier_result() or self._attempt()
            self._ranks.wait()
        if stopping.signal and metrics["status"] == "interrupted":
            raise KeyboardInterrupt if stopping.signal == signal.SIGINT else SystemExit(128 + stopping.signal)
        return metrics

    def _earlier_result(self) -> dict[str, Any] | None:
        metrics = self._ranks.broadcast(self._folder.result())
        status = metrics.get("status")
        if not (
            status == "early_stopped" or (status == "finished" and metrics["step"] >= self._trainer.total)
        ):
            return None
        console.say(f"The run in {self._folder.path} is over, so there is nothing to do.")
        self._trainer.seek(metrics["step"])
        if metrics["best_step"] is not None:
            if not self._handlers.best.mend(metrics["best_step"], metrics["valid"]):
                raise InputError(
                    f"The best model of {self._folder.path} is lost. Restore it, or take the last one with "
                    f"`export {self._folder.path} OUTPUT`."
                )
            self._handlers.best.load()
        summary.summarize(metrics, self._folder, [], self._setup.caveat)
        return metrics

    def _attempt(self) -> dict[str, Any]:
        handlers, results, status = self._handlers, {}, "failed"
        try:
            self._open()
        except Exception as error:
            cause = self._ranks.first_cause(error)
            handlers.trackers.close(status)
            if self._ranks.is_main:
                self._folder.record_failed_start(cause)
            raise
        try:
            start = self._place()
            if self._setup.workload.objective.roll_out:  # what it will sample is not known
                handlers.speed.flops_of = lambda updates: math.nan
            elif self._trainer.total:  # now, since loading the best model merges its adapters
                handlers.speed.flops_of = flops.counter(self._setup.workload, self._loader.dataset)
            self._train()
            with contextlib.suppress(Interrupted):
                results = self._score_best()
            if not (results or handlers.stopping.signal) and self._place() == start:
                raise RunError(
                    f"--max-time {self._setup.config.max_time} ran out before this start finished "
                    f"an update or an evaluation, so the run is still at step {start[0]}. Give it more time."
                )
            ending = (
                "interrupted" if not results else "early_stopped" if handlers.stopping.early else "finished"
            )
            metrics, status = self._close(ending, results), ending
            return metrics
        except Exception as error:
            blame(error, self._setup.plugins)
            self._fail(error)
            raise
        finally:
            self._loader.close()
            handlers.progress.close()
            handlers.trackers.close(status)

    def _place(self) -> tuple[int, int]:
        """What a start must move on: the last update, and the last evaluation that a checkpoint keeps."""
        step = self._trainer.update.completed
        return step, self._handlers.evaluation.last_step if step else -1

    def _open(self) -> None:
        handlers, folder, ranks = self._handlers, self._folder, self._ranks
        hardware = f"{ranks.device.type}, {self._precision.name}" + f", {ranks.size} ranks" * (ranks.size > 1)
        strategy = self._trainer.update.strategy
        hardware += "" if strategy.is_whole else f", the model sharded over {strategy.writers}"
        console.table(self._setup.describe() | {"Device": hardware, "Folder": str(self._folder.path)})
        if ranks.device.type == "cpu" and self._trainer.total:
            allocator.advise_once()
        if restored := handlers.checkpoints.restore():
            console.say(f"Resuming from {restored}.")
        elif (ended := ranks.broadcast(folder.result())).get("step") and not _has_failed(ended):
            raise InputError(
                f"{folder.path} reached step {ended['step']}, but its checkpoints are gone. "
                f"Restore them, or start a new run from --model {folder.best}."
            )
        elif folder.history.exists():
            console.notice("The earlier attempt saved no checkpoint, so this one starts from the beginning.")
        if self._ranks.is_main:
            self._connect_trackers()
            folder.reopen()
            folder.write_config(self._setup.record)
            origins.save(folder, self._setup.workload)
            trained_rows.save(folder, self._setup.workload.data_source)
        handlers.history.rewind()
        handlers.best.reconcile(self._trainer.update.completed)
        if self._setup.rescores:
            console.notice(
                "An earlier release read or scored this data otherwise. The run goes on by today's rules."
            )
            handlers.best.start_anew()
        if self._ranks.is_main:
            handlers.trackers.open_tensorboard()
        handlers.attach_last()
        if ranks.device.type != "cpu":  # the model and the checkpoint have passed through the host's memory
            allocator.give_back()

    def _connect_trackers(self) -> None:
        """Before the folder changes, since a tracker may refuse."""
        try:
            self._handlers.trackers.connect()
        except InputError:
            if not self._folder.history.exists():
                self._folder.discard(keep_folder=False)
            raise

    def _train(self) -> None:
        if not self._handlers.stopping.ending:
            self._trainer.train(self._loader)
        elif self._setup.config.trains:
            # An Engine at its end would start again from zero. Only an evaluation can be left to do.
            self._handlers.end_step()

    def _score_best(self) -> dict[str, Result]:
        """The best model's results on each split."""
        best, evaluation, stopping = self._handlers.best, self._handlers.evaluation, self._handlers.stopping
        results = {}
        if self._setup.config.trains and (self._trainer.update.completed or not stopping.early):
            if not stopping.ending or evaluation.last_step != self._trainer.update.completed:
                raise Interrupted
            if best.step is None and evaluation.latest == Result({}, []):  # best/ was lost after training
                best.consider(evaluation.last_step, evaluation.score("valid"))
            if best.step is None:
                raise RunError("No evaluation gave a finite score. Lower --lr, or use --precision fp32.")
            self._trainer.update.optimizer.zero_grad()
            allocator.give_back()  # the best model is read beside the one that was trained
            best.load()
            results["valid"] = best.result
        return results | {
            split: evaluation.score(split) for split in evaluation.loaders if split not in results
        }

    def _result(self, status: str, results: Mapping[str, Result]) -> dict[str, Any]:
        handlers = self._handlers
        return {
            "format": FORMAT,
            "workload": self._setup.workload.name,
            "status": status,
            "step": self._trainer.update.completed,
            "best_step": handlers.best.step,
            "better": "lower" if handlers.best.lower_is_better else "higher",
            "valid": handlers.best.result.scores,
            "test": {},
            **{split: result.scores for split, result in results.items()},
            **threshold_record(results.get("valid", handlers.best.result).thresholds),
            "baseline": handlers.evaluation.baseline,
            "scoring": self._setup.workload.scoring() | {"precision": self._precision.name},
            "speed": handlers.speed.summary(self._trainer.update.completed),
        }

    def _close(self, status: str, results: Mapping[str, Result]) -> dict[str, Any]:
        metrics = self._ranks.broadcast(atomic.strict(self._result(status, results)))
        if status != "interrupted":
            self._handlers.history.close()
        if self._ranks.is_main:
            for split, result in results.items():
                self._folder.write_predictions(split, result.predictions)
            if status != "interrupted":
                if (step := metrics["best_step"]) is not None and metrics["test"]:
                    card.write(
                        self._setup.workload,
                        self._folder.best,
                        self._setup.record["data"]["name"],
                        step,
                        metrics,
                    )
                self._handlers.best.keep_only(set())
                if not self._setup.config.keep_checkpoints:  # the last one lets the run grow
                    self._handlers.checkpoints.keep_newest(1)
                atomic.write_text(self._folder.report, report.page([stored.read(self._folder, metrics)]))
            # Last, since this is what says that the run is over.
            atomic.write_json(self._folder.metrics, metrics)
        shown = results.get("test") or results.get("valid") or Result({}, [])
        summary.summarize(metrics, self._folder, shown.predictions, self._setup.caveat)
        return metrics

    def _fail(self, error: Exception) -> None:
        self._record_failure(self._ranks.first_cause(error))
        # What went wrong may well stop the recording and this too, and must not be hidden by them.
        with contextlib.suppress(Exception):
            if not isinstance(error, Diverged):
                self._handlers.checkpoints.rescue()

    def _record_loss(self, cause: str) -> None:
        """Of a rank. Until this start has reopened the folder, what an earlier one wrote there stays."""
        if not self._folder.metrics.exists():
            self._record_failure(cause)
        elif self._ranks.is_main:
            self._folder.record_failed_start(cause)

    def _record_failure(self, cause: str) -> None:
        with contextlib.suppress(Exception):
            if self._ranks.is_main:
                atomic.write_json(self._folder.metrics, self._result("failed", {}) | {"error": cause})
