"""How likely a model finds each choice of a question, by the rule that suits its kind."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ignite_lm.data.batches import IGNORE, Batch, Example, collate, to_device
from ignite_lm.data.choices import Question
from ignite_lm.data.paired.compared import joined
from ignite_lm.data.tokenization.codec import Codec
from ignite_lm.engine.objectives.base import StepSettings
from ignite_lm.engine.objectives.replies import Replies
from ignite_lm.engine.objectives.token_prediction import TokenPrediction, scored_positions
from ignite_lm.errors import InputError
from ignite_lm.models.patches.attention import known_padding

T = TypeVar("T")
Tokens = tuple[list[int], list[list[int]]]  # of a context, and of its choices


def in_batches(items: Sequence[T], size: Callable[[T], int], tokens: int) -> Iterator[list[T]]:
    """The longest first, in batches of about so many tokens."""
    ordered, start = sorted(items, key=size, reverse=True), 0
    while start < len(ordered):
        yield ordered[start : (start := start + max(1, tokens // size(ordered[start])))]


class Scorer(ABC):
    """Made while the model is whole and on the CPU. `positions` is the longest row that it takes."""

    def __init__(self, model: Any, codec: Codec, positions: int, questions: Sequence[Question]) -> None:
        self.model, self._codec, self._positions, self.cut = model, codec, positions, 0
        self.tokens = [self._fitted(question, *self._encode(question)) for question in questions]

    def _encode(self, question: Question) -> Tokens:
        """As lm-evaluation-harness does: a choice follows a space, and is tokenized with its context."""
        encode, most = self._codec.encode, self._codec.most_characters(self._positions)
        context = question.context[-most:]  # more than can fit
        before = encode(context.rstrip())
        return before, [encode(f"{context} {choice[:most]}")[len(before) :] for choice in question.choices]

    def _room(self, longest: int) -> int:
        """For the context."""
        return self._positions - longest - len(self._codec.prefix + self._codec.suffix)

    def _fitted(self, question: Question, context: list[int], choices: list[list[int]]) -> Tokens:
        if not all(choices) or (room := self._room(max(map(len, choices)))) < bool(context):
            raise InputError(
                f"{question.place}: a choice has no tokens, or more than fit the model's {self._positions} "
                "positions. Remove that row."
            )
        self.cut += len(context) > room
        return context[max(0, len(context) - room) :], choices

    @abstractmethod
    def __call__(self, some: list[Tokens], tokens: int) -> list[list[float]]:
        """With at most about that many `tokens` in a pass."""


class ByLikelihood(Scorer):
    def __init__(
        self, model: Any, codec: Codec, positions: int, questions: Sequence[Question], whole_layers: bool
    ) -> None:
        self._start = (
            model.generation_config.decoder_start_token_id if model.config.is_encoder_decoder else None
        )
        super().__init__(model, codec, positions, questions)
        longest = max(len(context) + max(map(len, choices)) for context, choices in self.tokens) + 2
        self._replies = Replies(model, "causal" if self._start is None else "seq2seq", longest)
        self._replies.configure_step(StepSettings(None, model.device, torch.float32, whole_layers))

    def _encode(self, question: Question) -> Tokens:
        if self._start is None:
            return super()._encode(question)
        context = question.context.rstrip()
        targets = (f"{question.context[len(context) :]} {choice}" for choice in question.choices)
        return self._codec.encode(context), list(map(self._codec.encode_target, targets))

    def _room(self, longest: int) -> int:
        if self._start is not None:
            return super()._room(0) if longest <= self._positions else -1
        return self._positions + 1 - longest - len(self._codec.prefix)  # the last token is no input

    def __call__(self, some: list[Tokens], tokens: int) -> list[list[float]]:
        codec, examples = self._codec, []
        for context, choices in some:
            prompt = (
                codec.prefix + context + codec.suffix * (self._start is not None)
                if context
                else [codec.start_id]
            )
            examples.append(joined(prompt, choices, self._start))
        inputs = to_device(self._replies.rows(collate(examples, codec.pad_id)), self.model.device)
        found = self._replies.log_probs(inputs)[0].tolist()
        return [own[: len(choices)] for own, (_, choices) in zip(found, some, strict=True)]


class _ByAnEncoder(Scorer):
    def _encode(self, question: Question) -> Tokens:
        """An encoder has been trained on texts with no space before them."""
        return (
            super()._encode(question)
            if question.context
            else ([], list(map(self._codec.encode, question.choices)))
        )

    @abstractmethod
    def _rows(self, ids: np.ndarray, scored: range) -> Iterator[Example]: ...

    @abstractmethod
    def _log_probs(self, inputs: Batch) -> Tensor:
        """At the scored positions."""

    def __call__(self, some: list[Tokens], tokens: int) -> list[list[float]]:
        codec, rows, counts = self._codec, list[Example](), [len(choices) for _, choices in some]
        every = ((codec.prefix + context, choice) for context, choices in some for choice in choices)
        for owner, (before, choice) in enumerate(every):
            ids, scored = np.array(before + choice + codec.suffix), range(len(before), len(before + choice))
            rows += (row | {"owner": owner} for row in self._rows(ids, scored))
        sums = np.zeros(sum(counts))
        for own in in_batches(rows, lambda row: len(row["input_ids"]), tokens):
            batch = collate(own, codec.pad_id)
            batch |= scored_positions(batch["labels"])
            owners = batch["owner"][batch["positions"] // batch["labels"].shape[1]].numpy()
            np.add.at(sums, owners, self._log_probs(to_device(batch, self.model.device)).cpu().numpy())
        return [own.tolist() for own in np.split(sums, list(itertools.accumulate(counts))[:-1])]


class ByMasking(_ByAnEncoder):
    """The pseudo-log-likelihood: each token of a choice is masked in turn."""

    def __init__(
        self, objective: TokenPrediction, codec: Codec, positions: int, questions: Sequence[Question]
    ) -> None:
        super().__init__(objective.model, codec, positions, questions)
        self._objective = objective

    def _rows(self, ids: np.ndarray, scored: range) -> Iterator[Example]:
        for masked in (np.arange(len(ids)) == at for at in scored):
            shown = np.where(masked, self._codec.tokenizer.mask_token_id, ids)
            yield {"input_ids": shown, "labels": np.where(masked, ids, IGNORE)}

    def _log_probs(self, inputs: Batch) -> Tensor:
        return self._objective.output_layer.log_probs(self._objective.features(inputs), inputs["targets"])


class ByDetection(_ByAnEncoder):
    """ELECTRA's log-probability that each token of a choice is the original one."""

    def _rows(self, ids: np.ndarray, scored: range) -> Iterator[Example]:
        yield {"input_ids": ids, "labels": np.where(np.isin(np.arange(len(ids)), scored), ids, IGNORE)}

    def _log_probs(self, inputs: Batch) -> Tensor:
        with known_padding(True):
            logits = self.model(
                input_ids=inputs["input_ids"], attention_mask=inputs["attention_mask"]
            ).logits.float()
        replaced = logits if logits.ndim == 2 else logits[..., 1] - logits[..., 0]
        return functional.logsigmoid(-replaced).flatten()[inputs["positions"]]
