"""Loading users' own code: handlers and workloads named on the command line."""

import ast
import importlib
import importlib.util
import inspect
import os
import re
import sys
import traceback
import zlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from ignite_lm.errors import InputError

NO_HANDLER = "none"  # as a --handler, it lets a resume go on without those that the run had


def load_module(spec: str) -> tuple[ModuleType, str | None]:
    """The module and the name in `file.py[:name]` or `package.module[:name]`."""
    match = re.fullmatch(r"(.+):(\w+)", spec)
    where, name = (match[1], match[2]) if match else (spec, None)
    if where.endswith(".py"):
        return _load_file(Path(where)), name
    if not all(part.isidentifier() for part in where.split(".")):
        raise InputError(f"{spec} is neither file.py[:name] nor package.module[:name].")
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())  # the console script leaves it out
    try:
        return importlib.import_module(where), name
    except ModuleNotFoundError as error:
        if not f"{where}.".startswith(f"{error.name}."):
            raise
        raise InputError(f"There is no module {where}. Name a file.py, or an installed module.") from None


def function_name(spec: str) -> str:
    """In `file.py:name`. The name of a score is its own."""
    return spec.rpartition(":")[2]


def _load_file(path: Path) -> ModuleType:
    if not path.is_file():
        raise InputError(f"There is no file {path}. Give its path from the current folder.")
    # A name of its own, so that a user's random.py or handlers.py hides nothing.
    name = f"ignite_lm_plugin_{zlib.crc32(os.fsencode(path.resolve())):x}"
    spec = importlib.util.spec_from_file_location(name, path.resolve())
    assert spec and spec.loader
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    if str(path.resolve().parent) not in sys.path:
        sys.path.append(str(path.resolve().parent))  # for its neighbours
    spec.loader.exec_module(module)
    return module


@dataclass(frozen=True)
class Plugin:
    spec: str
    file: str | None
    attach: Callable[..., Any]
    arguments: dict[str, Any]


def _argument(text: str, parameter: inspect.Parameter | None) -> Any:
    if parameter and (parameter.annotation in (str, "str") or isinstance(parameter.default, str)):
        return text
    try:
        return ast.literal_eval({"true": "True", "false": "False"}.get(text, text))
    except (ValueError, SyntaxError):
        return text


def load_handler(spec: str) -> Plugin:
    target, *pairs = re.split(r",(?=\w+=)", spec)
    try:
        module, name = load_module(target)
    except InputError as error:
        raise InputError(f"--handler: {error}") from None
    except Exception as error:
        error.add_note(f"This happened while loading --handler {spec}")
        raise
    attach = getattr(module, name or "attach", None)
    if not callable(attach):
        raise InputError(f"--handler {target} has no function {name or 'attach'}(run). Add it, or name one.")
    signature = inspect.signature(attach)
    texts = dict(pair.split("=", 1) for pair in pairs)
    arguments = {key: _argument(text, signature.parameters.get(key)) for key, text in texts.items()}
    try:
        signature.bind(None, **arguments)
    except TypeError as error:
        takes = ", ".join(list(signature.parameters)[1:]) or "nothing"
        raise InputError(f"--handler {spec}: {error}. Beside the run it takes {takes}.") from None
    return Plugin(spec, module.__file__, attach, arguments)


def blame(error: BaseException, plugins: Iterable[Plugin]) -> None:
    """Name the handler that `error` passed through, if any."""
    files = {frame.f_code.co_filename for frame, _ in traceback.walk_tb(error.__traceback__)}
    for plugin in plugins:
        if plugin.file in files:
            error.add_note(f"This happened in --handler {plugin.spec}")
