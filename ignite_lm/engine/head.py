"""What is done to a classifier's head between updates: its first fit, and its calibration.

A head that starts at random needs hundreds of updates, and they pull the model about. One that is fitted to
the frozen model's vectors is often as good as fine-tuning gets. It stays the model's stock head.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ignite_lm import console, shards
from ignite_lm.data import sampling
from ignite_lm.data.batches import to_device
from ignite_lm.data.loaders import Dataset, EvaluationLoader
from ignite_lm.engine import linear_fit
from ignite_lm.engine.parallel.strategies import Strategy
from ignite_lm.engine.precision import Precision
from ignite_lm.models.patches.model import replaced_forward
from ignite_lm.models.patches.probe import probing

_A_LABEL, _FEWEST = 130, 600  # examples that a head is fitted on. More add less than an update on them does
_MOST_LOGITS = 1 << 24
_FOR_THE_SPREAD, _FOR_A_TEMPERATURE = 64, 400  # examples
# Training starts from the fitted head times its gain. At its whole size the loss is soon near zero, and the
# layers learn little: on 150 sentences of WNUT-17 the validation F1 is then 0.27 in place of 0.45.
_GAINS = {"single": 0.2, "tags": 0.2, "multi": 0.5}
_DOUBT = 0.2  # of the logarithm of a temperature that is guessed from `spread`
# The gain and the shift under which an activation is nearly linear: tanh's, and that of ReLU and its kin.
_LINEAR_RANGES = ((0.4, 0.0), (1.0, 2.0))


class Items(NamedTuple):
    """Texts or words that have a label."""

    values: Tensor
    targets: Tensor
    examples: Tensor  # the number of each one's example


def _spread(logits: Tensor, problem: str) -> float:
    """A softmax takes no notice of a row's mean."""
    return float(
        (logits if problem == "multi" else logits - logits.mean(1, keepdim=True)).square().mean().sqrt()
    )


@dataclass
class Head:
    """Every rank calls each method, and gets the same."""

    strategy: Strategy
    precision: Precision
    batch_size: int
    spread: float = 0  # of the fitted head's calibrated logits on new examples

    def _items(self, dataset: Dataset, limit: int, width: int) -> Items:
        """The logits of a sample, in one order on any ranks."""
        objective: Any = self.strategy.objective
        sample = replace(dataset, examples=sampling.limited(dataset.examples, limit))
        loader, ranks, parts = EvaluationLoader(sample, self.batch_size), self.strategy.ranks, []
        with probing(objective), self.strategy.repeated_use(), self.precision.backend_settings():
            for number, batch in enumerate(console.watched("Fitting the head", loader, len(loader), "batch")):
                targets, examples = objective.targets_of(batch)
                values = torch.zeros(len(targets), width, device=ranks.device)
                if number % ranks.size == ranks.rank:
                    with self.precision.autocast():
                        values = objective.logits(to_device(objective.prepare(batch), ranks.device))
                parts.append((values, targets, examples))
            ranks.wait()  # a sharded model needs the ranks that are through
        values, targets, examples = map(torch.cat, zip(*parts, strict=True))
        known = objective.is_known(targets)
        return Items(self.strategy.summed(values).cpu()[known], targets[known], examples[known])

    def _vectors(self, dataset: Dataset, limit: int, layers: list[Any]) -> Items:
        """What the first of the head's last `layers` reads. The model then gives that as its logits."""
        read: list[Tensor] = []

        def passed_on(inputs: Tensor) -> Tensor:
            read.append(inputs)
            return inputs

        with contextlib.ExitStack() as stack:
            stack.enter_context(replaced_forward(layers[-1], lambda inputs: read.pop() if read else inputs))
            for layer in layers[:-1]:
                stack.enter_context(replaced_forward(layer, passed_on))
            return self._items(dataset, limit, layers[0].in_features)

    def _set(self, layer: Any, weight: Tensor, bias: Tensor) -> None:
        names = {id(param): name for name, param in self.strategy.objective.named_parameters()}
        ranks = self.strategy.ranks
        for param, own in ((layer.weight, weight), (layer.bias, bias)):
            if param is not None:  # rank 0's, since another processor may round otherwise
                shared = self.strategy.summed((own * ranks.is_main).contiguous().to(ranks.device))
                self.strategy.load_weights({names[id(param)]: shared})

    def _open_up(self, dense: Any, last: Any, dataset: Dataset) -> None:
        """Let the layer before the last pass on what it reads, which its activation would distort."""
        read = self._vectors(dataset, _FOR_THE_SPREAD, [dense, last]).values
        spread, centre = torch.std_mean(read, 0, correction=0)
        spread += 0.1 * spread.mean() + 1e-6

        some = (self._vectors(dataset, _FOR_THE_SPREAD // 8, [dense, last]).values - centre) / spread

        def likeness(gain: float, shift: float) -> float:
            self._set(dense, torch.diag(gain / spread), shift - gain * centre / spread)
            passed = self._vectors(dataset, _FOR_THE_SPREAD // 8, [last]).values
            return float(torch.cosine_similarity(passed - passed.mean(), some).mean())

        gain, shift = max(_LINEAR_RANGES, key=lambda own: likeness(*own))
        self._set(dense, torch.diag(gain / spread), shift - gain * centre / spread)

    def fit(self, train: Dataset) -> float:
        """It returns the share of the loss that the vectors explain."""
        objective: Any = self.strategy.objective
        *before, last = objective.head_layers()
        if len(train.examples) < linear_fit.FOLDS:
            return 0
        if len(before) == 1 and before[0].bias is not None and before[0].in_features == last.in_features:
            self._open_up(before[0], last, train)
        outputs, problem = last.out_features, objective.problem
        wanted = _FEWEST if problem == "tags" else max(_FEWEST, _A_LABEL * outputs)
        vectors, targets, examples = self._vectors(train, min(wanted, _MOST_LOGITS // outputs), [last])
        if problem == "single":  # each fold gets its share of each class
            examples = (targets * len(train.examples) + examples).argsort().argsort()
        spread, centre = torch.std_mean(targets, correction=0) if problem == "regression" else (1, 0)
        found = linear_fit.fit(
            vectors,
            (targets - centre) / (spread + 1e-9) if problem == "regression" else targets,
            examples % linear_fit.FOLDS,
            lambda logits, wanted: objective.loss_of_each_label(logits, wanted, weighted=True),
            outputs,
            last.bias is not None,
            softens=problem != "regression",
        )
        self.spread = self.strategy.ranks.broadcast(_spread(found.held_out, problem))
        gain = _GAINS.get(problem, spread)
        self._set(last, found.weight * gain, found.bias * gain + centre)
        return found.explained

    def temperature(self, valid: Dataset) -> dict[str, float]:
        """The one that suits these examples, as a score."""
        objective: Any = self.strategy.objective
        logits, targets, _ = self._items(valid, _FOR_A_TEMPERATURE, objective.classes)
        spread = _spread(logits, objective.problem)
        guess = (spread / self.spread, _DOUBT) if self.spread and spread > 0 else ()
        if objective.background is not None:  # a user sees the probabilities of the entities alone
            logits, targets = (each[logits.argmax(1) != objective.background] for each in (logits, targets))
        found = linear_fit.temperature(logits, targets, objective.loss_of_each_label, *guess)
        return {"temperature": self.strategy.ranks.broadcast(found)}

    @contextlib.contextmanager
    def calibrated(self, valid: Dataset) -> Iterator[dict[str, float]]:
        """With the last layer divided by their temperature."""
        objective: Any = self.strategy.objective
        found = self.temperature(valid)
        own = [shards.local(param.detach()) for param in objective.head_layers()[-1].parameters()]
        before = [tensor.clone() for tensor in own]
        objective.take_over(found)
        try:
            yield found
        finally:
            for tensor, values in zip(own, before, strict=True):
                tensor.copy_(values)
