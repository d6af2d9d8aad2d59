"""The end of a model's last layer, computed only at the positions that are scored.

After the last attention no position sees another, and a masked model scores one in seven, a classifier one.
It gains 5 to 9% for the default encoder.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from ignite_lm.models.patches.model import layer_stacks, replaced_forward


def _at(positions: Tensor, multiple: int, states: Tensor) -> Tensor:
    padded = functional.pad(positions, (0, -len(positions) % multiple))
    return states.flatten(0, 1).index_select(0, padded)[None]


def _from_here_on(forward: Callable[..., Any], positions: Tensor, multiple: int) -> Callable[..., Any]:
    return lambda *states: forward(*(_at(positions, multiple, each) for each in states))


def _here_alone(forward: Callable[..., Any], positions: Tensor, multiple: int) -> Callable[..., Any]:
    def spread(states: Tensor) -> Tensor:
        rows = forward(_at(positions, multiple, states))[0, : len(positions)]
        return rows.new_zeros(states.shape).flatten(0, 1).index_copy_(0, positions, rows).view(states.shape)

    return spread


class ScoredOnly:
    """The names only say where to look. The caller checks that the result is the same."""

    def __init__(self, model: Any) -> None:
        self._modules = list(model.modules())
        stacks = layer_stacks(model)
        last = stacks[-1][-1] if stacks else None
        # In BERT's kin this module adds the residual too, so all that follows it can have fewer positions.
        self._cut = getattr(getattr(last, "attention", None), "output", None)
        self._mlp = None if self._cut else getattr(last, "mlp", None) or getattr(last, "ffn", None)
        self._cut = self._cut or getattr(model.base_model, "final_norm", None)
        self.found = isinstance(self._cut or self._mlp, nn.Module)

    def is_watched(self) -> bool:
        """Whether someone has a hook on the model, and so may look at the other positions."""
        names = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks")
        return any(getattr(module, name, True) for module in self._modules for name in names)

    @contextlib.contextmanager
    def at(self, positions: Tensor, multiple: int = 1) -> Iterator[bool]:
        """Yields whether the model's output then has those flat positions alone, padded to a `multiple`."""
        with contextlib.ExitStack() as stack:
            for module, wrap in ((self._mlp, _here_alone), (self._cut, _from_here_on)):
                if module is not None:
                    stack.enter_context(replaced_forward(module, wrap(module.forward, positions, multiple)))
            yield self._cut is not None
