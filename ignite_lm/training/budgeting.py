"""--budget: the rule's choices as a workload's settings, at the three points of start-up that need them."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

from ignite_lm import console
from ignite_lm.config.resolve import Values, parse_budget
from ignite_lm.config.schema import Config, PretrainingConfig
from ignite_lm.data.loaders import Dataset
from ignite_lm.models.scratch import ARCHS_OF
from ignite_lm.training import flops, mixing, scaling
from ignite_lm.training.plan import Plan
from ignite_lm.workloads.base import Workload
from ignite_lm.workloads.pretraining import Pretraining

_EVALUATING = 0.05  # of the training's FLOPs
_ACTIVATIONS = 1 << 27  # tokens x layers x width in one pass, which is some 10 GB


def budget_of(config: Config) -> str | None:
    return config.budget if isinstance(config, PretrainingConfig) and config.trains else None


def _fixed(config: Config) -> Values:
    names = config.chosen | ({"batch_size"} if config.train_batch_size else set())
    return {name: getattr(config, name) for name in names}


def _free(config: Config, values: Values) -> Values:
    fixed = _fixed(config)
    return {name: value for name, value in values.items() if name not in fixed}


def _from_scratch(config: Config) -> bool:
    return not (config.model or config.weights)


def rule_for(workload: Pretraining) -> scaling.Rule:
    config = workload.config
    assert config.budget_flops
    size = sum(path.stat().st_size for path in workload.splits.files.get("train", ()))
    arch = config.arch or ARCHS_OF[workload.lm_type][0]
    return scaling.Rule(config.budget_flops, size, arch, workload.scored_fraction, _fixed(config))


def tokenizer_settings(workload: Pretraining) -> Values:
    trained = workload.config.tokenizer == "train"
    return {"vocab_size": rule_for(workload).shape()["vocab_size"]} if trained else {}


def _corpus_tokens(workload: Pretraining, length: int) -> int:
    mixing.split_up(workload)
    sources: Any = workload.sources.values() or [workload]
    most = (workload.config.train_limit or math.inf) * length
    return max(1, int(sum(min(most, source.training_tokens()) for source in sources)))


def model_settings(workload: Pretraining) -> Values:
    """A model that was named keeps its own recipe, and the budget only says for how long."""
    config = workload.config
    if not _from_scratch(config):
        return {}
    rule = rule_for(workload)
    rule = dataclasses.replace(rule, fixed=rule.fixed | {"vocab_size": len(workload.tokenizer)})
    shape = rule.shape()
    length, tokens = shape["max_length"], rule.tokens(shape)
    corpus, batch_size = _corpus_tokens(workload, length), rule.batch_size(tokens, length)
    units = {"epochs": corpus, "max_steps": batch_size * length}
    if asked := [rule.fixed[name] * unit for name, unit in units.items() if name in rule.fixed]:
        kept = {"max_length": length} | ({"batch_size": batch_size} if "max_steps" in rule.fixed else {})
        rule, tokens = dataclasses.replace(rule, fixed=rule.fixed | kept), min(asked)
        shape = rule.shape(tokens)
    recipe = rule.recipe(shape, tokens, corpus, vars(config))
    if config.arch in ("nanochat", "lfm2", "llama") and "dropout" not in config.chosen:
        recipe["residual_dropout"] = recipe.pop("dropout")  # their own dropout is in attention alone
    del shape["vocab_size"]
    return _free(config, shape | recipe)


def length_settings(workload: Pretraining, datasets: Mapping[str, Dataset]) -> Values:
    """The most updates that the FLOPs pay for, by the model as it was built."""
    config, cost = workload.config, flops.cost(workload)
    examples, held_out = (len(datasets[split].examples) for split in ("train", "valid"))
    assert config.budget_flops
    if not config.chosen.isdisjoint(("epochs", "max_steps")):
        return {}
    updates = max(1, cost.updates_within(config.budget_flops, examples, config))
    evaluations = min(max(int(_EVALUATING * config.budget_flops / (held_out * cost.per_example / 3)), 1), 20)
    every = _free(config, {"eval_every": math.ceil(updates / evaluations)})
    return {"max_steps": updates, "epochs": None, "min_steps": None} | every


def micro_batch(workload: Workload) -> Values:
    """A planned batch may not fit in one pass. A run does not keep this setting, so each start finds it."""
    config, model = workload.config, workload.objective.model.config.get_text_config()
    if not budget_of(config) or config.micro_batch_size:
        return {}
    most = max(1, _ACTIVATIONS // (config.max_length * model.num_hidden_layers * model.hidden_size))
    return {"micro_batch_size": 1 << most.bit_length() - 1} if most < config.batch_size else {}


def _written(amount: float) -> str:
    return f"{amount:.2e}".replace("e+", "e")


def spent(workload: Any, plan: Plan, train: Dataset) -> float:
    return flops.cost(workload).total(plan.updates, len(train.examples), workload.config)


def describe(workload: Workload, plan: Plan, train: Dataset) -> dict[str, str]:
    config = workload.config
    rows = {"Budget": f"{_written(spent(workload, plan, train))} FLOPs"}
    if parse_budget(config.budget)[1]:
        again = _written(config.budget_flops)
        rows["Budget"] += f", for {config.budget} where it started; --budget {again} repeats the run anywhere"
    if _from_scratch(config):
        dropout = getattr(config, "residual_dropout", 0) or config.dropout or 0
        rows["Recipe"] = (
            f"{config.num_layers} layers of width {config.embed_dim}, weight decay {config.weight_decay:g}, "
            f"dropout {dropout:g}{', new blocks in each epoch' * config.recut}"
        )
    return rows


def warn(config: PretrainingConfig, plan: Plan) -> None:
    updates, per_epoch = plan.updates, plan.updates_per_epoch
    if not config.chosen.isdisjoint(("epochs", "max_steps")):
        return
    if updates < scaling.FEWEST_UPDATES:
        console.notice(
            f"--budget {config.budget} pays for only {updates} update{'s' * (updates > 1)}, too few to learn "
            f"much more than which tokens are common. Raise it, until there are {scaling.FEWEST_UPDATES}."
        )
    elif updates > scaling.MOST_EPOCHS * per_epoch:
        console.notice(
            f"--budget {config.budget} is far more than this corpus can use: it makes "
            f"{updates / per_epoch:,.0f} passes, and little is gained after {scaling.MOST_EPOCHS}. "
            "Add text, or lower it."
        )
