"""A model with a head for labels, from any that transformers has such a head for."""

from collections.abc import Sequence
from typing import Any

import torch
import transformers
from torch import nn
from transformers.models.auto import modeling_auto

from ignite_lm import console
from ignite_lm.config.schema import Config, LabellingConfig
from ignite_lm.data.labelled import names
from ignite_lm.errors import InputError
from ignite_lm.models import loading
from ignite_lm.models.adapting import is_head

PROBLEM_TYPES = {
    "single": "single_label_classification",
    "multi": "multi_label_classification",
    "regression": "regression",
    "tags": None,
}


def own_labels(architecture: Any, problem: str | None) -> tuple[str, ...]:
    """Those of a model that has been trained to label already, texts or with `problem="tags"` tokens."""
    wanted = "ForTokenClassification" if problem == "tags" else "ForSequenceClassification"
    has_head = any(name.endswith(wanted) for name in architecture.architectures or ())
    return tuple(name for _, name in sorted(architecture.id2label.items())) if has_head else ()


def own_problem(architecture: Any) -> str:
    declared = (name for name, kind in PROBLEM_TYPES.items() if kind and kind == architecture.problem_type)
    return next(declared, "regression" if architecture.num_labels == 1 else "single")


def keeps_one_output(
    own: Sequence[str], labels: Sequence[str], problem: str, config: LabellingConfig
) -> bool:
    """Whether a head of one output, such as a reranker's, stays so. It is the second label's log-odds."""
    fits = len(own) == 1 and len(labels) == 2 and problem == "single"
    return fits and not (config.random_init or config.widens_head)


def _relabel(model: Any, outputs: Sequence[int | None]) -> None:
    """A new last layer, which takes these rows of the old one. None stands for a new row."""
    layers = (
        item for item in model.named_modules() if isinstance(item[1], nn.Linear) and is_head(model, item[0])
    )
    name, old = [item for item in layers if item[1].out_features == model.config.num_labels][-1]
    new = nn.Linear(old.in_features, len(outputs), old.bias is not None, dtype=old.weight.dtype)
    with torch.no_grad():
        new.weight.normal_(0, getattr(model.config, "initializer_range", 0.02))
        for key, param in new.named_parameters():
            vars(param)["made_at_start"] = True
            for at, row in enumerate(outputs):
                if row is not None or key == "bias":
                    param[at] = 0 if row is None else old.get_parameter(key)[row]
    model.set_submodule(name, new)
    for module in model.modules():
        if "num_labels" in vars(module):
            module.num_labels = len(outputs)


def _name_outputs(architecture: Any, labels: Sequence[str]) -> None:
    architecture.id2label = dict(enumerate(labels))
    architecture.label2id = {n: at for at, n in enumerate(labels)}


def _kept_outputs(own: Sequence[str], config: LabellingConfig, problem: str) -> list[int | None]:
    """For each label, the output of the model's trained head that has its name."""
    labels, renamed = config.label_names, config.label_origin in (names.OPTION, names.FILE)
    renamed &= names.are_placeholders(own) or not config.trains
    outputs = names.Names(own, problem).outputs_for(labels, renamed)
    if len(own) == 1 < len(labels) and names.are_placeholders(own):  # a score, and not the class 0
        outputs = [None] * len(labels)
    if own and config.trains and not (config.adapter or config.random_init) and tuple(own) != labels:
        new = [label for label, row in zip(labels, outputs, strict=True) if row is None]
        gone = [label for row, label in enumerate(own) if row not in outputs]
        said = [f"The head of {config.model} keeps what it has learnt of {len(labels) - len(new):,} labels."]
        said += [
            f"{what}: {console.some(some, 10)}." for what, some in (("New", new), ("Dropped", gone)) if some
        ]
        console.remark(" ".join(said))
    return outputs


def _with_head_for(config: Config, tokenizer: Any, problem: str) -> tuple[Any, Any]:
    """transformers' Auto class, and the architecture."""
    head = "TokenClassification" if problem == "tags" else "SequenceClassification"
    auto = getattr(transformers, f"AutoModelFor{head}")
    architecture = loading.architecture_of(config, tokenizer)
    families = "TOKEN" if problem == "tags" else "SEQUENCE"
    if architecture.model_type not in getattr(
        modeling_auto, f"MODEL_FOR_{families}_CLASSIFICATION_MAPPING_NAMES"
    ):
        raise InputError(
            f"transformers has no {head} head for {architecture.model_type}. Choose another --model."
        )
    # A decoder looks for the last other one.
    architecture.get_text_config().pad_token_id = tokenizer.pad_token_id
    return auto, architecture


def _give_new_head(architecture: Any, labels: Sequence[str], problem_type: str | None) -> None:
    _name_outputs(architecture, labels)
    architecture.problem_type = problem_type
    if getattr(architecture, "classifier_pooling", None) == "cls" and architecture.local_attention < 64:
        architecture.classifier_pooling = "mean"  # with so narrow a window, the first token sees little


def load_scorer(config: Config, tokenizer: Any, dtype: torch.dtype) -> Any:
    """With one output, as sentence-transformers' `CrossEncoder` has."""
    auto, architecture = _with_head_for(config, tokenizer, "regression")
    outputs = len(own_labels(architecture, None))
    if outputs > 1 and not config.trains:
        raise InputError(f"{config.model} has {outputs} labels, and a reranker has one output. Name another.")
    if config.trains:  # these would keep `CrossEncoder` from taking the sigmoid
        for name in ("sbert_ce_default_activation_function", "sentence_transformers"):
            vars(architecture).pop(name, None)
    if fresh := outputs != 1:
        _give_new_head(architecture, ["relevant"], None)
    return loading.load_with_head(auto, architecture, config, tokenizer, dtype, new_head=fresh)


def load_classifier(config: LabellingConfig, tokenizer: Any, problem: str, dtype: torch.dtype) -> Any:
    auto, architecture = _with_head_for(config, tokenizer, problem)
    own = own_labels(architecture, problem)
    labels = config.label_names
    if has_one_output := keeps_one_output(own, labels, problem, config):
        own = labels = labels[1:]
    outputs = [0] if has_one_output else _kept_outputs(own, config, problem)
    fresh = own != labels and (config.random_init or not own)
    if fresh:
        _give_new_head(architecture, labels, PROBLEM_TYPES[problem])
    model = loading.load_with_head(auto, architecture, config, tokenizer, dtype, new_head=fresh)
    if not fresh and own != labels:
        _relabel(model, outputs)
    _name_outputs(model.config, labels)
    model.has_new_head = fresh or set(outputs) == {None}
    model.config.problem_type = None if has_one_output else PROBLEM_TYPES[problem]
    return model
