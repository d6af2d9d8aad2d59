"""A model with a head for labels, from any that transformers has such a head for."""

from collections.abc import Sequence
from typing import Any

import torch
import transformers
from transformers.models.auto import modeling_auto

from ignite_lm.config.schema import Config
from ignite_lm.errors import InputError
from ignite_lm.models import loading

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


def load_classifier(
    config: Config, tokenizer: Any, labels: Sequence[str], problem: str, dtype: torch.dtype
) -> Any:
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
    fresh = own_labels(architecture, problem) != tuple(labels)
    architecture.id2label, architecture.label2id = (
        dict(enumerate(labels)),
        {n: at for at, n in enumerate(labels)},
    )
    architecture.problem_type = PROBLEM_TYPES[problem]
    architecture.get_text_config().pad_token_id = (
        tokenizer.pad_token_id
    )  # a decoder looks for the last other one
    if (
        fresh
        and getattr(architecture, "classifier_pooling", None) == "cls"
        and architecture.local_attention < 64
    ):
        architecture.classifier_pooling = "mean"  # with so narrow a window, the first token sees little
    return loading.load_with_head(auto, architecture, config, tokenizer, dtype, new_head=fresh)
