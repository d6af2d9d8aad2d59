"""A cross-encoder reads a query and a passage together, and says whether the passage answers it."""

import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from ignite.metrics import Metric
from torch import Tensor

from ignite_lm import console
from ignite_lm.config.option import Values
from ignite_lm.config.recipes.finetuning import RerankRecipe
from ignite_lm.config.schema import RerankConfig
from ignite_lm.data.batches import Example
from ignite_lm.data.files.columns import Account, Input
from ignite_lm.data.search import layouts
from ignite_lm.data.search.collection import Collection
from ignite_lm.data.search.examples import NONE, About, TrainingExamples, joined
from ignite_lm.data.search.layouts import Passages
from ignite_lm.data.source import Source
from ignite_lm.data.stored import key_of
from ignite_lm.data.tokenization.codec import keep_pairs_apart
from ignite_lm.engine import mining
from ignite_lm.engine.metrics import reranking
from ignite_lm.engine.metrics.ranking import RERANKED
from ignite_lm.engine.metrics.whole_split import whole_split_scores
from ignite_lm.engine.objectives.relevance import Relevance, targets_of
from ignite_lm.errors import InputError
from ignite_lm.models import adapting, classifier, loading
from ignite_lm.models.decoding.settings import Decoding
from ignite_lm.workloads.queries import Query, Texts, Wanted
from ignite_lm.workloads.retrieving import Retrieving


class Rerank(RerankRecipe, Retrieving[RerankConfig]):
    objective: Relevance
    _mine = staticmethod(mining.to_tell_apart)

    @staticmethod
    def _read_together(row: Passages) -> Iterable[Texts]:
        return (Texts([row.query, text]) for text in row.texts or [row.query])

    @classmethod
    def settings_from_data(cls, config: RerankConfig, source: Source) -> Values:
        is_new = config.trains and not config.has_read_its_data
        return cls._first_settings(config, source) | {"has_read_its_data": True} if is_new else {}

    @classmethod
    def complete_tokenizer(cls, tokenizer: Any, config: RerankConfig) -> None:
        keep_pairs_apart(tokenizer)

    def build_objective(self) -> Relevance:
        config, dtype = self.config, adapting.base_dtype(self.config, self.in_bf16)
        model = classifier.load_scorer(config, self.tokenizer, dtype)
        length = min(config.max_length, loading.usable_positions(model) or config.max_length)
        self.tokenizer.model_max_length = length  # which `CrossEncoder` cuts at
        return Relevance(model, length, lambda ids: self.codec.with_pair(ids, length), self.codec.pad_id)

    def _ids(self, text: str) -> list[int]:
        """One more than fit, so that a pair shows that it was cut."""
        ids = self.codec.encode(text[: self.codec.most_characters(self.max_length)])
        return ids[: self.max_length + 1] or [self.codec.pad_id]

    def _is_cut(self, sizes: Sequence[int]) -> bool:
        """For a query and its passages, of so many tokens."""
        longest = [[0] * sizes[0], [0] * max(sizes[1:])]
        return bool(self.codec.with_pair(longest, self.max_length)["cut"])

    def _training_examples(self, rows: Sequence[Passages], key: Any) -> TrainingExamples:
        if rows[0].score is not None:  # the loss takes them as probabilities
            scaled = reranking.from_0_to_1([row.score for row in rows]).tolist()
            rows = [row._replace(score=own) for row, own in zip(rows, scaled, strict=True)]
        elif self.config.trains and all(all(row.are_right) for row in rows):
            raise InputError(
                "No query has a wrong passage to learn from. Give rows with different answers, or a column "
                "of negatives, and keep --mine-negatives above 0."
            )
        key = (key, self.name, self.codec.identity, self.max_length)
        cache, threadsafe = self.data_source.cache, self.codec.threadsafe
        return TrainingExamples(rows, lambda text, _: (self._ids(text), False), key, cache, threadsafe)

    def _scored(self, rows: Sequence[Passages]) -> Iterator[About]:
        """Each pair that has a score, or each query with what the search finds for it."""
        if rows[0].score is not None:
            for row in rows:
                shown = {"texts": [row.query, *row.texts], "fields": row.fields}
                yield About(key_of(row.query), NONE, list(map(key_of, row.texts)), NONE, row.score, [], shown)
            return
        found = self._searched(collection := Collection(rows), mining.candidates, RERANKED)
        for query in collection.queries:
            yield reranking.about(collection, query, found[query.text] or collection.passages[:1])

    def _examples(self, split: str, rows: Sequence[Passages], key: Any) -> tuple[Sequence[Example], int]:
        ids = functools.cache(self._ids)
        found: Sequence[Example]
        if split == "train":
            found = self._training_examples(rows, key)
        else:
            found = [joined(list(map(ids, about.shown["texts"])), about) for about in self._scored(rows)]
        return found, sum(self._is_cut(example["sizes"]) for example in found)

    def opening_lines(self, accounts: Mapping[str, Account]) -> dict[str, str]:
        return self._search_line()

    def _roles(self, about: About) -> list[str]:
        return ["positive" if target else "negative" for target in targets_of(about)]

    def build_metrics(self) -> dict[str, Metric]:
        return whole_split_scores(reranking.scores, reranking.NAMES, "logits")

    # Using the trained model.

    @classmethod
    def generates_nothing(cls) -> str:
        return "A rerank run scores pairs, and generates no text. Use `search --reranker`, or `predict`."

    def queries_at_once(self) -> int:
        return 32 * self.config.eval_batch_size  # which counts queries with all their passages

    def to_query(self, value: str | Sequence[str]) -> Query:
        text = value.rstrip("\n") if isinstance(value, str) else "\t".join(value)
        return Query(text, text.split("\t", 1) if isinstance(value, str) else value)

    def file_queries(self, given: Input) -> Iterator[Query]:
        if not given.has_columns(self.source_columns):
            return map(self.to_query, given.lines())
        rows = layouts.pairs(given, self.config)
        return (Query("\t".join(pair) * all(pair), pair, fields) for *pair, fields in rows)

    def cuts(self, query: Query, decoding: Decoding) -> bool:
        return self._is_cut([len(self._ids(text)) for text in query.content])

    def prediction_form(self, decoding: Decoding, wanted: Wanted) -> dict[str, Any]:
        if decoding.top_k or any(value is not None for value in wanted):
            raise InputError(
                "A reranker gives one number for each pair, and takes no options for it. Drop them."
            )
        return {"prediction": 0.0}

    def relevance(self, pairs: Sequence[Sequence[str]]) -> Tensor:
        return self.objective.judged([list(map(self._ids, pair)) for pair in pairs]).double().sigmoid()

    def predict_queries(
        self, queries: Sequence[Query], decoding: Decoding, wanted: Wanted
    ) -> list[dict[str, Any]]:
        if odd := next((query for query in queries if len(query.content) != 2), None):
            shown = console.excerpt(odd.text, 60)
            raise InputError(f"{shown!r}: the model takes a query and a passage. Put a tab between them.")
        return [{"prediction": own} for own in self.relevance([query.content for query in queries]).tolist()]
