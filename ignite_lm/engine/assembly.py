"""An objective's update, put together from its strategy, precision, compilation and optimizer."""

from ignite_lm.config.schema import Config
from ignite_lm.data.loaders import Dataset, TrainingLoader
from ignite_lm.engine.acceleration import accelerate
from ignite_lm.engine.objectives.base import Objective
from ignite_lm.engine.optimizers import build_optimizer
from ignite_lm.engine.parallel.ranks import Ranks
from ignite_lm.engine.parallel.strategies import choose_strategy
from ignite_lm.engine.precision import Precision, choose_precision
from ignite_lm.engine.update import Update
from ignite_lm.models.patches.packed_weights import pack_weights


def build_update(
    objective: Objective, config: Config, dataset: Dataset, ranks: Ranks
) -> tuple[Update, TrainingLoader]:
    """With the loader that feeds it."""
    strategy = choose_strategy(objective, ranks, config.shard)
    ranks = strategy.ranks
    name = choose_precision(config.precision, ranks.device, objective.model.config.model_type)
    precision = Precision(name, ranks.device)
    acceleration = accelerate(objective, config, ranks, precision.dtype, dataset)
    strategy.distribute(precision.dtype)
    if not (objective.adapters or config.compile):  # an adapter's gradient passes through the frozen layers
        pack_weights(objective, only_frozen=True)
    optimizer = build_optimizer(objective, config, precision.dtype)
    update = Update(strategy, optimizer, precision, acceleration, config)
    # On a CPU the threads would take their time from the step.
    workers = int(ranks.device.type != "cpu") if config.num_workers is None else config.num_workers
    loader = TrainingLoader(dataset, config.batch_size, config.seed, ranks.rank, ranks.size, workers)
    loader.ahead = update.prepare_ahead
    return update, loader
