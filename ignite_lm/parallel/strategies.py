"""Which way a run's model is spread over its ranks."""

from ignite_lm.objectives.base import Objective
from ignite_lm.parallel.ddp import DataParallel
from ignite_lm.parallel.ranks import Ranks
from ignite_lm.parallel.single import SingleProcess

Strategy = SingleProcess


def choose_strategy(objective: Objective, ranks: Ranks) -> Strategy:
    return (SingleProcess if ranks.size == 1 else DataParallel)(objective, ranks)
