"""What a report shows of a classifier or a tagger: its worst classes, confusions and rows."""

from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from ignite_lm.data.labelled.tags import mark_entities, spans
from ignite_lm.engine.metrics.labels import by_class

Row = dict[str, Any]
_WORST = 10


class Pair(NamedTuple):
    predicted: list[str]
    actual: list[str]


class Mistake(NamedTuple):
    source: str
    predicted: str
    actual: str
    note: str


class Labels:
    """Of the predictions in a run's folder that have a reference."""

    def __init__(self, rows: Sequence[Row], settings: dict[str, Any]) -> None:
        self.rows, self.problem = rows, settings.get("problem", "tags")
        self._separator = " " if self.problem == "tags" else settings["label_separator"] or ", "
        self.pairs = list(map(self._pair, rows))

    def _pair(self, row: Row) -> Pair:
        texts = (row["prediction"], row["references"][0])
        if self.problem in ("single", "regression"):
            return Pair(*([text] for text in texts))
        if "actual_labels" in row:
            return Pair(row["predicted_labels"], row["actual_labels"])
        return Pair(*(list(filter(None, text.split(self._separator))) for text in texts))

    def items(self, labels: list[str]) -> Iterable[tuple]:
        """What is counted as right or wrong. Each starts with its class."""
        return spans(labels, self._are_entities) if self.problem == "tags" else zip(labels)

    @cached_property
    def _are_entities(self) -> bool:
        return mark_entities({tag for pair in self.pairs for tags in pair for tag in tags})

    @cached_property
    def classes(self) -> list[tuple[str, dict[str, float]]]:
        """The worst first."""
        if self.problem == "regression":
            return []
        found = by_class((self.items(predicted), self.items(actual)) for predicted, actual in self.pairs)
        return sorted(found.items(), key=lambda item: (item[1]["f1"], -item[1]["support"]))

    @cached_property
    def confusion(self) -> Counter[tuple[str, str]]:
        """How often each actual label was predicted as each."""
        pairs = self.pairs if self.problem in ("single", "tags") else []
        return Counter(pair for predicted, actual in pairs for pair in zip(actual, predicted, strict=False))

    @property
    def confused_names(self) -> list[str]:
        return sorted({name for pair in self.confusion for name in pair})

    def most_confused(self) -> list[tuple[str, str, int, float]]:
        """The actual label, the predicted one, how often, and the share of the actual one's rows."""
        totals = Counter[str]()
        for (actual, _), count in self.confusion.items():
            totals[actual] += count
        wrong = Counter({pair: count for pair, count in self.confusion.items() if pair[0] != pair[1]})
        return [(*pair, count, count / totals[pair[0]]) for pair, count in wrong.most_common(_WORST)]

    def _mistake(self, row: Row, pair: Pair) -> tuple[float, Any, Mistake]:
        """How bad it is, what kind it is, and how it is shown."""
        if self.problem == "regression":
            error = abs(float(pair.predicted[0]) - float(pair.actual[0]))
            return (
                error,
                row["source"],
                Mistake(row["source"], pair.predicted[0], pair.actual[0], f"off by {error:.3g}"),
            )
        predicted, actual = (set(self.items(side)) for side in pair)
        sides, words = (sorted(predicted - actual), sorted(actual - predicted)), row["source"].split(" ")
        kind, count = tuple(frozenset(item[0] for item in side) for side in sides), sum(map(len, sides))
        if self.problem == "single":
            score = row.get("score", 1.0)
            note = f"probability {score:.3f}" if "score" in row else ""
            return score * bool(count), kind, Mistake(row["source"], pair.predicted[0], pair.actual[0], note)
        if self.problem == "tags":
            shown = [
                "\n".join(f"{' '.join(words[a : b + 1])} ({name})" for name, a, b in side[:8])
                for side in sides
            ]
        else:
            shown = ["\n".join(side[:8]) for side in pair]
        return count, kind, Mistake(row["source"], shown[0], shown[1], f"{count} wrong or missed")

    def worst_rows(self) -> list[Mistake]:
        """No two have the same text, or the same kind of mistake."""
        found: dict[Any, Mistake] = {}
        for size, kind, mistake in sorted(
            map(self._mistake, self.rows, self.pairs), key=lambda item: -item[0]
        ):
            if (
                size
                and len(found) < _WORST
                and all(mistake.source != other.source for other in found.values())
            ):
                found.setdefault(kind, mistake)
        return list(found.values())
