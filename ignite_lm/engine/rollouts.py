"""From prompts to what `reinforce` trains on: groups of sampled replies, each with its advantage."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ignite_lm.config.schema import ReinforceConfig
from ignite_lm.data.batches import Batch, Example, collate
from ignite_lm.data.paired.compared import joined
from ignite_lm.engine.metrics.functions import Function, Progress, Row
from ignite_lm.engine.metrics.generated import mean_of
from ignite_lm.engine.objectives.base import RolledOut
from ignite_lm.errors import InputError

Gather = Callable[[Any], list[Any]]
_LEAST_DEVIATION = 1e-4


def advantages(rewards: np.ndarray, weights: Sequence[float]) -> np.ndarray:
    """From one group's [rewards, replies], with NaN for no opinion. All are 0 where the replies tie.

    A reply on which a reward has no opinion gets the mean of that reward in its group.
    """
    known = ~np.isnan(rewards)
    means = np.nansum(rewards, 1, keepdims=True) / known.sum(1, keepdims=True).clip(min=1)
    totals = np.asarray(weights) @ np.where(known, rewards, means)
    if math.isclose(totals.min(), totals.max(), rel_tol=1e-9, abs_tol=1e-12):
        return np.zeros_like(totals)
    return (totals - totals.mean()) / (totals.std(ddof=1) + _LEAST_DEVIATION)


def _example(prompt: list[int], replies: list[list[int]], gains: np.ndarray, start: int | None) -> Example:
    """Equal replies are computed once. What all start with has the sum of their advantages, which is 0."""
    alike: dict[tuple[int, ...], list[float]] = {}
    for reply, gain in zip(replies, gains.tolist(), strict=True):
        alike.setdefault(tuple(reply), []).append(gain)
    return joined(prompt, list(map(list, alike)), start) | {
        "advantages": [0.0, *map(sum, alike.values())],
        "copies": [len(replies), *map(len, alike.values())],
    }


def total_reward(means: Iterable[float], weights: Sequence[float]) -> float:
    """Of the rewards that had any opinion."""
    known = [weight * mean for weight, mean in zip(weights, means, strict=True) if not math.isnan(mean)]
    return sum(known) if known else math.nan


@dataclass(frozen=True)
class Rollouts:
    rewards: Sequence[Function]
    config: ReinforceConfig
    decoder_start: int | None

    def _rewarded(self, rows: Sequence[Row], state: Any, gather: Gather) -> np.ndarray:
        """A reward's fault on one rank is raised on all, so that each says it and the run is saved."""
        done, table, fault = state.iteration - 1, [], None
        progress = Progress(done, state.max_iters, done / state.epoch_length)
        try:
            table = [reward(rows, progress) for reward in self.rewards]
        except InputError as error:
            fault = error
        if said := next(filter(None, gather(fault and str(fault))), None):
            raise fault or InputError(said)
        return np.array(table, float)

    def _observed(self, values: dict[str, list[Any]], gather: Gather) -> dict[str, float]:
        each = gather(values)
        means = {
            name: mean_of([v for own in each for v in own[name] if not math.isnan(v)]) for name in values
        }
        total = total_reward((means[reward.name] for reward in self.rewards), self.config.weights_of_rewards)
        return {"reward": total} | means

    def __call__(self, batch: Batch, rows: Sequence[Row], state: Any, gather: Gather) -> RolledOut:
        """`rows` has each prompt's replies in turn, with their `tokens`."""
        config, prompts, table = self.config, batch["prompt"], self._rewarded(rows, state, gather)
        examples, ties, trained = [], [], 0
        for at, prompt in enumerate(prompts):
            group = slice(at * config.samples, (at + 1) * config.samples)
            gains = advantages(table[:, group], config.weights_of_rewards)
            ties.append(not gains.any())
            if gains.any() or config.kl_weight:
                replies = [row["tokens"] for row in rows[group]]
                examples.append(_example(prompt, replies, gains, self.decoder_start))
                trained += sum(map(len, replies))
        lengths = [len(row["tokens"]) for row in rows]
        compares = bool(config.kl_weight) or state.iteration % config.log_every == 0  # it takes a second pass
        counts = {"examples": len(prompts), "trained_examples": len(examples), "tokens": sum(lengths)}
        counts |= {
            "input_tokens": sum(map(len, prompts)) + sum(lengths),
            "compared_tokens": trained * compares,
        }
        values = {reward.name: own.tolist() for reward, own in zip(self.rewards, table, strict=True)}
        values |= {"reply_tokens": lengths, "at_limit": [row["at_limit"] for row in rows], "no_signal": ties}
        observed = self._observed(
            {name: [] if batch["filler"] else own for name, own in values.items()}, gather
        )
        # A rank with nothing to train on still makes a pass, which has no weight.
        examples = examples or [
            _example(prompts[0][-1:], [rows[0]["tokens"][:1]], np.zeros(1), self.decoder_start)
        ]
        return RolledOut(collate(examples, 0) | {"compares": [compares] * len(examples)}, counts, observed)
