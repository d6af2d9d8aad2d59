"""An objective whose loss is no sum over the examples, since it compares them with each other."""

from typing import Any

from torch import Tensor

from ignite_lm.data.batches import Batch
from ignite_lm.engine.objectives.base import Objective


class GlobalObjective(Objective):
    """Its `forward` returns `encoded`, a tensor of [rows, width], and `compare` gets all of those at once."""

    even_parts = False  # its micro-batches have no padding, so each can take a like share of the tokens

    def describe(self, batch: Batch) -> list[Any]:
        """What `compare` must know of a micro-batch beside `encoded`, as JSON has it."""
        return []

    def compare(self, encoded: Tensor, described: list[Any]) -> dict[str, Tensor]:
        """The sums that `terms` and `logged` name. It uses no parameter, and takes the rows in any order."""
        raise NotImplementedError
