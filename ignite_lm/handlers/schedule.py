"""The learning rate, as a function of the step.

ignite's warm-up and cosine schedulers are not used: the cosine is cyclic and jumps back to its peak, the
first update has learning rate 0, and groups lose their ratios.
"""

import math
from typing import Any

from torch.optim import Optimizer

from ignite_lm.config.schema import Config
from ignite_lm.engines.trainer import Trainer


def lr_factor(step: int, total: int, config: Config) -> float:
    """The fraction of the peak learning rate at update `step`, counted from 1. It is never zero."""
    peak = max(1, min(config.warmup_steps, int(config.max_warmup_share * total)))
    if step <= peak:
        return step / peak
    done = (step - peak) / (total - peak + 1)
    return {
        "constant": 1.0,
        "linear": 1 - done,
        "cosine": (1 + math.cos(math.pi * done)) / 2,
        "wsd": min(1.0, (1 - done) / config.decay_share),
    }[config.schedule]


class Schedule:
    def __init__(self, optimizer: Optimizer, config: Config) -> None:
        self._optimizer, self._config = optimizer, config
        self.halvings = 0

    def __call__(self, trainer: Trainer) -> None:
        lr = self._config.lr * lr_factor(trainer.state.iteration, trainer.total, self._config)
        for group in self._optimizer.param_groups:
            group["lr"] = lr * group.get("lr_scale", 1.0) / 2**self.halvings

    def state_dict(self) -> dict[str, Any]:
        return {"halvings": self.halvings}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.halvings = state["halvings"]
