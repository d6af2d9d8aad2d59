"""The patches of a whole transformers model, and the replacing of a module's `forward`."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn

from ignite_lm.patches.attention import replace_attention
from ignite_lm.patches.autocast import skip_adapter_casts
from ignite_lm.patches.layers import replace_layers
from ignite_lm.patches.rotary import replace_rotations
from ignite_lm.patches.short_convolution import replace_short_convolutions


def layer_stacks(model: nn.Module) -> list[nn.ModuleList]:
    """The lists of transformer layers: one, or an encoder's and a decoder's.

    They are the outermost lists whose first member is made of several modules, one of them with a matrix.
    """
    if not isinstance(model, nn.ModuleList):
        return [stack for child in model.children() for stack in layer_stacks(child)]
    parts = list(model[0].modules()) if len(model) else []
    has_matrix = any(param.ndim > 1 for part in parts[1:] for param in part.parameters(recurse=False))
    return [model] if has_matrix and len(parts) > 3 else []


def _no_warning(*arguments: Any, **options: Any) -> None: ...


def apply_patches(model: Any) -> None:
    # It reads the ids back from the device at each step, to warn of padding that our batches account for.
    model.base_model.warn_if_padding_and_no_attention_mask = _no_warning
    replace_layers(model, layer_stacks(model))
    replace_rotations(model)
    skip_adapter_casts(model)
    replace_short_convolutions(model)
    replace_attention(model)


@contextlib.contextmanager
def replaced_forward(module: nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    """The caller checks that the model does call `module`, and what it makes of the result."""
    before = vars(module).get("forward")
    module.forward = forward
    try:
        yield
    finally:
        del module.forward
        if before:
            module.forward = before


def enable_activation_checkpointing(model: Any) -> None:
    # The second is its name in older releases.
    enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
    enable()


def freeze_unsaved(model: Any) -> None:
    """Loading makes Marian's fixed positions trainable, and saving would then drop what they had learnt."""
    unsaved = getattr(model, "_keys_to_ignore_on_save", None) or ()
    for name, param in model.named_parameters():
        if name in unsaved:
            param.requires_grad_(False)
