"""Options whose text stands for numbers: a time, a budget, a mixture's weights."""

import contextlib
import math
import re

from ignite_lm.errors import InputError


def seconds(duration: str) -> float:
    if match := re.fullmatch(r"(\d+(?:\.\d+)?)([smhd]?)", duration):
        return float(match[1]) * {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}[match[2]]
    if match := re.fullmatch(r"(\d+):(\d\d):(\d\d)", duration):
        return int(match[1]) * 3600 + int(match[2]) * 60 + int(match[3])
    raise InputError(f"--max-time {duration!r} is not a duration. Write it as 90, 45m, 2h or 1:30:00.")


def parse_budget(budget: str) -> tuple[float, bool]:
    """The amount, and whether it is of seconds and not of FLOPs."""
    with contextlib.suppress(ValueError):
        if 1e6 <= float(budget) < 1e30:
            return float(budget), False
    with contextlib.suppress(InputError):
        if re.search("[smhd:]", budget) and seconds(budget):
            return seconds(budget), True
    raise InputError(
        f"--budget {budget!r} is neither a time nor a number of FLOPs. Write it as 90s, 30m, 2h or 2e14."
    )


def data_weights(given: str | None, data: str | tuple[str, ...] | None) -> list[float] | None:
    if given is None:
        return None
    count = len(data) if isinstance(data, tuple) else 1
    try:
        weights = [float(part) for part in given.split(",")]
    except ValueError:
        weights = []
    if (
        count < 2
        or len(weights) != count
        or not (all(w >= 0 for w in weights) and 0 < sum(weights) < math.inf)
    ):
        raise InputError(
            f"--data-weights {given} needs a number from 0 for each of several --data. "
            "Write it as --data A --data B --data-weights 3,1."
        )
    return weights
