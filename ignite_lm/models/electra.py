"""ELECTRA's two models, from scratch or pretrained."""

import copy
from pathlib import Path
from typing import Any

import transformers

from ignite_lm.config.schema import ElectraConfig
from ignite_lm.errors import InputError
from ignite_lm.models import loading, local_init, scratch

_DISCRIMINATORS = {"electra": "AutoModelForPreTraining", "modernbert": "AutoModelForTokenClassification"}


def _smaller(architecture: Any, fraction: float) -> Any:
    small = copy.deepcopy(architecture)
    if small.model_type == "modernbert":  # it cannot project, so shared embeddings fix its width
        small.num_hidden_layers = max(1, round(fraction * small.num_hidden_layers))
        small.layer_types = small.layer_types[: small.num_hidden_layers]
        return small
    small.num_attention_heads = heads = max(1, round(fraction * small.num_attention_heads))
    small.hidden_size = max(1, round(fraction * small.hidden_size / heads)) * heads
    small.intermediate_size = max(1, round(fraction * small.intermediate_size))
    return small


def _discriminator_class(architecture: Any, name: str) -> Any:
    if architecture.model_type not in _DISCRIMINATORS:
        raise InputError(f"{name} is a {architecture.model_type}. This workload takes electra or modernbert.")
    if architecture.model_type == "modernbert":
        architecture.id2label = {0: "original", 1: "replaced"}
        architecture.label2id = {"original": 0, "replaced": 1}
    return getattr(transformers, _DISCRIMINATORS[architecture.model_type])


def _from_scratch(config: ElectraConfig, architecture: Any) -> tuple[Any, Any]:
    generator = transformers.AutoModelForMaskedLM.from_config(_smaller(architecture, config.generator_size))
    discriminator = _discriminator_class(architecture, "--arch").from_config(architecture)
    for model in (generator, discriminator):
        scratch.initialize(model)
    if config.local_init:
        local_init.attend_locally(discriminator, generator)
    if config.sinusoidal_embeddings:
        scratch.fix_sinusoidal_positions(discriminator)
    generator.base_model.embeddings = discriminator.base_model.embeddings
    scratch.scale_embeddings(generator, config)
    return discriminator, generator


def _pretrained(name: str, config: ElectraConfig, tokenizer: Any) -> tuple[Any, Any]:
    architecture = loading.with_dropout(loading.read_architecture(name), config.dropout)
    auto = _discriminator_class(architecture, name)
    beside = Path(name, "generator").expanduser()
    if config.random_init and not (config.generator or beside.is_dir()):
        return _from_scratch(config, loading.for_tokenizer(architecture, config, tokenizer))
    if not (config.generator or beside.is_dir()):
        raise InputError(f"{name} has no generator/ folder. Name its generator with --generator.")
    other = config.generator or str(beside)
    small = loading.with_dropout(loading.read_architecture(other), config.dropout)
    pair = (
        loading.load_pretrained(auto, name, architecture, config.random_init),
        loading.load_pretrained(transformers.AutoModelForMaskedLM, other, small, config.random_init),
    )
    shapes = [model.get_input_embeddings().weight.shape for model in pair]
    if small.model_type != architecture.model_type or shapes[0] != shapes[1]:
        raise InputError(
            f"{name} and {other} cannot share embeddings. Name a pair that was trained together."
        )
    for model in pair:
        loading.fit_vocabulary(model, tokenizer)
    return pair


def load_pair(config: ElectraConfig, tokenizer: Any) -> tuple[Any, Any]:
    """The discriminator and the generator."""
    if config.weights or (config.generator and not config.model):
        raise InputError("ELECTRA continues from two models. Give --model, with --generator if it has none.")
    if config.model:
        return _pretrained(config.model, config, tokenizer)
    return _from_scratch(
        config, loading.with_dropout(scratch.architecture(config, "masked", tokenizer), config.dropout)
    )
