"""The FLOPs of training: those of the matrix products in the forward and backward passes and in Muon.

They are counted from the model's shapes, so they are the same on any device. Attention counts in full,
whatever a mask or a kernel leaves out, as it does for torch's FlopCounterMode.
"""

import bisect
import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple, cast

import numpy as np
from torch import Tensor, nn

from ignite_lm.config.groups import TeacherOptions
from ignite_lm.config.schema import Config
from ignite_lm.data.batches import IGNORE, lengths, sides
from ignite_lm.data.loaders import Dataset, TrainingLoader
from ignite_lm.engine.muon import orthogonalizing_flops
from ignite_lm.engine.objectives.base import Objective
from ignite_lm.models.patches.gpu_attention import head_size
from ignite_lm.models.patches.model import layer_stacks
from ignite_lm.workloads.base import Workload

_SAMPLE = 512  # examples
_ONCE_A_TEXT = re.compile(r"pooler\.|pre_classifier\.|classifier\.dense\.")
_READS_THE_SOURCE = re.compile(r"(EncDecAttention|encoder_attn|cross_attn)\.[kv](_proj)?\.")


class Cost(NamedTuple):
    per_example: float
    per_update: float

    def total(self, updates: int, examples: int, config: Config) -> float:
        """Of the first `updates` over a data set of `examples`, whose epochs end with a short batch."""
        epochs, rest = divmod(updates, -(-examples // config.batch_size))
        return (epochs * examples + rest * config.batch_size) * self.per_example + updates * self.per_update

    def updates_within(self, flops: float, examples: int, config: Config) -> int:
        counts = range(1, int(flops / self.per_example) + 1)
        return bisect.bisect_right(counts, flops, key=lambda count: self.total(count, examples, config))


class Sizes(NamedTuple):
    """Of the mean example. A pair is a query and a key in one layer's attention."""

    tokens: float
    pairs: float
    scored: float
    decoder_tokens: float = 0
    decoder_pairs: float = 0

    @classmethod
    def of_blocks(cls, length: int, scored_fraction: float) -> "Sizes":
        return cls(length, length**2, scored_fraction * length)

    @classmethod
    def of_rows(cls, train: Dataset, objective: Objective) -> "Sizes":
        batch = next(TrainingLoader(train, _SAMPLE, seed=0))
        source, target = lengths(batch), lengths(batch, sides(batch)[-1])
        texts, labels = objective.text_lengths(batch), batch.get("labels")
        scored = (labels.numpy() != IGNORE) if isinstance(labels, Tensor) else target
        each = (texts, texts**2, scored, target, target * (target + source))
        return cls(*(float(amounts.sum()) / len(source) for amounts in each))


def _tables(module: nn.Module) -> set[int]:
    return {id(each.weight) for each in module.modules() if isinstance(each, nn.Embedding)}


def _products(model: Any, sizes: Sizes) -> Iterator[tuple[float, bool]]:
    """Each parameter in the order of its use: its multiplications for one example, and whether it trains."""
    head, tables = model.get_output_embeddings(), _tables(model)
    output = getattr(head, "weight", None)
    for name, param in model.named_parameters():
        is_matrix = param.ndim == 2 and id(param) not in tables and param is not output
        decodes = (
            model.config.is_encoder_decoder and "decoder." in name and not _READS_THE_SOURCE.search(name)
        )
        rows = 1 if _ONCE_A_TEXT.search(name) else sizes.decoder_tokens if decodes else sizes.tokens
        yield is_matrix * rows * param.numel(), param.requires_grad
    if output is not None:
        yield sizes.scored * output.numel(), output.requires_grad


def _attention(model: Any, sizes: Sizes) -> float:
    """Its multiplications for one example."""
    config = model.config if model.config.is_encoder_decoder else model.config.get_text_config()
    convolutions = list(getattr(config, "layer_types", None) or ()).count("conv")
    pairs = (getattr(config, "num_hidden_layers", 0) - convolutions) * sizes.pairs
    if config.is_encoder_decoder:
        layers = getattr(config, "num_decoder_layers", None) or getattr(config, "decoder_layers", 0)
        pairs += layers * sizes.decoder_pairs
    return 2 * pairs * getattr(config, "num_attention_heads", 0) * head_size(model)


def forward(model: Any, sizes: Sizes) -> float:
    return 2 * (sum(amount for amount, _ in _products(model, sizes)) + _attention(model, sizes))


def _backward(model: Any, sizes: Sizes) -> float:
    """A frozen matrix needs no gradient, and nothing needs one below the first parameter that trains."""
    amounts, trains = np.array(list(_products(model, sizes))).T
    reached = trains.cumsum() > trains
    layers = amounts[: -1 if model.get_output_embeddings() is not None else None]
    attending = layers @ reached[: len(layers)] / max(1, layers.sum())
    return float(2 * amounts @ (trains + reached) + 4 * attending * _attention(model, sizes))


def cost(workload: Workload, train: Dataset) -> Cost:
    config, objective = workload.config, cast(Any, workload.objective)
    if config.reads_running_text:
        sampled = getattr(config, "sampled_softmax", 0)
        share = min(1, sampled / objective.model.get_output_embeddings().out_features) if sampled else 1
        sizes = Sizes.of_blocks(config.max_length, share * config.scored_fraction)
    else:
        sizes = Sizes.of_rows(train, objective)
    models = objective.parts().values()
    per_example = sum(forward(model, sizes) + _backward(model, sizes) for model in models)
    if TeacherOptions.of(config).teacher and objective.teacher:
        per_example += forward(objective.teacher.model, sizes)
    stacks = [stack for model in models for stack in layer_stacks(model) if config.optimizer == "muon"]
    per_update = sum(
        orthogonalizing_flops(*param.shape)
        for stack in stacks
        for param in stack.parameters()
        if param.ndim == 2 and param.requires_grad and id(param) not in _tables(stack)
    )
    return Cost(per_example, per_update)


def counter(workload: Workload, train: Dataset) -> Callable[[int], float]:
    """The FLOPs of a run's first so many updates."""
    return partial(cost(workload, train).total, examples=len(train.examples), config=workload.config)
