"""Scores that need all of a split's rows at once, from all ranks, and so do not depend on its batches."""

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
    def __init__(self, scorer: Scorer, rows: str | None, described: str) -> None:
        self._scorer = scorer
        super().__init__(
            output_transform=lambda output: (output[rows] if rows else torch.zeros(0, 0), output[described]),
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
        # As ASCII JSON: ignite fails on other strings, and would pickle a list.
        texts: Any = idist.all_gather(json.dumps([*own.shape, self._described]))
        sizes, widths, described = zip(*map(json.loads, texts), strict=True)
        if most := max(sizes):  # ignite gathers tensors of one shape alone
            padded = functional.pad(own, (0, max(widths) - own.shape[1], 0, most - len(own)))
            every: Any = idist.all_gather(padded)
            own = torch.cat([rows[:size] for rows, size in zip(every.cpu().split(most), sizes, strict=True)])
        return own, list(itertools.chain(*described))

    def compute(self) -> Any:
        if self._scores is None:
            (rows, described), self._rows = self._of_all_ranks(), []
            self._scores = self._scorer(rows, described) if len(rows) or described else {}
        return self._scores


def whole_split_scores(
    scorer: Scorer, names: Iterable[str], rows: str | None = "encoded", described: str = "described"
) -> dict[str, Metric]:
    """From a tensor and a list in the evaluator's output. A score that `scorer` leaves out is None."""
    gathered = _WholeSplit(scorer, rows, described)
    return {name: MetricsLambda(operator.methodcaller("get", name), gathered) for name in names}


def generated_scores(
    scorer: Callable[[list[Any]], dict[str, Any]], names: Iterable[str]
) -> dict[str, Metric]:
    """From the evaluator's `generated` rows, in the order of the examples."""

    def in_order(_: Tensor, rows: list[Any]) -> dict[str, Any]:
        return scorer(sorted(rows, key=operator.itemgetter("index")))

    return whole_split_scores(in_order, names, None, "generated")
