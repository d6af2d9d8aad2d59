"""How well each of a split's queries finds its answers among all the split's different passages."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ignite_lm.data.files.writing import beside
from ignite_lm.data.search.examples import NONE, About
from ignite_lm.engine.metrics.ranking import Words

SCORES = ("ndcg_at_10", "recall_at_1", "recall_at_10", "mrr")
_TOP, _AT_ONCE = 10, 1 << 23  # passages; similarities
_MOST_SHOWN = 3  # of a query's answers


class _Text(NamedTuple):
    row: int  # among the vectors
    text: str


@dataclass
class _Query:
    own: _Text
    fields: dict[str, Any]
    answers: set[int] = field(default_factory=set)
    groups: set[int] = field(default_factory=set)


class _Ranking(NamedTuple):
    """For each query."""

    rank: Tensor  # of its best answer, from 1
    first: Tensor  # the passage that it finds first
    scores: dict[str, Tensor]


class Search:
    """`examples` are in the order of their vectors."""

    def __init__(self, examples: Sequence[About]) -> None:
        queries: dict[int, _Query] = {}
        passages: dict[int, _Text] = {}
        members: dict[int, set[int]] = {}
        starts = np.cumsum([0, *(1 + len(each.passages) for each in examples)]).tolist()
        for start, each in sorted(zip(starts, examples, strict=False), key=lambda own: own[1].shown["index"]):
            asked, *others = (_Text(start + at, text) for at, text in enumerate(each.shown["texts"]))
            query = queries.setdefault(each.query, _Query(asked, each.shown["fields"]))
            passages |= zip(each.passages, others, strict=True)
            if each.positive == NONE:
                passages[each.query] = query.own
            query.answers.add(each.positive)
            if each.group != NONE:
                query.groups.add(each.group)
                members.setdefault(each.group, set()).add(
                    each.query if each.positive == NONE else each.positive
                )
        # In the order of their hashes, which breaks ties alike in every run.
        self._places = {key: at for at, key in enumerate(sorted(passages))}
        self.passages = [passages[key] for key in self._places]
        self._members = {group: self._places_of(keys) for group, keys in members.items()}
        self._queries = {key: query for key, query in queries.items() if len(self._answers(key, query))}
        self.queries = list(self._queries.values())

    def _places_of(self, keys: set[int]) -> np.ndarray:
        return np.array(sorted(self._places[key] for key in keys if key in self._places), np.int64)

    def _answers(self, key: int, query: _Query) -> np.ndarray:
        """Their places, perhaps some twice."""
        classes = (self._members[group] for group in query.groups)
        others = [places[places != self._places.get(key)] for places in classes]
        return np.concatenate([self._places_of(query.answers), *others])

    def _chunks(self, similarities: Callable[[slice], Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
        """[some queries, passages]: their similarities, and which passages are answers."""
        size, every = max(1, _AT_ONCE // len(self.passages)), list(self._queries.items())
        for start in range(0, len(every), size):
            found = similarities(slice(start, start + size)).double()
            found -= 1e-13 * torch.arange(len(self.passages), dtype=torch.float64)
            right = torch.zeros_like(found, dtype=torch.bool)
            for at, (key, query) in enumerate(every[start : start + size]):
                right[at, self._answers(key, query)] = True
                if key in self._places and key not in query.answers:  # it would always find itself first
                    found[at, self._places[key]] = -math.inf
            yield found, right

    def _ranked(self, similarities: Callable[[slice], Tensor], scale: float) -> _Ranking:
        parts = []
        for found, right in self._chunks(similarities):
            of_right = found.masked_fill(~right, -math.inf)
            top = found.topk(min(_TOP, found.shape[1])).indices
            loss = (scale * found).logsumexp(1) - (scale * of_right).logsumexp(1)
            rank = 1 + (found > of_right.amax(1, keepdim=True)).sum(1)
            parts.append((rank, top[:, 0], right.gather(1, top), right.sum(1), loss))
        rank, first, hits, answers, loss = map(torch.cat, zip(*parts, strict=True))
        gains = 1 / torch.arange(2, 2 + hits.shape[1], dtype=torch.float64).log2()
        # Of a class, any one text is an answer. Otherwise each of the query's passages should be found.
        wanted = torch.where(torch.tensor([bool(query.groups) for query in self.queries]), 1, answers)
        scores = {f"recall_at_{k}": (hits[:, :k].sum(1) / wanted).clamp(max=1) for k in (1, _TOP)}
        scores["ndcg_at_10"] = (hits * gains).sum(1) / gains.cumsum(0)[answers.clamp(max=len(gains)) - 1]
        return _Ranking(rank, first, scores | {"mrr": 1 / rank, "loss": loss})

    def by_vectors(self, vectors: Tensor, scale: float) -> _Ranking:
        vectors = functional.normalize(vectors)
        asked, passages = vectors[[q.own.row for q in self.queries]], vectors[[p.row for p in self.passages]]
        return self._ranked(lambda some: asked[some] @ passages.T, scale)

    def by_words(self) -> _Ranking:
        index = Words.of(passage.text for passage in self.passages)

        def similarities(some: slice) -> Tensor:
            return torch.from_numpy(np.stack([index.scores(query.own.text) for query in self.queries[some]]))

        return self._ranked(similarities, 1.0)

    def predictions(self, ranking: _Ranking) -> list[dict[str, Any]]:
        rows = []
        for (key, query), rank, first in zip(
            self._queries.items(), *(r.tolist() for r in ranking[:2]), strict=True
        ):
            own = self._places_of(query.answers)
            shown = (own if len(own) else np.unique(self._answers(key, query)))[:_MOST_SHOWN]
            answers = [self.passages[at].text for at in shown]
            found = {"source": query.own.text, "prediction": self.passages[first].text, "references": answers}
            rows.append(beside(query.fields, found | {"rank": rank}))
        return rows
