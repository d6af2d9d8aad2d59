"""A softmax over a sample of the vocabulary, for training a model whose output layer is most of its cost.

An update scores every token that is a target somewhere in its global batch, and a sample of the others,
each weighted by one over its chance. The softmax's denominator is then right on average (Jean and others,
2015). The sample is a priority sample (Duffield and others, 2007), which has a fixed size.
"""

import numpy as np
import torch

from ignite_lm.data.batches import Batch

_FLATTENING = 0.75  # the power of a token's frequency that its chance follows
_STEP = 256  # a sample that has to grow takes one of few sizes


class Candidates:
    def __init__(self, size: int, frequencies: np.ndarray) -> None:
        self._size, self._weights = size, frequencies**_FLATTENING

    def draw(self, targets: np.ndarray, rng: np.random.Generator) -> Batch:
        """The `candidates`, the `offsets` to add to their logits, and each token's place among them."""
        vocabulary, targets = len(self._weights), np.unique(targets)
        # With fewer others than targets, the estimate is too noisy to learn from.
        size = self._size + max(0, -(-(2 * len(targets) - self._size) // _STEP)) * _STEP
        if size >= vocabulary:
            return {}
        keys = rng.random(vocabulary) / self._weights
        keys[targets] = -1
        order = np.argpartition(keys, size)
        chosen, threshold = np.sort(order[:size]), keys[order[size]]
        chances = np.where(keys[chosen] < 0, 1, np.minimum(1, threshold * self._weights[chosen]))
        places = np.zeros(vocabulary, np.int64)
        places[chosen] = np.arange(size)
        drawn = {
            "candidates": chosen,
            "offsets": -np.log(chances, dtype=np.float32),
            "candidate_places": places,
        }
        return {name: torch.from_numpy(array) for name, array in drawn.items()}
