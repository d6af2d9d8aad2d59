"""The data of a run, or of one part of a mixture: its files, and what has been read from them."""

import re
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, TypeVar

from ignite_lm.data import sampling
from ignite_lm.data.cache import Cache
from ignite_lm.data.files import records
from ignite_lm.data.files.splits import Splits

T = TypeVar("T")


def _short_names(specs: Sequence[str]) -> list[str]:
    """The fewest last parts of each path that tell them apart."""
    parts = [[part for part in re.split(r"[/\\]", spec) if part] or [spec] for spec in specs]
    for count in range(1, max(map(len, parts), default=0) + 1):
        if len(set(names := ["/".join(own[-count:]) for own in parts])) == len(specs):
            return names
    return list(specs)


class Source:
    """`config` says how the files are read. They are looked for only when needed: a model in use has none."""

    def __init__(self, config: Any, find: Callable[[], Splits], is_part: bool = False) -> None:
        self.config, self._find, self.is_part = config, find, is_part
        self._results: dict[Any, Any] = {}

    @classmethod
    def of(cls, config: Any, splits: Splits, is_part: bool = False) -> "Source":
        return cls(config, lambda: splits, is_part)

    @cached_property
    def splits(self) -> Splits:
        return self._find()

    @cached_property
    def cache(self) -> Cache:
        return Cache(self.config.cache_dir)

    @cached_property
    def parts(self) -> dict[str, "Source"]:
        """Of a mixture, by a short name. Each is read as if it were the only one."""
        each = self.splits.sources
        names = _short_names([splits.name for splits in each])
        return {name: Source.of(self.config, splits, True) for name, splits in zip(names, each, strict=True)}

    def read(self, reader: Callable[..., T], *arguments: Any) -> T:
        """`reader(self, *arguments)`, which runs once."""
        if (key := (reader, *arguments)) not in self._results:
            self._results[key] = reader(self, *arguments)
        return self._results[key]


def table_rows(source: Source) -> dict[str, list[dict[str, Any]]]:
    """The rows of each split's tables, with a part held out where there is no validation split."""
    reading = records.Reading.of(source.config)
    rows = {
        split: [record.fields for path in paths for record in records.read_records(path, reading)]
        for split, paths in source.splits.files.items()
    }
    train = rows.get("train", [])
    held = sampling.held_out(len(train), source.config, list(rows), "rows") if train else {}
    moved = {number for numbers in held.values() for number in numbers}
    rows |= {split: [train[number] for number in numbers] for split, numbers in held.items()}
    return rows | ({"train": [row for at, row in enumerate(train) if at not in moved]} if held else {})
