"""Conversations as examples: tokenized on all cores into the cache, and memory-mapped from there."""

import bisect
import itertools
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ignite_lm import console
from ignite_lm.data import sampling, workers
from ignite_lm.data.batches import Example
from ignite_lm.data.cache import Cache, digest
from ignite_lm.data.mapped import MappedArray
from ignite_lm.data.paired.conversation import Conversation, one_by_one
from ignite_lm.data.paired.formats import Format
from ignite_lm.data.paired.rows import OneByOne, Rows

_CHUNK = 250  # conversations in one job of a worker
_SEQUENCES = ("input_ids", "decoder_input_ids", "labels", "prompt")
# An example's flags. Only the first example of a reply has the first two.
_HAS_REPLY, _CUT, _TOO_LONG = 1, 2, 4


def _encode(conversation: Conversation, format_: Format, prompted: bool) -> list[Example]:
    replied = bool(conversation.replies)
    examples = format_.examples(conversation) if replied else []
    flags = _HAS_REPLY * replied | _CUT * any(example["cut"] for example in examples)
    if not examples:  # one with nothing to score can still be generated for
        examples, flags = [format_.unscored()], flags | _TOO_LONG * replied
    examples[0]["flags"] = flags
    examples[-1]["prompt"] = format_.prompt(conversation) if prompted else ()
    return examples


def _write(folder: Path, count: int, encode: Callable[[int], list[Example]], threadsafe: bool) -> None:
    """The examples that `encode` gives for each number below `count`."""

    def chunk(start: int) -> list[np.ndarray]:
        found = [(at, example) for at in range(start, min(count, start + _CHUNK)) for example in encode(at)]
        sequences = [example.get(name, ()) for _, example in found for name in _SEQUENCES]
        return [
            np.fromiter(itertools.chain(*sequences), "<i4"),
            np.fromiter(map(len, sequences), "<i8").cumsum(),
            np.array([at for at, _ in found], "<u4"),
            np.array([example.get("flags", 0) for _, example in found], "u1"),
        ]

    end, spoke = 0, time.monotonic()
    with (
        (folder / "tokens.bin").open("wb") as token_file,
        (folder / "ends.bin").open("wb") as end_file,
        (folder / "numbers.bin").open("wb") as number_file,
        (folder / "flags.bin").open("wb") as flag_file,
        console.progress("Tokenizing", count, "row", delay=1) as bar,
    ):
        end_file.write(bytes(8))
        for tokens, ends, numbers, flags in workers.in_order(chunk, range(0, count, _CHUNK), threadsafe):
            for file, values in (
                (token_file, tokens),
                (end_file, ends + end),
                (number_file, numbers),
                (flag_file, flags),
            ):
                file.write(values.tobytes())
            end += len(tokens)
            bar.update(int(numbers[-1]) + 1 - int(numbers[0]))
            if bar.disable and time.monotonic() - spoke > 30:
                spoke = time.monotonic()
                console.status(f"Tokenizing: {numbers[-1] + 1:,} of {count:,} rows so far.")


class _Entry:
    """One entry of the cache, without the examples of the `dropped` conversations."""

    def __init__(self, folder: Path, keeps_too_long: bool, dropped: np.ndarray | None = None) -> None:
        self._tokens, self._ends = (
            MappedArray(folder / "tokens.bin", "<i4"),
            MappedArray(folder / "ends.bin", "<i8"),
        )
        self._numbers = MappedArray(folder / "numbers.bin", "<u4")
        flags = MappedArray(folder / "flags.bin", "u1").read()
        kept = np.ones(len(flags), bool)
        if dropped is not None and len(dropped):
            kept = np.isin(self._numbers.read(), dropped, invert=True, kind="table")
        self.counts = [int(np.count_nonzero(flags[kept] & flag)) for flag in (_HAS_REPLY, _CUT, _TOO_LONG)]
        left_out = np.flatnonzero(~kept if keeps_too_long else ~kept | (flags & _TOO_LONG > 0))
        self._gaps, self._length = left_out - np.arange(len(left_out)), len(flags) - len(left_out)

    def __len__(self) -> int:
        return self._length

    def _stored(self, index: int) -> int:
        return index + int(self._gaps.searchsorted(index, "right"))

    def example(self, index: int) -> Example:
        first = self._stored(index) * len(_SEQUENCES)
        ends = self._ends.read(first, first + len(_SEQUENCES) + 1).tolist()
        tokens = self._tokens.read(ends[0], ends[-1])
        return {
            name: tokens[ends[at] - ends[0] : ends[at + 1] - ends[0]] for at, name in enumerate(_SEQUENCES)
        }

    def conversation(self, index: int) -> int:
        return int(self._numbers.read(at := self._stored(index), at + 1)[0])


def _cached(
    key: Any, count: int, encode: Callable[[int], list[Example]], format_: Format, cache: Cache
) -> Path:
    return cache.entry(
        "pairs",
        (key, repr(format_), format_.codec.identity, _SEQUENCES),
        lambda folder: _write(folder, count, encode, format_.codec.threadsafe),
    )


class Encoded(Sequence[Example]):
    """The examples of some entries of the cache, with counts of their replies."""

    def __init__(self, entries: Sequence[_Entry]) -> None:
        self._entries, self._starts = entries, list(itertools.accumulate(map(len, entries), initial=0))
        self.rows, self.cut, self.too_long = map(sum, zip(*(entry.counts for entry in entries), strict=True))

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: Any) -> Any:
        index = range(len(self))[index]
        at = bisect.bisect_right(self._starts, index) - 1
        example = self._entries[at].example(index - self._starts[at])
        return {name: ids for name, ids in example.items() if len(ids) or name in ("input_ids", "labels")}


def training_examples(rows: Rows, limit: int | None, format_: Format, cache: Cache) -> Encoded:
    """Of each reply that fits. A file has one entry whatever is held out, and a sample has its own."""
    if limit and limit < len(pairs := OneByOne(rows)):
        sample = sampling.limited(pairs, limit)
        key = ([file.identity for file in rows.files], rows.dropped.tolist(), limit)
        folder = _cached(key, limit, lambda at: _encode(sample[at], format_, False), format_, cache)
        return Encoded([_Entry(folder, False)])
    entries = []
    for file, start in zip(rows.files, rows.starts, strict=False):

        def encode(at: int, file: Any = file) -> list[Example]:
            return [example for pair in one_by_one([file[at]]) for example in _encode(pair, format_, False)]

        own = rows.dropped[(start <= rows.dropped) & (rows.dropped < start + len(file))] - start
        entries.append(_Entry(_cached(file.identity, len(file), encode, format_, cache), False, own))
    return Encoded(entries)


class EncodedConversations(Encoded):
    """For evaluation. Each conversation's first reply is scored.

    With `references`, an entry for each conversation, those that have some carry a prompt to generate from.
    Without, conversations whose reply cannot fit are left out.
    """

    def __init__(
        self,
        conversations: Sequence[Conversation],
        format_: Format,
        cache: Cache,
        references: Sequence[tuple[str, ...]] | None = None,
    ) -> None:
        self.conversations, self._references = conversations, references
        self.fields: dict[str, dict[str, Any]] = {}  # of the rows, by their source
        prompted = list(map(bool, references)) if references else [False] * len(conversations)

        def encode(at: int) -> list[Example]:
            return _encode(conversations[at], format_, prompted[at])

        folder = _cached((digest(conversations), prompted), len(conversations), encode, format_, cache)
        super().__init__([_Entry(folder, keeps_too_long=references is not None)])

    def __getitem__(self, index: Any) -> Any:
        example = super().__getitem__(index)
        if self._references is None:
            return example
        number = self._entries[0].conversation(range(len(self))[index])
        references = self._references[number] if "prompt" in example else ()
        source = self.conversations[number].source
        shown = {"source": source, "references": references, "fields": self.fields.get(source, {})}
        return {"prompt": np.empty(0, "<i4")} | example | shown
