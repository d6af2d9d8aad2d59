"""What changes a step's time and memory, and not its result: patches, activation checkpointing, compiling."""

from ignite_lm.config.schema import Config
from ignite_lm.errors import InputError
from ignite_lm.models.adapting import layer_stacks
from ignite_lm.objectives.base import Objective
from ignite_lm.patches.model import apply_patches, enable_activation_checkpointing


def accelerate(objective: Objective, config: Config) -> None:
    objective.avoids_cache = config.activation_checkpointing or config.compile
    for model in objective.parts().values():
        apply_patches(model)
        if config.activation_checkpointing:
            if not model.supports_gradient_checkpointing:
                raise InputError(
                    f"{type(model).__name__} has no --activation-checkpointing. Drop the option."
                )
            enable_activation_checkpointing(model)
    if config.compile:
        # Layer by layer: they share their code, and parameter names stay as they are.
        for layers in layer_stacks(objective):
            for layer in layers:
                layer.compile()
