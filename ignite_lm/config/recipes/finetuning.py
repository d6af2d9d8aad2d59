"""The presets of the workloads that start from a pretrained model."""

from ignite_lm.config import schema as schemas
from ignite_lm.config.option import Values
from ignite_lm.config.recipes.base import Recipe

_WARMING_UP = {"schedule": "linear", "max_warmup_share": 0.1}
_FINETUNING = _WARMING_UP | {"batch_size": 16, "warmup_steps": 30, "patience": 2}
_LABELLING = _WARMING_UP | {"model": "distilbert/distilbert-base-uncased", "max_length": 128, "lr": 1e-4}
_LABELLING |= {"warmup_steps": 100, "weight_decay": 0.01, "eval_batch_size": 64}


class SummarizeRecipe(Recipe):
    schema = schemas.SummarizeConfig
    presets = {
        "quick": _FINETUNING
        | {
            "model": "distilbert/distilgpt2",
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


class DialogueRecipe(Recipe):
    schema = schemas.DialogueConfig
    presets = {
        "quick": _FINETUNING | {"model": "distilbert/distilgpt2", "max_length": 512, "epochs": 2, "lr": 3e-4},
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
            "model": "distilbert/distilgpt2",
            "max_length": 512,
            "dropout": 0.0,  # its noise would drown the differences from the reference
            "batch_size": 16,
            "epochs": 1,
            "lr": 2e-5,
            "warmup_steps": 30,
            "eval_first": True,
        }
    }

    @classmethod
    def defaults(cls, given: Values) -> Values:
        # SimPO's rewards are means over the tokens, where the others' are sums.
        own = {"beta": 2.0} if given.get("loss") == "simpo" else {}
        return super().defaults(given) | own | ({"lr": 2e-4} if "lora_rank" in given else {})


class ClassifyRecipe(Recipe):
    schema = schemas.ClassifyConfig
    presets = {"quick": _LABELLING | {"batch_size": 32, "epochs": 5}}


class TagRecipe(Recipe):
    schema = schemas.TagConfig
    presets = {"quick": _LABELLING | {"batch_size": 16, "epochs": 3}}


class EmbedRecipe(Recipe):
    schema = schemas.EmbedConfig
    presets = {
        "quick": _WARMING_UP
        | {
            "model": "sentence-transformers/all-MiniLM-L6-v2",
            "max_length": 256,
            "batch_size": 64,
            "epochs": 1,
            "lr": 5e-5,
            "warmup_steps": 100,
            "eval_batch_size": 32,
            "eval_first": True,
        }
    }
