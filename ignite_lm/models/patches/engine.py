"""Running an ignite Engine for its metrics alone."""

import contextlib
import inspect
from collections.abc import Collection, Iterator
from typing import Any

from ignite.engine import Engine
from ignite.metrics import Metric


def _is_known(handler: Any, also: Collection[Any]) -> bool:
    method = inspect.unwrap(handler, stop=inspect.ismethod)  # an event's filter wraps it
    return method in also or isinstance(getattr(method, "__self__", None), Metric)


def has_only_metrics(engine: Engine, event: Any, also: Collection[Any]) -> bool:
    return all(_is_known(entry[0], also) for entry in engine._event_handlers[event])


@contextlib.contextmanager
def only_metrics(engine: Engine, also: Collection[Any]) -> Iterator[None]:
    """Inside this, the engine calls no handler but its metrics' and those in `also`."""

    table = engine._event_handlers
    everything = dict(table)
    table.update(
        {event: [entry for entry in entries if _is_known(entry[0], also)] for event, entries in table.items()}
    )
    try:
        yield
    finally:
        table.update(everything)


def count_handlers(engine: Engine, event: Any) -> int:
    return len(engine._event_handlers[event])
