"""Scores that need all of a split's encoded rows at once, and so do not depend on its batches."""

import itertools
import json
import operator
from collections.abc import Callable, Iterable
from typing import Any

import ignite.distributed as idist
import torch
from ignite.metrics import Metric, MetricsLambda
from torch import Tensor
from torch.nn import functional

Scorer = Callable[[Tensor, list[Any]], dict[str, Any]]  # of the rows, and of what describes them


class _WholeSplit(Metric):
    def __init__(self, scorer: Scorer) -> None:
        self._scorer = scorer
        super().__init__(
            output_transform=lambda output: (output["encoded"], output.get("described", [])),
            skip_unrolling=True,
        )

    def reset(self) -> None:
        self._rows: list[Tensor] = []
        self._described: list[Any] = []
        self._scores: dict[str, Any] | None = None

    def update(self, output: Any) -> None:
        self._rows.append(output[0].detach().float().cpu())
        self._described += output[1]

    def _of_all_ranks(self) -> tuple[Tensor, list[Any]]:
        own = torch.cat(self._rows) if self._rows else torch.zeros(0, 0)
        if idist.get_world_size() == 1:
            return own, self._described
        # ignite would pickle a list, and gathers tensors of one shape alone.
        texts: Any = idist.all_gather(json.dumps([*own.shape, self._described]))
        sizes, widths, described = zip(*map(json.loads, texts), strict=True)
        if not (most := max(sizes)):
            return own, []
        every: Any = idist.all_gather(
            functional.pad(own, (0, max(widths) - own.shape[1], 0, most - len(own)))
        )
        parts = (rows[:size] for rows, size in zip(every.cpu().split(most), sizes, strict=True))
        return torch.cat(list(parts)), list(itertools.chain(*described))

    def compute(self) -> Any:
        if self._scores is None:
            (encoded, described), self._rows = self._of_all_ranks(), []
            self._scores = self._scorer(encoded, described) if len(encoded) else {}
        return self._scores


def whole_split_scores(scorer: Scorer, names: Iterable[str]) -> dict[str, Metric]:
    """From the evaluator's `encoded` and `described`. A score that `scorer` leaves out is None."""
    gathered = _WholeSplit(scorer)
    return {name: MetricsLambda(operator.methodcaller("get", name), gathered) for name in names}
