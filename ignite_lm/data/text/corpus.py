"""Text as streams of tokens, tokenized once into the cache and memory-mapped from there."""

import bisect
import itertools
import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np

from ignite_lm import console
from ignite_lm.config.groups import PretrainingOptions
from ignite_lm.config.schema import Config
from ignite_lm.data import held_out
from ignite_lm.data.cache import Cache
from ignite_lm.data.files.columns import Account, summed
from ignite_lm.data.files.records import Reading
from ignite_lm.data.source import Source
from ignite_lm.data.text.passages import PASSAGE, Passage, read_passages
from ignite_lm.data.tokenization.codec import Codec
from ignite_lm.errors import InputError

_CHUNK = 1 << 20  # characters tokenized at once
_GROUP_BYTES, _GROUP_FILES = 1 << 22, 2000  # small files share an entry of the cache, up to these
# The index has a row of running totals before the first passage, and one after each.
_TOKENS, _WORDS, _BYTES = range(3)


@lru_cache(maxsize=128)  # each map holds a file descriptor
def _mapped(path: Path, dtype: str) -> np.ndarray:
    return np.asarray(np.memmap(path, dtype=dtype, mode="r"))


@dataclass(frozen=True)
class _Span:
    """The passages `first` to `last`, exclusive, of one entry of the cache."""

    folder: Path
    dtype: str
    first: int
    last: int
    opens_file: bool = True

    def part(self, first: int, last: int) -> "_Span":
        return _Span(self.folder, self.dtype, self.first + first, self.first + last, first == 0)

    def __len__(self) -> int:
        return self.last - self.first

    def totals(self, passage: int) -> np.ndarray:
        return _mapped(self.folder / "index.bin", "<i8")[3 * passage : 3 * passage + 3]

    def keys(self) -> np.ndarray:
        return _mapped(self.folder / "keys.bin", "<i8")[self.first : self.last]

    def tokens(self) -> np.ndarray:
        start, stop = self.totals(self.first)[_TOKENS], self.totals(self.last)[_TOKENS]
        return _mapped(self.folder / "tokens.bin", self.dtype)[start:stop]


class TokenStream:
    """Spans end to end. Each file starts with an end token; the stream's very first is left out."""

    def __init__(self, spans: Sequence[_Span]) -> None:
        self._spans = spans
        sizes = np.array([span.totals(span.last) - span.totals(span.first) for span in spans])
        self._skip = int(spans[0].opens_file)
        self._ends = (np.cumsum(sizes[:, _TOKENS]) - self._skip).tolist()
        self.words, self.bytes = int(sizes[:, _WORDS].sum()), int(sizes[:, _BYTES].sum())

    def __len__(self) -> int:
        return self._ends[-1]

    def read(self, start: int, stop: int) -> np.ndarray:
        parts, stop = [], min(stop, len(self))
        while start < stop:
            at = bisect.bisect_right(self._ends, start)
            offset = start - (self._ends[at - 1] if at else -self._skip)
            parts.append(self._spans[at].tokens()[offset : offset + stop - start])
            start += len(parts[-1])
        return np.concatenate(parts).astype(np.int64)

    def counts(self, vocabulary: int) -> np.ndarray:
        """How often each id occurs, in an even sample of at most 16M tokens."""
        block = 1 << 16
        starts = range(0, len(self), block * (1 + len(self) // (1 << 24)))
        return np.sum([np.bincount(self.read(s, s + block), minlength=vocabulary) for s in starts], axis=0)


def _chunks(passages: Iterable[Passage]) -> Iterator[list[Passage]]:
    chunk, size = [], 0
    for passage in passages:
        chunk.append(passage)
        size += len(passage.text)
        if size >= _CHUNK:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk


def _encode(chunk: list[Passage], codec: Codec) -> Iterator[list[int]]:
    # Where the tokenizer would drop line ends, its end token stands for them.
    pieces = [[p.text] if codec.keeps_line_ends else p.text.split("\n") for p in chunk]
    encoded = iter(codec.encode_corpus([piece for lines in pieces for piece in lines]))
    for passage, lines in zip(chunk, pieces, strict=True):
        ids = [codec.end_id] * passage.opens_document + next(encoded)
        for _ in lines[1:]:
            ids += [codec.end_id, *next(encoded)]
        yield ids


def _write(folder: Path, passages: Iterable[Passage], codec: Codec, dtype: str, label: str) -> None:
    totals, in_word = [0, 0, 0], False
    with (
        (folder / "tokens.bin").open("wb") as tokens,
        (folder / "index.bin").open("wb") as index,
        (folder / "keys.bin").open("wb") as keys,
    ):
        index.write(np.array(totals, dtype="<i8").tobytes())
        for chunk in console.watched(label, _chunks(passages), None, "MB"):
            for (text, opens), ids in zip(chunk, _encode(chunk, codec), strict=True):
                words = (
                    len(text.split()) + text.count("\n") - (in_word and not opens and not text[0].isspace())
                )
                in_word = not text[-1].isspace()
                totals = [totals[0] + len(ids), totals[1] + words, totals[2] + len(text.encode())]
                tokens.write(np.array(ids, dtype=dtype).tobytes())
                index.write(np.array(totals, dtype="<i8").tobytes())
            keys.write(np.array([held_out.key([text]) for text, _ in chunk], "<i8").tobytes())


def _groups(paths: Iterable[Path]) -> Iterator[list[Path]]:
    group: list[Path] = []
    total = 0
    for path in paths:
        size = path.stat().st_size
        if group and (total + size > _GROUP_BYTES or len(group) == _GROUP_FILES):
            yield group
            group, total = [], 0
        group.append(path)
        total += size
    yield group


def _cached(
    paths: list[Path], config: Config, is_wikitext: bool, codec: Codec, cache: Cache
) -> Iterator[tuple[_Span, Account]]:
    """Of each file."""
    dtype = "<u2" if len(codec.tokenizer) <= 1 << 16 else "<u4"

    def build(folder: Path) -> None:
        accounts: list[Account] = [{"passages": 0} for _ in paths]

        def passages() -> Iterator[Passage]:
            for path, account in zip(paths, accounts, strict=True):
                for passage in read_passages(path, config, is_wikitext, account):
                    account["passages"] += 1
                    yield passage

        _write(folder, passages(), codec, dtype, f"Tokenizing {paths[0].name}")
        (folder / "files.json").write_text(json.dumps(accounts))

    files = [(cache.content(path), path.suffixes) for path in paths]
    reading = (
        Reading.of(config),
        config.source,
        PretrainingOptions.of(config).documents,
        config.hold_out,
        is_wikitext,
    )
    folder, first = cache.entry("tokens", (files, reading, codec.identity), build), 0
    for account in json.loads((folder / "files.json").read_text()):
        yield _Span(folder, dtype, first, first := first + account.pop("passages")), account


def _only(files: list[_Span], numbers: np.ndarray) -> list[_Span]:
    """The passages with these numbers, which count through all of `files`."""
    spans = []
    for base, file in zip(itertools.accumulate(map(len, files), initial=0), files, strict=False):
        own = numbers[numbers.searchsorted(base) : numbers.searchsorted(base + len(file))] - base
        runs = np.split(own, np.flatnonzero(np.diff(own) > 1) + 1)
        spans += [file.part(int(run[0]), int(run[-1]) + 1) for run in runs if len(run)]
    return spans


def _read_files(source: Source, codec: Codec) -> tuple[dict[str, list[_Span]], dict[str, Account]]:
    splits, config, cache = source.splits, source.config, source.cache
    _mapped.cache_clear()  # an entry may have been rebuilt since
    spans, accounts = {}, {}
    for split, paths in splits.files.items():
        if split != "train" or config.trains or "valid" not in splits.files:
            groups = _groups(console.watched(f"Reading {split}", paths, len(paths), "file"))
            files = [
                file for group in groups for file in _cached(group, config, splits.is_wikitext, codec, cache)
            ]
            spans[split] = [span for span, _ in files if len(span)]
            accounts[split] = summed(account for _, account in files if account)
            if not spans[split] or not len(TokenStream(spans[split])):
                raise InputError(f"{console.some(paths)} has no text. The {split} split needs some.")
    return spans, accounts


def _keys(source: Source, codec: Codec) -> dict[str, held_out.Keys]:
    spans = source.read(_read_files, codec)[0]
    keys = {split: np.concatenate([span.keys() for span in own]) for split, own in spans.items()}
    return {split: held_out.Keys(own, own) for split, own in keys.items()}


def load_streams(source: Source, codec: Codec) -> tuple[dict[str, TokenStream], dict[str, Account]]:
    """Each split's stream, and for those that are read from tables, the columns and rows."""
    spans, accounts = source.read(_read_files, codec)
    division = held_out.divide(source, f"passages (documents, or about {PASSAGE:,} characters)", _keys, codec)
    streams = {
        split: TokenStream(_only(spans[split if split in spans else "train"], numbers))
        for split, numbers in division.numbers.items()
        if len(numbers)
    }
    return streams, {split: account | division.counts[split] for split, account in accounts.items()}
