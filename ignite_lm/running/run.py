"""A Run: the Engines of one training run, and what handlers can do with it."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ignite.handlers import ReduceLROnPlateauScheduler
from ignite.metrics import Metric
from torch import Tensor

from ignite_lm import console
from ignite_lm.config.amounts import seconds
from ignite_lm.data import sampling
from ignite_lm.data.batches import Batch
from ignite_lm.data.loaders import EvaluationLoader
from ignite_lm.engine.assembly import build_update
from ignite_lm.engine.evaluator import Evaluator
from ignite_lm.engine.handlers.best import BestModel
from ignite_lm.engine.handlers.checkpoints import PlateauState, Stateful
from ignite_lm.engine.handlers.order import Handlers
from ignite_lm.engine.loss import ExtraLoss
from ignite_lm.engine.metrics.by_source import attach_for_sources
from ignite_lm.engine.metrics.directions import SEPARATOR, check_metric
from ignite_lm.engine.parallel.ranks import Ranks
from ignite_lm.engine.trainer import Trainer
from ignite_lm.errors import InputError
from ignite_lm.models.decoding.settings import Decoding
from ignite_lm.models.patches import global_state
from ignite_lm.models.patches.probe import probing
from ignite_lm.running.fit import Fitting
from ignite_lm.running.model_folder import write_folder
from ignite_lm.running.resume.exported import source_columns
from ignite_lm.running.startup import choices, recipe, reference
from ignite_lm.running.startup.sequence import Setup
from ignite_lm.store import checkpoint
from ignite_lm.store.folder import RunFolder


class Run:
    """Made by `build`."""

    def __init__(self, setup: Setup, ranks: Ranks, folder: RunFolder, started: float) -> None:
        self._setup, self._workload = setup, setup.workload
        workload, plan = setup.workload, setup.plan
        self.config = config = setup.config
        workload.source_columns = source_columns(setup.record["data"])
        self.dir, self.is_main, self.device = folder.path, ranks.is_main, ranks.device
        self.objective = objective = workload.objective
        self.model, self.tokenizer = objective.model, workload.tokenizer

        dataset = setup.datasets.get("train") or next(iter(setup.datasets.values()))
        update, loader = build_update(objective, config, dataset, ranks)
        self._strategy = strategy = update.strategy
        self._precision = precision = update.precision
        self._optimizer, ranks = update.optimizer, strategy.ranks
        self.trainer = Trainer(update, plan.updates_per_epoch, plan.updates)
        self.evaluator = Evaluator(strategy, workload.infer_from, precision)

        evaluated = setup.evaluated()
        loaders = {
            split: EvaluationLoader(dataset, config.eval_batch_size, ranks.rank, ranks.size)
            for split, dataset in evaluated.items()
        }
        trained = {"train": dataset} if config.trains else {}
        reference.provide(workload, trained | evaluated, strategy, precision, folder, is_run=True)
        best = BestModel(
            folder,
            functools.partial(write_folder, workload, setup.record["data"]),
            strategy,
            config.best_metric or "",
        )
        by_loss = config.best_metric == workload.loss_metric
        best.doubts_the_start = by_loss and recipe.has_few_rows(config, setup.datasets)
        deadline = started + seconds(config.max_time) if config.max_time else None
        self._handlers = Handlers(
            self.trainer, self.evaluator, loaders, best, folder, config, deadline, workload.review_validation
        )
        self._handlers.attach_first(loader)
        if objective.fits_head and not checkpoint.listed(folder.checkpoints):
            self._handlers.evaluation.head.fit(dataset)
        self._fitting: Fitting | None = Fitting(
            setup, self.trainer, loader, self._handlers, folder, ranks, precision
        )
        self._metrics: dict[str, Metric] = {}
        self._untried: list[Metric] = []
        self._replaceable: set[str] = set()
        self._better = dict(workload.better)
        for key, metric in workload.all_metrics().items():
            self.add_metric(key, metric)
        attach_for_sources(workload.all_metrics, self.evaluator, workload.data_source.parts)
        self._replaceable = set(self._metrics) - {
            config.best_metric,
            "loss",
            "nll",
            "examples",
            "predictions",
        }
        if setup.choices:
            self.add_metric(
                choices.SCORE, choices.ChoicesAccuracy(setup.choices, strategy, precision, config)
            )
        if workload.is_built_in():
            self._untried.clear()

    @property
    def lower_is_better(self) -> bool:
        """Of --best-metric, once the metrics have been checked."""
        return self._handlers.best.lower_is_better

    @property
    def optimizer(self) -> Any:
        return self._optimizer

    @optimizer.setter
    def optimizer(self, other: Any) -> None:
        if other is not self._optimizer:
            raise InputError(
                "run.optimizer cannot be replaced, since the step and the checkpoints are built on it. "
                "Choose it with --optimizer, and change or add to its param_groups."
            )

    def log(self, values: Mapping[str, Any]) -> None:
        """Add numbers or text to this step's row of the history, TensorBoard and the trackers."""
        self._handlers.history.log(values)

    def track(self, name: str, holder: Stateful) -> None:
        """Save `holder.state_dict()` in each checkpoint, and load it on a resume."""
        key, tracked = f"user/{name}", self._handlers.checkpoints.tracked
        if key in tracked:
            raise ValueError(f"Something is tracked as {name!r} already. Choose another name.")
        tracked[key] = PlateauState(holder) if isinstance(holder, ReduceLROnPlateauScheduler) else holder

    def add_metric(self, name: str, metric: Metric, better: str | None = None) -> None:
        """Score each evaluation with `metric`. With `better`, "lower" or "higher", it can pick the best."""
        if isinstance(metric, type) or not callable(getattr(metric, "attach", None)):
            raise InputError(
                f"The metric {name} is a {type(metric).__name__}, and no ignite Metric. "
                'Make one from sums of the evaluator\'s output, as in Sum("correct") / Sum("examples").'
            )
        if name in self._replaceable:  # so that a new score of ours breaks no handler
            self._replaceable.remove(name)
            self._metrics.pop(name).detach(self.evaluator)
        if name in self._metrics or better not in (None, "lower", "higher"):
            raise ValueError(
                f"A metric needs a new name, and `better` as 'lower' or 'higher': {name}, {better}."
            )
        metric.attach(self.evaluator, name)
        self._metrics[name] = metric
        self._untried.append(metric)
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
        with (
            probing(self.objective),
            self._strategy.repeated_use(),
            self._precision.autocast(),
            self._precision.backend_settings(),
        ):
            queries = list(map(self._workload.to_query, [texts] if isinstance(texts, str) else texts))
            return self._workload.answer_queries(queries, Decoding.of(decoding))

    def fit(self) -> dict[str, Any]:
        """Train, or go on training, and return what metrics.json holds. `model` is then the best one."""
        if self._fitting is None:
            raise RuntimeError("A Run is fitted once. To resume it, build it again with the same run_dir.")
        self.check_metrics()
        fitting, self._fitting = self._fitting, None
        return fitting()

    def check_metrics(self) -> None:
        """Once handlers have added theirs: --best-metric, and that each finds what it reads."""
        sources = () if self.config.valid else self._workload.data_source.parts
        names = [f"{name}{SEPARATOR}{source}" for source in sources for name in self._workload.all_metrics()]
        best = self._handlers.best
        best.lower_is_better = check_metric(best.metric, [*self._metrics, *names], self._better) == "lower"
        if self._untried and (valid := self._setup.datasets.get("valid")):
            with (
                global_state.preserved(self.device),
                console.quiet_libraries(),
                self._precision.backend_settings(),
            ):
                self.evaluator.try_metrics(self._untried, valid.batch([0], sampling.EVALUATION))
        self._untried = []
        self._strategy.ranks.wait()  # a sharded model needs the ranks that had nothing to try
