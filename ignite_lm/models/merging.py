"""Saving a model that has LoRA adapters: the adapters alone, and the plain model with them merged in."""

import copy
import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

ADAPTER = "adapter"  # its folder inside an export; at the top, from_pretrained would take it for the model
_SHARD_BYTES = 1 << 28


def save_adapter(wrapper: Any, folder: Path) -> None:
    """With any embeddings that train, which PeftModel.from_pretrained then loads too."""
    trains_rows = wrapper.get_input_embeddings().weight.requires_grad
    wrapper.save_pretrained(folder, save_embedding_layers=trains_rows)
    (folder / "README.md").unlink(missing_ok=True)  # peft's is an empty form
    # peft writes a set, in another order each time.
    settings = json.loads((folder / "adapter_config.json").read_text())
    settings["target_modules"] = sorted(settings["target_modules"])
    (folder / "adapter_config.json").write_text(json.dumps(settings, indent=2) + "\n")


def _merged_tensors(model: Any) -> Iterator[tuple[str, Tensor]]:
    seen = set()
    for name, tensor in model.state_dict(keep_vars=True).items():
        name = name.replace(".modules_to_save.default.", ".")  # a classifier's head
        if "lora_" not in name and ".original_module." not in name and id(tensor) not in seen:
            seen.add(id(tensor))
            merged = tensor.detach().to("cpu", torch.float32 if tensor.is_floating_point() else None)
            if name.endswith(".base_layer.weight"):
                layer = model.get_submodule(name.removesuffix(".base_layer.weight"))
                merged = merged + layer.get_delta_weight("default").detach().cpu()
            yield name.replace(".base_layer.", "."), merged.contiguous()


def _shards(tensors: Iterator[tuple[str, Tensor]]) -> Iterator[dict[str, Tensor]]:
    shard: dict[str, Tensor] = {}
    for name, tensor in tensors:
        shard[name] = tensor
        if sum(each.nbytes for each in shard.values()) >= _SHARD_BYTES:
            yield shard
            shard.clear()
    yield from filter(None, [shard])


def save_merged(wrapper: Any, folder: Path) -> None:
    """In fp32. A base in bf16 is merged a shard at a time, since it is in bf16 for want of memory."""
    model = wrapper.get_base_model()
    if all(param.dtype == torch.float32 for param in model.parameters()):
        copy.deepcopy(wrapper).merge_and_unload().save_pretrained(folder)
        return
    config = copy.deepcopy(model.config)
    files: dict[str, str] = {}
    config.dtype, config.architectures = torch.float32, [type(model).__name__]
    config.save_pretrained(folder)
    if model.can_generate():
        model.generation_config.save_pretrained(folder)
    for number, shard in zip(itertools.count(1), _shards(_merged_tensors(model))):
        save_file(shard, folder / (file := f"model-{number:05d}.safetensors"), {"format": "pt"})
        files |= dict.fromkeys(shard, file)
    (folder / "model.safetensors.index.json").write_text(
        json.dumps({"metadata": {}, "weight_map": files}, indent=2)
    )
