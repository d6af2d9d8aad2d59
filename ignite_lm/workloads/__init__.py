"""The workloads, by name. A workload says only what differs: data, model and metrics."""

import inspect
from importlib import import_module
from typing import TYPE_CHECKING

from ignite_lm.config.recipes import BUILT_IN
from ignite_lm.errors import InputError
from ignite_lm.plugins import load_module

if TYPE_CHECKING:
    from ignite_lm.workloads.base import Workload


def find(spec: "str | type[Workload]") -> "type[Workload]":
    """A built-in workload, or a user's: `file.py[:Class]` or `package.module[:Class]`."""
    from ignite_lm.workloads.base import Workload

    if isinstance(spec, type) and issubclass(spec, Workload):
        return spec
    if not isinstance(spec, str):
        raise InputError(
            f"A workload is a name or a subclass of ignite_lm.Workload, not a {type(spec).__name__}."
        )
    if spec in BUILT_IN:
        module, name = import_module(f"{__name__}.{spec}"), None
    elif spec.isidentifier():
        raise InputError(
            f"There is no workload {spec}. Choose from {', '.join(BUILT_IN)}, or name a file.py."
        )
    else:
        module, name = load_module(spec)
    found = [
        value
        for key, value in inspect.getmembers(module, inspect.isclass)
        if issubclass(value, Workload) and (key == name if name else value.__module__ == module.__name__)
    ]
    if len(found) != 1:
        raise InputError(f"{spec} must name one subclass of ignite_lm.Workload, as in file.py:Class.")
    return found[0]
