"""Whether a model's probabilities can be trusted, and what a threshold on them gains and loses."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ignite_lm.engine.metrics.labels import f_scores

_BINS = 15
_FOR_ONE = (0.0, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99)
_FOR_SEVERAL = tuple(step / 20 for step in range(1, 20))
LOWEST = _FOR_SEVERAL[0]
Candidates = Sequence[tuple[float, bool]]  # each has its probability, and whether it is right


def _arrays(candidates: Candidates) -> tuple[np.ndarray, np.ndarray]:
    return np.array([score for score, _ in candidates], float), np.array(
        [is_right for _, is_right in candidates], bool
    )


def calibration_error(candidates: Candidates) -> float:
    """The expected calibration error, over bins of equal width."""
    if not candidates:
        return math.nan
    scores, right = _arrays(candidates)
    bins = np.searchsorted(np.linspace(0, 1, _BINS + 1)[1:-1], scores)
    return float(np.abs(np.bincount(bins, scores - right)).sum() / len(scores))


def of_one(candidates: Candidates) -> dict[str, Any]:
    """Where each row has one: the share of rows that reach a threshold, and the accuracy on those."""
    scores, right = _arrays(candidates)
    table = [
        {"threshold": threshold, "coverage": float(kept.mean()), "accuracy": float(right[kept].mean())}
        for threshold in _FOR_ONE
        if (kept := scores >= threshold).any()
    ]
    return {"calibration_error": calibration_error(candidates), "thresholds": table}


def of_several(candidates: Candidates, wanted: int) -> dict[str, Any]:
    """Where `wanted` labels or entities are there to be found."""
    scores, right = _arrays(candidates)
    table = []
    for threshold in _FOR_SEVERAL:
        kept, found = int((scores >= threshold).sum()), int(right[scores >= threshold].sum())
        table.append({"threshold": threshold} | f_scores(found, kept, wanted))
    return {"calibration_error": calibration_error(candidates), "thresholds": table}


def threshold_record(table: Sequence[dict[str, float]]) -> dict[str, Any]:
    """For metrics.json, with the best by F1 where there is one. Of equals, the nearest to one half."""
    ranked = [(row["f1"], -abs(row["threshold"] - 0.5), row["threshold"]) for row in table if "f1" in row]
    return ({"thresholds": list(table)} if table else {}) | (
        {"best_threshold": max(ranked)[2]} if ranked else {}
    )
