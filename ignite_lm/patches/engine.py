"""Running an ignite Engine for its metrics alone."""

import contextlib
import inspect
from collections.abc import Collection, Iterator
from typing import Any

from ignite.engine import Engine
from ignite.metrics import Metric


@contextlib.contextmanager
def only_metrics(engine: Engine, also: Collection[Any]) -> Iterator[None]:
    """Inside this, the engine calls no handler but its metrics' and those in `also`."""

    def stays(handler: Any) -> bool:
        method = inspect.unwrap(handler, stop=inspect.ismethod)  # an event's filter wraps it
        return method in also or isinstance(getattr(method, "__self__", None), Metric)

    table = engine._event_handlers
    everything = dict(table)
    table.update({event: [entry for entry in entries if stays(entry[0])] for event, entries in table.items()})
    try:
        yield
    finally:
        table.update(everything)


def count_handlers(engine: Engine, event: Any) -> int:
    return len(engine._event_handlers[event])
