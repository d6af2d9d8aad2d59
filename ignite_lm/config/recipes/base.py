"""How a preset gives the settings that lie under the user's."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from ignite_lm.config import schema as schemas
from ignite_lm.config.option import Trait, Values, declared, defaults_of
from ignite_lm.errors import InputError

# Newly initialised weights, a whole model's or an adapter's, need a higher learning rate.
FROM_SCRATCH_LR = {"lr": 1e-3}


class Recipe:
    schema: ClassVar[type[schemas.Config]] = schemas.Config
    presets: ClassVar[Mapping[str, Values]] = {"quick": {"epochs": 1}}

    # Without --model: the models to try, from the quickest on. Of each group, the first that is at hand.
    candidates: ClassVar[Mapping[str, Sequence[Sequence[str]]]] = {}

    @classmethod
    def for_pretrained(cls, config: Any, examples: int, width: int, layers: int) -> Values:
        """What suits a pretrained model of this size and so many examples, where the user is silent."""
        return {}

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
            cls._describing(given) or {"weights", "tokenizer"} <= given.keys()
        )
        from_scratch = brings_own and values.pop("model", None) and "weights" not in given
        return values | (
            FROM_SCRATCH_LR if from_scratch or given.get("random_init") or "lora_rank" in given else {}
        )

    @classmethod
    def decided(cls, given: Values) -> Values:
        """What the preset says beside the settings."""
        return {}

    @classmethod
    def planned(cls, given: Values) -> list[str]:
        """The settings that start-up chooses anew, whatever `defaults` says."""
        if not cls.schema.follows_data or given.get("preset", "quick") != "quick":
            return []
        names = [*cls.for_pretrained(cls.schema(), examples=1, width=1, layers=1), "max_length"]
        names += ["model"] if cls.candidates else []
        return names + (["max_new_tokens"] if "max_new_tokens" in declared(cls.schema) else [])

    @classmethod
    def _describing(cls, given: Values) -> list[str]:
        """The options with which the user describes a model from scratch."""
        defaults = defaults_of(cls.schema, Trait.SCRATCH)
        return [name for name, own in defaults.items() if given.get(name, own) != own]
