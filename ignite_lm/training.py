"""A Run: the Engines of one training run, and what handlers can do with it."""

import contextlib
import signal
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from ignite.metrics import Metric
from torch import Tensor

from ignite_lm import card, console, identity, plan, report
from ignite_lm.data.batches import Batch
from ignite_lm.data.loaders import EvaluationLoader, TrainingLoader
from ignite_lm.engines.evaluator import Evaluator
from ignite_lm.engines.optimizers import build_optimizer
from ignite_lm.engines.precision import Precision, choose_precision
from ignite_lm.engines.ranks import Ranks
from ignite_lm.engines.trainer import Trainer
from ignite_lm.engines.update import ExtraLoss, Update
from ignite_lm.errors import RunError, first_line
from ignite_lm.handlers.best import DIRECTIONS, BestModel, check_metric
from ignite_lm.handlers.checkpoints import Stateful
from ignite_lm.handlers.evaluation import Result
from ignite_lm.handlers.losses import Diverged
from ignite_lm.handlers.order import Handlers
from ignite_lm.handlers.stopping import Interrupted
from ignite_lm.metrics.sums import count
from ignite_lm.models import adapting
from ignite_lm.models.generation import Decoding
from ignite_lm.models.head import probing
from ignite_lm.plugins import Plugin, blame
from ignite_lm.settings import seconds
from ignite_lm.store import atomic
from ignite_lm.store.folder import FORMAT, RunFolder
from ignite_lm.workloads.base import Workload


class Run:
    """Made by `build`."""

    def __init__(
        self,
        workload: Workload,
        ranks: Ranks,
        folder: RunFolder,
        started: float,
        launch: str | None,
        plugins: Sequence[Plugin],
    ) -> None:
        self._workload, self._ranks, self._folder, self._launch = workload, ranks, folder, launch
        self._plugins, self._plan, self._used = plugins, plan.Plan.of(workload), False
        self.config = config = workload.config
        self.dir, self.is_main, self.device = folder.path, ranks.is_main, ranks.device
        self.objective = objective = workload.objective.to(ranks.device)
        self.model, self.tokenizer = objective.model, workload.tokenizer
        adapting.trade_offs(objective, config)

        name = choose_precision(config.precision, ranks.device, self.model.config.model_type)
        self._precision = precision = Precision(name, ranks.device)
        self.optimizer = build_optimizer(objective, config, precision.dtype)
        update = Update(objective, self.optimizer, precision, ranks, config)
        self.trainer = Trainer(update, self._plan.updates_per_epoch, self._plan.updates)
        self.evaluator = Evaluator(objective, workload.infer, precision, ranks.device)

        loaders = {
            split: EvaluationLoader(source, config.eval_batch_size, ranks.rank, ranks.size)
            for split, source in workload.scored_sources().items()
        }
        best = BestModel(folder, self._export, ranks, config.best_metric)
        deadline = started + seconds(config.max_time) if config.max_time else None
        self._handlers = Handlers(
            self.trainer,
            self.evaluator,
            self.optimizer,
            precision,
            loaders,
            best,
            folder,
            ranks,
            config,
            deadline,
        )
        source = workload.sources["train" if config.trains else next(iter(loaders))]
        self._loader = TrainingLoader(
            source, config.batch_size, config.seed, ranks.rank, ranks.size, config.num_workers
        )
        self._handlers.attach_first(self._loader)
        self._metrics: dict[str, Metric] = {}
        self._better = DIRECTIONS | dict(workload.better)
        for key, metric in (workload.build_metrics() | {"examples": count("examples")}).items():
            self.add_metric(key, metric)

    def log(self, values: Mapping[str, Any]) -> None:
        """Add numbers or text to this step's row of the history, TensorBoard and the trackers."""
        self._handlers.history.log(values)

    def track(self, name: str, holder: Stateful) -> None:
        """Save `holder.state_dict()` in each checkpoint, and load it on a resume."""
        key, tracked = f"user/{name}", self._handlers.checkpoints.tracked
        if key in tracked:
            raise ValueError(f"Something is tracked as {name!r} already. Choose another name.")
        tracked[key] = holder

    def add_metric(self, name: str, metric: Metric, better: str | None = None) -> None:
        """Score each evaluation with `metric`. With `better`, "lower" or "higher", it can be --best-metric."""
        if name in self._metrics or better not in (None, "lower", "higher"):
            raise ValueError(
                f"A metric needs a new name, and `better` as 'lower' or 'higher': {name}, {better}."
            )
        metric.attach(self.evaluator, name)
        self._metrics[name] = metric
        self._better |= {name: better} if better else {}

    def add_loss(
        self,
        name: str,
        term: Callable[[Batch, dict[str, Tensor]], Tensor],
        weight: float = 1.0,
        per: str = "update",
    ) -> None:
        """Add `weight * term(inputs, output)` to the loss.

        `term` sees one micro-batch. If it is a sum, `per` names the count to divide by over the global
        batch, such as "tokens" or "examples". With "update" it is counted once an update.
        """
        loss = self.trainer.update.loss
        counts = {
            "update",
            "examples",
            "input_tokens",
            *(count for _, count in self.objective.terms.values()),
        }
        if per not in counts or name in {*loss.names(), *counts, "loss", "grad_norm", "skipped"}:
            raise ValueError(f"A loss term needs a new name, and `per` from {sorted(counts)}: {name}, {per}.")
        loss.extras[name] = ExtraLoss(term, weight, per)

    def add_batch_transform(self, transform: Callable[[Batch], Batch | None]) -> None:
        """Change each training batch, in place or by returning one, before its tokens are counted."""
        self.trainer.update.transforms.append(transform)

    def generate(self, texts: Sequence[str], **decoding: Any) -> list[str]:
        """What the `generate` command would answer, from the weights as they are now."""
        with probing(self.objective), self._precision.autocast(), torch.compiler.set_stance("force_eager"):
            return self._workload.respond([texts] if isinstance(texts, str) else texts, Decoding(**decoding))

    def fit(self) -> dict[str, Any]:
        """Train, or go on training, and return what metrics.json holds. `model` is then the best one."""
        if self._used:
            raise RuntimeError("A Run is fitted once. To resume it, build it again with the same run_dir.")
        self._used, stopping = True, self._handlers.stopping
        self._choose_metric()
        lock = self._folder.locked() if self.is_main else contextlib.nullcontext()
        with lock, stopping.listening(), console.quiet_libraries():
            metrics = self._earlier_result() or self._attempt()
            self._ranks.wait()
        if stopping.signal and metrics["status"] == "interrupted":
            raise KeyboardInterrupt if stopping.signal == signal.SIGINT else SystemExit(128 + stopping.signal)
        return metrics

    def _choose_metric(self) -> None:
        best = self._handlers.best
        best.lower_is_better = check_metric(best.metric, self._metrics, self._better) == "lower"

    def _earlier_result(self) -> dict[str, Any] | None:
        metrics = self._ranks.share(self._folder.result())
        status = metrics.get("status")
        if not (
            status == "early_stopped" or (status == "finished" and metrics["step"] >= self._plan.updates)
        ):
            return None
        console.say(f"The run in {self.dir} is over, so there is nothing to do.")
        self.trainer.seek(metrics["step"])
        if self._folder.best.is_dir():
            self.objective.load_export(self._folder.best)
        plan.summarize(metrics, self._folder, [])
        return metrics

    def _attempt(self) -> dict[str, Any]:
        handlers, results = self._handlers, {}
        self._open()
        try:
            self._train()
            with contextlib.suppress(Interrupted):
                results = self._score_best()
            status = (
                "interrupted" if not results else "early_stopped" if handlers.stopping.early else "finished"
            )
            return self._close(status, results)
        except Exception as error:
            blame(error, self._plugins)
            self._fail(error)
            raise
        finally:
            handlers.progress.close()
            handlers.trackers.close()

    def _open(self) -> None:
        handlers, folder, ranks = self._handlers, self._folder, self._ranks
        hardware = f"{self.device.type}, {self._precision.name}" + f", {ranks.size} ranks" * (ranks.size > 1)
        console.table(plan.describe(self._workload) | {"Device": hardware, "Folder": str(self.dir)})
        if restored := handlers.checkpoints.restore():
            console.say(f"Resuming from {restored}.")
        elif folder.history.exists():
            console.notice("The earlier attempt saved no checkpoint, so this one starts from the beginning.")
        if self.is_main:
            folder.reopen()
            atomic.write_json(folder.config, identity.record(self._workload, self._launch))
            if not folder.tokenizer.is_dir():
                with atomic.new_folder(folder.tokenizer) as aside:
                    self.tokenizer.save_pretrained(aside)
        handlers.history.rewind()
        handlers.best.reconcile()
        if self.is_main:
            handlers.trackers.open()
        handlers.attach_last()

    def _train(self) -> None:
        if not self._handlers.stopping.ending:
            self.trainer.run(self._loader)
        elif self.config.trains:
            # An Engine at its end would start again from zero. Only an evaluation can be left to do.
            self._handlers.reach_boundary()

    def _score_best(self) -> dict[str, Result]:
        """The best model's results on each split."""
        best, evaluation, stopping = self._handlers.best, self._handlers.evaluation, self._handlers.stopping
        results = {}
        if self.config.trains:
            if not stopping.ending or evaluation.last_step != self.trainer.update.completed:
                raise Interrupted
            if best.step is None:
                raise RunError("No evaluation gave a finite score. Lower --lr, or use --precision fp32.")
            self.objective.load_export(self._folder.best)
            results["valid"] = best.result
        return results | {
            split: evaluation.score(split) for split in evaluation.loaders if split not in results
        }

    def _result(self, status: str, results: Mapping[str, Result]) -> dict[str, Any]:
        handlers = self._handlers
        return {
            "format": FORMAT,
            "workload": self._workload.name,
            "status": status,
            "step": self.trainer.update.completed,
            "best_step": handlers.best.step,
            "valid": handlers.best.result.scores,
            "test": {},
            **{split: result.scores for split, result in results.items()},
            "baseline": handlers.evaluation.baseline,
            "scoring": self._workload.scoring() | {"precision": self._precision.name},
            "speed": handlers.speed.summary(),
        }

    def _close(self, status: str, results: Mapping[str, Result]) -> dict[str, Any]:
        metrics = self._ranks.share(atomic.strict(self._result(status, results)))
        if status != "interrupted":
            self._handlers.history.close()
        if self.is_main:
            for split, result in results.items():
                self._folder.write_predictions(split, result.predictions)
            if status != "interrupted":
                atomic.write_text(self._folder.report, report.page([report.read(self._folder, metrics)]))
            # Last, since this is what says that the run is over.
            atomic.write_json(self._folder.metrics, metrics)
        shown = results.get("test") or results.get("valid") or Result({}, [])
        plan.summarize(metrics, self._folder, shown.predictions)
        return metrics

    def _fail(self, error: Exception) -> None:
        # What went wrong may well stop these too, and must not be hidden by them.
        with contextlib.suppress(Exception):
            if not isinstance(error, Diverged):
                self._handlers.checkpoints.rescue()
        with contextlib.suppress(Exception):
            if self.is_main:
                atomic.write_json(
                    self._folder.metrics, self._result("failed", {}) | {"error": first_line(error)}
                )

    def _export(self, folder: Path, step: int, scores: dict[str, Any]) -> None:
        card.export(self._workload, folder, self._workload.splits.name, step, scores)
