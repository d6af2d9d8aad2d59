"""How many directions an encoder's outputs really use."""

import math
from typing import Any

import torch
from ignite.metrics import Metric
from ignite.metrics.metric import reinit__is_reduced, sync_all_reduce


class EffectiveRank(Metric):
    """The exponential of the entropy of the variance's spread over the principal components of `hidden`.

    It is the width for outputs that vary equally in all directions, and 1 for outputs on a line.
    """

    def __init__(self, width: int) -> None:
        self._width = width
        super().__init__(output_transform=lambda output: output["hidden"], skip_unrolling=True)

    @reinit__is_reduced
    def reset(self) -> None:
        # Of the vectors with a 1 appended, so it holds their count and their sum too.
        self._moments = torch.zeros(self._width + 1, self._width + 1, dtype=torch.float64)

    @reinit__is_reduced
    def update(self, output: Any) -> None:
        rows = torch.nn.functional.pad(output.detach().float(), (0, 1), value=1.0)
        self._moments += (rows.T @ rows).cpu()

    @sync_all_reduce("_moments")
    def compute(self) -> float:
        count, total = self._moments[-1, -1], self._moments[-1, :-1]
        covariance = self._moments[:-1, :-1] - total.outer(total) / count
        if not covariance.isfinite().all():
            return math.nan
        variances = torch.linalg.eigvalsh(covariance).clamp(min=1e-30)
        return float(torch.special.entr(variances / variances.sum()).sum().exp()) if count > 1 else math.nan
