"""A budget, given or a preset's: the rule's choices as settings, at the points of start-up that need them."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

from ignite_lm import console
from ignite_lm.config.amounts import parse_budget
from ignite_lm.config.groups import PretrainingOptions
from ignite_lm.config.option import Trait, Values, flag, named
from ignite_lm.config.schema import Config, PretrainingConfig
from ignite_lm.data.loaders import Dataset
from ignite_lm.data.source import Source
from ignite_lm.data.text.corpus import load_streams
from ignite_lm.data.tokenization.codec import Codec
from ignite_lm.models import loading
from ignite_lm.models.scratch import ARCHS_OF
from ignite_lm.running.budget import flops
from ignite_lm.running.budget.rule import FEWEST_UPDATES, MOST_EPOCHS, Rule
from ignite_lm.running.resume.plan import Plan
from ignite_lm.workloads.base import Workload

_EVALUATING = 0.05  # of the training's FLOPs
_NEAR = 1.6  # the factor within which a choice of widths can meet a budget
_ENOUGH_EPOCHS, _ENOUGH_UPDATES = 10, 300  # a preset spends no more on a small text
_MOST_OF_IT = 0.9  # of an epoch


def budget_of(config: Config) -> str | None:
    """The one that the user gave."""
    return PretrainingOptions.of(config).budget if config.trains else None


def is_planned(config: Config) -> bool:
    own = PretrainingOptions.of(config)
    return config.trains and bool(own.budget or own.budget_flops)


def _fixed(config: Config) -> Values:
    names = config.chosen | ({"batch_size"} if config.train_batch_size else set())
    return {name: getattr(config, name) for name in names}


def _free(config: Config, values: Values) -> Values:
    fixed = _fixed(config)
    return {name: value for name, value in values.items() if name not in fixed}


def from_scratch(config: Config) -> bool:
    return not (config.model or config.weights)


def rule_for(config: PretrainingConfig, lm_type: str, source: Source) -> Rule:
    size = sum(path.stat().st_size for path in source.splits.files.get("train", ()))
    arch = config.arch or ARCHS_OF[lm_type][0]
    return Rule(config.budget_flops or 0, size, arch, config.scored_fraction, _fixed(config))


def _shape(config: PretrainingConfig, rule: Rule) -> Values:
    """A preset's width is that for a large text and no options, so that runs which differ in one compare."""
    if config.budget:
        return rule.shape()
    return rule.shape_at(rule.fixed.get("embed_dim") or _presets_width(rule))


def _presets_width(rule: Rule) -> int:
    heads = {"num_heads": rule.fixed["num_heads"]} if "num_heads" in rule.fixed else {}
    return dataclasses.replace(rule, text_bytes=10**9, fixed=heads, teacher=0).shape()["embed_dim"]


def _for_the_named_model(config: PretrainingConfig, rule: Rule, shape: Values) -> Rule:
    """A larger model than the preset's own reads as much text, and so takes more FLOPs."""
    if config.budget or not (rule.teacher or config.chosen & {*named(config, Trait.SCRATCH), "tokenizer"}):
        return rule
    own = dataclasses.replace(rule, fixed={}, teacher=0)
    more = own.tokens(own.shape_at(_presets_width(own))) / rule.tokens(shape)
    return dataclasses.replace(rule, flops=float(f"{rule.flops * max(1, more):.2e}"))


def tokenizer_settings(config: PretrainingConfig, lm_type: str, source: Source) -> Values:
    if config.tokenizer != "train":
        return {}
    return {"vocab_size": _shape(config, rule_for(config, lm_type, source))["vocab_size"]}


def _corpus_tokens(source: Source, codec: Codec, length: int) -> int:
    most = (source.config.train_limit or math.inf) * length
    streams = (part.read(load_streams, codec)[0] for part in source.each)
    return max(1, int(sum(min(most, len(own.get("train", ()))) for own in streams)))


def model_settings(
    config: PretrainingConfig, lm_type: str, source: Source, codec: Codec, teacher: Workload | None
) -> Values:
    """The shape and recipe of a model from scratch."""
    rule = rule_for(config, lm_type, source)
    rule = dataclasses.replace(rule, fixed=rule.fixed | {"vocab_size": len(codec.tokenizer)})
    if teacher:
        model = teacher.objective.model
        wanted = rule.shape()["max_length"]
        length = min(wanted, loading.usable_positions(model) or wanted)
        extra = flops.forward(model, flops.Sizes.of_blocks(length, config.scored_fraction)) / length
        rule = dataclasses.replace(rule, fixed=rule.fixed | {"max_length": length}, teacher=extra)
    shape = _shape(config, rule)
    rule = _for_the_named_model(config, rule, shape)
    if not (config.budget or config.chosen.isdisjoint(("max_steps", "train_limit"))):
        # So that those two stand for a known amount of text, before any is downloaded.
        shape["max_length"] = config.max_length
        rule = dataclasses.replace(rule, fixed=rule.fixed | {"batch_size": config.batch_size})
    length, tokens = shape["max_length"], rule.tokens(shape)
    corpus, batch_size = _corpus_tokens(source, codec, length), rule.batch_size(tokens, length)
    units = {"epochs": corpus, "max_steps": batch_size * length}
    asked = [rule.fixed[name] * unit for name, unit in units.items() if name in rule.fixed]
    if not config.budget:  # a preset's model stays the same for any length
        enough = max(_ENOUGH_EPOCHS * corpus, _ENOUGH_UPDATES * rule.batch_size(0, length) * length)
        tokens = min(asked or [tokens, enough])
        if "max_steps" not in rule.fixed:
            tokens = max(tokens, (rule.fixed.get("min_steps") or 0) * batch_size * length)
    elif asked:
        kept = {"max_length": length} | ({"batch_size": batch_size} if "max_steps" in rule.fixed else {})
        rule, tokens = dataclasses.replace(rule, fixed=rule.fixed | kept), min(asked)
        shape = rule.shape(tokens)
    recipe = rule.recipe(shape, tokens, corpus, vars(config))
    # Weights repeat some sources sooner, and a limit keeps to its own blocks.
    recipe["recut"] = (recipe["recut"] or bool(config.data_weights)) and not config.train_limit
    if config.arch in ("nanochat", "llama") and "dropout" not in config.chosen:
        recipe["residual_dropout"] = recipe.pop("dropout")  # their own dropout is in attention alone
    del shape["vocab_size"]
    return _free(config, shape | recipe) | {"budget_flops": rule.flops}


def length_settings(workload: Any, datasets: Mapping[str, Dataset]) -> Values:
    """The most updates that the FLOPs pay for, by the model as it was built."""
    config, cost = workload.config, flops.cost(workload, datasets["train"])
    examples, held_out = (len(datasets[split].examples) for split in ("train", "valid"))
    assert config.budget_flops
    if not config.chosen.isdisjoint(("epochs", "max_steps")):
        return {}
    updates = max(1, cost.updates_within(config.budget_flops, examples, config))
    amount = config.budget_flops
    enough = max(_ENOUGH_EPOCHS * math.ceil(examples / config.batch_size), _ENOUGH_UPDATES)
    if not config.budget and enough < updates:
        updates, amount = enough, cost.total(enough, examples, config)
    if "min_steps" in config.chosen:
        updates = max(updates, config.min_steps or 0)
    whole = flops.Sizes.of_blocks(config.max_length, config.scored_fraction)  # no softmax is sampled there
    each = held_out * sum(flops.forward(model, whole) for model in workload.objective.parts().values())
    evaluations = min(max(int(_EVALUATING * amount / each), 1), 20)
    every = _free(config, {"eval_every": math.ceil(updates / evaluations)})
    return {"max_steps": updates, "epochs": None, "min_steps": None} | every


def spent(workload: Any, plan: Plan, train: Dataset) -> float:
    return flops.counter(workload, train)(plan.updates)


def describe(workload: Workload, plan: Plan, train: Dataset) -> dict[str, str]:
    config, amount = workload.config, spent(workload, plan, train)
    rows = {"Budget": f"{console.flops(amount)} FLOPs"}
    if config.budget and parse_budget(config.budget)[1]:
        again = console.flops(config.budget_flops)
        rows["Budget"] += f", for {config.budget} where it started; --budget {again} repeats the run anywhere"
    elif not config.budget and amount < _MOST_OF_IT * config.budget_flops:
        rows["Budget"] += f" of the preset's {console.flops(config.budget_flops)}"
    if from_scratch(config):
        dropout = getattr(config, "residual_dropout", 0) or config.dropout or 0
        rows["Recipe"] = (
            f"{config.num_layers} layer{'s' * (config.num_layers > 1)} of width {config.embed_dim}, "
            f"weight decay {config.weight_decay:g}, "
            f"dropout {dropout:g}{', new blocks in each epoch' * config.recut}"
        )
        if sampled := getattr(config, "sampled_softmax", 0):
            rows["Recipe"] += f", a softmax over {sampled:,} tokens"
    return rows


def warn(workload: Workload, plan: Plan, train: Dataset) -> None:
    config, updates = workload.config, plan.updates
    said, passes = f"--budget {config.budget}", updates / plan.updates_per_epoch
    fixed = console.some(map(flag, sorted(config.chosen.intersection(("epochs", "max_steps")))))
    if not config.budget:
        said = f"The {config.preset} preset pays for {updates:,} updates"
        if not fixed and passes < _MOST_OF_IT:
            console.remark(
                f"{said}, which read {passes:.1%} of the training text. For more, give a --budget, such as "
                "30m, or --epochs."
            )
        elif not fixed and updates < FEWEST_UPDATES:
            console.remark(f"{said}, too few to learn much. Lower --batch-size, or give a --budget.")
    elif fixed:
        tokens = updates * config.batch_size * config.max_length
        if not 1 / _NEAR < (amount := spent(workload, plan, train)) / config.budget_flops < _NEAR:
            console.remark(
                f"With {fixed} this run takes {console.flops(amount)} FLOPs, which is far from {said}."
            )
        elif (
            from_scratch(config) and tokens < sum(p.numel() for p in workload.objective.own_parameters()) / 2
        ):
            console.remark(
                f"With {fixed}, {said} buys a model too large to learn from so few tokens. Drop one."
            )
    elif updates < FEWEST_UPDATES:
        console.remark(
            f"{said} pays for only {updates} update{'s' * (updates > 1)}, too few to learn much more than "
            f"which tokens are common. Raise it, until there are {FEWEST_UPDATES}."
        )
    elif passes > MOST_EPOCHS:
        console.remark(
            f"{said} is far more than this corpus can use: it makes {passes:,.0f} passes, and little is "
            f"gained after {MOST_EPOCHS}. Add text, or lower it."
        )
