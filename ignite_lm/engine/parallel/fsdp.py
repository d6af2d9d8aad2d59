"""Sharding, by FSDP2: each rank holds a slice of the rows of every weight, gradient and optimizer state."""

import contextlib
import dataclasses
import functools
import os
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.optim import Optimizer

from ignite_lm import shards
from ignite_lm.engine.objectives.base import Objective
from ignite_lm.engine.parallel.gathering import Gathering
from ignite_lm.engine.parallel.ranks import Ranks
from ignite_lm.engine.parallel.single import SingleProcess, total_norm
from ignite_lm.errors import InputError, first_line
from ignite_lm.models import merging
from ignite_lm.models.patches import allocator
from ignite_lm.models.patches.model import layer_stacks


@functools.cache
def _mesh(device: str, replicas: int, size: int) -> DeviceMesh:
    if replicas == 1:
        return init_device_mesh(device, (size,))
    return init_device_mesh(device, (replicas, size), mesh_dim_names=("replicate", "shard"))


def _sharing_ranks(ranks: Ranks) -> int:
    """Those of a node. All ranks share one copy if the nodes have one each, or differ."""
    own = int(os.environ.get("LOCAL_WORLD_SIZE", ranks.size))
    most, fewest = ranks.max([own, -own])
    return own if most == -fewest > 1 else ranks.size


def _check(objective: Objective) -> None:
    for model in objective.parts().values():
        for name, value in model.config.to_dict().items():
            if "layerdrop" in name and value:
                raise InputError(
                    f"--shard needs every rank to run every layer, and this model's {name} skips some. "
                    "Add --dropout 0, or set it to 0 in the model's config."
                )


def _own_layers(objective: Objective) -> list[Any]:
    """Those whose weights are used nowhere else."""
    uses = Counter(id(param) for _, param in objective.named_parameters(remove_duplicate=False))
    layers = [layer for stack in layer_stacks(objective) for layer in stack]
    return [layer for layer in layers if all(uses[id(param)] == 1 for param in layer.parameters())]


class _Root(nn.Module):
    """It holds the embeddings and heads, which so stay gathered while the chunked loss reads them."""

    def __init__(self, objective: Objective) -> None:
        super().__init__()
        self.objective = objective

    def forward(self, work: Callable[[], Any]) -> Any:
        return work()


def _take_own_rows(module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    for name, param in module.named_parameters(prefix.rstrip("."), recurse=False):
        if name in state and shards.is_sharded(param):
            state[name] = shards.spread(state[name], param)


class FullySharded(SingleProcess):
    is_whole = False
    _root: Any

    def __init__(self, objective: Objective, ranks: Ranks) -> None:
        _check(objective)
        self._start(objective, ranks)  # the whole model never goes to the device
        self._plain_ranks, size = ranks, _sharing_ranks(ranks)
        self.ranks = dataclasses.replace(ranks, meanwhile=lambda: self._gathering.requests.serve())
        self._mesh = _mesh(ranks.device.type, ranks.size // size, size)
        self.gradient_scale, self.writers = ranks.size, size  # FSDP averages

    def distribute(self, dtype: torch.dtype) -> None:
        objective, layers = self.objective, _own_layers(self.objective)
        notes = {name: vars(param) for name, param in objective.named_parameters()}
        self._root = root = _Root(objective)
        # Under autocast the backward pass would otherwise keep a cast of every layer's whole weights.
        half = MixedPrecisionPolicy(dtype, reduce_dtype=torch.float32, output_dtype=torch.float32)
        policy = MixedPrecisionPolicy() if dtype == torch.float32 else half
        try:
            for layer in layers:
                fully_shard(layer, mesh=self._mesh, reshard_after_forward=True, mp_policy=policy)
            fully_shard(root, mesh=self._mesh, reshard_after_forward=False)
        except (ValueError, NotImplementedError) as error:
            raise InputError(f"FSDP cannot shard this model: {first_line(error)}. Drop --shard.") from None
        if self.ranks.device.type == "cpu":  # asked for a mean, torch 2.8's gloo gives the sum
            for unit in (self._root, *layers):
                unit.set_force_sum_reduction_for_comms(True)
        for name, param in objective.named_parameters():
            vars(param).update(notes[name])
        # By default FSDP prefetches by the order of past calls, which generation makes differ between ranks.
        for before, layer in zip(layers[:1] + layers, layers, strict=False):
            layer.set_modules_to_backward_prefetch([before])
        with torch.no_grad():
            self._root(lambda: None)  # FSDP takes the first module that is called for the root
        self._root.reshard()
        if self.ranks.device.type == "cpu":
            allocator.prefer_memory()
        self._gathering = Gathering(objective, self._root, layers, self._plain_ranks)
        for module in objective.modules():
            module.register_load_state_dict_pre_hook(_take_own_rows)
        objective.whole = self._gathering.whole
        for model in objective.parts().values():
            model.save_pretrained = functools.partial(merging.save_in_pieces, model, whole=objective.whole)
            if model.can_generate():  # or transformers would make all ranks generate together
                model.generate = functools.partial(model.generate, synced_gpus=False)

    def wrap(self, loss: nn.Module) -> Callable[..., Any]:
        return lambda *arguments: self._root(functools.partial(loss, *arguments))

    def passes(self, own: int) -> int:
        return self.ranks.max([own])[0]

    @contextlib.contextmanager
    def gradient_sync(self, enabled: bool) -> Iterator[None]:
        """Gradients are scattered within a node at every pass, or a rank would hold them whole."""
        self._root.set_requires_all_reduce(enabled)
        self._gathering.in_step = True
        try:
            yield
        finally:
            self._gathering.in_step = False

    @torch.no_grad()
    def _norm(self, gradients: Sequence[Tensor]) -> Tensor:
        for param in self.objective.parameters():
            # A hook did this, on the parameter that sharding has replaced.
            if param.grad is not None and (rows := getattr(param, "trained_rows", None)) is not None:
                param.trained_rows = rows = rows.to(self.ranks.device)  # type: ignore[attr-defined]
                shards.local(param.grad).mul_(shards.own_rows(rows, param))
        squared = total_norm([shards.local(each) for each in gradients]).square()
        dist.all_reduce(squared, group=self._mesh.get_group(self._mesh.ndim - 1))
        return squared.sqrt()

    def repeated_use(self) -> AbstractContextManager[Any]:
        return self._gathering.repeated_use()

    def placed(self, saved: Any, now: Callable[[], Any]) -> Any:
        example = next(self.objective.parameters())

        def place(leaf: Any, current: Any) -> Any:
            spread = isinstance(leaf, shards.Parts) or (
                isinstance(leaf, Tensor) and shards.is_sharded(current)
            )
            return shards.spread(leaf, example) if spread else leaf

        return shards.map_leaves(place, saved, now())

    def load_optimizer_state(self, optimizer: Optimizer, state: Mapping[str, Any]) -> None:
        params = dict(self.objective.named_parameters())

        def place(name: str, slot: Tensor) -> Tensor:
            return shards.spread(slot, params[name]) if slot.ndim and name in params else slot.clone()

        spread = {
            name: {key: place(name, slot) for key, slot in slots.items()} for name, slots in state.items()
        }
        super().load_optimizer_state(optimizer, spread)
