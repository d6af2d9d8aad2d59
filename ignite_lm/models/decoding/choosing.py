"""The choice of each row's next token, for our loop and for transformers' alike."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor
from torch.nn import functional

from ignite_lm.models.decoding.grammar import Grammar, Masks


def penalties(settings: Any, width: int, device: torch.device) -> list[Any]:
    """What transformers' `generate` applies by these settings, after a start of `width` tokens."""
    found: list[Any] = []
    if settings.repetition_penalty not in (None, 1):
        found.append(transformers.RepetitionPenaltyLogitsProcessor(settings.repetition_penalty))
    if settings.no_repeat_ngram_size:
        found.append(transformers.NoRepeatNGramLogitsProcessor(settings.no_repeat_ngram_size))
    if settings.bad_words_ids:
        found.append(transformers.NoBadWordsLogitsProcessor(settings.bad_words_ids, settings.eos_token_id))
    if least := settings.min_new_tokens:
        found.append(transformers.MinLengthLogitsProcessor(width + least, settings.eos_token_id, str(device)))
    if settings.forced_bos_token_id is not None:
        found.append(transformers.ForcedBOSTokenLogitsProcessor(settings.forced_bos_token_id))
    return found


def _warpers(settings: Any) -> list[Any]:
    found: list[Any] = []
    if settings.temperature not in (None, 1):
        found.append(transformers.TemperatureLogitsWarper(settings.temperature))
    if settings.top_k:
        found.append(transformers.TopKLogitsWarper(settings.top_k))
    if settings.top_p not in (None, 1):
        found.append(transformers.TopPLogitsWarper(settings.top_p))
    return found


def _drawn(scores: Tensor, generators: Sequence[np.random.Generator]) -> Tensor:
    """A block of the vocabulary, and then a token in it, each by Gumbel noise from the row's own generator.

    That takes far fewer random numbers than noise for each token. A place in the cumulative distribution
    would take one, but rounding then changes the token much more often, and with it the rest of the text.
    """
    side = math.ceil(math.sqrt(scores.shape[1]))
    noise = torch.from_numpy(np.stack([each.gumbel(size=(2, side)) for each in generators], 1)).float()
    for_blocks, for_tokens = noise.to(scores.device, non_blocking=True)
    blocks = functional.pad(scores.softmax(-1), (0, side**2 - scores.shape[1])).view(-1, side, side)
    block = (blocks.sum(-1).log() + for_blocks).argmax(-1)
    inside = blocks[torch.arange(len(block), device=block.device), block]
    return block * side + (inside.log() + for_tokens).argmax(-1)


class Chooser:
    """For one batch. It keeps what it has chosen, with the log-probabilities if they are wanted."""

    def __init__(
        self,
        settings: Any,
        draws: Sequence[Sequence[int]],  # for each row, the numbers that decide its sample
        grammar: Grammar | None,
        start: int,  # tokens of a row before its output
        wants_log_probs: bool,
    ) -> None:
        self._generators = [np.random.default_rng(own) for own in draws] if settings.do_sample else []
        self._warpers = _warpers(settings) if settings.do_sample else []
        self._masks, self._wants_log_probs = grammar and Masks(grammar, start), wants_log_probs
        self._size, self._rows = len(draws), list(range(len(draws)))
        self._steps: list[tuple[list[int], Tensor, Tensor]] = []

    def choose(self, ids: Tensor, scores: Tensor) -> Tensor:
        if self._masks:
            scores = self._masks(ids, scores)
        for warper in self._warpers:
            scores = warper(ids, scores)
        if self._generators:
            tokens = _drawn(scores, [self._generators[row] for row in self._rows])
        else:
            # NumPy's is ten times as fast as torch's.
            tokens = torch.from_numpy(scores.numpy().argmax(-1)) if scores.is_cpu else scores.argmax(-1)
        log_probs = tokens.new_zeros(len(tokens), dtype=torch.float32)
        if self._wants_log_probs:
            log_probs = scores.log_softmax(-1).gather(1, tokens[:, None])[:, 0]
        self._steps.append((self._rows, tokens, log_probs))
        return tokens

    def __call__(self, ids: Tensor, scores: Tensor) -> Tensor:
        """As a logits processor, which leaves a greedy search one token to take."""
        return torch.zeros_like(scores).scatter_(1, self.choose(ids, scores)[:, None], 1.0)

    def keep(self, places: Sequence[int]) -> None:
        self._rows = [self._rows[at] for at in places]

    def chosen(self) -> list[tuple[list[int], list[float]]]:
        """For each row of the batch as it began. A row may go on after its end."""
        found: list[tuple[list[int], list[float]]] = [([], []) for _ in range(self._size)]
        rows, tokens, log_probs = zip(*self._steps, strict=True)
        every = (row for own in rows for row in own)
        for row, token, value in zip(
            every, torch.cat(tokens).tolist(), torch.cat(log_probs).tolist(), strict=True
        ):
            found[row][0].append(token)
            found[row][1].append(value)
        return found
