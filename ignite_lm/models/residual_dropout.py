"""Dropout for architectures that have none. It is made of hooks, so an export is the stock model."""

from typing import Any

from torch import Tensor, nn

from ignite_lm.errors import InputError
from ignite_lm.models.patches.layers import dropout
from ignite_lm.models.scratch import output_projections


def add_residual_dropout(model: Any, p: float) -> None:
    def hook(module: nn.Module, inputs: Any, output: Tensor) -> Tensor:
        return dropout(output, p) if module.training else output

    if not (projections := output_projections(model)):
        raise InputError(
            f"--residual-dropout does not know the layers of {model.config.model_type}. Use --dropout."
        )
    for module in (model.get_input_embeddings(), *projections):
        module.register_forward_hook(hook)
