"""Each word of a sentence gets a tag."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

from tokenizers.pre_tokenizers import ByteLevel
from torch import Tensor

from ignite_lm import console
from ignite_lm.config.option import Values
from ignite_lm.config.recipes.finetuning import TagRecipe
from ignite_lm.config.schema import TagConfig
from ignite_lm.data.batches import IGNORE, Batch, Example
from ignite_lm.data.files.columns import Input
from ignite_lm.data.labelled import conll, entities, sentences, tags, words
from ignite_lm.data.labelled.layout import Labelled, reader
from ignite_lm.data.source import Source
from ignite_lm.engine.metrics import calibration, simple
from ignite_lm.engine.metrics import labels as scores
from ignite_lm.engine.objectives.labelling import UNKNOWN
from ignite_lm.errors import InputError
from ignite_lm.models.decoding.settings import Decoding
from ignite_lm.workloads.labelling import Guess, LabellingWorkload
from ignite_lm.workloads.queries import Query, Wanted

_OF_WORDS = ("accuracy", "macro_f1", "majority_accuracy", "words")


@dataclass
class _Sentence:
    """In a table with one word a row, the rows of a sentence share it and its prediction."""

    row: Labelled
    found: dict[str, Any] | None = None

    @cached_property
    def by_word(self) -> list[dict[str, Any]]:
        return entities.by_word(self.row, self.found or {})


class _Asked(NamedTuple):
    sentence: _Sentence
    word: int | None = None


def _with_calibration(are_entities: bool, rows: list[Guess]) -> dict[str, Any]:
    actual = [tags.spans(row["actual"], are_entities) for row in rows]
    candidates = [
        (score, span in wanted)
        for row, wanted in zip(rows, actual, strict=True)
        for span, score in entities.scored(row["predicted"], row["scores"], are_entities)
    ]
    return scores.tag_scores(rows, are_entities) | calibration.of_several(candidates, sum(map(len, actual)))


def _are_numbered(config: TagConfig) -> bool:
    return all(name.lstrip("-").isdecimal() for name in config.label_names)


class Tag(TagRecipe, LabellingWorkload[TagConfig]):
    best_metric = "f1"
    _sample = "tags"
    _read = staticmethod(sentences.read_sentences)
    _reader = reader(sentences.read_sentences)
    _separator = " "

    @staticmethod
    def _problem_of(config: TagConfig) -> str:
        return "tags"

    @classmethod
    def settings_from_data(cls, config: TagConfig, source: Source) -> Values:
        found = super().settings_from_data(config, source)
        if not (found and _are_numbered(replace(config, **found))):
            return found
        console.remark(
            "The tags are numbers, which do not say where entities are. "
            "So words are scored, and there is no f1. "
            "Give their names with --label-names, such as O,B-PER,I-PER."
        )
        return found | {"best_metric": config.best_metric or "accuracy"}

    @classmethod
    def complete_tokenizer(cls, tokenizer: Any, config: TagConfig) -> None:
        """With a space before each word, the saved tokenizer gives our tokens for a list of words too."""
        splitter = getattr(getattr(tokenizer, "backend_tokenizer", None), "pre_tokenizer", None)
        if config.trains and isinstance(splitter, ByteLevel):
            splitter.add_prefix_space = tokenizer.add_prefix_space = tokenizer.init_kwargs[
                "add_prefix_space"
            ] = True

    @cached_property
    def _word_ids(self) -> Callable[[str, bool], list[int]]:
        """As in running text. A word that the tokenizer drops still needs a token, to be tagged at."""
        codec = self.codec
        fallback = [codec.end_id if codec.unknown_id is None else codec.unknown_id]
        return functools.lru_cache(1 << 16)(
            lambda word, first: codec.encode(" " * (codec.byte_level and not first) + word) or fallback
        )

    @cached_property
    def _standard(self) -> Callable[[str], str]:
        """A model or --label-names may spell its tags otherwise."""
        return functools.cache(tags.standard) if self._names.mark_entities else str

    def _examples(self, row: Labelled) -> list[Example]:
        """A word is tagged at its first token. A long sentence is shared out over several examples."""
        prefix, suffix = self.codec.prefix, self.codec.suffix
        if (room := self.max_length - len(prefix) - len(suffix)) < 1:
            raise InputError(
                f"--max-length {self.max_length} leaves no room inside the special tokens. Raise it."
            )
        tokens = [self._word_ids(word, at == 0)[:room] for at, word in enumerate(row.texts)]
        total = sum(map(len, tokens))
        even = total / -(-total // room)  # so that no part is left with a word or two
        parts: list[list[int]] = [[]]
        size = 0
        for at, ids in enumerate(tokens):
            if size and (size >= even or size + len(ids) > room):
                parts.append([])
                size = 0
            parts[-1].append(at)
            size += len(ids)
        targets = (
            [self._names.ids.get(tag, UNKNOWN) for tag in row.labels]
            if row.labels
            else [UNKNOWN] * len(tokens)
        )
        return [
            {
                "input_ids": [*prefix, *(id_ for at in part for id_ in tokens[at]), *suffix],
                "labels": [IGNORE] * len(prefix)
                + [id_ for at in part for id_ in (targets[at], *[IGNORE] * (len(tokens[at]) - 1))]
                + [IGNORE] * len(suffix),
                "actual": [self._standard(row.labels[at]) for at in part] if row.labels else [],
                "cut": 0,
            }
            for part in parts
        ]

    def _guesses(
        self, logits: Tensor, batch: Batch, top_k: int | None, threshold: float | None
    ) -> list[Guess]:
        probabilities, firsts = logits.cpu().double().softmax(-1), batch["labels"] != IGNORE
        best, targets = probabilities.max(-1), batch["labels"][firsts]
        doubts = 1 - probabilities.gather(1, targets.clamp(min=0)[:, None])[:, 0] * (targets >= 0)
        sizes, names = firsts.sum(1).tolist(), list(map(self._standard, self.config.label_names))
        return [
            {
                "predicted": [names[id_] for id_ in ids.tolist()],
                "scores": own.tolist(),
                "doubts": doubt.tolist(),
            }
            for ids, own, doubt in zip(
                *(each.split(sizes) for each in (best.indices, best.values, doubts)), strict=True
            )
        ]

    def prediction_of(self, guess: Guess, row: Labelled, threshold: float | None = None) -> dict[str, Any]:
        return entities.prediction(
            row, guess["predicted"], guess["scores"], threshold or 0, self._names.mark_entities
        )

    def judgement(self, guess: Guess, row: Labelled) -> dict[str, Any]:
        at = guess["doubts"].index(max(guess["doubts"]))
        word = {"text": row.texts[at], "label": (row.labels or ())[at], "prediction": guess["predicted"][at]}
        return super().judgement(guess, row) | {"doubted_word": word}

    def _scores(self) -> tuple[scores.Scorer, Sequence[str]]:
        if _are_numbered(self.config):
            return scores.tag_scores, _OF_WORDS
        scorer = functools.partial(_with_calibration, self._names.mark_entities)
        return scorer, ("f1", "precision", "recall", *_OF_WORDS, "calibration_error", "thresholds")

    def _simple_method(self, train: Sequence[Labelled]) -> Callable[[list[Labelled]], list[list[str]]]:
        tag_of = simple.commonest_tags(
            pair for row in train for pair in zip(row.texts, row.labels or (), strict=True)
        )
        return lambda rows: [[self._standard(tag_of(word)) for word in row.texts] for row in rows]

    def _kept(self, guess: Guess, row: Labelled) -> dict[str, Any]:
        return {
            "prediction": " ".join(guess["predicted"]),
            "references": [" ".join(guess["actual"])] if guess["labelled"] else [],
            "entities": self.prediction_of(guess, row)["entities"],
            "predicted_labels": guess["predicted"],
            "actual_labels": guess["actual"],
        }

    def to_query(self, value: str | Sequence[str]) -> Query:
        """From raw text, or from its words."""
        if not isinstance(value, str):
            return Query(" ".join(value), _Asked(_Sentence(Labelled(tuple(value), None))))
        text = value.rstrip("\n")
        return Query(text, _Asked(_Sentence(self.row_of_text(text))))

    def file_queries(self, given: Input) -> Iterator[Query]:
        if not (
            given.has_columns(self.source_columns) or conll.looks_like_conll(given, self.config.label_names)
        ):
            yield from map(self.to_query, given.lines())
            return
        layout = self._layout(given)
        for row in layout.rows:
            if not layout.word_rows:
                yield Query(row.raw or " ".join(row.texts), _Asked(_Sentence(row)), row.fields)
                continue
            sentence = _Sentence(row._replace(texts=tuple(filter(None, row.texts))))
            numbers = itertools.count()
            for at, word in enumerate(row.texts or [""] * len(next(iter(row.fields.values())))):
                fields = {name: column[at] for name, column in row.fields.items()}
                yield Query(
                    word, _Asked(sentence, next(numbers) if word else None), fields, {"prediction": ""}
                )

    def row_of_text(self, text: str) -> Labelled:
        """Parts of speech are for words as the user has split them, such as `n't`."""
        return Labelled(
            words.split(text) if self._names.mark_entities else tuple(text.split()), None, raw=text
        )

    def has_tokens(self, row: Labelled, tokenizer: Any) -> bool:
        ours = [id_ for at, word in enumerate(row.texts) for id_ in self._word_ids(word, at == 0)]
        return tokenizer.encode(" ".join(row.texts)).ids == self.codec.with_special_tokens(
            ours, self.max_length
        )

    def prediction_form(self, decoding: Decoding, wanted: Wanted) -> dict[str, Any]:
        wanted.refuse_but(self.name, "threshold")
        if decoding.top_k:
            raise InputError("--top-k is for `classify`. A tagger gives each entity one type, so drop it.")
        return entities.prediction(Labelled(("a",), None), ["B-x"], [1.0], 0)

    def predict_queries(
        self, queries: Sequence[Query], decoding: Decoding, wanted: Wanted
    ) -> list[dict[str, Any]]:
        asked: list[_Asked] = [query.content for query in queries]
        new = list({id(sentence): sentence for sentence, _ in asked if sentence.found is None}.values())
        for sentence, guess in zip(new, self.guess([sentence.row for sentence in new]), strict=True):
            sentence.found = self.prediction_of(guess, sentence.row, wanted.threshold)
        return [sentence.found or {} if word is None else sentence.by_word[word] for sentence, word in asked]

    def answer_queries(self, queries: Sequence[Query], decoding: Decoding) -> list[str]:
        found = (each["prediction"] for each in self.predict_queries(queries, decoding, Wanted()))
        return [own if isinstance(own, str) else " ".join(own) for own in found]
