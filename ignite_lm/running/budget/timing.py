"""How long a run's updates take on this machine, from some seconds of them. They change the weights."""

import contextlib
import itertools
import math
import time
from collections.abc import Callable, Iterator

import torch
from ignite.engine import Engine

from ignite_lm.config.schema import Config
from ignite_lm.data.batches import Batch
from ignite_lm.data.loaders import Dataset, TrainingLoader
from ignite_lm.engine.assembly import build_update
from ignite_lm.engine.objectives.base import Objective
from ignite_lm.engine.parallel.ranks import Ranks
from ignite_lm.running.budget import flops
from ignite_lm.workloads.base import Workload

_WARM_UP, _ROUNDS = 3, 3
_FIRST_GUESS = {"cpu": 1e11, "mps": 1e12, "cuda": 2e13}  # FLOPs a second
SECONDS = 5.0


def clock(device: torch.device) -> float:
    """The time, once the device has done what it was given."""
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    return time.perf_counter()


def is_quick(amount: float, device: torch.device) -> bool:
    """Whether that many FLOPs take seconds and not minutes."""
    return amount < 30 * _FIRST_GUESS[device.type]


def _endless(loader: TrainingLoader) -> Iterator[Batch]:
    for epoch in itertools.count(1):
        loader.seek(epoch, 0)
        yield from loader


def seconds_per_update(
    objective: Objective, config: Config, dataset: Dataset, ranks: Ranks, seconds: float
) -> float:
    """By rank 0's clock, and the same on every rank."""
    update, loader = build_update(objective, config, dataset, ranks)
    engine, batches, ranks = Engine(update), _endless(loader), update.strategy.ranks

    def timed(count: int) -> float:
        started = clock(ranks.device)
        for batch in itertools.islice(batches, count):
            engine.state.iteration += 1
            update(engine, batch)
        return ranks.broadcast(clock(ranks.device) - started)

    with contextlib.closing(loader), update.precision.backend_settings():
        timed(_WARM_UP)
        count, spent = 1, timed(1)
        while spent < seconds:  # in few laps, since a GPU idles between them
            lap = max(1, min(count, round((seconds - spent) * count / spent)))
            count, spent = count + lap, spent + timed(lap)
    return spent / count


def flops_in(
    seconds: float, trial: Callable[[float], tuple[Workload, Config, Dataset]], ranks: Ranks
) -> float:
    """What this machine does in that time, with the model that `trial` makes for as many FLOPs.

    A larger model runs at a higher rate, so the answer is tried again until the model stays the same.
    """
    budget, timed = seconds * _FIRST_GUESS[ranks.device.type] * ranks.size, None
    for _ in range(_ROUNDS):
        workload, config, dataset = trial(budget)
        cost, examples = flops.cost(workload, dataset), len(dataset.examples)
        if timed == (cost, config.batch_size):
            break
        timed = (cost, config.batch_size)
        per_epoch = math.ceil(examples / config.batch_size)
        each = seconds_per_update(workload.objective, config, dataset, ranks, min(SECONDS, seconds / 10))
        budget = float(
            f"{max(1e6, cost.total(per_epoch, examples, config) / per_epoch * seconds / each):.2e}"
        )
        del workload, dataset  # the next one needs the memory
    return budget
