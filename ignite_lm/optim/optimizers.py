"""Parameter groups, the optimizer, and its state by parameter name."""

from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from ignite_lm.config.schema import Config
from ignite_lm.errors import InputError
from ignite_lm.models.adapting import layer_stacks
from ignite_lm.objectives.base import Objective
from ignite_lm.optim.muon import Muon


def _groups(objective: Objective, config: Config) -> list[dict[str, Any]]:
    tables = {id(m.weight) for m in objective.modules() if isinstance(m, nn.Embedding)}
    hidden = {id(p) for layers in layer_stacks(objective) for p in layers.parameters()} - tables
    tokens = objective.model.get_input_embeddings().weight
    groups: dict[tuple[bool, float, bool], list[nn.Parameter]] = {}
    for param in objective.parameters():
        if param.requires_grad:
            muon = config.optimizer == "muon" and param.ndim == 2 and id(param) in hidden
            scale = config.embedding_lr_scale if param is tokens else 1.0
            groups.setdefault((muon, scale, param.ndim > 1), []).append(param)
    if not groups:
        raise InputError("Every parameter is frozen. Freeze less.")
    return [
        {"params": params, "muon": muon, "lr_scale": scale, "weight_decay": config.weight_decay * decays}
        # The first group is at --lr, since that is the one that stock loggers show.
        for (muon, scale, decays), params in sorted(groups.items(), key=lambda item: item[0][1] != 1)
    ]


def build_optimizer(objective: Objective, config: Config, dtype: torch.dtype) -> Optimizer:
    groups = _groups(objective, config)
    settings: dict[str, Any] = {"lr": config.lr, "eps": config.adam_eps, "fused": True}
    settings["betas"] = (config.adam_beta1, config.adam_beta2)
    if config.optimizer == "muon":
        return Muon(groups, torch.bfloat16 if dtype == torch.bfloat16 else torch.float32, **settings)
    return torch.optim.AdamW(groups, **settings)


class NamedState:
    """An optimizer's state by parameter name. Rates are not in it: they follow from the step."""

    def __init__(self, optimizer: Optimizer, module: nn.Module) -> None:
        self._optimizer, self._module = optimizer, module

    def _names(self) -> list[str]:
        names = {id(param): name for name, param in self._module.named_parameters()}
        params = [param for group in self._optimizer.param_groups for param in group["params"]]
        return [names.get(id(param), f"added.{at}") for at, param in enumerate(params)]

    def state_dict(self) -> dict[str, Any]:
        names = self._names()
        return {names[at]: slots for at, slots in self._optimizer.state_dict()["state"].items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        slots = {at: state[name] for at, name in enumerate(self._names()) if name in state}
        self._optimizer.load_state_dict(self._optimizer.state_dict() | {"state": slots})
