"""A mixture: each source is read as if it were the run's only one, and their examples are then joined."""

import dataclasses
import re
from collections.abc import Callable, Mapping, Sequence

from ignite.engine import Engine

from ignite_lm.config.resolve import data_weights
from ignite_lm.data.batches import Example
from ignite_lm.data.mixture import Mixture
from ignite_lm.metrics.by_source import attach_for_source
from ignite_lm.metrics.directions import SEPARATOR
from ignite_lm.workloads.base import Workload

Examples = Mapping[str, Sequence[Example]]


def short_names(specs: Sequence[str]) -> list[str]:
    """The fewest last parts of each path that tell them apart."""
    parts = [[part for part in re.split(r"[/\\]", spec) if part] or [spec] for spec in specs]
    for count in range(1, max(map(len, parts)) + 1):
        if len(set(names := ["/".join(own[-count:]) for own in parts])) == len(specs):
            return names
    return list(specs)


def split_up(workload: Workload) -> None:
    """Give the workload its `sources`, which share its tokenizer and model."""
    splits, sources = workload.splits.sources, {}
    for name, own in zip(short_names([each.name for each in splits]) if splits else (), splits, strict=True):
        sources[name] = source = type(workload)(dataclasses.replace(workload.config, data=own.name))
        source.splits, source.tokenizer, source.codec = own, workload.tokenizer, workload.codec
        if hasattr(workload, "objective"):  # a budget asks for the text's size before there is a model
            source.objective = workload.objective
    workload.sources = sources


def joined(workload: Workload, examples_of: Callable[[Workload], Examples]) -> Examples:
    each, found = {name: examples_of(source) for name, source in workload.sources.items()}, {}
    for split in dict.fromkeys(split for own in each.values() for split in own):
        parts = {name: own[split] for name, own in each.items() if split in own}
        if getattr(workload.config, split, None):  # --valid or --test, which every source has been given
            found[split] = next(iter(parts.values()))
        else:
            weighted = split == "train" and len(parts) == len(each)
            found[split] = Mixture(parts, data_weights(workload.config) if weighted else None)
    return found


def score_names(workload: Workload) -> list[str]:
    """Those that validation has for the sources."""
    sources = () if workload.config.valid else workload.sources
    return [f"{name}{SEPARATOR}{source}" for source in sources for name in workload.all_metrics()]


def attach_metrics(workload: Workload, evaluator: Engine) -> None:
    for source in workload.sources:
        for name, metric in workload.all_metrics().items():
            attach_for_source(metric, evaluator, name, source)
