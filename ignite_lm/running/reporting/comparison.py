"""Whether two runs really differ: their score, computed again on resampled examples."""

import statistics
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ignite_lm.engine.metrics import answers, overlap
from ignite_lm.engine.metrics import labels as label_metrics
from ignite_lm.engine.metrics.generated import OF_A_ROW, by_row
from ignite_lm.running.reporting.labels import Labels

Row = dict[str, Any]
Scores = Callable[[np.ndarray], float]  # of how often each example is drawn
_RESAMPLES = 2000


def by_example(rows: Sequence[Row], name: str) -> list[Any]:
    """A user's function has left its score in each row, or None."""
    return by_row(rows, name) if name in OF_A_ROW else [row.get(name) for row in rows]


def _ratio(parts: Sequence[tuple[float, float]]) -> Scores:
    above, below = np.array(parts, float).T
    return lambda drawn: float(drawn @ above / max(drawn @ below, 1))


def _mean(values: Sequence[float | None]) -> Scores:
    return _ratio([(value or 0, value is not None) for value in values])


def of_texts(rows: Sequence[Row], name: str, usual: str = "rouge1") -> tuple[str, Scores]:
    """The score of that name, or the `usual` one if the predictions do not give it."""
    name = name if name in (*overlap.ROUGES, "bleu", "bleu_rouge", "exact_match", "field_f1") else usual
    if name == "field_f1":
        return name, _ratio([answers.compared(row["prediction"], row["references"]).sizes for row in rows])
    if name not in ("bleu", "bleu_rouge"):
        return name, _mean(by_example(rows, name))
    bleu = overlap.resampled_bleu([row["prediction"] for row in rows], [row["references"] for row in rows])
    if name == "bleu":
        return name, bleu
    rouge = _mean(by_example(rows, "rougeL"))
    return name, lambda drawn: statistics.harmonic_mean([bleu(drawn), rouge(drawn)])


def _by_class(items: Sequence[tuple[set[tuple], set[tuple]]], name: str) -> Scores:
    """From each example's predicted and actual items."""
    ids: dict[str, int] = {}
    found = [
        np.array(
            [(at, ids.setdefault(item[0], len(ids))) for at, own in enumerate(sets) for item in own], int
        ).reshape(-1, 2)
        for sets in zip(
            *((predicted & actual, predicted, actual) for predicted, actual in items), strict=True
        )
    ]

    def score(drawn: np.ndarray) -> float:
        right, said, there = (np.bincount(own[:, 1], drawn[own[:, 0]], len(ids)) for own in found)
        if name == "macro_f1":
            present = said + there > 0
            return float(np.mean(2 * right[present] / (said + there)[present])) if present.any() else 0.0
        if name == "mcc":
            size = there.sum()
            spread = (size**2 - said @ said) * (size**2 - there @ there)
            return float((right.sum() * size - said @ there) / np.sqrt(spread)) if spread else 0.0
        totals = label_metrics.f_scores(right.sum(), said.sum(), there.sum())
        return float(totals.get(name, totals["f1"]))

    return score


def of_labels(labels: Labels, name: str) -> tuple[str, Scores]:
    """The score of that name, or the problem's usual one if the predictions do not give it."""
    usual = {
        "single": ("accuracy", "macro_f1", "mcc"),
        "multi": ("micro_f1", "macro_f1", "accuracy"),
        "tags": ("f1", "precision", "recall", "accuracy", "macro_f1"),
        "regression": ("pearson", "spearman", "mse"),
    }[labels.problem]
    name = name if name in usual else usual[0]
    if labels.problem == "regression":
        sides = np.array([[float(side[0]) for side in pair] for pair in labels.pairs])
        return name, lambda drawn: label_metrics.agreement(*np.repeat(sides, drawn, 0).T)[name]
    if labels.problem == "multi" and name == "accuracy":
        return name, _mean([set(predicted) == set(actual) for predicted, actual in labels.pairs])

    def items(own: list[str]) -> set[tuple]:
        by_word = labels.problem == "tags" and name in ("accuracy", "macro_f1")
        return {(tag, at) for at, tag in enumerate(own)} if by_word else set(labels.items(own))

    return name, _by_class([(items(predicted), items(actual)) for predicted, actual in labels.pairs], name)


class Difference(NamedTuple):
    mean: float
    low: float
    high: float


def paired_bootstrap(first: Scores, second: Scores, size: int) -> Difference:
    """`second` less `first`, with the middle 95% of that over resampled examples."""
    rng, each_once = np.random.default_rng(0), np.ones(size, int)
    draws = (np.bincount(rng.integers(size, size=size), minlength=size) for _ in range(_RESAMPLES))
    differences = [second(drawn) - first(drawn) for drawn in draws]
    return Difference(second(each_once) - first(each_once), *np.percentile(differences, [2.5, 97.5]).tolist())
