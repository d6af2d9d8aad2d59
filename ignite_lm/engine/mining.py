"""What a search finds for each query of a collection: candidates to rerank, and hard negatives."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from ignite_lm.data import sampling
from ignite_lm.data.search.collection import Asked, Collection
from ignite_lm.data.stored import key_of
from ignite_lm.engine.metrics import ranking, retrieval

_MARGIN = 0.05  # a passage within this share of the answer's score may be one too (NV-Retriever, 2024)
Bar = Callable[[Collection, Asked, np.ndarray], float]  # from a query's scores, that of an answer


def _scored(
    collection: Collection, retriever: ranking.Retriever | None
) -> Iterator[tuple[Asked, np.ndarray | None, np.ndarray]]:
    """Each query with its cosines, if there is a model, and its BM25 scores."""
    cosines: Iterable[np.ndarray | None] = itertools.repeat(None)
    if retriever:
        queries = retriever.embed([query.text for query in collection.queries], "query")
        every = ranking.cosines(queries, retriever.embed(collection.passages, "passage"))
        cosines = retrieval.without_itself(collection, every)
    words: Iterable[np.ndarray] = (np.zeros(len(collection.passages)) for _ in collection.queries)
    if not retriever or retriever.gains_from_words:
        words = retrieval.by_words(collection, ranking.Words.of(collection.passages))
    return zip(collection.queries, cosines, words, strict=False)


def _table(each: Iterable[list[int]], count: int) -> np.ndarray:
    """[queries, count]: the places of their passages, and then -1."""
    return np.array([own + [-1] * (count - len(own)) for own in each], np.int32)


def candidates(collection: Collection, retriever: ranking.Retriever | None, count: int) -> np.ndarray:
    """What `search` would give."""
    return _table(
        (list(ranking.found(one, other, count)) for _, one, other in _scored(collection, retriever)), count
    )


def _unlikely(
    collection: Collection, query: Asked, cosines: np.ndarray | None, bm25: np.ndarray, count: int, bar: Bar
) -> list[int]:
    """What is found without the answers, and without what scores nearly as well as the `bar`."""
    answers, judged = collection.answers(query), bm25 if cosines is None else cosines
    best = bar(collection, query, judged)
    floor = max(0, judged[np.isfinite(judged)].min())  # some models give every pair a high cosine
    is_barred = judged > best - _MARGIN * abs(best - floor)
    is_barred[[*answers, *collection.itself(query)]] = True
    bm25[is_barred] = judged[is_barred] = -np.inf
    places = list(ranking.found(cosines, bm25, count))
    if len(places) < count:  # too few have a word of the query
        is_barred[places] = True
        places += _drawn(np.flatnonzero(~is_barred), count - len(places), query)
    return places


def _drawn(places: Sequence[int] | np.ndarray, count: int, query: Asked) -> list[int]:
    rng = sampling.generator(sampling.PARTNER, key_of(query.text))
    return rng.choice(places, min(len(places), count), replace=False).tolist()


def _best_answer(collection: Collection, query: Asked, scores: np.ndarray) -> float:
    return float(scores[collection.answers(query)].max())


def _own_answer(collection: Collection, query: Asked, scores: np.ndarray) -> float:
    """The one that it is trained with. For a text with only a class, that is any of the class."""
    own = [scores[collection.places[text]] for text in query.positives]
    return float(max(own) if own else np.median(scores[collection.answers(query)]))


def negatives(collection: Collection, retriever: ranking.Retriever | None, count: int) -> np.ndarray:
    """The hardest that are no likely answer."""
    each = _scored(collection, retriever)
    return _table((_unlikely(collection, *own, count, _best_answer) for own in each), count)


def to_tell_apart(collection: Collection, retriever: ranking.Retriever | None, count: int) -> np.ndarray:
    """A sample of the hardest, for a reranker.

    None is nearer to the query than its positive is, or the model would learn to turn the order round.
    """
    depth, each = max(count, ranking.RERANKED), _scored(collection, retriever)
    return _table(
        (_drawn(_unlikely(collection, *own, depth, _own_answer), count, own[0]) for own in each), count
    )
