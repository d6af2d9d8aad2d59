"""Each workload's schema and presets. They are apart from its code, so that `--help` need not load torch."""

from collections.abc import Mapping
from typing import ClassVar

from ignite_lm.config import schema as schemas
from ignite_lm.config.option import Trait, Values, defaults_of, named
from ignite_lm.errors import InputError

# Newly initialised weights, a whole model's or an adapter's, need a higher learning rate.
_FROM_SCRATCH_LR = {"lr": 1e-3}


class Recipe:
    schema: ClassVar[type[schemas.Config]] = schemas.Config
    presets: ClassVar[Mapping[str, Values]] = {"quick": {"epochs": 1}}

    @classmethod
    def defaults(cls, given: Values) -> Values:
        """The settings that lie under those that the user gave."""
        preset = given.get("preset", "quick")
        if preset not in cls.presets:
            raise InputError(f"This workload has no --preset {preset}. Choose from {', '.join(cls.presets)}.")
        values = dict(cls.presets[preset])
        if not issubclass(cls.schema, schemas.ModelConfig):
            return values
        brings_own = "model" not in given and (
            cls._is_sized(given) or {"weights", "tokenizer"} <= given.keys()
        )
        from_scratch = brings_own and values.pop("model", None) and "weights" not in given
        return values | (
            _FROM_SCRATCH_LR if from_scratch or given.get("random_init") or "lora_rank" in given else {}
        )

    @classmethod
    def decided(cls, given: Values) -> Values:
        """What the preset says beside the settings."""
        return {}

    @classmethod
    def fixed_defaults(cls, given: Values) -> Values:
        """The `defaults` that start-up does not choose anew."""
        return cls.defaults(given)

    @classmethod
    def _is_sized(cls, given: Values) -> bool:
        """Whether the user describes a model from scratch."""
        return any(
            given.get(name, own) != own for name, own in defaults_of(cls.schema, Trait.SCRATCH).items()
        )


# With --model or --weights these take the place of a from-scratch preset, which would wreck what was learnt.
_CONTINUING = {"epochs": 1, "lr": 5e-5, "schedule": "linear", "warmup_steps": 100, "max_warmup_share": 0.1}
_KEPT_WHEN_CONTINUING = ("max_length", "batch_size", "mlm_probability")


# A command with one of these describes its own model or length, which a preset's budget is not made for.
_UNPLANNED = ("budget", "model", "weights", "teacher", "min_steps")
_PLANNED_SIZES = ("vocab_size", "max_length", "batch_size", "epochs", "min_steps")
_PLANNED = (*_PLANNED_SIZES, "lr", "warmup_steps", "weight_decay", "dropout")


class _Pretraining(Recipe):
    budgets: ClassVar[Mapping[str, float]] = {}  # the FLOPs of the presets that follow budget/rule.py

    @classmethod
    def decided(cls, given: Values) -> Values:
        is_own = cls._is_sized(given) or given.get("tokenizer", "train") != "train"
        amount = cls.budgets.get(given.get("preset", "quick"))
        return (
            {"budget_flops": amount} if amount and not is_own and given.keys().isdisjoint(_UNPLANNED) else {}
        )

    @classmethod
    def fixed_defaults(cls, given: Values) -> Values:
        planned = (*_PLANNED, *named(cls.schema, Trait.SCRATCH)) if cls.decided(given) else ()
        return {name: value for name, value in cls.defaults(given).items() if name not in planned}

    @classmethod
    def defaults(cls, given: Values) -> Values:
        preset = super().defaults(given)
        if ("model" in given or "weights" in given) and not given.get("random_init"):
            kept = {name: preset[name] for name in _KEPT_WHEN_CONTINUING if name in preset}
            return _CONTINUING | kept | (_FROM_SCRATCH_LR if "lora_rank" in given else {})
        return preset | cls._recipe(given)

    @classmethod
    def _recipe(cls, given: Values) -> Values:
        """What a from-scratch preset changes for the objective or architecture that the user chose."""
        return {}


_QUICK_FLOPS = 2.8e13
# What the rule of --budget starts from, and the whole recipe of a command that names its model's sizes.
_QUICK = {
    "tokenizer": "train",
    "vocab_size": 8192,
    "embed_dim": 192,
    "num_layers": 3,
    "init_std": 0.04,
    "dropout": 0.0,
    "max_length": 256,
    "batch_size": 8,
    "epochs": 1,
    "min_steps": 300,
    "optimizer": "muon",
    "lr": 0.006,
    "embedding_lr_scale": 1.5,
    "weight_decay": 0.1,
    "adam_beta2": 0.99,
    "adam_eps": 1e-10,
    "schedule": "wsd",
    "warmup_steps": 10,
}
_SPEEDRUN = _QUICK | {"num_layers": 4, "epochs": 2, "weight_decay": 0.15}
# Only 15% of the tokens teach, so it takes a lower learning rate, a smaller vocabulary and a narrow window.
_MASKED: Values = {
    "vocab_size": 4096,
    "num_layers": 4,
    "local_window": 8,
    "max_length": 128,
    "batch_size": 16,
}
_MASKED |= {
    "lr": 0.0035,
    "embedding_lr_scale": 1.0,
    "weight_decay": 0.0,
    "adam_beta1": 0.8,
    "adam_beta2": 0.95,
}
# Chosen by how the default architecture fine-tunes afterwards.
_ENCODER = {"mlm_probability": 0.3, "weight_decay": 0.3, "embedding_gain": 3.0}
# The quick learning rates suit Muon and the default architectures alone.
_GENTLE = {"lr": 0.002, "embedding_lr_scale": 1.0}
_REFERENCE = {
    "tokenizer": "google-bert/bert-base-cased",
    "embed_dim": 410,
    "hidden_dim": 2100,
    "num_heads": 10,
    "num_layers": 16,
    "dropout": 0.1,
    "init_std": 0.02,
    "max_length": 256,
    "batch_size": 8,
    "epochs": 200,
    "lr": 2.5e-4,
    "max_grad_norm": 0.25,
    "schedule": "cosine",
    "warmup_steps": 1000,
    "keep_checkpoints": "3",
}


class WikitextRecipe(_Pretraining):
    schema = schemas.WikitextConfig
    presets = {"quick": _QUICK, "speedrun": _SPEEDRUN, "reference": _REFERENCE}
    budgets = {"quick": _QUICK_FLOPS, "speedrun": 1e14}

    @classmethod
    def _recipe(cls, given: Values) -> Values:
        masked = given.get("mlm", False)
        if "model" in given:  # an architecture that the presets were not tuned for
            return (_MASKED if masked else {}) | _GENTLE if given.get("preset") != "reference" else {}
        if given.get("preset") == "reference":
            return {"arch": "bert" if masked else "gpt2"}
        arch = "modernbert" if masked else "lfm2" if "budget" in given or cls.decided(given) else "nanochat"
        suited = (arch,) if masked else ("nanochat", "lfm2")
        tuned = given.get("arch", arch) in suited and given.get("optimizer", "muon") == "muon"
        width = given.get("embed_dim", _QUICK["embed_dim"])
        shape = {"arch": arch, "hidden_dim": 2 * width}
        shape |= {"num_heads": width // 32} if masked and width % 32 == 0 else {}
        if not tuned:
            return shape | (_MASKED if masked else {}) | _GENTLE
        return shape | (_MASKED | _ENCODER if masked else {})


_ELECTRA_QUICK = {
    "arch": "electra",
    "tokenizer": "train",
    "vocab_size": 4096,
    "embed_dim": 192,
    "num_layers": 3,
    "generator_size": 1 / 3,
    "init_std": 0.04,
    "embedding_scale": 0.125,
    "dropout": 0.0,
    "max_length": 128,
    "batch_size": 16,
    "epochs": 1,
    "min_steps": 300,
    # Under the paper's objective a discriminator this small collapses.
    "d_loss_weight": 5.0,
    "correction_weight": 2.0,
    "optimizer": "muon",
    "lr": 0.002,
    "weight_decay": 0.3,
    "adam_beta1": 0.8,
    "adam_beta2": 0.95,
    "schedule": "wsd",
    "warmup_steps": 30,
}
_ELECTRA_CLASSIC = {
    "arch": "electra",
    "tokenizer": "google-bert/bert-base-uncased",
    "dropout": 0.1,
    "weight_decay": 0.01,
    "adam_eps": 1e-6,
    "schedule": "linear",
    "warmup_steps": 10_000,
    "eval_every": 20_000,
    "save_every": 20_000,
}
_ELECTRA_REFERENCE = _ELECTRA_CLASSIC | {
    "embed_dim": 128,
    "hidden_dim": 1024,
    "num_layers": 12,
    "num_heads": 4,
    "generator_size": 1.0,
    "max_length": 512,
    "batch_size": 128,
    "max_steps": 1_000_000,
    "lr": 2.5e-4,
    "max_grad_norm": 0.0,
    "keep_checkpoints": "all",
}
# From the paper: Clark, Luong, Le and Manning, 2020.
_ELECTRA_SIZES = (
    "embed_dim",
    "num_layers",
    "embedding_size",
    "generator_size",
    "max_length",
    "batch_size",
    "lr",
    "max_steps",
)
_ELECTRA_SMALL = _ELECTRA_CLASSIC | dict(
    zip(_ELECTRA_SIZES, (256, 12, 128, 1 / 4, 128, 128, 5e-4, 1_000_000), strict=True)
)
_ELECTRA_BASE = _ELECTRA_CLASSIC | dict(
    zip(_ELECTRA_SIZES, (768, 12, 768, 1 / 3, 512, 256, 2e-4, 766_000), strict=True)
)
_ELECTRA_LARGE = _ELECTRA_CLASSIC | dict(
    zip(_ELECTRA_SIZES, (1024, 24, 1024, 1 / 4, 512, 2048, 2e-4, 400_000), strict=True)
)


class ElectraRecipe(_Pretraining):
    schema = schemas.ElectraConfig
    presets = {
        "quick": _ELECTRA_QUICK,
        "reference": _ELECTRA_REFERENCE,
        "small": _ELECTRA_SMALL,
        "base": _ELECTRA_BASE,
        "large": _ELECTRA_LARGE | {"mlm_probability": 0.25},
    }
    budgets = {"quick": _QUICK_FLOPS}

    @classmethod
    def _recipe(cls, given: Values) -> Values:
        if given.get("preset", "quick") != "quick":
            return {}
        own: Values = {"mlm_probability": 0.2} | ({"lr": 0.001} if given.get("optimizer") == "adamw" else {})
        width = given.get("embed_dim", _ELECTRA_QUICK["embed_dim"])
        own |= {"hidden_dim": 2 * width, "num_heads": 4 if width % 32 else width // 32}
        if given.get("arch") == "modernbert":
            return own | {"local_window": 8, "num_layers": 4, "generator_size": 0.25}
        return own | {"local_init": not given.get("sinusoidal_embeddings")}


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


BUILT_IN: dict[str, type[Recipe]] = {
    "wikitext": WikitextRecipe,
    "electra": ElectraRecipe,
    "summarize": SummarizeRecipe,
    "seq2seq": Seq2SeqRecipe,
    "dialogue": DialogueRecipe,
    "prefer": PreferRecipe,
    "classify": ClassifyRecipe,
    "tag": TagRecipe,
    "embed": EmbedRecipe,
}
