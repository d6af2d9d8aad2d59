"""A workload with its model: for training, as a teacher, or to be used."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from ignite_lm.config.groups import AdapterOptions
from ignite_lm.config.option import Trait, Values, defaults_of
from ignite_lm.data.source import Source
from ignite_lm.data.tokenization.codec import Codec
from ignite_lm.models import adapting
from ignite_lm.objectives.mistakes import check_declarations
from ignite_lm.resume import exported
from ignite_lm.workloads.base import Workload


def as_trained(config: Any, model: str) -> Values:
    """The settings that open a model whose training is done."""
    return defaults_of(config, Trait.TUNING) | {"model": model}


def without_model(workload_class: type[Workload], config: Any, source: Source, codec: Codec) -> Workload:
    workload = workload_class(config)
    workload.data_source, workload.codec, workload.tokenizer = source, codec, codec.tokenizer
    workload.lm_type = workload_class.lm_type_for(config)
    return workload


def assemble(
    workload_class: type[Workload],
    config: Any,
    source: Source,
    codec: Codec,
    stand_in: Values | None = None,
    in_bf16: bool = False,
) -> Workload:
    """Its `config` is this one, with what the data and the model have decided.

    `stand_in` has settings that hold only while the model is built, such as the folder to build it from.
    """
    config = replace(config, **workload_class.settings_from_data(config, source))
    start = AdapterOptions.of(config).adapter or config.model
    if not (config.trains or config.remembered):
        config = replace(config, remembered=exported.read(start).get("remembered", ""))
    building = replace(config, **stand_in or {})
    workload = without_model(workload_class, building, source, codec)
    workload.in_bf16 = in_bf16
    torch.manual_seed(config.seed)
    workload.objective = objective = workload.build_objective()
    check_declarations(objective)
    fitted = workload.settings_from_model()
    adapting.choose_what_trains(objective, replace(building, **fitted))
    if (start := AdapterOptions.of(building).adapter or building.model) and not building.random_init:
        objective.load_extras(Path(start).expanduser(), needed=not building.trains)
    for wrapper in objective.adapters if building.model != config.model else ():
        wrapper.peft_config["default"].base_model_name_or_path = config.model
    workload.config = replace(config, **fitted)
    return workload
