"""The input and the output of the commands that put rows through a model."""

import contextlib
import os
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ignite_lm import console
from ignite_lm.data.files import writing
from ignite_lm.data.files.columns import Input
from ignite_lm.data.files.records import TABLES
from ignite_lm.errors import InputError
from ignite_lm.running.using.opening import run_of
from ignite_lm.running.using.trained import Trained
from ignite_lm.store import atomic
from ignite_lm.workloads.queries import Query


class Asked(NamedTuple):
    """The options that say what to read and where to write."""

    texts: Sequence[str] = ()
    table: Path | None = None
    output: Path | None = None
    source: str | None = None
    second_source: str | None = None
    encoding: str | None = None
    no_header: bool | None = None
    sheet: str | None = None

    def check(self, model: str) -> None:
        """Before the model is loaded."""
        if self.table and self.texts:
            raise InputError("Give text or --input, not both.")
        if not self.table and (
            self.source or self.second_source or self.encoding or self.sheet or self.no_header
        ):
            raise InputError(
                "--source, --second-source, --encoding, --no-header and --sheet describe a file. "
                "Name it with --input."
            )
        if len(self.texts) == 1 and Path(self.texts[0]).suffix in TABLES and os.path.isfile(self.texts[0]):
            raise InputError(
                f"{self.texts[0]} would be taken as a text. To read that file, put --input before it."
            )
        if self.output:
            check_output(self.output, Path(model).expanduser(), self.table)

    @contextlib.contextmanager
    def queries(self, model: Trained) -> Iterator[Callable[[], Iterator[Query]]]:
        """With --output they are read twice: what cannot be read or written is found before the work."""
        with console.no_repeats(), contextlib.ExitStack() as stack:
            if self.table:
                reading = model.reading(self.encoding, self.no_header, self.sheet)
                given = Input(self.table, reading, None, True, self.source, self.second_source)
                yield lambda: model.read(given)
            elif self.texts or not self.output:
                yield lambda: map(model.workload.to_query, map(_checked, self.texts or sys.stdin))
            else:
                kept = stack.enter_context(tempfile.TemporaryFile("w+", encoding="utf-8", newline="\n"))
                kept.writelines(map(_checked, sys.stdin))

                def again() -> Iterator[Query]:
                    kept.seek(0)
                    return map(model.workload.to_query, kept)

                yield again


def _checked(text: str) -> str:
    try:
        text.encode()
    except UnicodeError:
        raise InputError(
            f"{console.excerpt(ascii(text), 60)} is not UTF-8. Give a file, with --input and --encoding."
        ) from None
    return text


def _is_a_runs_own(path: Path, model: Path) -> bool:
    """Whether it is a file that a run or a model needs, or would be taken for one."""
    for parent in list(path.parents)[:4]:
        if (folder := run_of(parent)) and folder.path == parent and (parent / "config.json").is_file():
            own: list[Any] = [folder.config, folder.metrics, folder.history, folder.report, folder.reference]
            own += [
                folder.best,
                folder.checkpoints,
                folder.tokenizer,
                folder.architecture,
                folder.trained_rows,
            ]
            own += map(folder.predictions, ("baseline", "train", "valid", "test"))
            if any(map(path.is_relative_to, own)) or path.name.startswith("."):
                return True
    files = (folder.stored() or {}).get("data", {}).get("files", {}) if (folder := run_of(model)) else {}
    if path in (Path(name).resolve() for names in files.values() for name in names):
        return True
    return (
        path.exists() and path.parent == model.resolve() and path.suffix in (".json", ".txt", ".safetensors")
    )


def check_output(output: Path, model: Path, table: Path | None = None) -> None:
    writing.check_format(output)
    if output.is_dir() or (table and output.resolve() == table.resolve()):
        raise InputError(f"--output {output} is a folder or the input. Name another file.")
    if _is_a_runs_own(output.resolve(), model):
        raise InputError(f"--output {output} belongs to a run, its model or its data. Name another file.")
    if output.exists() and not output.is_file():  # such as /dev/stdout
        return
    atomic.check_writable(output)
