"""What changes a step's time and memory, and not its result."""

from dataclasses import replace
from typing import NamedTuple

import torch

from ignite_lm import console
from ignite_lm.config.schema import Config
from ignite_lm.data import sampling
from ignite_lm.data.loaders import Dataset
from ignite_lm.engine.compilation import Compilation
from ignite_lm.engine.objectives.base import Objective, StepSettings
from ignite_lm.engine.objectives.shapes import Shapes, row_multiple
from ignite_lm.engine.parallel.ranks import Ranks
from ignite_lm.engine.parallel.single import SingleProcess
from ignite_lm.engine.precision import Precision, choose_precision
from ignite_lm.errors import InputError
from ignite_lm.models.patches import compiling, gpu_attention
from ignite_lm.models.patches.model import apply_patches, enable_activation_checkpointing
from ignite_lm.models.patches.packed_weights import pack_weights

_SAMPLE = 256  # examples that the shapes are chosen from


class Acceleration(NamedTuple):
    compilation: Compilation
    cudnn_attention: bool  # in the training step, if its shapes are fixed


def _compiles(config: Config, device: torch.device) -> bool:
    return config.compile and compiling.suits(device)


def rounds_shapes(config: Config, device: torch.device) -> bool:
    """So much padding costs an eager CPU more time than it saves."""
    return device.type != "cpu" or _compiles(config, device)


def accelerate(
    objective: Objective, config: Config, ranks: Ranks, dtype: torch.dtype, train: Dataset | None
) -> Acceleration:
    """Patch the models, and set up activation checkpointing, rounded shapes and compilation."""
    for model in objective.parts().values():
        apply_patches(model, config.max_length)
        if config.activation_checkpointing:
            if not model.supports_gradient_checkpointing:
                raise InputError(
                    f"{type(model).__name__} has no --activation-checkpointing. Drop the option."
                )
            enable_activation_checkpointing(model)
    rounds, compiles = rounds_shapes(config, ranks.device), _compiles(config, ranks.device)
    if config.compile and not compiles:
        console.notice("--compile has no effect on a CPU, where the step is faster without it.")
    examples = train.examples if train else ()
    shapes = (
        Shapes.of(list(sampling.limited(examples, _SAMPLE)), config.max_length) if rounds and train else None
    )
    whole_layers = compiles or config.activation_checkpointing
    whole_layers |= config.shard and ranks.size > 1
    multiple = row_multiple(ranks.device, dtype)
    objective.configure_step(
        StepSettings(shapes, ranks.device, dtype, whole_layers, multiple, config.max_length)
    )
    full_batch = len(range(ranks.rank, min(config.batch_size, len(examples)), ranks.size))
    return Acceleration(
        Compilation(objective, shapes if compiles else None, full_batch),
        bool(
            shapes
            and shapes.uniform
            and gpu_attention.cudnn_suits(ranks.device, dtype, objective.parts().values())
        ),
    )


def set_to_work(
    objective: Objective, config: Config, ranks: Ranks, like: Dataset | None = None
) -> tuple[SingleProcess, Precision]:
    """For a model that is used and not trained. `like` has examples such as it will get."""
    config = replace(config, compile=False, activation_checkpointing=False, shard=False)
    name = choose_precision(config.precision, ranks.device, objective.model.config.model_type)
    strategy, precision = SingleProcess(objective.eval(), ranks), Precision(name, ranks.device)
    accelerate(objective, config, ranks, precision.dtype, like)
    pack_weights(objective)
    return strategy, precision
