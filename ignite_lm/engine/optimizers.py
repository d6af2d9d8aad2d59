"""Parameter groups, and the optimizer that the settings ask for."""

from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from ignite_lm import console
from ignite_lm.config.schema import Config
from ignite_lm.engine.muon import Muon
from ignite_lm.engine.objectives.base import Objective
from ignite_lm.errors import InputError
from ignite_lm.models.induction_init import hold_constant
from ignite_lm.models.patches.fused_step import has_fused_step
from ignite_lm.models.patches.model import layer_stacks
from ignite_lm.models.scratch import output_projections


def _groups(objective: Objective, config: Config) -> list[dict[str, Any]]:
    tables = {id(m.weight) for m in objective.modules() if isinstance(m, nn.Embedding)}
    stacks = layer_stacks(objective)
    if config.optimizer == "muon" and not stacks:
        console.notice("Muon finds no stack of layers in this model, so AdamW trains all of it.")
    hidden = {id(p) for layers in stacks for p in layers.parameters()} - tables
    tokens = objective.model.get_input_embeddings().weight
    residual = {id(p) for projection in output_projections(objective) for p in projection.parameters()}
    if config.residual_lr_scale != 1 and not residual:
        kind = objective.model.config.model_type
        raise InputError(f"--residual-lr-scale does not know the layers of {kind}. Drop it.")
    groups: dict[tuple[bool, float, float], list[nn.Parameter]] = {}
    for param in objective.parameters():
        if param.requires_grad:
            muon = config.optimizer == "muon" and param.ndim == 2 and id(param) in hidden
            scale = config.embedding_lr_scale if param is tokens else 1.0
            scale *= config.embedding_scale if id(param) in tables else 1.0
            decays = float(param.ndim > 1 and getattr(param, "decays", True))
            if id(param) in residual:  # it decays as fast as the others, and so stays smaller
                scale, decays = scale * config.residual_lr_scale, decays / config.residual_lr_scale
            groups.setdefault((muon, scale, decays), []).append(param)
    if not groups:
        raise InputError("Every parameter is frozen. Freeze less.")
    return [
        {"params": params, "muon": muon, "lr_scale": scale, "weight_decay": config.weight_decay * decays}
        # The first group is at --lr, since that is the one that stock loggers show.
        for (muon, scale, decays), params in sorted(groups.items(), key=lambda item: item[0][1] != 1)
    ]


def build_optimizer(objective: Objective, config: Config, dtype: torch.dtype) -> Optimizer:
    groups = _groups(objective, config)
    settings: dict[str, Any] = {
        "lr": config.lr,
        "eps": config.adam_eps,
        "fused": has_fused_step(objective.model.device),
    }
    settings["betas"] = (config.adam_beta1, config.adam_beta2)
    optimizer = (
        Muon(groups, torch.bfloat16 if dtype == torch.bfloat16 else torch.float32, **settings)
        if config.optimizer == "muon"
        else torch.optim.AdamW(groups, **settings)
    )
    if config.induction_init and not objective.model.config.conv_bias:
        embeddings = objective.model.get_input_embeddings().weight
        optimizer.register_step_post_hook(lambda *_: hold_constant(embeddings))
    return optimizer
