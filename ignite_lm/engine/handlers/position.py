"""The place in the data and the random state, both set from the step."""

import random

import numpy as np

from ignite_lm.data import sampling
from ignite_lm.data.loaders import TrainingLoader
from ignite_lm.engine.parallel.ranks import Ranks
from ignite_lm.engine.trainer import Trainer
from ignite_lm.engine.update import seed_torch


def seek_data(trainer: Trainer, loader: TrainingLoader) -> None:
    loader.seek(trainer.state.epoch, trainer.state.iteration % trainer.epoch_length)


def reseed(trainer: Trainer, seed: int, ranks: Ranks) -> None:
    """So that what users' handlers draw is the same after a resume."""
    drawn = seed_torch(ranks.device, sampling.HANDLERS, seed, trainer.state.iteration, ranks.rank)
    random.seed(drawn)
    np.random.seed(drawn % 2**32)
