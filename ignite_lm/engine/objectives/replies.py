"""The log-probability of each reply of an example, with one pass over their prompt where the model allows."""

import itertools
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ignite_lm.data.batches import IGNORE, Batch, collate, lengths, sides
from ignite_lm.data.paired.compared import joined
from ignite_lm.engine.objectives import packing
from ignite_lm.engine.objectives.base import StepSettings
from ignite_lm.engine.objectives.token_prediction import TokenPrediction
from ignite_lm.models.patches import probe

_SHIFT = 32  # bits; a label carries the number of its part through packing


def _table(rows: list[list[int]]) -> np.ndarray:
    return np.array(list(itertools.zip_longest(*rows, fillvalue=0))).T.copy()


def _one_row_each(batch: Batch, parts: np.ndarray) -> Batch:
    ids, sizes, rows = f"{sides(batch)[-1]}input_ids", lengths(batch), []
    for at, own in enumerate(parts):
        source = {"input_ids": batch["input_ids"][at, : sizes[at]].numpy()}
        for part in np.unique(own[own > 0]):
            kept = (own == 0) | (own == part)
            # The shared tokens are scored in the first row alone.
            labels = np.where((own == 0) & (part > 1), IGNORE, batch["labels"][at].numpy())
            rows.append(source | {ids: batch[ids][at].numpy()[kept], "labels": labels[kept]})
    return collate(rows, 0)


class Replies(TokenPrediction):
    """For the examples of data/paired/compared.py."""

    def __init__(self, model: Any, lm_type: str, max_length: int) -> None:
        super().__init__(model, lm_type, max_length, balancing=False)
        self.shares_prompt = self.layout == "packed" and (lm_type == "seq2seq" or self._takes_positions())

    def configure_step(self, settings: StepSettings) -> None:
        super().configure_step(settings)
        self.attends_by_boundaries &= not self.shares_prompt

    def rows(self, batch: Batch) -> Batch:
        """The inputs of `log_probs`."""
        # An example's parts are what its replies share, and then the rest of each.
        sizes, labels = _table(batch["sizes"]), batch["labels"].numpy()
        parts = (np.arange(labels.shape[1])[:, None] >= sizes.cumsum(1)[:, None]).sum(2)
        numbered = labels + (sizes.shape[1] * np.arange(len(sizes))[:, None] + parts << _SHIFT)
        batch = batch | {"labels": torch.from_numpy(np.where(labels == IGNORE, IGNORE, numbered))}
        if self.shares_prompt:
            inputs = super().prepare(batch)
            examples, places = inputs[f"{sides(batch)[-1]}segments"].numpy(), inputs["position_ids"].numpy()
            branches = np.where(examples >= 0, parts[examples, places], 0)
            places = places - (sizes.cumsum(1) - sizes - sizes[:, :1])[examples, branches] * (branches > 0)
            inputs |= {"branches": torch.from_numpy(branches), "position_ids": torch.from_numpy(places)}
        else:
            inputs = super().prepare(_one_row_each(batch, np.where(parts < sizes.shape[1], parts, -1)))
        targets, tokens = inputs["targets"], torch.from_numpy(_table(batch["tokens"])).float()
        owners = targets.numpy() >> _SHIFT
        by_part = {
            "owners": owners,
            "order": owners.argsort(kind="stable"),
            "sizes": np.bincount(owners, minlength=sizes.size),
        }
        inputs |= {name: torch.from_numpy(array) for name, array in by_part.items()}
        return inputs | {"targets": targets % (1 << _SHIFT), "tokens": tokens}

    def log_probs(self, inputs: Batch) -> tuple[Tensor, Tensor]:
        """[examples, replies], with 0 for a reply that is not there, and the output layer's input."""
        features = self.features(inputs)
        each = self.output_layer.log_probs(features, inputs["targets"])
        sums = packing.sums(each.index_select(0, inputs["order"]), inputs["sizes"])
        shared, own = sums.view(len(inputs["tokens"]), -1).tensor_split([1], 1)
        return (shared + own) * (inputs["tokens"] > 0), features.hidden

    def _takes_positions(self) -> bool:
        """Whether a second reply can be told that it follows the prompt, and not the first reply."""
        batch = collate([joined(self._probe_texts[1][:-4] or [5], [[8, 4, 9, 5, 6], [9, 7, 4]])], 0)
        inputs = {}
        for self.shares_prompt in (False, True):
            inputs[self.shares_prompt] = self.rows(batch)
        in_a_row = inputs[True] | {"position_ids": torch.arange(inputs[True]["input_ids"].shape[1])[None]}
        return probe.agrees(
            self,
            lambda: self.log_probs(inputs[False])[1],
            lambda: self.log_probs(inputs[True])[1],
            lambda: self.log_probs(in_a_row)[1],
        )
