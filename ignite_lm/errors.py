"""The two failures that are shown as one message, with no traceback."""


class InputError(ValueError):
    """Bad options or data. The message names the cause and the remedy. Exit status 2."""


class RunError(RuntimeError):
    """A run that cannot go on, for a known reason that the message gives. Exit status 1."""


def is_out_of_memory(error: BaseException) -> bool:
    """On a GPU or on the host."""
    said = any(sign in str(error) for sign in ("can't allocate memory", "MPS backend out of memory"))
    return said or type(error).__name__ in ("OutOfMemoryError", "MemoryError")


def first_line(error: BaseException) -> str:
    """A library's own words for what went wrong, short enough to quote."""
    lines = str(error).strip().splitlines()
    return lines[0][:300].rstrip(".") if lines else type(error).__name__
