"""The end of a run whose rewards no longer tell a prompt's replies apart."""

import statistics
from typing import Any

from ignite_lm import console
from ignite_lm.engine.trainer import Trainer

_UPDATES, _NEARLY_ALL = 8, 0.95


class RewardSignal:
    def __init__(self) -> None:
        self._recent: list[float] = []  # for each of the last updates, the share of its groups with no signal

    def __call__(self, trainer: Trainer) -> None:
        self._recent = [*self._recent, trainer.update.observed["no_signal"]][-_UPDATES:]
        if len(self._recent) == _UPDATES and (share := statistics.fmean(self._recent)) >= _NEARLY_ALL:
            console.notice(
                f"For {share:.0%} of the last prompts all replies got the same reward, which teaches "
                "nothing, so the run stops. If they are all wrong, reward a partly right reply too, or train "
                "with `dialogue` first. If they are all right, give harder prompts, or raise --temperature."
            )
            trainer.terminate()

    def state_dict(self) -> dict[str, Any]:
        return {"recent": self._recent}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._recent = list(state["recent"])
