"""How long a run is."""

import math
from dataclasses import dataclass

from ignite_lm.config.schema import Config


@dataclass(frozen=True)
class Plan:
    updates_per_epoch: int
    updates: int

    @classmethod
    def of(cls, config: Config, examples: int) -> "Plan":
        if not config.trains:
            return cls(1, 0)
        per_epoch = math.ceil(examples / config.batch_size)
        epochs = max(config.epochs or 0, math.ceil((config.min_steps or 0) / per_epoch))
        limits = [config.epochs and epochs * per_epoch, config.max_steps]
        return cls(per_epoch, min(limit for limit in limits if limit))
