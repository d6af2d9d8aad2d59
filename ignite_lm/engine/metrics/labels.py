"""Scores of predicted labels, numbers and spans, from the rows that evaluation gathers."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from ignite.metrics import Metric

from ignite_lm.data.labelled.tags import spans
from ignite_lm.engine.metrics.whole_split import generated_scores

Row = dict[str, Any]
_BY_WORD = ("predicted", "scores", "doubts", "actual")
Scorer = Callable[[list[Row]], dict[str, Any]]


def f_scores(right: float, predicted: float, actual: float) -> dict[str, float]:
    precision, recall = right / max(1, predicted), right / max(1, actual)
    return {"precision": precision, "recall": recall, "f1": 2 * right / max(1, predicted + actual)}


def by_class(pairs: Iterable[tuple[Iterable[tuple], Iterable[tuple]]]) -> dict[str, dict[str, float]]:
    """From each example's predicted and actual items. An item starts with its class."""
    counts = [Counter[str]() for _ in range(3)]
    for predicted, actual in ((set(one), set(other)) for one, other in pairs):
        for counter, items in zip(counts, (predicted & actual, predicted, actual), strict=True):
            counter.update(item[0] for item in items)
    return {
        name: f_scores(*(counter[name] for counter in counts))
        | dict(zip(("right", "predicted", "support"), (counter[name] for counter in counts), strict=True))
        for name in sorted({*counts[1], *counts[2]})
    }


def _micro(classes: dict[str, dict[str, float]]) -> dict[str, float]:
    return f_scores(*(sum(own[key] for own in classes.values()) for key in ("right", "predicted", "support")))


def _class_scores(pairs: Sequence[tuple[tuple[str, ...], tuple[str, ...]]]) -> dict[str, Any]:
    classes, size = by_class((zip(predicted), zip(actual)) for predicted, actual in pairs), len(pairs)
    right = sum(set(predicted) == set(actual) for predicted, actual in pairs)
    said, there = (Counter(pair[side] for pair in pairs) for side in (0, 1))
    spread = math.prod(size**2 - sum(n * n for n in counter.values()) for counter in (said, there))
    excess = right * size - sum(n * there[name] for name, n in said.items())
    return {
        "accuracy": right / size,
        "macro_f1": float(np.mean([scores["f1"] for scores in classes.values()] or [0])),
        "micro_f1": _micro(classes)["f1"],
        "mcc": excess / math.sqrt(spread) if spread else 0.0,
        "majority_accuracy": max(there.values()) / size,
    }


def label_scores(rows: list[Row]) -> dict[str, Any]:
    """`predicted` and `actual` are lists of labels, of one each where there is one label a text."""
    return _class_scores([(tuple(row["predicted"]), tuple(row["actual"])) for row in rows])


def _ranks(values: np.ndarray) -> np.ndarray:
    """Ties get the mean of their ranks."""
    _, places, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (np.cumsum(counts) - (counts - 1) / 2)[places]


def number_scores(rows: list[Row]) -> dict[str, Any]:
    return agreement(*(np.array([float(row[side][0]) for row in rows]) for side in ("predicted", "actual")))


def agreement(predicted: np.ndarray, actual: np.ndarray) -> dict[str, Any]:
    def correlation(one: np.ndarray, other: np.ndarray) -> float:
        return float(np.corrcoef(one, other)[0, 1]) if np.ptp(one) and np.ptp(other) else 0.0

    ranked = correlation(_ranks(predicted), _ranks(actual))
    return {
        "pearson": correlation(predicted, actual),
        "spearman": ranked,
        "mse": float(np.mean((predicted - actual) ** 2)),
    }


def tag_scores(rows: list[Row], are_entities: bool = True) -> dict[str, Any]:
    words = [((p,), (a,)) for row in rows for p, a in zip(row["predicted"], row["actual"], strict=True)]
    by_word = _class_scores(words)
    by_type = by_class(
        (spans(row["predicted"], are_entities), spans(row["actual"], are_entities)) for row in rows
    )
    kept = {name: by_word[name] for name in ("accuracy", "macro_f1", "majority_accuracy")}
    return _micro(by_type) | kept | {"words": len(words)}


def joined(parts: Iterable[Row]) -> list[Row]:
    """A sentence that is longer than the model comes in several parts, which follow each other."""
    rows: list[Row] = []
    for part in parts:
        if not part["part"]:
            rows.append(part | {key: list(part[key]) for key in _BY_WORD})
        for key in _BY_WORD if part["part"] else ():
            rows[-1][key] += part[key]
    return rows


def labelling_scores(scorer: Scorer, names: Sequence[str], shown: Callable[[Row], Row]) -> dict[str, Metric]:
    """The scores of these `names` over the rows that have labels, and every prediction as `shown`."""

    def results(parts: list[Row]) -> dict[str, Any]:
        rows = joined(parts)
        scored = [row for row in rows if row["labelled"]]
        found = scorer(scored) if scored else {}
        return found | {"predictions": list(map(shown, rows)), "examples": len(scored)}

    return generated_scores(results, [*names, "predictions", "examples"])
