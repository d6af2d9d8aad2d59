"""Data parallelism: every rank holds the whole model, and gradients are summed over the ranks."""

import contextlib
import warnings
from contextlib import AbstractContextManager
from typing import Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ignite_lm.engine.objectives.base import Objective
from ignite_lm.engine.parallel.ranks import Ranks
from ignite_lm.engine.parallel.single import SingleProcess


class DataParallel(SingleProcess):
    def __init__(self, objective: Objective, ranks: Ranks) -> None:
        super().__init__(objective, ranks)
        self.gradient_scale = ranks.size  # DDP averages

    def wrap(self, loss: nn.Module) -> nn.Module:
        with warnings.catch_warnings(action="ignore"):
            self._wrapped = DistributedDataParallel(
                loss,
                broadcast_buffers=False,
                gradient_as_bucket_view=True,
                # This also fixes the buckets, and with them the order of sums, across a resume.
                find_unused_parameters=True,
            )
        return self._wrapped

    def gradient_sync(self, enabled: bool) -> AbstractContextManager[Any]:
        return contextlib.nullcontext() if enabled else self._wrapped.no_sync()
