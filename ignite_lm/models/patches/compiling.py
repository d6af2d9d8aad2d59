"""torch.compile, switched on for a block of code and off everywhere else."""

import contextlib
import functools
import importlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, TypeVar, cast

import torch

from ignite_lm import console
from ignite_lm.errors import first_line

F = TypeVar("F", bound=Callable[..., Any])
_active = ContextVar("compiling", default=False)
_SETTINGS: dict[str, dict[str, Any]] = {
    "torch._dynamo.config": {
        # All layers count against one limit, and an encoder-decoder has four sorts of them.
        "recompile_limit": 64,
        "optimize_ddp": False,  # it would cut up graphs that are one layer already
        # transformers notes things in globals as a layer runs, which would stop a recomputed one compiling.
        "skip_fwd_side_effects_in_bwd_under_checkpoint": True,
        "specialize_float": True,  # a model's floats never change
    },
    # Or sizes that happen to be equal in the first batch would have to stay so.
    "torch.fx.experimental._config": {"use_duck_shape": False},
}
backend: Any = "inductor"
_on_trial = False


def suits(device: torch.device) -> bool:
    """A CPU's eager step skips work that a compiled one must do, so there it is compiled only to try it."""
    return device.type != "cpu" or _on_trial


def is_active() -> bool:
    return _active.get()


@contextlib.contextmanager
def active() -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        for name, settings in _SETTINGS.items():
            with contextlib.suppress(ImportError):  # without a setting there are only more graphs
                config = importlib.import_module(name)
                undo.enter_context(config.patch({k: v for k, v in settings.items() if hasattr(config, k)}))
        undo.callback(_active.reset, _active.set(True))
        yield


def compile_(function: F, dynamic: bool) -> F:
    return cast(F, torch.compile(function, dynamic=dynamic, backend=backend))


def compilable(varying: int = 0) -> Callable[[F], F]:
    """Compile a function inside `active`. Its first `varying` arguments may change their number of rows.

    It must not change its arguments: if it fails to compile, it is called again as it is.
    """

    def decorate(function: F) -> F:
        compiled: dict[Any, Callable[..., Any]] = {}  # by back end

        @functools.wraps(function)
        def call(*arguments: Any) -> Any:
            if not is_active():
                return function(*arguments)
            if backend not in compiled:
                compiled[backend] = compile_(function, dynamic=False)
            arguments = (*(tensor.detach() for tensor in arguments[:varying]), *arguments[varying:])
            for tensor in arguments[:varying]:
                getattr(torch._dynamo, "maybe_mark_dynamic", lambda *_: None)(tensor, 0)
            try:
                return compiled[backend](*arguments)
            except Exception as error:
                if not is_compile_error(error):
                    raise
                console.notice(f"--compile leaves a part of the step as it is: {first_line(error)}.")
                compiled[backend] = function
            return function(*arguments)

        return cast(F, call)

    return decorate


def is_compile_error(error: BaseException) -> bool:
    packages = ("torch._dynamo", "torch._inductor", "torch._functorch", "triton")
    return type(error).__module__.startswith(packages)


@contextlib.contextmanager
def using(name: Any) -> Iterator[None]:
    """Try the compiler on any device, with this back end and starting from no graphs."""
    global backend, _on_trial
    before, backend, _on_trial = (backend, _on_trial), name, True
    torch.compiler.reset()
    try:
        yield
    finally:
        backend, _on_trial = before
