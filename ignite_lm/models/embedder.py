"""The model of an `embed` run, with the pooling and prompts that its folder or its kind gives it."""

import json
from typing import Any

import torch
import transformers

from ignite_lm import console
from ignite_lm.config.option import Values
from ignite_lm.config.schema import EmbedConfig
from ignite_lm.errors import InputError
from ignite_lm.models import loading, scratch, sentence_modules
from ignite_lm.models.sentence_modules import Modules


def settings(config: EmbedConfig) -> Values:
    """What the model says where the user is silent."""
    kind = loading.lm_type_of(loading.read_architecture(config.model)) if config.model else None
    usual = "last" if kind == "causal" or config.arch in scratch.ARCHS_OF["causal"] else "mean"
    own = (config.model and sentence_modules.read(config.model)) or Modules()
    if config.trains and own.similarity not in (None, "cosine") and not own.normalizes:
        console.remark(f"{config.model} compares vectors by {own.similarity}, and this run by cosine.")
    found: Values = {"pooling": own.pooling or usual}
    found |= {"query_prompt": own.prompts.get("query", ""), "passage_prompt": own.passage_prompt}
    found = {name: value for name, value in found.items() if getattr(config, name) is None}
    if own.max_length and "max_length" not in config.chosen:
        found["max_length"] = own.max_length
    return found | {"modules": json.dumps(own)}


def load(config: EmbedConfig, tokenizer: Any, dtype: torch.dtype) -> tuple[Any, Modules]:
    architecture, auto = loading.architecture_of(config, tokenizer), transformers.AutoModel
    family = architecture.model_type
    if "t5" in family and type(architecture) in transformers.MODEL_FOR_TEXT_ENCODING_MAPPING:
        auto = transformers.AutoModelForTextEncoding  # the encoder alone, as in sentence-transformers
    elif getattr(architecture, "is_encoder_decoder", False):
        raise InputError(f"The encoder of a {family} model cannot be saved alone. Choose another --model.")
    model = loading.load_with_head(auto, architecture, config, tokenizer, dtype, new_head=False)
    length = min(config.max_length, loading.usable_positions(model) or config.max_length)
    modules = Modules(*json.loads(config.modules))._replace(pooling=config.pooling, max_length=length)
    return model, modules.with_prompts(config.query_prompt or "", config.passage_prompt or "")
