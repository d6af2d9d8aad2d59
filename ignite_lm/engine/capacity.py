"""How many examples a pass may hold, for the memory that it has."""

import math

import torch

from ignite_lm.config.schema import Config
from ignite_lm.data import sampling
from ignite_lm.data.loaders import Dataset
from ignite_lm.engine.objectives.base import Objective
from ignite_lm.engine.parallel.ranks import Ranks
from ignite_lm.models.patches.model import layer_stacks

_USABLE = 0.85  # of a card's memory, since its allocator leaves gaps
_FOR_THE_LOSS = 2.5e9  # bytes: a chunk of logits in its several forms, and CUDA's own needs
_A_PARAMETER = 20  # bytes: the weight, its cast, the gradient and the optimizer's state
_A_FEATURE = (
    3.5  # bytes that a token keeps for each input and output of a layer's matrices, in half precision
)
_EXPERTS = 8
_ACTIVATIONS = 1 << 27  # without CUDA, the tokens x layers x width of a pass, which is some 10 GB
_IN_FINE_TUNING = 1 << 24  # likewise, so that a default run stays under 3 GB
_SAMPLE = 64  # examples


def _features(objective: Objective) -> int:
    """The inputs and outputs of the layers' matrices. A token passes through several of stacked experts."""
    weights = (param for stack in layer_stacks(objective) for param in stack.parameters() if param.ndim > 1)
    return sum(sum(each.shape[-2:]) * (min(len(each), _EXPERTS) if each.ndim > 2 else 1) for each in weights)


def mean_length(train: Dataset) -> float:
    sample = sampling.limited(train.examples, _SAMPLE)
    return sum(len(example["input_ids"]) for example in sample) / len(sample)


def micro_batch_size(
    objective: Objective, config: Config, ranks: Ranks, length: int | None = None
) -> int | None:
    """For examples of this `length` or of --max-length, or None if a rank's batch fits.

    The same card always gets the same.
    """
    length = length or config.max_length
    if ranks.device.type != "cuda":
        model = objective.model.config.get_text_config()
        room = _IN_FINE_TUNING if config.follows_data else _ACTIVATIONS
        most = max(1, room // (length * model.num_hidden_layers * model.hidden_size))
        return 1 << most.bit_length() - 1 if most < config.batch_size else None
    state = _A_PARAMETER * sum(param.numel() for param in objective.parameters())
    state //= min(ranks.size, torch.cuda.device_count()) if config.shard else 1
    free = _USABLE * torch.cuda.get_device_properties(ranks.device).total_memory - _FOR_THE_LOSS - state
    token = _A_FEATURE * _features(objective) * (2 if config.precision == "fp32" else 1)
    own = math.ceil(config.batch_size / ranks.size)
    passes = math.ceil(own / max(1, free // max(1, token * length)))
    return math.ceil(own / passes) if passes > 1 else None
