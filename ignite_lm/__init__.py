"""Language-model training on PyTorch-Ignite. The names in `__all__` are the public interface."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ignite_lm.config.option import option
from ignite_lm.config.schema import Config, ModelConfig
from ignite_lm.errors import InputError, RunError

if TYPE_CHECKING:
    from ignite_lm.engine.events import RunEvents
    from ignite_lm.engine.metrics.sums import Sum
    from ignite_lm.engine.objectives.base import GlobalObjective, Objective
    from ignite_lm.engine.objectives.cross_entropy import chunked_cross_entropy
    from ignite_lm.running.build import build
    from ignite_lm.running.run import Run
    from ignite_lm.running.using.trained import load
    from ignite_lm.workloads.base import Workload

__version__ = "0.3.0"
__all__ = [
    "Config",
    "GlobalObjective",
    "InputError",
    "ModelConfig",
    "Objective",
    "Run",
    "RunError",
    "RunEvents",
    "Sum",
    "Workload",
    "build",
    "chunked_cross_entropy",
    "load",
    "option",
]

# These import torch, which `--help` must not wait for.
_LAZY = {
    "build": "running.build",
    "load": "running.using.trained",
    "chunked_cross_entropy": "engine.objectives.cross_entropy",
    "Run": "running.run",
    "RunEvents": "engine.events",
    "Sum": "engine.metrics.sums",
    "Objective": "engine.objectives.base",
    "GlobalObjective": "engine.objectives.base",
    "Workload": "workloads.base",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'ignite_lm' has no attribute {name!r}")
    return getattr(import_module(f"ignite_lm.{_LAZY[name]}"), name)
