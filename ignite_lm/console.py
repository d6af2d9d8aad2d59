"""What a person sees. Only rank 0 speaks, and text from data cannot steer the terminal."""

import contextlib
import errno
import importlib.util
import os
import re
import sys
import time
import warnings
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

from tqdm import tqdm

T = TypeVar("T")
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")

_said: list[set[str]] = []  # by the blocks in which nothing is said twice
_remarks: list[list[str]] = []  # by the blocks that collect them


def speaks() -> bool:
    return os.environ.get("RANK", "0") == "0"


def printable(text: str) -> str:
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def excerpt(text: str, width: int = 100) -> str:
    """`text` on one line, cut to `width`."""
    text = " ".join(text.split())
    return text if len(text) <= width else text[: width - 3] + "..."


def some(items: Iterable[Any], most: int = 5) -> str:
    names = [str(item) for item in items]
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")


def say(text: str) -> None:
    if speaks():
        tqdm.write(printable(text), file=sys.stdout)
        sys.stdout.flush()


def status(text: str) -> None:
    """How the work is going. It is no part of a command's output."""
    if speaks():
        tqdm.write(printable(text), file=sys.stderr)


def notice(text: str) -> None:
    """For the rare thing that the user should act on. It is no remedy for a wrong result."""
    if not any(text in said for said in _said):
        status(f"Note: {text}")
    for said in _said:
        said.add(text)


def remark(text: str) -> None:
    """How an input was read. A run has it among its opening lines, and other commands say it at once."""
    if not _remarks:
        notice(text)
    elif text not in _remarks[-1]:
        _remarks[-1].append(text)


@contextlib.contextmanager
def _on_top(stack: list[T], item: T) -> Iterator[T]:
    stack.append(item)
    try:
        yield item
    finally:
        stack.pop()


def collected_remarks() -> contextlib.AbstractContextManager[list[str]]:
    """The remarks of this block, which are then not shown."""
    return _on_top(_remarks, list[str]())


def no_repeats() -> contextlib.AbstractContextManager[set[str]]:
    """In this block no notice is shown twice."""
    return _on_top(_said, set[str]())


def _in_a_notebook() -> bool:
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    return hasattr(shell, "kernel")


def progress(label: str, total: int | None, unit: str, **style: Any) -> tqdm:
    """A bar that clears itself, and is drawn on a terminal or in a notebook only."""
    hidden = not (speaks() and (sys.stderr.isatty() or _in_a_notebook()))
    has_widgets = _in_a_notebook() and importlib.util.find_spec("ipywidgets")
    bar = importlib.import_module("tqdm.notebook").tqdm if has_widgets else tqdm
    return bar(desc=label, total=total, unit=unit, leave=False, disable=hidden, dynamic_ncols=True, **style)


def watched(label: str, items: Iterable[T], total: int | None, unit: str) -> Iterator[T]:
    """The items, with a bar on a terminal and elsewhere a line now and then."""
    spoke = time.monotonic()
    with progress(label, total, unit, delay=1) as bar:
        for done, item in enumerate(items, 1):
            yield item
            bar.update()
            if bar.disable and time.monotonic() - spoke > 30:
                spoke = time.monotonic()
                status(f"{label}: {done:,} {f'of {total:,}' if total else unit} so far.")


def table(rows: dict[str, str]) -> None:
    width = max(map(len, rows)) + 2
    indented = {label: text.replace("\n", "\n" + " " * width) for label, text in rows.items()}
    say("\n".join(f"{label:{width}}{text}" for label, text in indented.items()))


@contextlib.contextmanager
def quiet_libraries() -> Iterator[None]:
    """transformers' advice is about settings that are ours, and its bars about work that takes no time."""
    from huggingface_hub import utils as hub
    from transformers.utils import logging

    levels = (logging.get_verbosity(), hub.logging.get_verbosity())
    had_bars = logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    hub.logging.set_verbosity_error()
    with warnings.catch_warnings(action="ignore"):
        logging.disable_progress_bar()
        if had_bars and speaks() and sys.stderr.isatty():
            hub.enable_progress_bars()  # downloads do take time
    try:
        yield
    finally:
        logging.set_verbosity(levels[0])
        hub.logging.set_verbosity(levels[1])
        if had_bars:
            logging.enable_progress_bar()


class Lasting:
    """A standard stream that goes quiet, and does not raise, when its pipe or terminal is closed."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def _try(self, action: Any, *arguments: Any) -> None:
        try:
            action(*arguments)
        except OSError as error:
            if error.errno not in (errno.EPIPE, errno.EIO):
                raise
            os.dup2(os.open(os.devnull, os.O_WRONLY), self._stream.fileno())

    def write(self, text: str) -> int:
        self._try(self._stream.write, text)
        return len(text)

    def flush(self) -> None:
        self._try(self._stream.flush)


def flops(amount: float) -> str:
    """As --budget takes it."""
    return f"{amount:.2e}".replace("e+", "e")
