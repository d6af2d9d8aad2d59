"""What a program gives to a trained model: texts, dicts, messages, a DataFrame or a Dataset."""

import itertools
import os
from collections.abc import Iterator, Mapping
from typing import Any

from ignite_lm.data.files.columns import Input
from ignite_lm.errors import InputError
from ignite_lm.running.using.python_objects import plain, rows_of
from ignite_lm.workloads.base import Workload
from ignite_lm.workloads.queries import Query


def _is_conversation(value: Any) -> bool:
    return (
        isinstance(value, list | tuple)
        and bool(value)
        and all(
            isinstance(item, Mapping)
            and (item.keys() >= {"role", "content"} or item.keys() >= {"from", "value"})
            for item in value
        )
    )


def _plain(value: Any) -> Any:
    """A field of another kind is only carried along."""
    try:
        return plain(value)
    except TypeError:
        return value


def _row(item: Any, number: int) -> Any:
    """A dict, a text, or a text's parts."""
    item = {"messages": item} if _is_conversation(item) else item
    if isinstance(item, Mapping):
        return {str(name): _plain(value) for name, value in item.items()}
    item = _plain(item)
    if isinstance(item, str | None) or (
        isinstance(item, list) and all(isinstance(part, str) for part in item)
    ):
        return item or ""
    raise InputError(f"rows[{number}] is a {type(item).__name__}. Give texts, dicts or lists of messages.")


def as_dicts(rows: Any, name: str) -> list[dict[str, Any]]:
    """A text alone is a row with the field `text`."""
    is_table = hasattr(rows, "columns") or hasattr(rows, "column_names")
    items = (_row(item, number) for number, item in enumerate(rows_of(rows, name) if is_table else rows))
    if not (found := [item if isinstance(item, dict) else {"text": item} for item in items]):
        raise InputError(f"The {name} is empty. Give it texts, dicts or a DataFrame.")
    if all(row.keys() == {"text"} and os.path.isfile(row["text"]) for row in found):
        raise InputError(f"The {name} is a list of files' names. Give the path of their folder.")
    return found


def queries(workload: Workload, rows: Any, given: Input) -> Iterator[Query]:
    if isinstance(rows, Mapping) and all(
        isinstance(cell, list) and not _is_conversation(cell) for cell in rows.values()
    ):
        raise InputError(
            "A dict of lists may be one row or several. Put a row in a list, and columns in a DataFrame."
        )
    if isinstance(rows, str | Mapping) or _is_conversation(rows):
        rows = [rows]
    is_table = hasattr(rows, "columns") or hasattr(rows, "column_names")
    items = (_row(item, number) for number, item in enumerate(rows_of(rows, "rows") if is_table else rows))
    for are_dicts, alike in itertools.groupby(items, lambda item: isinstance(item, dict)):
        if are_dicts:
            yield from workload.file_queries(given._replace(rows=list(alike)))
            continue
        for item in alike:
            query = workload.to_query(item)
            yield query._replace(fields={"text": item})
