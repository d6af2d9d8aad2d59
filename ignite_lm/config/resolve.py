"""From a recipe and what the user gave to one Config, its checks, and the options that do nothing in it."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from ignite_lm import console
from ignite_lm.config.given import overlay, typed
from ignite_lm.config.option import Trait, Values, declared, flag
from ignite_lm.config.recipes.base import Recipe
from ignite_lm.config.schema import Config
from ignite_lm.errors import InputError


def resolve(recipe: type[Recipe], given: Values, ranks: int = 1) -> Any:
    schema = recipe.schema
    values = overlay(schema, typed(schema, recipe.defaults(given)), given)
    if per_rank := given.get("train_batch_size"):
        values["micro_batch_size"] = given.get("micro_batch_size", per_rank)
        accumulation = given.get("gradient_accumulation_steps", 1)
        values["batch_size"] = given.get("batch_size", per_rank * accumulation * ranks)
    elif "gradient_accumulation_steps" in given:
        raise InputError(
            "--gradient-accumulation-steps needs --train-batch-size. "
            "Or give --batch-size and --micro-batch-size."
        )
    return schema(**values, **recipe.decided(given), chosen=frozenset(given))


def check(config: Config) -> None:
    for group in reversed(type(config).__mro__):
        if group.__module__.startswith(__package__) and (own := vars(group).get("_check")):
            own(config)


def is_honoured(schema: type[Config], name: str) -> bool:
    """A user's workload accepts the options for loading a model even where it loads its own."""
    setting = declared(schema)[name]
    return schema.loads_model or Trait.LOADING not in setting.rules.traits or setting.heading is None


def name_unused(recipe: type[Recipe], given: Values, config: Config, more: Mapping[str, str]) -> None:
    """Say which options have no effect. `more` gives the reason for those that the data has ruled out."""
    settings, defaults, unused = declared(config), recipe.defaults(given), defaultdict(list)
    for name, value in given.items():
        reasons = [need.otherwise for need in settings[name].rules.needs if not need.holds(config)]
        if not is_honoured(recipe.schema, name):
            reasons = ["in a workload that loads its model itself, unless its own code reads the setting"]
        reason = reasons[0] if reasons else more.get(name)
        if reason and value != defaults.get(name, settings[name].default):
            unused[reason].append(flag(name))
    for reason, flags in unused.items():
        console.notice(
            f"{console.some(flags, 30)} {'has' if len(flags) == 1 else 'have'} no effect {reason}."
        )
