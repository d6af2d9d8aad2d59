"""The scores of a split's vectors, at each of their sizes, and of BM25 beside them."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ignite_lm.data.cache import digest
from ignite_lm.data.files.writing import beside
from ignite_lm.data.search.examples import About
from ignite_lm.engine.metrics import retrieval
from ignite_lm.engine.metrics.directions import BM25
from ignite_lm.engine.metrics.labels import agreement

OF_PAIRS = ("spearman", "pearson")


def at_size(name: str, size: int) -> str:
    return f"{name}_dim_{size}"


class EmbeddingScores:
    """`objective` has the `sizes`, the whole one first, and the loss's `scale`."""

    def __init__(self, objective: Any) -> None:
        self._objective, self._by_words = objective, dict[str, dict[str, float]]()

    def names(self) -> list[str]:
        smaller = itertools.product(self._objective.sizes[1:], (retrieval.SCORES[0], OF_PAIRS[0]))
        own = [*retrieval.SCORES, *OF_PAIRS, *(at_size(name, size) for size, name in smaller), "loss"]
        return [*own, *(BM25 + name for name in retrieval.SCORES), "queries", "passages", "predictions"]

    def __call__(self, encoded: Tensor, described: list[Any]) -> dict[str, Any]:
        examples = list(itertools.starmap(About, described))
        scored = self._of_search if examples[0].score is None else self._of_pairs
        return scored(encoded, examples)

    def _of_pairs(self, encoded: Tensor, examples: Sequence[About]) -> dict[str, Any]:
        scores, (whole, *smaller) = np.array([each.score for each in examples]), self._objective.sizes
        cosines = {
            size: torch.cosine_similarity(encoded[::2, :size], encoded[1::2, :size]).numpy()
            for size in (whole, *smaller)
        }
        found = {name: agreement(cosines[whole], scores)[name] for name in OF_PAIRS}
        found |= {at_size("spearman", size): agreement(cosines[size], scores)["spearman"] for size in smaller}
        rows = sorted(zip(examples, cosines[whole], strict=True), key=lambda own: own[0].shown["index"])
        predictions = [
            beside(
                each.shown["fields"],
                {
                    "source": "\n".join(each.shown["texts"]),
                    "prediction": f"{cosine:.3f}",
                    "references": [f"{each.score:g}"],
                },
            )
            for each, cosine in rows
        ]
        loss = float(self._objective.compare(encoded, examples)["loss"]) / len(examples)
        return found | {"loss": loss, "predictions": predictions}

    def _of_search(self, encoded: Tensor, examples: Sequence[About]) -> dict[str, Any]:
        search, sizes = retrieval.Search(examples), self._objective.sizes
        if not search.queries:
            return {"queries": 0}
        each = [search.by_vectors(encoded[:, :size], self._objective.scale) for size in sizes]
        means = [
            {name: float(own.double().mean()) for name, own in ranking.scores.items()} for ranking in each
        ]
        found: dict[str, Any] = means[0] | {"loss": sum(own["loss"] for own in means)}
        found |= {
            at_size("ndcg_at_10", size): own["ndcg_at_10"] for size, own in zip(sizes, means, strict=True)
        }
        # It stays the same from one evaluation to the next.
        if (key := digest(sorted(own[:4] for own in examples))) not in self._by_words:
            scores = search.by_words().scores
            self._by_words[key] = {
                BM25 + name: float(scores[name].double().mean()) for name in retrieval.SCORES
            }
        counts = {"queries": len(search.queries), "passages": len(search.passages)}
        return found | self._by_words[key] | counts | {"predictions": search.predictions(each[0])}
