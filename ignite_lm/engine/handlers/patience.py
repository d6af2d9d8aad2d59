"""What follows evaluations without gain: a lower learning rate, then a stop.

ignite's EarlyStopping is not used: it counts NaN as a gain, and has no minimum of epochs.
"""

from ignite_lm import console
from ignite_lm.config.schema import Config
from ignite_lm.engine.handlers.best import BestModel
from ignite_lm.engine.handlers.schedule import Schedule
from ignite_lm.engine.trainer import Trainer


def halve_on_plateau(best: BestModel, schedule: Schedule, config: Config) -> None:
    if config.plateau_patience and best.stale and best.stale % config.plateau_patience == 0:
        schedule.halve()
        console.say(f"No gain in {best.stale} evaluations: halving the learning rate.")


def stop_early(trainer: Trainer, best: BestModel, config: Config) -> None:
    may_stop = config.min_epochs * trainer.epoch_length <= trainer.state.iteration < trainer.total
    if config.patience and best.stale >= config.patience and may_stop:
        console.say(f"No gain in {best.metric} for {best.stale} evaluations: stopping.")
        trainer.terminate()
