"""What changes a step's time and memory, and not its result."""

import torch

from ignite_lm.config.schema import Config
from ignite_lm.data import sampling
from ignite_lm.data.loaders import Dataset
from ignite_lm.engines.compilation import Compilation
from ignite_lm.errors import InputError
from ignite_lm.objectives.base import Objective, StepSettings
from ignite_lm.objectives.shapes import Shapes
from ignite_lm.parallel.ranks import Ranks
from ignite_lm.patches.model import apply_patches, enable_activation_checkpointing

_SAMPLE = 256  # examples that the shapes are chosen from


def rounds_shapes(config: Config, device: torch.device) -> bool:
    """Padding costs an eager CPU time, and saves it none."""
    return device.type != "cpu" or config.compile


def accelerate(
    objective: Objective, config: Config, ranks: Ranks, dtype: torch.dtype, train: Dataset
) -> Compilation:
    """Patch the models, and set up activation checkpointing, rounded shapes and compilation."""
    for model in objective.parts().values():
        apply_patches(model)
        if config.activation_checkpointing:
            if not model.supports_gradient_checkpointing:
                raise InputError(
                    f"{type(model).__name__} has no --activation-checkpointing. Drop the option."
                )
            enable_activation_checkpointing(model)
    rounds = rounds_shapes(config, ranks.device)
    shapes = Shapes.of(list(sampling.limited(train.examples, _SAMPLE)), config.max_length) if rounds else None
    # A run of the first release keeps its dropout masks, which depend on the last layer's shape.
    whole_layers = config.compile or config.activation_checkpointing or config.rules == 1
    whole_layers |= config.shard and ranks.size > 1
    objective.configure_step(StepSettings(shapes, ranks.device, dtype, whole_layers))
    full_batch = len(range(ranks.rank, min(config.batch_size, len(train.examples)), ranks.size))
    return Compilation(objective, shapes if config.compile else None, full_batch)
