"""Choosing what trains in a loaded model: freezing, LoRA adapters, and single rows of the embeddings."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ignite_lm import console
from ignite_lm.config.schema import FinetuningConfig
from ignite_lm.errors import InputError, first_line
from ignite_lm.models.scratch import position_tables
from ignite_lm.patches.model import layer_stacks

# Mamba's kernels read these weights themselves, and would go round an adapter.
_READ_DIRECTLY = (".mixer.out_proj", ".mixer.dt_proj", ".mamba.out_proj", ".mamba.dt_proj")


def _is_linear(module: nn.Module) -> bool:
    """Exactly: a subclass, such as a router, may return something else."""
    return type(module) is nn.Linear or type(module).__name__ == "Conv1D"


def _targets(model: Any) -> list[str]:
    head = model.get_output_embeddings()
    linear = (name for name, module in model.named_modules() if _is_linear(module) and module is not head)
    return [name for name in linear if not name.endswith(_READ_DIRECTLY)]


def add_adapters(model: Any, config: FinetuningConfig) -> Any:
    """Change `model` in place, and return peft's wrapper of it."""
    try:
        import peft
    except ImportError:
        raise InputError("--lora-rank needs peft. Run `pip install peft`.") from None
    targets, rank = _targets(model), config.lora_rank or 0
    if experts := sum(p.numel() for name, p in model.named_parameters() if "experts" in name and p.ndim == 3):
        console.notice(
            f"LoRA does not reach this model's experts, so their {experts:,} parameters stay as they are."
        )
    transposed = any(type(model.get_submodule(name)) is not nn.Linear for name in targets)
    settings = peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules=targets, fan_in_fan_out=transposed)
    try:
        return peft.get_peft_model(model, settings)
    except (ValueError, TypeError) as error:
        raise InputError(
            f"peft cannot add adapters to a {model.config.model_type} model: {first_line(error)}. "
            "Drop --lora-rank; --freeze-layers saves memory too."
        ) from None


def _freeze(model: Any, config: FinetuningConfig) -> None:
    if config.freeze_embeddings:
        for table in (model.get_input_embeddings(), *position_tables(model)):
            table.requires_grad_(False)
    if config.freeze_layers:
        stacks = layer_stacks(model)
        if config.freeze_layers > (depth := max(map(len, stacks), default=0)):
            raise InputError(f"--freeze-layers {config.freeze_layers}: the model has only {depth}. Lower it.")
        for layers in stacks:
            layers[: config.freeze_layers].requires_grad_(False)


def _train_rows(matrix: Any, rows: Sequence[int]) -> None:
    """The other rows get a zero gradient and no weight decay, which leaves them as they are."""
    masks = {matrix.device: torch.zeros(len(matrix), 1).index_fill_(0, torch.tensor(rows), 1)}

    def masked(gradient: Tensor) -> Tensor:
        if gradient.device not in masks:
            masks[gradient.device] = next(iter(masks.values())).to(gradient.device)
        return gradient * masks[gradient.device]

    matrix.requires_grad_(True).register_hook(masked)
    matrix.decays = False


def choose_what_trains(objective: Any, config: FinetuningConfig) -> None:
    model = objective.model
    tables = (model.get_input_embeddings(), model.get_output_embeddings())
    if config.lora_rank:
        objective.adapters.append(add_adapters(model, config))
        for table in tables if config.add_token else ():  # no adapter reaches the new rows
            table.requires_grad_(True)
    _freeze(model, config)
    for table in tables if config.token_rows else ():
        if not table.weight.requires_grad:
            _train_rows(table.weight, config.token_rows or ())
