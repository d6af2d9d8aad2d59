"""The presets of `wikitext` and `electra`, and when one of them is a budget."""

from collections.abc import Mapping
from typing import ClassVar

from ignite_lm.config import schema as schemas
from ignite_lm.config.option import Trait, Values, named
from ignite_lm.config.recipes.base import FROM_SCRATCH_LR, Recipe

# With --model or --weights these take the place of a from-scratch preset, which would wreck what was learnt.
_CONTINUING = {"epochs": 1, "lr": 5e-5, "schedule": "linear", "warmup_steps": 100, "max_warmup_share": 0.1}
_KEPT_WHEN_CONTINUING = ("max_length", "batch_size", "mlm_probability")


_PLANNED_SIZES = ("vocab_size", "max_length", "batch_size", "epochs", "min_steps")
_PLANNED = (*_PLANNED_SIZES, "lr", "warmup_steps", "weight_decay", "dropout")


class _Pretraining(Recipe):
    budgets: ClassVar[Mapping[str, float]] = {}  # the FLOPs of the presets that follow running/budget/rule.py

    @classmethod
    def decided(cls, given: Values) -> Values:
        amount = cls.budgets.get(given.get("preset", "quick"))
        is_planned = amount and given.keys().isdisjoint(("budget", "model", "weights"))
        return {"budget_flops": amount} if is_planned else {}

    @classmethod
    def planned(cls, given: Values) -> list[str]:
        return [*_PLANNED, *named(cls.schema, Trait.SCRATCH)] if cls.decided(given) else []

    @classmethod
    def defaults(cls, given: Values) -> Values:
        preset = super().defaults(given)
        if ("model" in given or "weights" in given) and not given.get("random_init"):
            kept = {name: preset[name] for name in _KEPT_WHEN_CONTINUING if name in preset}
            return _CONTINUING | kept | (FROM_SCRATCH_LR if "lora_rank" in given else {})
        return preset | cls._recipe(given)

    @classmethod
    def _recipe(cls, given: Values) -> Values:
        """What a from-scratch preset changes for the objective or architecture that the user chose."""
        return {}


_QUICK_FLOPS = 2.8e13
# What the rule of --budget starts from. With --random-init it is the whole recipe.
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
# Only 15% of the tokens teach, so it takes a lower learning rate, a smaller vocabulary and a narrow window.
_MASKED: Values = {
    "vocab_size": 4096,
    "num_layers": 4,
    "local_window": 8,
    "max_length": 128,
    "batch_size": 16,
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
    presets = {"quick": _QUICK, "speedrun": _QUICK, "reference": _REFERENCE}
    budgets = {"quick": _QUICK_FLOPS, "speedrun": 1e14}

    @classmethod
    def _recipe(cls, given: Values) -> Values:
        masked = given.get("mlm", False)
        if "model" in given:  # an architecture that the presets were not tuned for
            return (_MASKED if masked else {}) | _GENTLE if given.get("preset") != "reference" else {}
        if given.get("preset") == "reference":
            return {"arch": "bert" if masked else "gpt2"}
        arch = "modernbert" if masked else "nanochat" if "weights" in given else "lfm2"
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
_SIZES = ("embed_dim", "num_layers", "embedding_size", "generator_size", "max_length", "batch_size")


def _paper(*sizes: float, **schedule: float) -> Values:
    return _ELECTRA_CLASSIC | dict(zip(_SIZES, sizes, strict=True)) | schedule


class ElectraRecipe(_Pretraining):
    schema = schemas.ElectraConfig
    presets = {
        "quick": _ELECTRA_QUICK,
        "reference": _ELECTRA_REFERENCE,
        "small": _paper(256, 12, 128, 1 / 4, 128, 128, lr=5e-4, max_steps=1_000_000),
        "base": _paper(768, 12, 768, 1 / 3, 512, 256, lr=2e-4, max_steps=766_000),
        "large": _paper(1024, 24, 1024, 1 / 4, 512, 2048, lr=2e-4, max_steps=400_000, mlm_probability=0.25),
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
