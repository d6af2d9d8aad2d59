"""The data of a run, or of one part of a mixture: its files, and what has been read from them."""

import re
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

from ignite_lm.config.schema import Config
from ignite_lm.data import held_out
from ignite_lm.data.cache import Cache
from ignite_lm.data.files import records
from ignite_lm.data.files.splits import Splits

T = TypeVar("T")
NO_ROWS = np.empty(0, np.int64)


def _short_names(specs: Sequence[str]) -> list[str]:
    """The fewest last parts of each path that tell them apart."""
    parts = [[part for part in re.split(r"[/\\]", spec) if part] or [spec] for spec in specs]
    for count in range(1, max(map(len, parts), default=0) + 1):
        if len(set(names := ["/".join(own[-count:]) for own in parts])) == len(specs):
            return names
    return list(specs)


class Source:
    """`config` says how the files are read. They are looked for only when needed: a model in use has none."""

    def __init__(
        self,
        config: Config,
        find: Callable[[], Splits],
        seen: np.ndarray = NO_ROWS,
        mixture: "Source | None" = None,
    ) -> None:
        self.config, self._find = config, find
        self.seen = seen  # the keys of the rows that the model was trained on before, which are never scored
        self.trained_rows = NO_ROWS  # the keys of its own training rows, once they are read
        self._mixture = mixture
        self._results: dict[Any, Any] = {}

    @classmethod
    def of(
        cls, config: Config, splits: Splits, seen: np.ndarray = NO_ROWS, mixture: "Source | None" = None
    ) -> "Source":
        return cls(config, lambda: splits, seen, mixture)

    @property
    def is_part(self) -> bool:
        return self._mixture is not None

    def mixed_with(self) -> list["Source"]:
        """All the parts of the mixture that it is a part of, or else itself."""
        return self._mixture.each if self._mixture else [self]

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
        return {
            name: Source.of(self.config, splits, self.seen, self)
            for name, splits in zip(names, each, strict=True)
        }

    @property
    def each(self) -> list["Source"]:
        """The parts of a mixture, or else itself."""
        return list(self.parts.values()) or [self]

    def read(self, reader: Callable[..., T], *arguments: Any) -> T:
        """`reader(self, *arguments)`, which runs once."""
        if (key := (reader, *arguments)) not in self._results:
            self._results[key] = reader(self, *arguments)
        return self._results[key]


def _all_rows(source: Source) -> dict[str, list[dict[str, Any]]]:
    reading = records.Reading.of(source.config)
    return {
        split: [record.fields for path in paths for record in records.read_records(path, reading)]
        for split, paths in source.splits.files.items()
    }


def _keys(source: Source) -> dict[str, held_out.Keys]:
    """Which columns a user's workload reads is unknown, so a row is all its cells."""
    found = {}
    for split, rows in source.read(_all_rows).items():
        each = (held_out.key(f"{name} {cell}" for name, cell in row.items()) for row in rows)
        keys = np.fromiter(each, np.int64)
        found[split] = held_out.Keys(keys, keys)
    return found


def table_rows(source: Source) -> dict[str, list[dict[str, Any]]]:
    """The rows of each split's tables, with a part held out where there is no validation split."""
    rows = source.read(_all_rows)
    return {
        split: [rows[split if split in rows else "train"][at] for at in numbers]
        for split, numbers in source.read(divide_rows).numbers.items()
    }


def divide_rows(source: Source) -> held_out.Division:
    return held_out.divide(source, "rows", _keys)
