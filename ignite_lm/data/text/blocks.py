"""A token stream cut into examples, and the masking of them."""

import math
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ignite_lm.data import sampling
from ignite_lm.data.batches import IGNORE, Example
from ignite_lm.data.text.corpus import TokenStream
from ignite_lm.data.tokenization.codec import Codec
from ignite_lm.errors import InputError


def _totals(stream: TokenStream, tokens: int) -> dict[str, float]:
    """An example's part of the stream's totals: exact over all examples, an estimate over a sample."""
    fraction = tokens / len(stream)
    return {"words": stream.words * fraction, "bytes": stream.bytes * fraction, "text_tokens": float(tokens)}


class _Blocks(Sequence[Example]):
    """With `recut`, each pass reads the stream from a new place, and goes round to its start."""

    def __init__(self, stream: TokenStream, recut: bool) -> None:
        self._stream, self._recut = stream, recut

    @abstractmethod
    def _cut(self, index: int, read: Callable[[int, int], np.ndarray]) -> Example: ...

    def __getitem__(self, index: Any) -> Any:
        return self._cut(range(len(self))[index], self._stream.read)

    def in_pass(self, index: int, seed: int, number: int) -> Example:
        if not self._recut:
            return self[index]
        stream, size = self._stream, len(self._stream)
        offset = int(sampling.generator(sampling.RECUT, seed, number).integers(size))

        def read(start: int, stop: int) -> np.ndarray:
            start, stop = start + offset, min(stop, size) + offset
            parts = ((start, min(stop, size)), (max(0, start - size), stop - size))
            return np.concatenate([stream.read(*part) for part in parts if part[0] < part[1]])

        return self._cut(index, read)


class CausalWindows(_Blocks):
    """Windows over a start token and the stream, which score every token once, the tail too."""

    def __init__(
        self, stream: TokenStream, start_id: int, length: int, stride: int | None = None, recut: bool = False
    ) -> None:
        super().__init__(stream, recut)
        self._start_id, self._length, self._stride = start_id, length, stride or length

    def __len__(self) -> int:
        return 1 + math.ceil(max(0, len(self._stream) - self._length) / self._stride)

    def _cut(self, index: int, read: Callable[[int, int], np.ndarray]) -> Example:
        start = index * self._stride
        tokens = read(max(start - 1, 0), start + self._length)
        if start == 0:
            tokens = np.concatenate([[self._start_id], tokens])
        labels = tokens[1:].copy()
        scored_before = self._length - self._stride if start else 0
        labels[:scored_before] = IGNORE
        return {
            "input_ids": tokens[:-1],
            "labels": labels,
            **_totals(self._stream, len(labels) - scored_before),
        }


class EncoderBlocks(_Blocks):
    """Blocks with the special tokens that the tokenizer puts around a text, such as `[CLS] ... [SEP]`."""

    def __init__(self, stream: TokenStream, codec: Codec, length: int, recut: bool = False) -> None:
        super().__init__(stream, recut)
        self._room = length - len(codec.prefix) - len(codec.suffix)
        self._prefix, self._suffix = np.array(codec.prefix, np.int64), np.array(codec.suffix, np.int64)
        if self._room < 1:
            raise InputError(f"--max-length {length} leaves no room inside the special tokens. Raise it.")

    def __len__(self) -> int:
        return math.ceil(len(self._stream) / self._room)

    def _cut(self, index: int, read: Callable[[int, int], np.ndarray]) -> Example:
        tokens = read(index * self._room, (index + 1) * self._room)
        ids = np.concatenate([self._prefix, tokens, self._suffix])
        return {"input_ids": ids, **_totals(self._stream, len(tokens))}


@dataclass(frozen=True)
class Masking:
    """Chooses the masked positions among the ordinary tokens: some get the mask token, some a random one."""

    special: np.ndarray  # [vocabulary], true for a special token
    ordinary: np.ndarray  # the other ids
    mask_id: int
    probability: float
    mask_fraction: float
    random_fraction: float

    @classmethod
    def of(cls, codec: Codec, probability: float, masked: float, random: float) -> "Masking":
        special = np.isin(np.arange(len(codec.tokenizer)), codec.special_ids)
        return cls(
            special, np.flatnonzero(~special), codec.tokenizer.mask_token_id, probability, masked, random
        )

    def __call__(self, example: Example, rng: np.random.Generator) -> Example:
        ids = np.array(example["input_ids"])
        candidates = np.flatnonzero(~self.special[ids])
        # Rounded at random, so that the fraction is right on average.
        count = max(1, int(self.probability * len(candidates) + rng.random()))
        positions = rng.permutation(candidates)[:count]
        labels = np.full_like(ids, IGNORE)
        labels[positions] = ids[positions]
        fate = rng.random(len(positions))
        ids[positions[fate < self.mask_fraction]] = self.mask_id
        swapped = positions[fate >= 1 - self.random_fraction]
        ids[swapped] = self.ordinary[rng.integers(len(self.ordinary), size=len(swapped))]
        return example | {"input_ids": ids, "labels": labels}
