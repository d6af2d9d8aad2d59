"""A batch's micro-batches as the objective takes them, made ahead of the step where that is safe."""

from typing import NamedTuple

import numpy as np
import torch

from ignite_lm.data.batches import Batch, micro_batches, pinned
from ignite_lm.engine.objectives.base import Objective


class MicroBatch(NamedTuple):
    batch: Batch
    inputs: Batch | None  # from `Objective.prepare`, pinned; None if that is still to do


class PreparedBatch(dict):
    """A batch that brings its micro-batches along. They are dropped if a handler has changed it since."""

    def __init__(self, batch: Batch, objective: Objective, size: int | None, device: torch.device) -> None:
        super().__init__(batch)
        self._size = size
        self._original = {key: v.numpy().copy() for key, v in batch.items() if isinstance(v, torch.Tensor)}
        with torch.cuda.device(device if device.type == "cuda" else -1):  # a new thread starts on GPU 0
            self._parts = [
                MicroBatch(part, pinned(objective.prepare(part), device))
                for part in micro_batches(batch, size, objective.even_parts)
            ]

    def parts(self, size: int | None) -> list[MicroBatch] | None:
        same = all(
            key in self and self[key].is_cpu and np.array_equal(self[key].numpy(), array)
            for key, array in self._original.items()
        )
        return self._parts if same and size == self._size else None


def split(batch: Batch, objective: Objective, size: int | None) -> list[MicroBatch]:
    ready = batch.parts(size) if isinstance(batch, PreparedBatch) else None
    return ready or [MicroBatch(part, None) for part in micro_batches(batch, size, objective.even_parts)]
