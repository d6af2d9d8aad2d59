"""A trained model's search of a corpus, and the reranking of its hits."""

import itertools
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from ignite_lm.data.cache import digest
from ignite_lm.data.files.columns import Input
from ignite_lm.data.search import corpus
from ignite_lm.engine.metrics.directions import FUSED
from ignite_lm.engine.metrics.ranking import RERANKED, Retriever
from ignite_lm.errors import InputError
from ignite_lm.running.using.index import Hit, Index
from ignite_lm.workloads.base import Workload
from ignite_lm.workloads.in_use import MANY
from ignite_lm.workloads.queries import Query

RANKINGS = ("both", "vectors", "words")
Relevance = Callable[[list[Any]], np.ndarray]  # of pairs of a query and a passage


def _reranked(
    queries: Sequence[str], found: Iterator[list[Hit]], relevance: Relevance
) -> Iterator[list[Hit]]:
    each = list(found)
    pairs = [(query, hit.text) for query, hits in zip(queries, each, strict=True) for hit in hits]
    scores = iter(relevance(pairs).tolist() if pairs else ())
    for hits in each:
        yield sorted((hit._replace(score=next(scores)) for hit in hits), key=lambda hit: -hit.score)


def _checksum(model: torch.nn.Module) -> int:
    total = 0
    for param in model.parameters():
        total = zlib.crc32(param.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data, total)
    return total


def retriever_of(
    workload: Workload,
    embed: Callable[[Sequence[str], str], np.ndarray],
    precision: str,
    valid: Mapping[str, Any],
) -> Retriever:
    """It is fused with BM25, unless its run's `valid` scores show that this makes its ranking worse."""
    identity = digest(_checksum(workload.objective), workload.searcher().settings, precision)
    return Retriever(embed, identity, valid.get(f"{FUSED}ndcg_at_10", 1) >= valid.get("ndcg_at_10", 0))


class Search:
    """It keeps the index of the corpus that was last searched."""

    def __init__(self, workload: Workload, retriever: Callable[[], Retriever]) -> None:
        self._retriever, self._fits = retriever, workload.searcher().fits
        self._cache = workload.data_source.cache
        self._index: Index | None = None

    def __call__(
        self, queries: Iterable[Query], given: Input, count: int, by: str | None, relevance: Relevance | None
    ) -> Iterator[tuple[Query, list[Hit]]]:
        """An empty query has no hits."""
        if (by and by not in RANKINGS) or not (type(count) is int and count > 0):
            raise InputError(f"A search takes --top-k from 1, and --by {' or '.join(RANKINGS)}.")
        if not self._index or self._index.identity != corpus.identity(given, self._cache):
            self._index = Index(given, self._cache, self._retriever(), self._fits)
        index, each = self._index, iter(queries)
        by = by or ("both" if index.gains_from_words else "vectors")
        while chunk := list(itertools.islice(each, MANY)):
            texts = [query.text for query in chunk if query.text.strip()]
            found = index.hits(texts, max(count, RERANKED) if relevance else count, by)
            found = _reranked(texts, found, relevance) if relevance else found
            yield from ((query, next(found)[:count] if query.text.strip() else []) for query in chunk)
