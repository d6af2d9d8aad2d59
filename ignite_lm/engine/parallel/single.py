"""One process, which also says what every way to spread a model must do."""

import contextlib
import zlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ignite_lm import shards
from ignite_lm.engine.objectives.base import Objective
from ignite_lm.engine.parallel.ranks import Ranks
from ignite_lm.errors import InputError
from ignite_lm.models.loading import is_new
from ignite_lm.models.patches.packed_weights import packed_weights
from ignite_lm.store.checkpoint import FROZEN


def total_norm(tensors: Sequence[Tensor]) -> Tensor:
    """On a CPU by dot products. torch's norm is slower, and errs by 0.3% in an embedding's."""
    if not (tensors and all(each.is_cpu and each.dtype == torch.float32 for each in tensors)):
        return nn.utils.get_total_norm(tensors)
    pieces = (piece for each in tensors for piece in each.flatten().split(1 << 18))
    return torch.stack([piece @ piece for piece in pieces]).sum().sqrt()


class SingleProcess:
    """The update, the evaluator, checkpoints and exports reach the model through this class alone.

    Every rank calls each method at the same point, so a form that shards can communicate in any of them.
    """

    gradient_scale = 1  # what a loss is multiplied by, so that the ranks' gradients end as their sum
    is_whole = True  # a rank can run and save the model without the others
    writers = 1  # the first ranks, which between them hold all that a checkpoint has

    def __init__(self, objective: Objective, ranks: Ranks) -> None:
        self._start(objective.to(ranks.device), ranks)

    def _start(self, objective: Objective, ranks: Ranks) -> None:
        self.objective, self.ranks = objective, ranks
        frozen = () if objective.saves_frozen else objective.named_parameters()
        self._from_base = {name for name, param in frozen if not (param.requires_grad or is_new(param))}
        self._from_base &= objective.saved_tensors().keys()  # which leave out a teacher
        self._frozen_checksum = self._checksum()

    def distribute(self, dtype: torch.dtype) -> None:
        """Called once, when the models are patched and before the optimizer is built."""

    def wrap(self, loss: nn.Module) -> Callable[..., Any]:
        """What to call in training, around the module that holds the objective."""
        return loss

    def passes(self, own: int) -> int:
        """How many forward and backward passes to make, for `own` micro-batches."""
        return own

    def gradient_sync(self, enabled: bool) -> AbstractContextManager[Any]:
        """Around a forward and backward pass. It is enabled for the last micro-batch of an update."""
        return contextlib.nullcontext()

    def summed(self, values: Tensor) -> Tensor:
        """Over the ranks, in place and on the device."""
        if self.ranks.size > 1:
            torch.distributed.all_reduce(values)
        return values

    def _norm(self, gradients: Sequence[Tensor]) -> Tensor:
        return total_norm(gradients)

    def clipping(self, gradients: Sequence[Tensor], max_norm: float) -> tuple[Tensor, Tensor]:
        """The norm of the whole gradient, and the divisor that brings it down to `max_norm`."""
        norm = self._norm(gradients)
        return norm, (norm / max_norm).nan_to_num(1, 1).clamp(min=1) if max_norm else norm.new_ones(())

    def repeated_use(self) -> AbstractContextManager[Any]:
        """Around an evaluation or a generation. A rank may be alone in it."""
        return packed_weights(self.objective)

    def weights(self) -> dict[str, Tensor]:
        """What a checkpoint holds. For frozen weights that it leaves out, their checksum."""
        # A handler may have set some of them training since.
        self._from_base -= {name for name, param in self.objective.named_parameters() if param.requires_grad}
        tensors = {
            name: t for name, t in self.objective.saved_tensors().items() if name not in self._from_base
        }
        return tensors | ({FROZEN: torch.tensor(self._frozen_checksum)} if self._from_base else {})

    def _checksum(self) -> int:
        total = 0
        for name in sorted(self._from_base):  # in bf16, which is how the base may be loaded at another start
            values = self.objective.get_parameter(name).detach().to("cpu", torch.bfloat16).contiguous()
            total = zlib.crc32(values.view(torch.int16).numpy(), total)  # type: ignore[arg-type]
        return total

    def load_weights(self, weights: Mapping[str, Any]) -> None:
        if FROZEN in weights and int(weights[FROZEN]) != self._frozen_checksum:
            raise InputError(
                "--model has other weights than the model that this run's adapters were trained on. "
                "Name that model, wherever it is now."
            )
        for name, tensor in self.objective.saved_tensors().items():
            if name in weights:
                shards.local(tensor).copy_(shards.own_rows(weights[name], tensor))
                self._from_base.discard(name)

    def placed(self, saved: Any, now: Callable[[], Any]) -> Any:
        """A saved state with its tensors spread as this run has them. `now` gives its holder's state."""
        return shards.map_leaves(lambda leaf, _: shards.whole(leaf), saved)

    def _parameter_names(self, optimizer: Optimizer) -> list[str]:
        names = {id(param): name for name, param in self.objective.named_parameters()}
        params = [param for group in optimizer.param_groups for param in group["params"]]
        return [names.get(id(param), f"added.{at}") for at, param in enumerate(params)]

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        """By parameter name, in one order at every start. Learning rates follow from the step."""
        names, state = self._parameter_names(optimizer), optimizer.state_dict()["state"]
        return {names[at]: state[at] for at in sorted(state)}

    def load_optimizer_state(self, optimizer: Optimizer, state: Mapping[str, Any]) -> None:
        slots = {at: state[name] for at, name in enumerate(self._parameter_names(optimizer)) if name in state}
        optimizer.load_state_dict(optimizer.state_dict() | {"state": slots})

    def export(self, write: Callable[[], None]) -> None:
        """Call `write` on rank 0."""
        if self.ranks.is_main:
            write()
        self.ranks.wait()

    def load_export(self, folder: Path) -> None:
        self.objective.load_export(folder)
