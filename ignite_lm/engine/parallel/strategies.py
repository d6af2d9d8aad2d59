"""Which way a run's model is spread over its ranks."""

from ignite_lm import console
from ignite_lm.engine.objectives.base import Objective
from ignite_lm.engine.parallel.ddp import DataParallel
from ignite_lm.engine.parallel.ranks import Ranks
from ignite_lm.engine.parallel.single import SingleProcess

Strategy = SingleProcess


def choose_strategy(objective: Objective, ranks: Ranks, shard: bool) -> Strategy:
    if ranks.size == 1:
        if shard:
            console.notice("--shard has no effect on one process. Start several with torchrun.")
        return SingleProcess(objective, ranks)
    if not shard:
        return DataParallel(objective, ranks)
    from ignite_lm.engine.parallel.fsdp import FullySharded  # FSDP is slow to import

    return FullySharded(objective, ranks)
