"""Using a sharded model outside the training step, from any rank at any time."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ignite_lm import shards
from ignite_lm.engine.objectives.base import Objective
from ignite_lm.engine.parallel.ranks import Ranks
from ignite_lm.engine.parallel.requests import Requests

_KEPT_ON_A_CPU = 1 << 27  # bytes


class Gathering:
    """`root` holds the weights that are in none of the `layers`. Both are FSDP modules."""

    def __init__(self, objective: Objective, root: Any, layers: Sequence[Any], ranks: Ranks) -> None:
        self.requests, self._ranks, self._layers, self._root = Requests(ranks), ranks, layers, root
        self.in_step = False  # then the ranks make the same calls, and FSDP needs no help
        self._depth, self._room = 0, 0
        self._kept: list[Any] = []
        inside = {id(param) for layer in layers for param in layer.parameters()}
        self._in_root = next(name for name, param in objective.named_parameters() if id(param) not in inside)
        self._objective = objective
        self._units = {
            unit: self.requests.add(functools.partial(self._unshard, unit)) for unit in (root, *layers)
        }
        self._tensors = {
            id(param): self.requests.add(functools.partial(_whole, param)) for param in objective.parameters()
        }
        for layer in layers:
            layer.register_forward_pre_hook(lambda layer, _: self._need(layer), prepend=True)
        for module in objective.modules():
            if module is objective or isinstance(module, PreTrainedModel):  # an encoder is called by itself
                module.register_forward_pre_hook(lambda *_: self._enter_model(), prepend=True)
                module.register_forward_hook(lambda *_: self._leave(), always_call=True)
        self._wanted: Any = None

    def whole(self, tensor: Tensor) -> Tensor:
        """A parameter's values, on the rank that asks."""
        return (
            self.requests.ask(self._tensors[id(tensor)]) if id(tensor) in self._tensors else tensor.detach()
        )

    @contextlib.contextmanager
    def repeated_use(self) -> Iterator[None]:
        """Inside this, layers stay gathered from one call to the next, as far as memory allows."""
        device = self._ranks.device
        if not self._depth:
            self._room = torch.cuda.mem_get_info(device)[0] // 2 if device.type == "cuda" else _KEPT_ON_A_CPU
        self._depth += 1
        try:
            yield
        finally:
            self._leave()

    def _enter_model(self) -> None:
        self._depth += 1
        self._need(self._root)

    def _leave(self) -> None:
        self._depth -= 1
        if not (self._depth or self.in_step):  # handlers and the optimizer work on the shards
            for layer in self._kept:
                layer.set_reshard_after_forward(True)
            for unit in self._units:
                unit.reshard()
            self._kept, self._room = [], 0

    def _is_gathered(self, unit: Any) -> bool:
        param = (
            self._objective.get_parameter(self._in_root) if unit is self._root else next(unit.parameters())
        )
        return not shards.is_sharded(param)

    def _need(self, unit: Any) -> None:
        if self.in_step or self._is_gathered(unit):
            return
        self._wanted = unit
        self.requests.ask(self._units[unit])
        self._wanted = None
        size = sum(param.nbytes for param in unit.parameters())
        if unit is not self._root and size <= self._room:
            self._room -= size
            self._kept.append(unit)
            unit.set_reshard_after_forward(False)

    def _unshard(self, unit: Any) -> None:
        keep = unit is self._wanted or self._is_gathered(unit)
        with torch.inference_mode(False):  # FSDP uses the same tensors again in training
            unit.reshard()  # or this rank would not take part
            unit.unshard()
            if not keep:
                unit.reshard()


def _whole(param: nn.Parameter) -> Tensor:
    return shards.whole(param.detach())
