"""A corpus with its vectors and its words, kept in the cache."""

import contextlib
import itertools
from array import array
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ignite_lm import console
from ignite_lm.data.cache import Cache, digest
from ignite_lm.data.files.columns import Input
from ignite_lm.data.files.writing import beside
from ignite_lm.data.search import corpus
from ignite_lm.data.stored import Stored, as_bytes, key_of
from ignite_lm.engine.metrics import ranking
from ignite_lm.engine.metrics.ranking import Retriever
from ignite_lm.errors import InputError
from ignite_lm.store import atomic

_EMBEDDED_AT_ONCE = 4096


class Hit(NamedTuple):
    fields: dict[str, Any]
    text: str  # the part that was found
    is_whole: bool
    score: float

    def row(self) -> dict[str, Any]:
        is_shown = self.is_whole and self.text in self.fields.values()
        return beside(self.fields, ({} if is_shown else {"part": self.text}) | {"score": self.score})


def _parts(given: Input, fits: Callable[[str], bool], account: dict[str, Any]) -> Iterator[bytes]:
    """A passage's first part has its fields."""
    account["keys"], account["starts"] = array("q"), array("q")
    for text, fields in console.watched(f"Reading {given.path.name}", corpus.passages(given), None, "row"):
        account["starts"].append(len(account["keys"]))
        for at, part in enumerate(corpus.parts(text, fits)):
            account["keys"].append(key_of(part))
            yield as_bytes([part, None if at else fields])
    if not account["keys"]:
        raise InputError(
            f"--corpus {given.path} has no text. Check it, or name a column with --corpus-column."
        )


class Index:
    """Vectors and words are made when first needed."""

    def __init__(self, given: Input, cache: Cache, model: Retriever, fits: Callable[[str], bool]) -> None:
        self._given, self._cache, self._model, self._embed = given, cache, model.identity, model.embed
        self.identity, self.gains_from_words = corpus.identity(given, cache), model.gains_from_words
        self._parts = Stored(
            cache, ("corpus", self.identity, self._model), lambda own: _parts(given, fits, own), given.path
        )
        self._starts = self._parts.numbers("starts")

    @cached_property
    def _vectors(self) -> np.ndarray:
        """A file's last vectors are kept until its next ones, which take over those of unchanged texts."""
        note = self._cache.root / "vectors" / digest(self._model, self._given.path.resolve())
        earlier = note.parent / note.read_text() / "entry" if note.is_file() else None
        entry = self._cache.entry(
            "vectors", self._parts.identity, lambda folder: self._write(folder, earlier)
        )
        if earlier != entry:
            atomic.write_text(note, entry.parent.name)
            if earlier and earlier.is_dir() and self._given.rows is None:
                with contextlib.suppress(OSError):  # another process may be reading it
                    atomic.remove_folder(earlier.parent)
        return np.load(entry / "vectors.npy", mmap_mode="r")

    def _write(self, folder: Path, earlier: Path | None) -> None:
        keys, width = self._parts.numbers("keys"), self._embed(["."], "passage").shape[1]
        np.save(folder / "keys.npy", keys)
        vectors = np.lib.format.open_memmap(folder / "vectors.npy", "w+", np.float32, (len(keys), width))
        is_new = np.ones(len(keys), bool)
        if earlier and self._cache.is_whole(earlier):
            known = np.load(earlier / "vectors.npy", mmap_mode="r")
            order = (old := np.load(earlier / "keys.npy")).argsort()
            is_new = ~np.isin(keys, old)
            there = order[old.searchsorted(keys[here := np.flatnonzero(~is_new)], sorter=order)]
            for start in range(0, len(here), _EMBEDDED_AT_ONCE):
                vectors[here[start:][:_EMBEDDED_AT_ONCE]] = known[there[start:][:_EMBEDDED_AT_ONCE]]
        new = iter(console.watched("Embedding", np.flatnonzero(is_new).tolist(), int(is_new.sum()), "text"))
        while places := list(itertools.islice(new, _EMBEDDED_AT_ONCE)):
            vectors[places] = self._embed([self._parts[at][0] for at in places], "passage")
        vectors.flush()

    @cached_property
    def _words(self) -> ranking.Words:
        def write(folder: Path) -> None:
            ranking.Words.of(text for text, _ in self._parts).save(folder)

        return ranking.Words.load(self._cache.entry("vectors", ("words", self._parts.identity), write))

    def _of_passages(self, of_parts: np.ndarray | None) -> np.ndarray | None:
        if of_parts is None or len(self._starts) == len(of_parts):
            return of_parts
        return np.maximum.reduceat(of_parts, self._starts)

    def _hit(self, passage: int, score: float, of_parts: Any) -> Hit:
        first, end = [*self._starts[passage : passage + 2].tolist(), len(of_parts)][:2]
        best = first + int(of_parts[first:end].argmax())
        return Hit(self._parts[first][1], self._parts[best][0], end - first == 1, score)

    def hits(self, queries: Sequence[str], count: int, by: str) -> Iterator[list[Hit]]:
        """For each query. A passage is as good as its best part."""
        each: Iterator[np.ndarray | None] = itertools.repeat(None)
        if by != "words" and queries:
            each = ranking.cosines(self._embed(queries, "query"), self._vectors)
        for query, cosines in zip(queries, each, strict=False):
            bm25 = None if by == "vectors" else self._words.scores(query)
            found = ranking.found(self._of_passages(cosines), self._of_passages(bm25), count)
            yield [self._hit(*own, bm25 if cosines is None else cosines) for own in found.items()]
