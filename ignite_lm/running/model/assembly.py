"""A workload with its model: for training, as a teacher, or to be used."""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch

from ignite_lm import console
from ignite_lm.config.groups import AdapterOptions
from ignite_lm.config.option import Trait, Values, defaults_of
from ignite_lm.config.schema import Config
from ignite_lm.data.source import Source
from ignite_lm.data.tokenization.codec import Codec
from ignite_lm.data.tokenization.tokenizer import load_tokenizer, typed_token
from ignite_lm.engine.objectives.mistakes import check_declarations
from ignite_lm.errors import InputError, first_line
from ignite_lm.models import adapting, loading
from ignite_lm.running.resume import exported
from ignite_lm.store import exports
from ignite_lm.workloads.base import Workload


class Use(NamedTuple):
    in_bf16: bool = False  # a model that is stored in bf16 stays so
    only_answers: bool = False  # it is never trained or scored


USUAL = Use()


def as_trained(config: Config, model: str) -> Values:
    """The settings that open a model whose training is done."""
    return defaults_of(config, Trait.TUNING) | {"model": model}


def without_model(workload_class: type[Workload], config: Config, source: Source, codec: Codec) -> Workload:
    workload = workload_class(config)
    workload.data_source, workload.codec, workload.tokenizer = source, codec, codec.tokenizer
    workload.lm_type = workload_class.lm_type_for(config)
    return workload


def _check_trained(workload: Workload, folder: Path) -> None:
    """A model that is only used must have every weight from --model."""
    if exports.format_record(folder).get("workload") == f"own {workload.name}":
        try:  # a user's workload may have built its model without looking at --model
            workload.objective.load_export(folder)
        except RuntimeError as error:
            raise InputError(
                f"{folder} does not fit the model that the workload builds: {first_line(error)}. "
                "Restore the workload and the data that it was trained with."
            ) from None
    elif (
        lacking := getattr(workload.objective.model, "untrained_head", None)
    ) and not workload.config.weights:
        raise InputError(
            f"{workload.config.model} lacks {console.some(lacking, 3)}. Train it, or name another."
        )


def _start_added_tokens(workload: Workload) -> None:
    config = workload.config
    if config.model and config.trains and not (config.random_init or config.tokenizer):
        known = len(load_tokenizer(loading.locate(config.model), "--model"))
        ids = workload.tokenizer.convert_tokens_to_ids(list(map(typed_token, config.add_token)))
        loading.start_tokens(workload.objective.model, [id_ for id_ in ids if id_ >= known])


def assemble(
    workload_class: type[Workload],
    config: Config,
    source: Source,
    codec: Codec,
    stand_in: Values | None = None,
    use: Use = USUAL,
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
    workload.in_bf16 = use.in_bf16
    torch.manual_seed(config.seed)
    workload.objective = objective = (
        workload.build_to_answer() if use.only_answers else workload.build_objective()
    )
    check_declarations(objective)
    if building.add_token and building.model == config.model and building.loads_model:
        _start_added_tokens(workload)
    fitted = workload.settings_from_model()
    adapting.choose_what_trains(objective, replace(building, **fitted))
    if (start := AdapterOptions.of(building).adapter or building.model) and not building.random_init:
        objective.load_extras(Path(start).expanduser(), needed=not building.trains)
        if not building.trains and not objective.adapters:
            _check_trained(workload, Path(start).expanduser())
    for wrapper in objective.adapters if building.model != config.model else ():
        wrapper.peft_config["default"].base_model_name_or_path = config.model
    workload.config = replace(config, **fitted)
    return workload
