"""One scoring of every side's answers, which uses nothing of ignite_lm."""

from typing import Any

import numpy as np

_RESAMPLES = 500


def _counts(workload: str, answers: list[Any], rows: list[dict[str, Any]]) -> np.ndarray:
    """[rows, 2]. The score is the ratio of the columns' sums: accuracy, mean chrF or entities' F1."""
    pairs = list(zip(answers, rows, strict=True))
    if workload == "classify":
        return np.array([(answer == row["label"], 1) for answer, row in pairs])
    if workload == "prefer":
        return np.array([(answer, 1) for answer in answers])
    if workload == "embed":  # any passage of the query's class is right
        classes = {row["positive"]: row["class"] for row in rows}
        return np.array([(classes[answer] == row["class"], 1) for answer, row in pairs])
    if workload != "tag":
        from sacrebleu import sentence_chrf

        return np.array([(sentence_chrf(answer, [row["response"]]).score, 100) for answer, row in pairs])
    if not any(tag.startswith("B-") for row in rows for tag in row["tags"]):
        return np.array([(np.equal(answer, row["tags"]).sum(), len(answer)) for answer, row in pairs])
    from seqeval.metrics.sequence_labeling import get_entities

    spans = [({*get_entities(answer)}, {*get_entities(row["tags"])}) for answer, row in pairs]
    return np.array([(2 * len(found & wanted), len(found) + len(wanted)) for found, wanted in spans])


def score(workload: str, answers: list[Any], rows: list[dict[str, Any]]) -> float:
    right, total = _counts(workload, answers, rows).sum(0)
    return float(right / total)


def standard_error(workload: str, answers: list[Any], rows: list[dict[str, Any]]) -> float:
    """By resampling the rows."""
    counts = _counts(workload, answers, rows)
    right, total = counts[np.random.default_rng(0).integers(len(rows), size=(_RESAMPLES, len(rows)))].sum(1).T
    return float((right / total).std())
