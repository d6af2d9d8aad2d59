"""Predictions one by one: the best and the worst, and whether two runs really differ."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

Row = dict[str, Any]
_RESAMPLES = 2000


def example_scores(rows: Sequence[Row], labels: bool) -> list[float]:
    """From 0 to 100: ROUGE-1 for generated text, and for `labels` whether all of them are right."""
    if labels:
        return [100.0 * (row["prediction"] in row["references"]) for row in rows]
    from ignite_lm.metrics import overlap  # slow to import, and a pretraining run has no use for it

    scores = overlap.rouge_by_example(
        [r["prediction"] for r in rows], [r["references"] for r in rows], ["rouge1"]
    )
    return [100 * score["rouge1"].fmeasure for score in scores[0]]


class Difference(NamedTuple):
    mean: float
    low: float
    high: float


def paired_bootstrap(first: Sequence[float], second: Sequence[float]) -> Difference:
    """`second` less `first`, with the middle 95% of that mean over resampled examples."""
    differences, rng = np.subtract(second, first), np.random.default_rng(0)
    means = [rng.choice(differences, len(differences)).mean() for _ in range(_RESAMPLES)]
    return Difference(float(differences.mean()), *np.percentile(means, [2.5, 97.5]).tolist())
