"""The settings of a new fine-tuning run that follow from its model's size and from how many rows it has."""

import math
from collections.abc import Mapping

from ignite_lm.config.groups import MetricOptions
from ignite_lm.config.option import Trait, Values, named
from ignite_lm.config.schema import Config
from ignite_lm.data import sampling
from ignite_lm.data.loaders import Dataset
from ignite_lm.data.source import Source
from ignite_lm.models import loading
from ignite_lm.running.resume.plan import Plan
from ignite_lm.running.startup.datasets import Data
from ignite_lm.workloads.base import Workload

_FEW = 100  # validation examples, which are too few to choose a model by counting its right answers
_MOST_UNSEEN = 50  # updates between two evaluations of `reinforce`
_MOST_EVALUATIONS = 4  # of a run whose length was not asked for


def _where_silent(config: Config, values: Values) -> Values:
    has_length = not config.chosen.isdisjoint(lengths := named(config, Trait.LENGTH))
    taken = config.chosen.union(lengths if has_length else ())
    taken |= {"batch_size"} if config.train_batch_size else set()
    return {name: value for name, value in values.items() if name not in taken}


def for_the_model(workload_class: type[Workload], config: Config, source: Source) -> Values:
    """Other presets than `quick` are recipes that stand as they are."""
    if not (config.follows_data and config.trains and config.model and config.preset == "quick"):
        return {}
    shape = loading.read_architecture(config.model).get_text_config()
    width, layers = getattr(shape, "hidden_size", 0), getattr(shape, "num_hidden_layers", 0)
    if not (width and layers):
        return {}
    rows = min(sum(map(workload_class.training_rows, source.each)), config.train_limit or math.inf)
    found = workload_class.for_pretrained(config, max(1, int(rows)), width, layers)
    if config.random_init:  # it is compared with the pretrained start, and so gets as many updates
        found = {name: value for name, value in found.items() if name in ("epochs", "batch_size")}
    return _where_silent(config, found)


def has_few_rows(config: Config, datasets: Mapping[str, Dataset]) -> bool:
    return config.follows_data and config.trains and sampling.counted(datasets["valid"].examples) < _FEW


def for_the_validation(workload: Workload, data: Data) -> Values:
    """Few rows choose by their loss. Many short epochs are not each validated and saved."""
    config = workload.config
    if not (config.follows_data and config.trains and config.preset == "quick"):
        return {}
    plan, found = Plan.of(config, len(data.datasets["train"].examples)), Values()
    is_few = has_few_rows(config, data.datasets)
    if is_few and not MetricOptions.of(config).metric:
        found["best_metric"] = workload.loss_metric
    if workload.objective.roll_out:  # a reward may fall as quickly as it has risen
        found["eval_every"] = min(_MOST_UNSEEN, math.ceil(plan.updates / _MOST_EVALUATIONS))
    elif config.chosen.isdisjoint(named(config, Trait.LENGTH)):
        epochs = plan.updates // plan.updates_per_epoch
        # A classifier's loss on a few rows is too noisy to choose among its epochs.
        is_once = is_few and workload.objective.fits_head and not (config.patience or config.plateau_patience)
        between = epochs if is_once else math.ceil(epochs / _MOST_EVALUATIONS)
        found |= {"eval_every": between * plan.updates_per_epoch} if between > 1 else {}
    return _where_silent(config, found)
