"""--compile: which parts of the step are compiled, and for which micro-batches."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from ignite_lm import console
from ignite_lm.data.batches import Batch, lengths
from ignite_lm.engine.objectives.base import Objective
from ignite_lm.engine.objectives.shapes import Shapes
from ignite_lm.errors import first_line
from ignite_lm.models.patches import compiling
from ignite_lm.models.patches.model import layer_stacks, replaced_forward


class Compilation:
    """Layers are compiled one by one, so they share a graph and keep their parameters' names.

    Only the usual micro-batches run compiled, and the first of them make all the graphs. An epoch's
    short batch, evaluation and generation run eagerly, since a new graph costs more than it saves.
    """

    def __init__(self, objective: Objective, shapes: Shapes | None, full_batch: int) -> None:
        """`shapes` is None for a run that is not compiled. `full_batch` is this rank's part of an update."""
        self._shapes, self._full_batch = shapes, full_batch
        layers = [layer for stack in layer_stacks(objective) for layer in stack] if shapes else []
        self._forwards = {
            layer: compiling.compile_(layer.forward, dynamic=not (shapes and shapes.uniform))
            for layer in layers
        }
        if shapes and not layers:
            console.notice("--compile finds no stack of layers in this model, and leaves the model as it is.")

    @property
    def enabled(self) -> bool:
        return self._shapes is not None

    def covers(self, part: Batch, micro_batch_size: int | None) -> bool:
        if self._shapes is None:
            return False
        size = min(micro_batch_size or self._full_batch, self._full_batch)
        whole = not self._shapes.uniform or bool((lengths(part) == self._shapes.longest).all())
        return whole and len(part["input_ids"]) in (size, self._full_batch % max(1, size))

    @contextlib.contextmanager
    def active(self, wanted: bool = True, layers: bool = True) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if wanted and self.enabled:
                stack.enter_context(compiling.active())
                for layer, forward in self._forwards.items() if layers else ():
                    stack.enter_context(replaced_forward(layer, forward))
            yield

    def attempt(self, work: Callable[[], Any]) -> bool:
        """Do `work`. If it fails to compile, say so and compile nothing from now on."""
        try:
            work()
        except Exception as error:
            if not (self.enabled and compiling.is_compile_error(error)):
                raise
            self._shapes = None
            console.notice(f"--compile failed ({first_line(error)}), so the run goes on without it.")
            return False
        return True
