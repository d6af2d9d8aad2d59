"""What a search finds for each query of a collection: candidates to rerank, and hard negatives."""

import itertools
from collections.abc import Iterable, Iterator

import numpy as np

from ignite_lm.data import sampling
from ignite_lm.data.search.collection import Asked, Collection
from ignite_lm.data.stored import key_of
from ignite_lm.engine.metrics import ranking, retrieval

_MARGIN = 0.05  # a passage within this share of the answer's score may be one too (NV-Retriever, 2024)


def _scored(
    collection: Collection, embed: ranking.Embed | None
) -> Iterator[tuple[Asked, np.ndarray | None, np.ndarray]]:
    """Each query with its cosines, if there is a model, and its BM25 scores."""
    cosines: Iterable[np.ndarray | None] = itertools.repeat(None)
    if embed:
        queries = embed([query.text for query in collection.queries], "query")
        every = ranking.cosines(queries, embed(collection.passages, "passage"))
        cosines = retrieval.without_itself(collection, every)
    words = retrieval.by_words(collection, ranking.Words.of(collection.passages))
    return zip(collection.queries, cosines, words, strict=False)


def candidates(collection: Collection, embed: ranking.Embed | None, count: int) -> np.ndarray:
    """[queries, count]: the places of the passages that `search` would give, and then -1."""
    found = np.full((len(collection.queries), count), -1, np.int32)
    for row, (_, cosines, bm25) in zip(found, _scored(collection, embed), strict=True):
        places = list(ranking.found(cosines, bm25, count))
        row[: len(places)] = places
    return found


def negatives(collection: Collection, embed: ranking.Embed | None, count: int) -> np.ndarray:
    """As `candidates`, without the answers and what scores nearly as well as the best of them."""
    found = np.full((len(collection.queries), count), -1, np.int32)
    for row, (query, cosines, bm25) in zip(found, _scored(collection, embed), strict=True):
        answers, judged = collection.answers(query), bm25 if cosines is None else cosines
        best = judged[answers].max()
        is_barred = judged > best - _MARGIN * abs(best)
        is_barred[[*answers, *collection.itself(query)]] = True
        bm25[is_barred] = judged[is_barred] = -np.inf
        places = list(ranking.found(cosines, bm25, count))
        if len(places) < count:  # too few have a word of the query
            is_barred[places] = True
            free, rng = np.flatnonzero(~is_barred), sampling.generator(sampling.PARTNER, key_of(query.text))
            places += rng.choice(free, min(len(free), count - len(places)), replace=False).tolist()
        row[: len(places)] = places
    return found
