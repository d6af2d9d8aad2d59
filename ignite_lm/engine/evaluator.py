"""The evaluation Engine."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from ignite.engine import Engine, Events, State
from ignite.metrics import Metric

from ignite_lm.data.batches import Batch, to_device
from ignite_lm.data.loaders import EvaluationLoader
from ignite_lm.engine.metrics.sums import missing_key
from ignite_lm.engine.objectives.mistakes import named_sums
from ignite_lm.engine.parallel.strategies import Strategy
from ignite_lm.engine.precision import Precision
from ignite_lm.engine.trainer import quieten, raising
from ignite_lm.engine.update import count
from ignite_lm.errors import InputError, RunError, is_out_of_memory
from ignite_lm.models.patches.engine import has_only_metrics, only_metrics


class Evaluator(Engine):
    """Its output holds the batch's counts, what the objective returns, and what `infer` adds."""

    def __init__(
        self,
        strategy: Strategy,
        infer: Callable[[Batch, dict[str, Any]], dict[str, Any]],
        precision: Precision,
    ) -> None:
        super().__init__(self._inference)
        quieten(self)
        self._strategy, self._objective = strategy, strategy.objective
        self._infer, self._precision = infer, precision
        # A rank that is through may still be needed by the others' model, before the metrics are summed.
        self.add_event_handler(Events.EPOCH_COMPLETED, self._wait)
        self.built_in: list[Any] = [self._wait]  # the handlers that see every split

    def _wait(self) -> None:
        if not self._strategy.is_whole:
            self._strategy.ranks.wait()

    def _inference(self, engine: Engine, batch: Batch) -> dict[str, Any]:
        inputs = to_device(self._objective.prepare(batch), self._strategy.ranks.device)
        try:
            with torch.no_grad(), self._precision.autocast():
                output = count(self._objective, batch) | named_sums(self._objective(inputs))
                return output | self._infer(batch, output)
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            raise RunError("Out of memory in evaluation. Resume with a smaller --eval-batch-size.") from None

    def try_metrics(self, metrics: Iterable[Metric], batch: Batch) -> None:
        """Refuse a metric that reads what the output lacks, now and not after an epoch."""
        if not has_only_metrics(self, Events.ITERATION_COMPLETED, self.built_in):
            return  # a handler may add to the output
        self._objective.eval()
        with self._strategy.repeated_use():
            output = self._inference(self, batch)
        for metric in metrics:
            trial = Engine(self._inference)
            trial.state = State(output=output)
            metric.attach(trial, "trial")
            try:
                trial.fire_event(Events.EPOCH_STARTED)
                trial.fire_event(Events.ITERATION_COMPLETED)
            except KeyError as error:
                raise missing_key(error.args[0], output) from None
            except InputError:
                raise
            except Exception:  # it may only need the evaluator's own state
                if lacking := [key for key in metric.required_output_keys or () if key not in output]:
                    raise missing_key(lacking[0], output) from None

    def score(self, split: str, loader: EvaluationLoader) -> dict[str, Any]:
        """Users' handlers see validation alone, so that none can choose a model by its test score."""
        if split == "valid":
            return self._score(split, loader)
        before = self.state
        try:
            with only_metrics(self, self.built_in):
                return self._score(split, loader)
        finally:
            self.state = before

    def _score(self, split: str, loader: EvaluationLoader) -> dict[str, Any]:
        # A new State, since an Engine would keep the last run's length.
        self.state = State(split=split, dataloader=loader)
        self._objective.eval()
        with self._strategy.repeated_use(), raising(self):
            if len(loader):
                self.run(loader)
            else:
                # An Engine refuses empty data, but this rank must still join the others' sums.
                for event in (Events.STARTED, Events.EPOCH_STARTED, Events.EPOCH_COMPLETED, Events.COMPLETED):
                    self.fire_event(event)
        return self.state.metrics
