"""Sums over an evaluation, and the likelihood scores made from them.

ignite's Loss is not used: it weights each batch by its rows and not its tokens, and sums in float32.
"""

import math
from collections.abc import Mapping
from typing import Any

import torch
from ignite.metrics import Metric, MetricsLambda
from ignite.metrics.metric import reinit__is_reduced, sync_all_reduce

from ignite_lm.errors import InputError


def missing_key(key: Any, output: Mapping[str, Any]) -> InputError:
    return InputError(
        f"A metric reads {key!r}, which the evaluator's output lacks. Its keys are {', '.join(output)}. "
        "They come from the objective's forward() and count(), and from the workload's infer()."
    )


def _value(output: Mapping[str, Any], key: str) -> Any:
    if key not in output:
        raise missing_key(key, output)
    return output[key]


class Sum(Metric):
    """The total of a value in the evaluator's output. `Sum("correct") / Sum("examples")` is a metric too."""

    def __init__(self, key: str) -> None:
        super().__init__(output_transform=lambda output: _value(output, key), skip_unrolling=True)

    @reinit__is_reduced
    def reset(self) -> None:
        # A tensor of fixed type: gloo adds an int on one rank to a float on another into garbage.
        self._total = torch.zeros((), dtype=torch.float64)

    @reinit__is_reduced
    def update(self, output: Any) -> None:
        self._total += output.detach().cpu().double().sum() if isinstance(output, torch.Tensor) else output

    @sync_all_reduce("_total")
    def compute(self) -> float:
        return float(self._total)


def _ratio(total: float, count: float) -> float:
    return total / count if count else math.nan


def _exp(value: float) -> float:
    return math.inf if value > 700 else math.exp(value)


def mean(key: str, per: str) -> Metric:
    return MetricsLambda(_ratio, Sum(key), Sum(per))


def count(key: str) -> Metric:
    return MetricsLambda(round, Sum(key))


def token_scores() -> dict[str, Metric]:
    total, tokens = Sum("nll"), Sum("tokens")
    nll = MetricsLambda(_ratio, total, tokens)
    return {
        "nll": nll,
        "ppl": MetricsLambda(_exp, nll),
        "nll_sum": total,
        "tokens": MetricsLambda(round, tokens),
    }


def text_scores(masked: bool) -> Mapping[str, Metric]:
    """Scores that compare across tokenizers."""
    scores, words, size = token_scores(), count("words"), count("bytes")
    if masked:
        # Each masked position sees the text on both sides, so this does not compare with a causal figure.
        pseudo = MetricsLambda(
            lambda nll, n, w: _exp(_ratio(nll * n, w)), scores["nll"], Sum("text_tokens"), words
        )
        scores |= {"accuracy": mean("correct", "tokens"), "pseudo_word_ppl": pseudo}
    else:
        total = scores["nll_sum"]
        scores["word_ppl"] = MetricsLambda(lambda nll, w: _exp(_ratio(nll, w)), total, words)
        scores["bits_per_byte"] = MetricsLambda(lambda nll, b: _ratio(nll / math.log(2), b), total, size)
    return scores | {"words": words, "bytes": size}
