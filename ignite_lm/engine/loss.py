"""From an objective's sums to the loss, and to the values that are logged beside it."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ignite_lm.data.batches import Batch
from ignite_lm.engine.objectives.base import Objective
from ignite_lm.engine.objectives.mistakes import check_terms, encoded_rows, named_sums


class ExtraLoss(NamedTuple):
    function: Callable[[Batch, dict[str, Tensor]], Tensor]
    weight: float
    per: str


class Part(NamedTuple):
    """Of the loss."""

    total: Tensor
    values: Tensor  # the total and then those of `Loss.names`, with no gradient
    encoded: Tensor | None = None  # what a micro-batch of a GlobalObjective gives for its `compare`


class Loss(nn.Module):
    """A micro-batch's part of each loss term. This is the module that the strategy wraps."""

    def __init__(self, objective: Objective) -> None:
        super().__init__()
        self.objective, self._logged = objective, objective.logged
        self.extras: dict[str, ExtraLoss] = {}

    def names(self) -> list[str]:
        return [*self.objective.terms, *self.extras, *self._logged]

    def forward(self, inputs: Batch, counts: dict[str, int], fraction: float) -> Part:
        """`counts` are over the global batch, and `fraction` is this micro-batch's part of its examples."""
        output, encoded = named_sums(self.objective(inputs)), None
        sums = output
        if self.objective.compares:  # its own terms come from `of_global_batch`
            encoded = encoded_rows(output)
            sums = dict.fromkeys(self.names(), encoded.new_zeros(()))
        check_terms(self.objective, sums, counts)
        extras = [
            function(inputs, output) * (fraction if per == "update" else 1 / max(1, counts[per]))
            for function, _, per in self.extras.values()
        ]
        return self._weighted(sums, extras, counts)._replace(encoded=encoded)

    def of_global_batch(self, encoded: Tensor, described: list[Any], counts: dict[str, int]) -> Part:
        check_terms(self.objective, sums := named_sums(self.objective.compare(encoded, described)), counts)
        return self._weighted(sums, [encoded.new_zeros(())] * len(self.extras), counts)

    def _weighted(self, sums: Mapping[str, Any], extras: list[Tensor], counts: dict[str, int]) -> Part:
        own = self.objective.terms
        terms = [sums[name] / max(1, counts[per]) for name, (_, per) in own.items()] + extras
        weights = [weight for weight, _ in own.values()] + [extra.weight for extra in self.extras.values()]
        total = torch.stack(
            [weight * term.float() for weight, term in zip(weights, terms, strict=True)]
        ).sum()
        logged = [
            torch.as_tensor(sums[name], device=total.device).float().sum() / max(1, counts[per])
            for name, per in self._logged.items()
        ]
        return Part(total, torch.stack([total, *(term.float() for term in terms), *logged]).detach())
