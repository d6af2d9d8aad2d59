"""The presets of the workloads that start from a pretrained model."""

import json
import math
from typing import Any

from ignite_lm.config import schema as schemas
from ignite_lm.config.json_schema import KEYS
from ignite_lm.config.option import Values
from ignite_lm.config.recipes.base import Recipe

_WARMING_UP = {"schedule": "linear", "max_warmup_share": 0.1}
_FINETUNING = _WARMING_UP | {"batch_size": 16, "warmup_steps": 30, "patience": 2}
_LABELLING = _WARMING_UP | {"model": "distilbert/distilbert-base-uncased", "max_length": 128, "lr": 1e-4}
_LABELLING |= {"warmup_steps": 100, "weight_decay": 0.01, "eval_batch_size": 64}
_LABELLING |= {"fit_head": True, "calibrate": True, "eval_first": True}
_EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
_CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_ENOUGH_FOR_ALL_LAYERS = 20_000  # examples, which may teach a generating model a new language
_SENTENCE_ENCODERS = ("ibm-granite/granite-embedding-30m-english", _EMBEDDER)
_ENCODERS = ("distilbert/distilroberta-base", "distilbert/distilbert-base-uncased")
_MULTILINGUAL_SENTENCE_ENCODERS = (
    "ibm-granite/granite-embedding-107m-multilingual",
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
)
_MULTILINGUAL_ENCODERS = ("distilbert/distilbert-base-multilingual-cased", "FacebookAI/xlm-roberta-base")


def _epochs(examples: int, width: int = 768) -> int:
    """10 for 50 examples, 5 for 200, and 1 from 2,300 on. A narrower model needs more, and is quicker."""
    return max(1, round(math.sqrt(5000 / examples) * min(3, max(1, 768 / width))))


def _rate(width: int, layers: int) -> float:
    """1e-4 for DistilBERT and 5e-5 for BERT-base, as is usual, and 1e-3 for a small encoder of ours."""
    return float(f"{min(2e-3, 0.46 / (width * layers)):.1g}")


def _rate_to_generate(width: int, layers: int) -> float:
    """5e-4 for t5-small, 3e-4 for distilgpt2, 2e-4 for SmolLM2-135M, and 3e-5 for a model of 7B."""
    return float(f"{min(1e-3, 0.6 / (width * math.sqrt(layers))):.1g}")


def _upper_layers(config: Any, layers: int, rate: float) -> Values:
    """The embeddings and the lowest third of the layers stay, which is sooner done and scores as well."""
    return {} if config.lora_rank else {"lr": rate, "freeze_embeddings": True, "freeze_layers": layers // 3}


class _ReplyingRecipe(Recipe):
    @classmethod
    def for_pretrained(cls, config: Any, examples: int, width: int, layers: int) -> Values:
        # Free text overfits soon. JSON has one right answer, and gains from more training.
        in_json = KEYS in json.loads(config.remembered or "{}")
        found = _upper_layers(
            config, layers, min(1e-3, _rate_to_generate(width, layers) * (2.5 if in_json else 1))
        )
        if examples > _ENOUGH_FOR_ALL_LAYERS:
            found = {name: value for name, value in found.items() if name == "lr"}
        epochs = _epochs(examples) + 1 if in_json else _epochs(examples) // 2
        found["batch_size"] = 8 if in_json and epochs > 2 else config.batch_size
        return found | {"epochs": max(config.epochs or 0, epochs)}


class SummarizeRecipe(_ReplyingRecipe):
    schema = schemas.SummarizeConfig
    presets = {
        "quick": _FINETUNING
        | {
            "model": "HuggingFaceTB/SmolLM2-135M",
            "max_length": 384,
            "epochs": 2,
            "lr": 2e-4,
            "max_new_tokens": 48,
            "eval_first": True,
        },
        "reference": {
            "model": "openai-community/gpt2",
            "max_length": 512,
            "batch_size": 2,
            "epochs": 40,
            "min_epochs": 20,
            "lr": 3e-5,
            "schedule": "constant",
            "max_grad_norm": 10.0,
            "max_new_tokens": 128,
            "plateau_patience": 4,
            "patience": 6,
            "eval_first": True,
        },
    }


class Seq2SeqRecipe(Recipe):
    schema = schemas.Seq2SeqConfig
    presets = {
        "quick": _FINETUNING
        | {
            "model": "google-t5/t5-small",
            "max_length": 384,
            "epochs": 3,
            "lr": 5e-4,
            "beam_size": 2,
            "eval_first": True,
        },
        "reference": {
            "model": "facebook/bart-base",
            "max_length": 512,
            "batch_size": 8,
            "epochs": 100,
            "lr": 1e-5,
            "adam_beta2": 0.98,
            "adam_eps": 1e-6,
            "weight_decay": 0.01,
            "max_grad_norm": 10.0,
            "schedule": "linear",
            "warmup_steps": 400,
            "max_warmup_share": 0.1,
            "patience": 5,
            "beam_size": 5,
            "max_new_tokens": 250,
        },
    }

    @classmethod
    def for_pretrained(cls, config: Any, examples: int, width: int, layers: int) -> Values:
        rate = {} if config.lora_rank else {"lr": _rate_to_generate(width, layers)}
        return rate | {"epochs": max(config.epochs or 0, _epochs(examples, width))}


class DialogueRecipe(_ReplyingRecipe):
    schema = schemas.DialogueConfig
    presets = {
        "quick": _FINETUNING
        | {"model": _CHAT_MODEL, "max_length": 512, "epochs": 2, "lr": 2e-4, "eval_first": True},
        "reference": {
            "model": "microsoft/DialoGPT-small",
            "freeze_embeddings": True,
            "max_length": 512,
            "loss_on": "all",
            "batch_size": 4,
            "epochs": 10,
            "lr": 5e-6,
            "schedule": "linear",
        },
    }


class PreferRecipe(Recipe):
    schema = schemas.PreferConfig
    presets = {
        "quick": _WARMING_UP
        | {
            "model": _CHAT_MODEL,
            "max_length": 512,
            "dropout": 0.0,  # its noise would drown the differences from the reference
            "sft_weight": 0.2,  # at 0 the chosen replies grow less likely, and 1 drowns the preferences
            "batch_size": 16,
            "epochs": 1,
            "lr": 5e-5,
            "warmup_steps": 30,
            "eval_first": True,
        }
    }

    @classmethod
    def for_pretrained(cls, config: Any, examples: int, width: int, layers: int) -> Values:
        found = _upper_layers(config, layers, _rate_to_generate(width, layers) / 4)
        return found | {"epochs": math.ceil(_epochs(examples) / 3)}

    @classmethod
    def defaults(cls, given: Values) -> Values:
        # SimPO's rewards are means over the tokens, where the others' are sums.
        own = {"beta": 2.0} if given.get("loss") == "simpo" else {}
        return super().defaults(given) | own | ({"lr": 2e-4} if "lora_rank" in given else {})


class ReinforceRecipe(Recipe):
    schema = schemas.ReinforceConfig
    presets = {
        "quick": _WARMING_UP
        | {
            "model": _CHAT_MODEL,
            "max_length": 512,
            "dropout": 0.0,  # the loss is for the model that drew the samples
            "batch_size": 8,
            "epochs": 1,
            "min_steps": 30,
            "lr": 3e-5,
            "warmup_steps": 30,
            "log_every": 5,
            "eval_first": True,
        }
    }

    @classmethod
    def for_pretrained(cls, config: Any, examples: int, width: int, layers: int) -> Values:
        return _upper_layers(config, layers, _rate_to_generate(width, layers) / 4)

    @classmethod
    def defaults(cls, given: Values) -> Values:
        return super().defaults(given) | ({"lr": 5e-4} if "lora_rank" in given else {})


class _LabellingRecipe(Recipe):
    @classmethod
    def for_pretrained(cls, config: Any, examples: int, width: int, layers: int) -> Values:
        """After the head's fit one pass over many rows is enough."""
        epochs = _epochs(examples, width)
        found: Values = {"epochs": epochs, "batch_size": min(config.batch_size, 16 if epochs > 1 else 32)}
        found |= _upper_layers(config, layers, _rate(width, layers))
        # A run that is made longer than this has time to overfit.
        return found | ({} if config.chosen & {"epochs", "max_steps", "min_steps"} else {"dropout": 0.0})


class ClassifyRecipe(_LabellingRecipe):
    schema = schemas.ClassifyConfig
    presets = {"quick": _LABELLING | {"batch_size": 32, "epochs": 5}}
    candidates = {
        "english": (_SENTENCE_ENCODERS, _ENCODERS),
        "other": (_MULTILINGUAL_SENTENCE_ENCODERS, _MULTILINGUAL_ENCODERS),
    }


class TagRecipe(_LabellingRecipe):
    schema = schemas.TagConfig
    presets = {"quick": _LABELLING | {"batch_size": 16, "epochs": 3}}
    # A sentence encoder keeps too little of each word.
    candidates = {"english": (_ENCODERS,), "other": (_MULTILINGUAL_ENCODERS,)}


class EmbedRecipe(Recipe):
    schema = schemas.EmbedConfig
    presets = {
        "quick": _WARMING_UP
        | {
            "model": _EMBEDDER,
            "max_length": 256,
            "batch_size": 64,
            "epochs": 1,
            "lr": 5e-5,
            "warmup_steps": 100,
            "eval_batch_size": 32,
            "eval_first": True,
        }
    }

    @classmethod
    def for_pretrained(cls, config: Any, examples: int, width: int, layers: int) -> Values:
        """A batch's other passages are a query's negatives, so it is large where the rows allow."""
        is_given = config.chosen & {"batch_size", "train_batch_size"}
        size = config.batch_size if is_given else min(config.batch_size, max(16, examples // 128 * 16))
        found = {"epochs": math.ceil(_epochs(examples) / 2), "batch_size": size, "dropout": 0.0}
        return found | _upper_layers(config, layers, _rate(width, layers) * min(1, size / 64))


class RerankRecipe(Recipe):
    schema = schemas.RerankConfig
    presets = {
        "quick": _WARMING_UP
        | {
            "model": "cross-encoder/ms-marco-MiniLM-L6-v2",
            "retriever": _EMBEDDER,
            "mine_negatives": 4,
            "max_length": 256,
            "batch_size": 8,
            "epochs": 1,
            "lr": 5e-5,
            "warmup_steps": 100,
            "eval_batch_size": 1,
            "eval_first": True,
        }
    }

    @classmethod
    def for_pretrained(cls, config: Any, examples: int, width: int, layers: int) -> Values:
        found = {"epochs": math.ceil(_epochs(examples) / 3), "dropout": 0.0}
        return found | _upper_layers(config, layers, _rate(width, layers))
