"""Choosing what trains in a loaded model: freezing, LoRA adapters, and single rows of the embeddings."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ignite_lm import console
from ignite_lm.config.groups import AdapterOptions
from ignite_lm.config.schema import Config
from ignite_lm.errors import InputError, first_line
from ignite_lm.models.loading import read_architecture
from ignite_lm.models.patches.model import layer_stacks
from ignite_lm.models.scratch import position_tables
from ignite_lm.store import exports

# Mamba's kernels read these weights themselves, and would go round an adapter.
_READ_DIRECTLY = (".mixer.out_proj", ".mixer.dt_proj", ".mamba.out_proj", ".mamba.dt_proj")


def _is_linear(module: nn.Module) -> bool:
    """A router may be a subclass, and return something else."""
    name = type(module).__name__
    return (isinstance(module, nn.Linear) or name == "Conv1D") and "Router" not in name


def keeps_base(config: Config) -> bool:
    """Whether the weights that do not train stay as --model has them."""
    from_model = config.model and not (config.weights or config.random_init)
    return bool(AdapterOptions.of(config).lora_rank and from_model)


def base_dtype(config: Config, in_bf16: bool) -> torch.dtype:
    """With `in_bf16`, a model that is stored in bf16 stays so."""
    if not (in_bf16 and config.model):
        return torch.float32
    return torch.bfloat16 if read_architecture(config.model).dtype == torch.bfloat16 else torch.float32


def _targets(model: Any, wanted: Sequence[str]) -> list[str]:
    head = model.get_output_embeddings()
    linear = [name for name, module in model.named_modules() if _is_linear(module) and module is not head]
    linear = [name for name in linear if not name.endswith(_READ_DIRECTLY) and not is_head(model, name)]
    ends = [end.strip() for names in wanted for end in names.split(",") if end.strip() != "all-linear"]
    for end in ends:
        if not any(f".{name}".endswith(f".{end}") for name in linear):
            there = dict.fromkeys(name.rpartition(".")[2] for name in linear)
            raise InputError(
                f"--lora-target {end}: the model has no such layer. It has {console.some(there, 20)}."
            )
    return [name for name in linear if not ends or f".{name}".endswith(tuple(f".{end}" for end in ends))]


def is_head(model: Any, name: str) -> bool:
    """Whether this part belongs to a classifier's new head, which is trained whole."""
    has_one = model.get_output_embeddings() is None and model.base_model is not model
    return has_one and (".pooler." in name or not name.startswith(f"{model.base_model_prefix}."))


def load_adapter(wrapper: Any, folder: str) -> None:
    import peft

    if damaged := exports.damaged_file(Path(folder).expanduser()):
        raise InputError(f"{damaged} is damaged. Restore it, or export the adapter again.")
    weights = peft.load_peft_weights(str(Path(folder).expanduser()), device="cpu")
    try:
        unused = peft.set_peft_model_state_dict(wrapper, weights).unexpected_keys
    except RuntimeError as error:
        unused = [" ".join(str(error).split("\n")[1:2]).strip()]
    if unused:
        raise InputError(
            f"The adapter in {folder} does not fit the model: {console.some(unused, 2)}. "
            "Name its own base with --model."
        )


def add_adapters(model: Any, config: AdapterOptions) -> Any:
    """Change `model` in place, and return peft's wrapper of it."""
    try:
        import peft
    except ImportError:
        raise InputError("--lora-rank needs peft. Run `pip install peft`.") from None
    targets, rank = _targets(model, config.lora_target), config.lora_rank or 0
    if experts := sum(p.numel() for name, p in model.named_parameters() if "experts" in name and p.ndim == 3):
        console.remark(
            f"LoRA does not reach this model's experts, so their {experts:,} parameters stay as they are."
        )
    heads = [
        n for n, m in model.named_modules() if is_head(model, f"{n}.") and list(m.parameters(recurse=False))
    ]
    transposed = any(not isinstance(model.get_submodule(name), nn.Linear) for name in targets)
    settings = peft.LoraConfig(
        r=rank,
        lora_alpha=config.lora_alpha or 2 * rank,
        lora_dropout=config.lora_dropout,
        target_modules=targets,
        fan_in_fan_out=transposed,
        modules_to_save=heads or None,
    )
    try:
        wrapper = peft.get_peft_model(model, settings)
    except (ValueError, TypeError) as error:
        raise InputError(
            f"peft cannot add adapters to a {model.config.model_type} model: {first_line(error)}. "
            "Drop --lora-rank; --freeze-layers saves memory too."
        ) from None
    if config.adapter:
        load_adapter(wrapper, config.adapter)
    return wrapper


def depth(model: Any) -> int:
    return max(map(len, layer_stacks(model)), default=0)


def _freeze(model: Any, config: AdapterOptions) -> None:
    if config.freeze_embeddings:
        for table in (model.get_input_embeddings(), *position_tables(model)):
            table.requires_grad_(False)
    if config.freeze_layers:
        if config.freeze_layers > depth(model):
            raise InputError(
                f"--freeze-layers {config.freeze_layers}: the model has only {depth(model)}. Lower it."
            )
        for layers in layer_stacks(model):
            layers[: config.freeze_layers].requires_grad_(False)


def _train_rows(matrix: Any, rows: Sequence[int]) -> None:
    """The other rows get a zero gradient and no weight decay, which leaves them as they are."""
    masks = {matrix.device: torch.zeros(len(matrix), 1).index_fill_(0, torch.tensor(rows), 1)}

    def masked(gradient: Tensor) -> Tensor:
        if gradient.device not in masks:
            masks[gradient.device] = next(iter(masks.values())).to(gradient.device)
        return gradient * masks[gradient.device]

    matrix.requires_grad_(True).register_hook(masked)
    matrix.decays, matrix.trained_rows = False, masks[matrix.device]


def choose_what_trains(objective: Any, config: Config) -> None:
    model, own = objective.model, AdapterOptions.of(config)
    if not (own.lora_rank or own.freeze_embeddings or own.freeze_layers):
        return
    tables = [
        table for table in (model.get_input_embeddings(), model.get_output_embeddings()) if table is not None
    ]
    if own.lora_rank:
        objective.adapters.append(add_adapters(model, own))
        for table in tables if config.add_token else ():  # no adapter reaches the new rows
            table.requires_grad_(True)
    _freeze(model, own)
    for table in tables if own.token_rows else ():
        if not table.weight.requires_grad:
            _train_rows(table.weight, own.token_rows or ())
    for param in model.parameters():
        if param.requires_grad:  # what trains is fp32, in a base of any type
            param.data = param.data.float()
    objective.saves_frozen = not keeps_base(config)
