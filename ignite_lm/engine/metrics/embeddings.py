"""The scores of a split's vectors, at each of their sizes, of BM25, and of the two fused."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ignite_lm.data.files.writing import beside
from ignite_lm.data.search.collection import Collection
from ignite_lm.data.search.examples import NONE, About
from ignite_lm.data.search.layouts import Passages
from ignite_lm.engine.metrics import ranking, retrieval
from ignite_lm.engine.metrics.directions import BM25, FUSED
from ignite_lm.engine.metrics.labels import agreement

OF_PAIRS = ("spearman", "pearson")


def at_size(name: str, size: int) -> str:
    return f"{name}_dim_{size}"


def of_pairs(examples: Sequence[About], predicted: np.ndarray) -> dict[str, Any]:
    """For pairs with a score."""
    scores = agreement(predicted, np.array([each.score for each in examples]))
    rows = []
    for each, value in sorted(zip(examples, predicted, strict=True), key=lambda own: own[0].shown["index"]):
        own = {"source": "\n".join(each.shown["texts"]), "prediction": f"{value:.3f}"}
        rows.append(beside(each.shown["fields"], own | {"references": [f"{each.score:g}"]}))
    return {name: scores[name] for name in OF_PAIRS} | {"predictions": rows}


def _collected(examples: Sequence[About]) -> tuple[Collection, list[int], list[int]]:
    """With where its queries and its passages lie among the vectors."""
    queries, passages, texts, start = dict[str, int](), dict[str, int](), dict[int, str](), 0
    for each in examples:
        query, *others = each.shown["texts"]
        texts |= zip(each.passages, others, strict=True)
        passages |= {text: start + at for at, text in enumerate(others, 1)}
        if each.positive == NONE:
            passages[query] = start
        if (each.positive, each.group) != (NONE, NONE):
            queries[query] = start
        start += 1 + len(others)
    rows = list(map(Passages.alone, passages))
    for each in sorted(examples, key=lambda own: own.shown["index"]):
        right = [texts[each.positive]] if each.positive in texts else []
        group = None if each.group == NONE else str(each.group)
        if right or each.positive == NONE:  # a sample of the examples may lack a positive
            query = each.shown["texts"][0]
            rows.append(Passages(query, right, [True] * len(right), group, fields=each.shown["fields"]))
    found = Collection(rows)
    return found, [queries[own.text] for own in found.queries], [passages[text] for text in found.passages]


class EmbeddingScores:
    """`objective` has the `sizes`, the whole one first, and the loss's `scale`."""

    def __init__(self, objective: Any) -> None:
        self._objective, self._by_words = objective, dict[str, tuple[ranking.Words, dict[str, float]]]()

    def names(self) -> list[str]:
        smaller = itertools.product(self._objective.sizes[1:], (retrieval.SCORES[0], OF_PAIRS[0]))
        own = [*retrieval.SCORES, *OF_PAIRS, *(at_size(name, size) for size, name in smaller), "loss"]
        others = (prefix + name for prefix in (BM25, FUSED) for name in retrieval.SCORES)
        return [*own, *others, "queries", "passages", "predictions"]

    def __call__(self, encoded: Tensor, described: list[Any]) -> dict[str, Any]:
        examples = list(itertools.starmap(About, described))
        scored = self._of_search if examples[0].score is None else self._of_pairs
        return scored(encoded, examples)

    def _of_pairs(self, encoded: Tensor, examples: Sequence[About]) -> dict[str, Any]:
        def at(size: int) -> dict[str, Any]:
            cosines = torch.cosine_similarity(encoded[::2, :size], encoded[1::2, :size])
            return of_pairs(examples, cosines.numpy())

        whole, *smaller = self._objective.sizes
        found = at(whole) | {at_size("spearman", size): at(size)["spearman"] for size in smaller}
        return found | {"loss": float(self._objective.compare(encoded, examples)["loss"]) / len(examples)}

    def _words(self, collection: Collection) -> tuple[ranking.Words, dict[str, float]]:
        """The index with its scores, which stay the same from one evaluation to the next."""
        if (key := collection.identity) not in self._by_words:
            words = ranking.Words.of(collection.passages)
            each = zip(collection.queries, retrieval.by_words(collection, words), strict=True)
            scores = [retrieval.of_scores(collection, *own) for own in each]
            self._by_words[key] = words, retrieval.means(scores, retrieval.SCORES, BM25)
        return self._by_words[key]

    def _of_search(self, encoded: Tensor, examples: Sequence[About]) -> dict[str, Any]:
        collection, asked, searched = _collected(examples)
        queries, (whole, *smaller) = collection.queries, self._objective.sizes
        if not queries:
            return {"queries": 0}

        def cosines(size: int) -> Iterator[np.ndarray]:
            vectors = functional.normalize(encoded[:, :size]).numpy()
            return retrieval.without_itself(collection, ranking.cosines(vectors[asked], vectors[searched]))

        (words, of_words), scale = self._words(collection), self._objective.scale
        each, fused = [], []
        for query, by_vectors, by_words in zip(
            queries, cosines(whole), retrieval.by_words(collection, words), strict=True
        ):
            each.append(retrieval.of_scores(collection, query, by_vectors, scale))
            places = ranking.found(by_vectors, by_words, ranking.FUSED_DEPTH)
            fused.append(retrieval.of_places(collection, query, places))
        found: dict[str, Any] = retrieval.means(each, (*retrieval.SCORES, "loss"))
        for size in smaller:
            pairs = zip(queries, cosines(size), strict=True)
            scores = [retrieval.of_scores(collection, *own, scale) for own in pairs]
            own = retrieval.means(scores, ("ndcg_at_10", "loss"))
            found |= {at_size("ndcg_at_10", size): own["ndcg_at_10"], "loss": found["loss"] + own["loss"]}
        predictions = [
            retrieval.prediction(
                query, collection.passages[own["first"]], collection.references(query), own["rank"]
            )
            for query, own in zip(queries, each, strict=True)
        ]
        found |= of_words | retrieval.means(fused, retrieval.SCORES, FUSED)
        return found | {"queries": len(queries), "passages": len(searched), "predictions": predictions}
