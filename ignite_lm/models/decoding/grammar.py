"""Holding outputs to a JSON schema, with llguidance."""

import functools
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ignite_lm.config import json_schema
from ignite_lm.data.tokenization.codec import Codec
from ignite_lm.errors import InputError, RunError

_UNLIKELY = -1e9


@functools.lru_cache(2)
def _vocabulary(codec: Codec, ends: tuple[int, ...]) -> Any:
    """None for a tokenizer whose tokens are no strings of bytes, such as T5's or BERT's."""
    from llguidance import hf

    try:
        return hf.from_tokenizer(codec.tokenizer, eos_token=list(ends))
    except ValueError:
        return None


def can_be_held(codec: Codec, ends: Sequence[int]) -> bool:
    return _vocabulary(codec, tuple(ends)) is not None


class Grammar:
    def __init__(self, schema: str, codec: Codec, ends: Sequence[int]) -> None:
        from llguidance import LLMatcher

        grammar, self._vocabulary = json_schema.grammar_of(schema), _vocabulary(codec, tuple(ends))
        if self._vocabulary is None:
            raise InputError(
                "--json-schema needs a tokenizer that can write any text, and this model's cannot. "
                "Choose another --model, such as the default of `dialogue`."
            )
        self._start, self.ends = LLMatcher(self._vocabulary, grammar, log_level=0), list(ends)

    def start(self) -> Any:
        return self._start.deep_copy()

    def accepted(self, text: str) -> str | None:
        """None if this whole text can be written, or else the part that can."""
        matcher, tokens = self.start(), self._vocabulary.greedy_tokenize(text)
        taken = matcher.try_consume_tokens(tokens)
        is_whole = taken == len(tokens) and matcher.is_accepting()
        return None if is_whole else self._vocabulary.decode_str(tokens[:taken])


class Masks:
    """A logits processor. It knows a row by what the row has written, so rows may move, split and leave."""

    def __init__(self, grammar: Grammar, start: int) -> None:
        self._grammar, self._start = grammar, start
        self._matchers: dict[tuple[int, ...], Any] = {}  # None for a row that has ended

    def _advanced(self, written: tuple[int, ...], heirs: Counter[tuple[int, ...]]) -> Any:
        if not written:
            return self._grammar.start()
        matcher = self._matchers[written[:-1]]
        # Beam search fills its beams with tokens that are ruled out, where too few are allowed.
        if matcher is None or written[-1] in self._grammar.ends or not matcher.validate_tokens(written[-1:]):
            return None
        matcher = matcher.deep_copy() if heirs[written[:-1]] > 1 else matcher
        matcher.consume_token(written[-1])
        return matcher

    def _allowed(self, matcher: Any, size: int) -> np.ndarray:
        if matcher is None:
            return np.isin(np.arange(size), self._grammar.ends)
        bits = np.frombuffer(matcher.compute_bitmask(), np.uint8)
        if matcher.is_error():
            cause = matcher.get_error().splitlines()[0]
            raise RunError(f"The --json-schema is too complex to follow: {cause[:200]}. Simplify it.")
        return np.unpackbits(bits, count=size, bitorder="little").view(bool)

    def __call__(self, ids: Tensor, scores: Tensor) -> Tensor:
        if ids.shape[1] < self._start:  # the token that names a language
            return scores
        rows = list(map(tuple, ids[:, self._start :].tolist()))
        heirs = Counter(row[:-1] for row in set(rows))
        self._matchers = {row: self._advanced(row, heirs) for row in set(rows)}
        masks = {row: self._allowed(matcher, scores.shape[1]) for row, matcher in self._matchers.items()}
        allowed = torch.from_numpy(np.stack([masks[row] for row in rows])).to(scores.device)
        # What a penalty has ruled out is still better than what the schema does.
        return scores.clamp(min=_UNLIKELY).masked_fill_(~allowed, -torch.inf)
