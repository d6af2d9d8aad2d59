"""The different queries and passages of some rows, and which passages answer which query."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ignite_lm.data.cache import digest
from ignite_lm.data.search.layouts import Passages
from ignite_lm.data.stored import key_of


@dataclass
class Asked:
    text: str
    fields: Mapping[str, Any]
    positives: set[str] = field(default_factory=set)
    groups: set[str] = field(default_factory=set)


class Collection:
    """A text that has only a class is a query and a passage. A query that nothing answers is left out."""

    def __init__(self, rows: Iterable[Passages]) -> None:
        queries, passages, members = dict[str, Asked](), set[str](), dict[str, set[str]]()
        for row in rows:
            right = row.positives or [row.query]
            passages.update(row.texts, right)
            if row.is_alone:
                continue
            query = queries.setdefault(row.query, Asked(row.query, row.fields))
            query.positives.update(row.positives)
            if row.group is not None:
                query.groups.add(row.group)
                members.setdefault(row.group, set()).update(right)
        self.passages = sorted(passages, key=key_of)  # which breaks ties alike in every run
        self.places = {text: at for at, text in enumerate(self.passages)}
        self._members = {group: self._places_of(texts) for group, texts in members.items()}
        self.queries = [query for query in queries.values() if query.positives or len(self.answers(query))]

    @property
    def identity(self) -> str:
        asked = [(own.text, sorted(own.positives), sorted(own.groups)) for own in self.queries]
        return digest(self.passages, asked)

    def _places_of(self, texts: Iterable[str]) -> np.ndarray:
        return np.array(sorted(map(self.places.__getitem__, texts)), np.int64)

    def answers(self, query: Asked) -> np.ndarray:
        """Their places, in order."""
        classes = (self._members[group] for group in query.groups)
        others = [places[places != self.places.get(query.text)] for places in classes]
        if len(others) == 1 and query.text not in query.positives:  # which has its positives already
            return others[0]
        return np.unique(np.concatenate([self._places_of(query.positives), *others]))

    def itself(self, query: Asked) -> list[int]:
        """The place of a passage that equals the query, which would always be found first."""
        is_there = query.text in self.places and query.text not in query.positives
        return [self.places[query.text]] if is_there else []

    def references(self, query: Asked) -> list[str]:
        """A few of its answers, to show."""
        places = self._places_of(query.positives) if query.positives else self.answers(query)
        return [self.passages[at] for at in places[:3]]
