"""How the command line ends on an error: one message, from the rank that failed first."""

import contextlib
import os
import signal
import sys
import time
import traceback
from collections.abc import Iterator
from typing import NoReturn

import click

from ignite_lm import console
from ignite_lm.engine.parallel.heartbeat import exit_now
from ignite_lm.errors import InputError, RunError, first_line, is_out_of_memory


def fail(error: BaseException) -> NoReturn:
    ranked = int(os.environ.get("WORLD_SIZE", "1")) > 1
    if ranked:
        from ignite_lm.engine.parallel.ranks import first_to_fail

        if not first_to_fail():
            time.sleep(3)  # for torchrun to name the first, and not kill it before it has spoken
            os._exit(1)
    notes = "".join(f"\n{note}" for note in getattr(error, "__notes__", []))
    if isinstance(error, click.ClickException):
        error.show()
    elif isinstance(error, InputError | RunError):
        print(f"Error: {console.printable(str(error) + notes)}", file=sys.stderr)
    elif is_out_of_memory(error):
        print(
            "Error: Out of memory for the model and its optimizer. Train a smaller one, or less of it.",
            file=sys.stderr,
        )
    elif not notes and (cause := _disk_trouble(error)):
        print(
            f"Error: {console.printable(cause)}. Mend that, and run the command again to resume.",
            file=sys.stderr,
        )
    else:
        traceback.print_exception(error)
    status = 2 if isinstance(error, InputError | click.ClickException) else 1
    if ranked:
        exit_now(status)
    sys.exit(status)


@contextlib.contextmanager
def ending_cleanly() -> Iterator[None]:
    """SIGTERM and SIGHUP unwind as Ctrl-C does, so that no half-written file or started program stays."""
    numbers = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
    with contextlib.ExitStack() as undo:
        for number in numbers:
            if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                before = signal.signal(number, lambda number, _: sys.exit(128 + number))
                undo.callback(signal.signal, number, before)
        yield


def _disk_trouble(error: BaseException | None) -> str | None:
    """torch and safetensors wrap these in errors of their own."""
    signs = (
        "No space left",
        "quota exceeded",
        "File too large",
        "Read-only file system",
        "Permission denied",
    )
    while error and not any(sign in str(error) for sign in signs):
        error = error.__context__
    return first_line(error) if error else None
