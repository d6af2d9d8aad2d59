"""A user's function that scores outputs. It is called as TRL calls a reward."""

import asyncio
import copy
import inspect
import math
import numbers
import traceback
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple

from ignite_lm import console
from ignite_lm.data.paired import messages
from ignite_lm.errors import InputError, first_line
from ignite_lm.plugins import load_module

Row = Mapping[str, Any]  # as in the evaluator's `generated`


class Progress(NamedTuple):
    """In the words of TRL's `trainer_state`."""

    global_step: int = 0
    max_steps: int = 1
    epoch: float = 0.0


_AT_THE_START = Progress()


def _ignore(name: str, values: Any) -> None: ...


def _has_messages(row: Row) -> bool:
    lists = (value for value in row["fields"].values() if value and isinstance(value, list))
    return any(map(messages.has_a_role, lists))


def _arguments(rows: Sequence[Row], progress: Progress) -> dict[str, Any]:
    names = dict.fromkeys(name for row in rows for name in row["fields"])
    columns = {name: [row["fields"].get(name) for row in rows] for name in names}
    prompts = [row["messages"] if _has_messages(row) else row["source"] for row in rows]
    completions = [
        [{"role": "assistant", "content": row["prediction"]}] if _has_messages(row) else row["prediction"]
        for row in rows
    ]
    own = {"prompts": prompts, "completions": completions, "completion_ids": [row["ids"] for row in rows]}
    own["references"] = [row["references"] for row in rows]
    of_trl = {"trainer_state": progress, "log_extra": _ignore, "log_metric": _ignore}
    return copy.deepcopy(columns | own) | of_trl


@dataclass(frozen=True)
class Function:
    name: str
    call: Callable[..., Any]
    label: str  # its option and value, for messages
    file: str | None = None

    @classmethod
    def load(cls, option: str, spec: str) -> "Function":
        try:
            module, name = load_module(spec)
        except InputError as error:
            raise InputError(f"{option}: {error}") from None
        except Exception as error:
            error.add_note(f"This happened while loading {option} {spec}")
            raise
        if not callable(call := getattr(module, name or "", None)):
            raise InputError(f"{option} {spec} names no function. Give it as FILE.py:FUNCTION.")
        return cls(name or "", call, f"{option} {spec}", getattr(module, "__file__", None))

    def _called(self, rows: Sequence[Row], progress: Progress) -> Any:
        arguments, signature = _arguments(rows, progress), inspect.signature(self.call)
        takes_any = any(each.kind is each.VAR_KEYWORD for each in signature.parameters.values())
        taken = {
            name: value for name, value in arguments.items() if takes_any or name in signature.parameters
        }
        try:
            signature.bind(**taken)
        except TypeError as error:
            raise InputError(f"{self.label}: {error}. It can take {console.some(arguments, 20)}.") from None
        if not inspect.iscoroutine(found := self.call(**taken)):
            return found
        with ThreadPoolExecutor(1) as pool:  # a notebook's own thread runs a loop already
            return pool.submit(asyncio.run, found).result()

    def _failure(self, error: BaseException, rows: Sequence[Row], progress: Progress) -> InputError:
        """With the first row that fails alone too."""
        lines = [
            frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == self.file
        ]
        said = f"{self.label} raised {type(error).__name__}" + (f" in line {lines[-1]}" if lines else "")
        said += f": {first_line(error)}."
        for row in rows:
            try:
                self._called([row], progress)
            except (Exception, SystemExit):
                return InputError(f"{said} {_shown(row)} Mend it, and run the command again.")
        return InputError(f"{said} Mend it, and run the command again.")

    def __call__(self, rows: Sequence[Row], progress: Progress = _AT_THE_START) -> list[float | None]:
        """None means no opinion."""
        try:
            found = self._called(rows, progress)
        except InputError:
            raise
        except (Exception, SystemExit) as error:
            raise self._failure(error, rows, progress) from error
        values = found.tolist() if hasattr(found, "tolist") else found
        if not isinstance(values, list | tuple) or len(values) != len(rows):
            given = (
                f"{len(values)} values" if isinstance(values, list | tuple) else f"a {type(found).__name__}"
            )
            raise InputError(
                f"{self.label} returned {given} for {len(rows)} outputs. Return a list with one for each."
            )
        values = [value.tolist() if hasattr(value, "tolist") else value for value in values]
        for row, value in zip(rows, values, strict=True):
            if not (value is None or (isinstance(value, numbers.Real) and math.isfinite(value))):
                raise InputError(
                    f"{self.label} returned {console.excerpt(repr(value), 40)}. {_shown(row)} "
                    "Return a finite number, or None for no opinion."
                )
        return [None if value is None else float(value) for value in values]


def _shown(row: Row) -> str:
    source, output = (console.excerpt(row[key], 120) for key in ("source", "prediction"))
    return f"The input was {source!r}, and the output {output!r}."
