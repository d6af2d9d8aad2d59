"""Saving what `save_pretrained` cannot: a model with its LoRA adapters merged in, or one that is sharded."""

import copy
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from ignite_lm.models.loading import public_name

ADAPTER = "adapter"  # its folder inside an export; at the top, from_pretrained would take it for the model
_FILE_BYTES = 1 << 27
Whole = Callable[[Tensor], Tensor]  # a parameter's values, wherever they are


def save_adapter(wrapper: Any, folder: Path, whole: Whole | None = None) -> None:
    """With any embeddings that train, which PeftModel.from_pretrained then loads too."""
    trains_rows = wrapper.get_input_embeddings().weight.requires_grad
    state = whole and {
        name: whole(t) if t.requires_grad or "lora_" in name else t
        for name, t in wrapper.state_dict(keep_vars=True).items()
    }
    wrapper.save_pretrained(folder, save_embedding_layers=trains_rows, state_dict=state)
    (folder / "README.md").unlink(missing_ok=True)  # peft's is an empty form
    # peft writes a set, in another order each time.
    settings = json.loads((folder / "adapter_config.json").read_text())
    settings["target_modules"] = sorted(settings["target_modules"])
    settings["base_model_name_or_path"] = public_name(settings["base_model_name_or_path"])
    (folder / "adapter_config.json").write_text(json.dumps(settings, indent=2) + "\n")


def _merged_tensors(model: Any, whole: Whole) -> Iterator[tuple[str, Tensor]]:
    seen, state = set(), model.state_dict(keep_vars=True)
    for name, tensor in state.items():
        name = name.replace(".modules_to_save.default.", ".")  # a classifier's head
        if "lora_" not in name and ".original_module." not in name and id(tensor) not in seen:
            seen.add(id(tensor))
            merged = whole(tensor).to("cpu", torch.float32 if tensor.is_floating_point() else None)
            if name.endswith(".base_layer.weight"):
                layer = model.get_submodule(place := name.removesuffix(".base_layer.weight"))
                down, up = (whole(state[f"{place}.lora_{side}.default.weight"]) for side in "AB")
                change = (up @ down * layer.scaling["default"]).cpu()
                merged = merged + (change.T if layer.fan_in_fan_out else change)
            yield name.replace(".base_layer.", "."), merged.contiguous()


def _pieces(tensors: Iterator[tuple[str, Tensor]]) -> Iterator[dict[str, Tensor]]:
    piece: dict[str, Tensor] = {}
    for name, tensor in tensors:
        piece[name] = tensor
        if sum(each.nbytes for each in piece.values()) >= _FILE_BYTES:
            yield piece
            piece.clear()
    yield from filter(None, [piece])


def save_in_pieces(model: Any, folder: Path | str, whole: Whole = Tensor.detach) -> None:
    """As a plain fp32 model, with only one file's tensors in memory at a time."""
    config, folder = copy.deepcopy(model.config), Path(folder)
    files: dict[str, str] = {}
    config.dtype, config.architectures = torch.float32, [type(model).__name__]
    config.save_pretrained(folder)
    if model.can_generate():
        model.generation_config.save_pretrained(folder)
    for number, piece in enumerate(_pieces(_merged_tensors(model, whole)), 1):
        save_file(piece, folder / (file := f"model-{number:05d}.safetensors"), {"format": "pt"})
        files |= dict.fromkeys(piece, file)
    if number == 1:
        (folder / file).replace(folder / "model.safetensors")
        return
    index = json.dumps({"metadata": {}, "weight_map": files}, indent=2)
    (folder / "model.safetensors.index.json").write_text(index)


def _copy_on_the_host(module: nn.Module) -> Any:
    """deepcopy takes a tensor from its memo, and so never copies one on the device."""
    memo: dict[int, Any] = {id(each): each.to("cpu", copy=True) for each in module.buffers()}
    memo |= {id(each): nn.Parameter(each.detach().to("cpu", copy=True)) for each in module.parameters()}
    return copy.deepcopy(module, memo)


def save_merged(wrapper: Any, folder: Path) -> None:
    """In fp32, on the host. A base that is in bf16 is so for want of memory, and goes a piece at a time."""
    model = wrapper.get_base_model()
    if all(param.dtype == torch.float32 for param in model.parameters()):
        _copy_on_the_host(wrapper).merge_and_unload().save_pretrained(folder)
    else:
        save_in_pieces(model, folder)
