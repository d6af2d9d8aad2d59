"""How well replaced tokens are found, in bounded memory.

ignite's ROC_AUC keeps every prediction. Here a histogram of the logits stands for them.
"""

import operator
from typing import Any

import torch
from ignite.metrics import Metric, MetricsLambda
from ignite.metrics.metric import reinit__is_reduced, sync_all_reduce

_BINS, _RANGE = 1 << 16, 16.0  # logits closer than 0.0005 count as a tie
_SCORES = ("auc", "accuracy", "majority_accuracy", "precision", "recall", "replaced_share")


class Detection(Metric):
    required_output_keys = ("logits", "replaced")

    def __init__(self) -> None:
        super().__init__(skip_unrolling=True)

    @reinit__is_reduced
    def reset(self) -> None:
        self._counts = torch.zeros(2, _BINS, dtype=torch.int64)  # original, replaced

    @reinit__is_reduced
    def update(self, output: Any) -> None:
        logits, replaced = (tensor.detach().cpu().flatten() for tensor in output)
        # Rounded up, so that the upper half of the bins is exactly "above zero".
        bins = (logits.double().nan_to_num() * (_BINS / 2 / _RANGE)).ceil().add(_BINS // 2 - 1)
        cells = bins.clamp(0, _BINS - 1).long() + _BINS * replaced.long()
        self._counts += torch.bincount(cells, minlength=2 * _BINS).view(2, _BINS)

    @sync_all_reduce("_counts")
    def compute(self) -> dict[str, float]:
        original, replaced = self._counts.double()
        negatives, positives = float(original.sum()), float(replaced.sum())
        false_alarms, hits = float(original[_BINS // 2 :].sum()), float(replaced[_BINS // 2 :].sum())
        ordered_pairs = float((replaced * (original.cumsum(0) - original / 2)).sum())
        total = max(1.0, negatives + positives)
        return {
            "auc": ordered_pairs / (negatives * positives) if negatives and positives else 0.5,
            "accuracy": (hits + negatives - false_alarms) / total,
            "majority_accuracy": max(negatives, positives) / total,
            "precision": hits / max(1.0, hits + false_alarms),
            "recall": hits / max(1.0, positives),
            "replaced_share": positives / total,
        }


def detection_scores() -> dict[str, Metric]:
    detection = Detection()
    return {name: MetricsLambda(operator.itemgetter(name), detection) for name in _SCORES}
