"""Scores of multiple choice, from each choice's log-likelihood."""

import math
import statistics
from collections.abc import Sequence
from typing import Any

from ignite_lm.data.choices import Question
from ignite_lm.data.files.writing import beside


def _credit(values: Sequence[float], answer: int) -> float:
    """Choices that tie share it, or the first would always win."""
    return (
        math.nan
        if any(map(math.isnan, values))
        else (values[answer] == max(values)) / values.count(max(values))
    )


def choice_scores(questions: Sequence[Question], likelihoods: Sequence[list[float]]) -> dict[str, Any]:
    each = list(zip(questions, likelihoods, strict=True))
    right = [_credit(values, question.answer) for question, values in each]
    per_character = (
        _credit(
            [value / len(text) for value, text in zip(values, question.choices, strict=True)], question.answer
        )
        for question, values in each
    )
    accuracy = statistics.fmean(right)
    variance = sum((own - accuracy) ** 2 for own in right) / max(1, len(right) - 1)
    return {
        "accuracy": accuracy,
        "accuracy_norm": statistics.fmean(per_character),
        "standard_error": math.sqrt(variance / len(right)),
        "chance": statistics.fmean(1 / len(question.choices) for question in questions),
        "examples": len(right),
    }


def by_group(questions: Sequence[Question], likelihoods: Sequence[list[float]]) -> dict[str, dict[str, Any]]:
    groups: dict[str, list[Any]] = {}
    for question, values in zip(questions, likelihoods, strict=True):
        groups.setdefault(question.group, []).append((question, values))
    scores = {name: choice_scores(*zip(*groups[name], strict=True)) for name in sorted(groups)}
    return scores if any(groups) else {}


def choice_predictions(
    questions: Sequence[Question], likelihoods: Sequence[list[float]]
) -> list[dict[str, Any]]:
    rows = []
    for (context, choices, answer, _, fields, _), values in zip(questions, likelihoods, strict=True):
        own = {
            "source": context,
            "prediction": choices[values.index(max(values))],
            "references": [choices[answer]],
        }
        rows.append(beside(fields, own | {"log_likelihoods": values}))
    return rows
