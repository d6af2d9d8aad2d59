"""Scores of predicted labels, numbers and spans, from the rows that evaluation gathers."""

import math
import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import numpy as np
from ignite.metrics import Metric, MetricsLambda

from ignite_lm.metrics.generated import Generations

Row = dict[str, Any]
Scorer = Callable[[list[Row]], dict[str, Any]]


def f_scores(right: int, predicted: int, actual: int) -> dict[str, float]:
    precision, recall = right / max(1, predicted), right / max(1, actual)
    return {"precision": precision, "recall": recall, "f1": 2 * right / max(1, predicted + actual)}


def by_class(pairs: Iterable[tuple[Iterable[tuple], Iterable[tuple]]]) -> dict[str, dict[str, float]]:
    """From each example's predicted and actual items. An item starts with its class."""
    counts = [Counter[str]() for _ in range(3)]
    for predicted, actual in ((set(one), set(other)) for one, other in pairs):
        for counter, items in zip(counts, (predicted & actual, predicted, actual), strict=True):
            counter.update(item[0] for item in items)
    return {
        name: f_scores(*(counter[name] for counter in counts)) | {"support": counts[2][name]}
        for name in sorted({*counts[1], *counts[2]})
    }


def _macro_f1(classes: dict[str, dict[str, float]]) -> float:
    return float(np.mean([scores["f1"] for scores in classes.values()] or [0]))


def _micro(pairs: Sequence[tuple[set[Hashable], set[Hashable]]]) -> dict[str, float]:
    return f_scores(
        *(
            sum(len(pick(p, a)) for p, a in pairs)
            for pick in (set.intersection, lambda p, a: p, lambda p, a: a)
        )
    )


def _sets(rows: Sequence[Row]) -> list[tuple[set[Any], set[Any]]]:
    return [({(name,) for name in row["predicted"]}, {(name,) for name in row["actual"]}) for row in rows]


def label_scores(rows: list[Row]) -> dict[str, Any]:
    """`predicted` and `actual` are lists of labels, of one each where there is one label a text."""
    pairs, size = _sets(rows), len(rows)
    classes, right = by_class(pairs), sum(predicted == actual for predicted, actual in pairs)
    said, there = (Counter(tuple(row[side]) for row in rows) for side in ("predicted", "actual"))
    spread = math.prod(size**2 - sum(n * n for n in counter.values()) for counter in (said, there))
    agreement = right * size - sum(n * there[name] for name, n in said.items())
    return {
        "accuracy": right / size,
        "macro_f1": _macro_f1(classes),
        "micro_f1": _micro(pairs)["f1"],
        "mcc": agreement / math.sqrt(spread) if spread else 0.0,
        "majority_accuracy": max(there.values()) / size,
    }


def _ranks(values: np.ndarray) -> np.ndarray:
    """Ties get the mean of their ranks."""
    _, places, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (np.cumsum(counts) - (counts - 1) / 2)[places]


def number_scores(rows: list[Row]) -> dict[str, Any]:
    predicted, actual = (np.array([float(row[side][0]) for row in rows]) for side in ("predicted", "actual"))

    def correlation(one: np.ndarray, other: np.ndarray) -> float:
        return float(np.corrcoef(one, other)[0, 1]) if np.ptp(one) and np.ptp(other) else 0.0

    ranked = correlation(_ranks(predicted), _ranks(actual))
    return {
        "pearson": correlation(predicted, actual),
        "spearman": ranked,
        "mse": float(np.mean((predicted - actual) ** 2)),
    }


def spans(tags: Sequence[str]) -> set[tuple[str, int, int]]:
    """Type, first word and last word, by the rules of conlleval and of seqeval's default mode.

    A tag with no B, I, E or S before it, such as a part of speech, is a span of one word.
    """
    found: list[list[Any]] = []
    open_ = False
    for at, tag in enumerate(tags):
        match = re.fullmatch(r"([BIESUL])(?:-(.*))?", tag)
        place, name = (match[1], match[2] or "_") if match else ("S", tag)
        if tag != "O" and place in "IEL" and open_ and found[-1][0] == name:
            found[-1][2] = at
        elif tag != "O":
            found.append([name, at, at])
        open_ = tag != "O" and place in "BI"
    return {(name, first, last) for name, first, last in found}


def tag_scores(rows: list[Row]) -> dict[str, Any]:
    words = [
        {"predicted": [p], "actual": [a]}
        for row in rows
        for p, a in zip(row["predicted"], row["actual"], strict=True)
    ]
    by_word, pairs = label_scores(words), [(spans(row["predicted"]), spans(row["actual"])) for row in rows]
    kept = {name: by_word[name] for name in ("accuracy", "macro_f1", "majority_accuracy")}
    return _micro(pairs) | kept | {"words": len(words)}  # type: ignore[arg-type]


def _joined(parts: list[Row]) -> list[Row]:
    """A sentence that is longer than the model comes in several parts, whose indices follow each other."""
    rows: dict[int, Row] = {}
    for part in parts:
        row = rows.setdefault(part["index"] - part["part"], part | {"predicted": [], "actual": []})
        row["predicted"] = row["predicted"] + part["predicted"]
        row["actual"] = row["actual"] + part["actual"]
    return list(rows.values())


def labelling_scores(scorer: Scorer, names: Sequence[str], separator: str) -> dict[str, Metric]:
    """The scores of these `names`, and the predictions, with a row's labels joined by `separator`."""

    def results(corpus: Any) -> dict[str, Any]:
        if not hasattr(corpus, "labelled"):  # computed once for all the names
            rows = _joined(corpus.rows)
            texts = [
                {
                    "source": row["source"],
                    "prediction": separator.join(row["predicted"]),
                    "references": [separator.join(row["actual"])],
                }
                for row in rows
            ]
            corpus.labelled = scorer(rows) | {"predictions": texts, "examples": len(rows)}
        return corpus.labelled

    def reader(name: str) -> Callable[[Any], Any]:
        return lambda corpus: results(corpus)[name]

    gathered = Generations()
    return {name: MetricsLambda(reader(name), gathered) for name in (*names, "predictions", "examples")}
