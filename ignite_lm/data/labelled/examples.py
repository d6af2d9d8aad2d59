"""Labelled rows as examples."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from ignite_lm.data.batches import Example
from ignite_lm.data.cache import Cache
from ignite_lm.data.labelled.layout import Labelled
from ignite_lm.data.rows import Rows
from ignite_lm.data.stored import tokenized

_LABEL = "label "
Encode = Callable[[Labelled], list[Example]]


class Examples(Sequence[Example]):
    """`key` holds all that `encode` depends on. `expand` adds what is too large to store."""

    def __init__(
        self,
        rows: Rows,
        encode: Encode,
        expand: Callable[[Example], Example],
        key: Any,
        cache: Cache,
        threadsafe: bool,
        shown: bool,
    ) -> None:
        def numbered(number: int) -> tuple[list[Any], Counter[str]]:
            parts, counts = encode(row := rows[number]), Counter(_LABEL + name for name in row.labels or ())
            counts["cut"] = sum(example["cut"] for example in parts)
            return [[number, example | {"part": part}] for part, example in enumerate(parts)], counts

        self._stored, counts = tokenized(cache, (rows.identity, key), len(rows), numbered, threadsafe)
        self._rows, self._expand, self._shown, self.cut = rows, expand, shown, counts.pop("cut", 0)
        self.labels = {name.removeprefix(_LABEL): count for name, count in counts.items()}

    def __len__(self) -> int:
        return len(self._stored)

    def __getitem__(self, index: Any) -> Any:
        number, example = self._stored[index]
        # A long sentence has many parts, and only the first brings the row.
        row = {"row": None if example["part"] else self._rows[number]} if self._shown else {}
        return self._expand(example) | row

    def hashes(self) -> Iterator[int]:
        """Of each example's row, which equal texts share."""
        own = 0
        for number, example in self._stored:
            yield (own := own if example["part"] else self._rows[number].keys()[0])
