"""Wall time in training. Evaluation, saving and each start's first three updates are left out."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from ignite.engine import Engine

_WARM_UP = 3


def peak_memory_mb(device: torch.device) -> float | None:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 2**20
    if sys.platform == "win32":
        return None
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2 ** (20 if sys.platform == "darwin" else 10)


class Speed:
    def __init__(self, device: torch.device) -> None:
        self._device, self._seen, self._since = device, 0, 0.0
        self._totals = dict.fromkeys(("updates", "examples", "tokens", "seconds"), 0.0)
        self._at_start, self._asked = dict(self._totals), dict(self._totals)
        self.flops_of: Callable[[int], float] = lambda updates: 0.0

    def _lap(self, wait: bool = False) -> None:
        if wait and self._device.type != "cpu":
            torch.accelerator.synchronize(self._device)
        now = time.perf_counter()
        self._totals["seconds"] += (now - self._since) * (self._seen > _WARM_UP)
        self._since = now

    def __call__(self, trainer: Engine) -> None:
        self._seen += 1
        self._lap(wait=self._seen == _WARM_UP)
        if self._seen > _WARM_UP:
            output: Any = trainer.state.output
            for name, amount in (
                ("updates", 1),
                ("examples", output["examples"]),
                ("tokens", output["input_tokens"]),
            ):
                self._totals[name] += amount

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        self._lap(wait=True)
        try:
            yield
        finally:
            self._since = time.perf_counter()

    def _rate(self, name: str, since: Mapping[str, float]) -> float:
        amount, seconds = (self._totals[each] - since.get(each, 0.0) for each in (name, "seconds"))
        return amount / seconds if seconds else 0.0

    def per_second(self, name: str) -> float:
        """Since this start, as a run may resume on other devices."""
        return self._rate(name, self._at_start)

    def lately(self) -> float:
        """Tokens a second since the last call."""
        rate, self._asked = self._rate("tokens", self._asked), dict(self._totals)
        return rate

    def summary(self, updates: int) -> dict[str, Any]:
        return {
            "examples_per_second": self._rate("examples", {}),
            "tokens_per_second": self._rate("tokens", {}),
            "train_seconds": self._totals["seconds"],
            "train_flops": self.flops_of(updates),
            "peak_memory_mb": peak_memory_mb(self._device),
        }

    def state_dict(self) -> dict[str, float]:
        return dict(self._totals)

    def load_state_dict(self, state: dict[str, float]) -> None:
        self._totals, self._at_start, self._asked = dict(state), dict(state), dict(state)
