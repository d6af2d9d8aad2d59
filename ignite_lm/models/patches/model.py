"""The patches of a whole transformers model, and the replacing of a module's `forward`."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from ignite_lm.models.patches import probe
from ignite_lm.models.patches.attention import replace_attention
from ignite_lm.models.patches.autocast import skip_adapter_casts
from ignite_lm.models.patches.layers import replace_layers
from ignite_lm.models.patches.short_convolution import replace_short_convolutions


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


def _patch(model: Any) -> None:
    replace_layers(model, layer_stacks(model))
    replace_short_convolutions(model)
    replace_attention(model)


def apply_patches(model: Any, length: int = 16) -> None:
    """Unless the whole model then differs from the stock one, on texts of up to `length` tokens."""
    # It reads the ids back from the device at each step, to warn of padding that our batches account for.
    model.base_model.warn_if_padding_and_no_attention_mask = _no_warning
    skip_adapter_casts(model)
    modules = [(each, dict(each.named_children()), "forward" in vars(each)) for each in model.modules()]
    configs = [each.config for each in model.modules() if isinstance(each, PreTrainedModel)]
    attentions = [config._attn_implementation for config in configs]

    def hidden() -> torch.Tensor:
        ids = torch.tensor(probe.texts(model, length)[1:], device=model.device)
        decoder = {"decoder_input_ids": ids} if model.config.is_encoder_decoder else {}
        return model.base_model(input_ids=ids, attention_mask=torch.ones_like(ids), **decoder)[0]

    def patched() -> torch.Tensor:
        _patch(model)
        return hidden()

    if probe.agrees(model, hidden, patched):
        return
    for module, children, had_forward in modules:
        for name, child in children.items():
            setattr(module, name, child.train(module.training))
        if not had_forward:
            vars(module).pop("forward", None)
    for config, attention in zip(configs, attentions, strict=True):
        config._attn_implementation = attention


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
