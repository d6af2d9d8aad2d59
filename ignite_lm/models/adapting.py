"""Choosing what trains in a loaded model: freezing, and LoRA adapters."""

from typing import Any

from ignite_lm.config.schema import FinetuningConfig
from ignite_lm.errors import InputError
from ignite_lm.models.scratch import position_tables
from ignite_lm.patches.model import layer_stacks


def add_adapters(model: Any, rank: int) -> Any:
    """Change `model` in place, and return peft's wrapper of it."""
    try:
        import peft
    except ImportError:
        raise InputError("--lora-rank needs peft. Run `pip install peft`.") from None
    transposed = any(type(module).__name__ == "Conv1D" for module in model.modules())
    settings = peft.LoraConfig(
        r=rank, lora_alpha=2 * rank, target_modules="all-linear", fan_in_fan_out=transposed
    )
    return peft.get_peft_model(model, settings)


def freeze(model: Any, config: FinetuningConfig) -> None:
    if config.freeze_embeddings:
        for table in (model.get_input_embeddings(), *position_tables(model)):
            table.requires_grad_(False)
    if config.freeze_layers:
        stacks = layer_stacks(model)
        if config.freeze_layers > (depth := max(map(len, stacks), default=0)):
            raise InputError(f"--freeze-layers {config.freeze_layers}: the model has only {depth}. Lower it.")
        for layers in stacks:
            layers[: config.freeze_layers].requires_grad_(False)
