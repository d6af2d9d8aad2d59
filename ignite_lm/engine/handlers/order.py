"""The built-in handlers, and the one place that says in which order they run."""

from collections.abc import Callable, Mapping
from typing import Any

from ignite.engine import Engine, Events

from ignite_lm import console
from ignite_lm.config.schema import Config
from ignite_lm.data.loaders import EvaluationLoader, TrainingLoader
from ignite_lm.engine.evaluator import Evaluator
from ignite_lm.engine.events import EndOfStep, RunEvents
from ignite_lm.engine.handlers import patience, position
from ignite_lm.engine.handlers.best import BestModel
from ignite_lm.engine.handlers.checkpoints import Checkpoints, OptimizerState
from ignite_lm.engine.handlers.collapse import warn_of_collapse
from ignite_lm.engine.handlers.evaluation import Evaluation
from ignite_lm.engine.handlers.history import History
from ignite_lm.engine.handlers.losses import Losses
from ignite_lm.engine.handlers.progress import Progress, show_scores
from ignite_lm.engine.handlers.reward_signal import RewardSignal
from ignite_lm.engine.handlers.schedule import Schedule
from ignite_lm.engine.handlers.speed import Speed
from ignite_lm.engine.handlers.stopping import Stopping
from ignite_lm.engine.handlers.trackers import Trackers
from ignite_lm.engine.trainer import Trainer
from ignite_lm.store.folder import RunFolder


def _attach(engine: Engine, table: list[tuple[Any, ...]]) -> None:
    for event, handler, *arguments in table:
        engine.add_event_handler(event, handler, *arguments)


class Handlers:
    def __init__(
        self,
        trainer: Trainer,
        evaluator: Evaluator,
        loaders: Mapping[str, EvaluationLoader],
        best: BestModel,
        folder: RunFolder,
        config: Config,
        deadline: float | None,
        review: Callable[[Mapping[str, Any]], None],
    ) -> None:
        optimizer, precision = trainer.update.optimizer, trainer.update.precision
        ranks = trainer.update.strategy.ranks
        self._trainer, self._evaluator, self._ranks, self._config = trainer, evaluator, ranks, config
        self.best, self._folder, self._review = best, folder, review
        self.schedule = Schedule(optimizer, config)
        self.speed = speed = Speed(ranks.device)
        self.stopping = stopping = Stopping(trainer, ranks, deadline)
        self.history = history = History(trainer, folder, ranks.is_main)
        self.losses = Losses(history, speed, optimizer, config, precision.name == "fp16")
        self.progress = Progress(speed, self.losses, optimizer)
        self.trackers = Trackers(folder, config)
        self.evaluation = Evaluation(trainer, evaluator, loaders, stopping, history, speed, config)
        self.checkpoints = Checkpoints(
            trainer, folder.checkpoints, stopping, self.evaluation, best, history, speed, config
        )
        self.checkpoints.tracked |= {"optimizer": OptimizerState(trainer.update.strategy, optimizer)}
        self.checkpoints.tracked |= {"scaler": precision}
        # These names are part of the checkpoint format.
        for name in ("schedule", "speed", "stopping", "history", "losses", "trackers", "evaluation", "best"):
            self.checkpoints.tracked[name] = getattr(self, name)

    def attach_first(self, loader: TrainingLoader) -> None:
        """Before the metrics and users' handlers."""
        trainer, config, best = self._trainer, self._config, self.best
        _attach(
            trainer,
            [
                (Events.STARTED, position.reseed, config.seed, self._ranks),
                (Events.STARTED, self.progress.training_started),
                (Events.EPOCH_STARTED, position.seek_data, loader),
                (Events.ITERATION_STARTED, position.reseed, config.seed, self._ranks),
                (Events.ITERATION_STARTED, self.schedule),
                (Events.ITERATION_COMPLETED, self.speed),
                (Events.ITERATION_COMPLETED, self.losses),
                (Events.ITERATION_COMPLETED, self.progress.trained),
                (Events.COMPLETED, lambda: self.progress.close()),
                (RunEvents.EVALUATION_STARTED, self.checkpoints.finish),
                (RunEvents.EVALUATED, self._consider),
                (RunEvents.EVALUATED, self._keep_baseline),
                (RunEvents.EVALUATED, self.evaluation.mark_done),
                (RunEvents.EVALUATED, self._announce),
                (RunEvents.EVALUATED, self._check_collapse),
                (RunEvents.EVALUATED, lambda: self._review(self.evaluation.latest.scores)),
                (RunEvents.EVALUATED, patience.halve_on_plateau, best, self.schedule, config),
                (RunEvents.EVALUATED, patience.stop_early, best, config),
                (RunEvents.LOGGED, self.trackers),
                (RunEvents.CHECKPOINT_SAVED, best.prune),
            ],
        )
        if trainer.update.loss.objective.roll_out:
            self.checkpoints.tracked["reward_signal"] = signal = RewardSignal()
            trainer.add_event_handler(Events.ITERATION_COMPLETED, signal)
        checking = (Events.ITERATION_COMPLETED, self.stopping.check_between_batches)
        evaluating = [*self.progress.evaluation.handlers(), checking]
        _attach(self._evaluator, evaluating)
        self._evaluator.built_in += [handler for _, handler in evaluating]

    def attach_last(self) -> None:
        """After users' handlers, so that evaluation and checkpoints see what those did."""
        trainer = self._trainer
        inside_epoch = Events.ITERATION_COMPLETED(
            event_filter=lambda _, step: step % (trainer.state.epoch_length or 1) > 0
        )
        _attach(
            trainer,
            [
                # At the start too: a baseline, or an evaluation that an interruption cut short, may be due.
                (Events.STARTED | inside_epoch | Events.EPOCH_COMPLETED, self.end_step),
                (Events.ITERATION_STARTED, self.schedule.note_changes),
                (EndOfStep.REACHED, self.stopping.agree),
                (EndOfStep.REACHED, self.evaluation),
                (EndOfStep.REACHED, self._write_row),
                (EndOfStep.REACHED, self.checkpoints),
                (EndOfStep.REACHED, self.stopping.halt_if_agreed),
            ],
        )

    def end_step(self) -> None:
        self._trainer.fire_event(EndOfStep.REACHED)

    def _write_row(self) -> None:
        # An interrupted step's row waits in the checkpoint, since its evaluation may be still to come.
        if not self.stopping.interrupted:
            self.history.write_row()

    def _consider(self, trainer: Trainer) -> None:
        if self._config.trains:
            self.best.consider(trainer.state.iteration, self.evaluation.latest)

    def _keep_baseline(self, trainer: Trainer) -> None:
        if self._ranks.is_main and not trainer.state.iteration:
            self._folder.write_predictions("baseline", self.evaluation.latest.predictions)

    def _announce(self, trainer: Trainer) -> None:
        step, best, start = trainer.state.iteration, self.best, self.evaluation.baseline
        mark = "  (before the first update)" if not step else "  (best)" if best.step == step else ""
        if (
            step
            and best.step == step
            and best.doubts_the_start
            and best.metric in start
            and ((best.result.scores[best.metric] > start[best.metric]) == best.lower_is_better)
        ):
            mark = "  (taken, since so few rows cannot tell it from the start)"
        console.say(f"step {step}/{trainer.total}  valid  {show_scores(self.evaluation.latest.scores)}{mark}")
        if self.best.step == step:
            trainer.fire_event(RunEvents.NEW_BEST)

    def _check_collapse(self, trainer: Trainer) -> None:
        if "effective_rank" in (scores := self.evaluation.latest.scores):
            config = trainer.update.loss.objective.model.config
            warn_of_collapse(
                scores["effective_rank"], getattr(config, "hidden_size", 0), trainer.state.iteration
            )
