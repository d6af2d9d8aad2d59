"""The FLOPs of pretraining: those of the matrix products in the forward and backward passes and in Muon.

They are counted from the model's shapes, so they are the same on any device. Attention counts in full,
whatever a mask or a kernel leaves out, as it does for torch's FlopCounterMode.
"""

import bisect
from typing import Any, NamedTuple

from torch import nn

from ignite_lm.config.schema import Config
from ignite_lm.optim.muon import orthogonalizing_flops
from ignite_lm.patches.gpu_attention import head_size
from ignite_lm.patches.model import layer_stacks
from ignite_lm.workloads.base import Workload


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


def _matrices(module: nn.Module) -> list[nn.Parameter]:
    tables = {id(each.weight) for each in module.modules() if isinstance(each, nn.Embedding)}
    return [param for param in module.parameters() if param.ndim == 2 and id(param) not in tables]


def forward(model: Any, length: int, scored: float) -> float:
    """For one token. The output layer sees the fraction `scored` of them."""
    config, head = model.config.get_text_config(), model.get_output_embeddings()
    output = None if head is None else head.weight
    weights = sum(matrix.numel() for matrix in _matrices(model) if matrix is not output)
    weights += 0 if output is None else scored * output.numel()
    attending = config.num_hidden_layers - list(getattr(config, "layer_types", None) or ()).count("conv")
    width = getattr(config, "num_attention_heads", 0) * head_size(model)
    return 2 * weights + 4 * attending * length * width


def cost(workload: Workload) -> Cost:
    config, objective = workload.config, workload.objective
    length, scored, models = config.max_length, config.scored_fraction, objective.parts().values()
    per_token = 3 * sum(forward(model, length, scored) for model in models)
    if teacher := getattr(objective, "teacher", None):
        per_token += forward(teacher.model, length, scored)
    stacks = [stack for model in models for stack in layer_stacks(model) if config.optimizer == "muon"]
    per_update = sum(orthogonalizing_flops(*matrix.shape) for stack in stacks for matrix in _matrices(stack))
    return Cost(length * per_token, per_update)
