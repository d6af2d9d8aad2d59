"""Token prediction: causal, masked, or by a decoder from an encoder."""

from typing import Any

import torch
from torch import Tensor

from ignite_lm.data.batches import IGNORE, Batch, collate, lengths
from ignite_lm.objectives import packing
from ignite_lm.objectives.base import Objective
from ignite_lm.objectives.output_layer import OutputLayer, probing


def scored_positions(labels: Tensor) -> Batch:
    flat = labels.flatten()
    positions = (flat != IGNORE).nonzero()[:, 0]
    return {"positions": positions, "targets": flat[positions]}


def padding_mask(batch: Batch) -> Batch:
    """The mask only if there is padding: transformers would read it back from the device to find out."""
    padded = lengths(batch).min() < batch["input_ids"].shape[1]
    return {"attention_mask": batch["attention_mask"]} if padded else {}


class TokenPrediction(Objective):
    terms = {"nll": (1.0, "tokens")}

    def __init__(self, model: Any, lm_type: str, ragged_up_to: int | None = None) -> None:
        """`ragged_up_to` says that examples vary in length, up to that, and so are worth packing."""
        super().__init__(model)
        self.lm_type, self.output_layer = lm_type, OutputLayer(model)
        self.layout = "padded"
        # Our masks would override a model's sliding window.
        if ragged_up_to and (getattr(model.config, "sliding_window", None) or ragged_up_to) >= ragged_up_to:
            self.layout = next((layout for layout in ("packed", "rows") if self._isolates(layout)), "padded")

    def count(self, batch: Batch) -> dict[str, int]:
        return {"tokens": int((batch["labels"].numpy() != IGNORE).sum())}

    def prepare(self, batch: Batch) -> Batch:
        if self.layout == "packed":
            inputs = packing.pack(batch, packing.choose_rows(batch))
        elif self.layout == "rows":
            inputs = packing.pack(batch, [[row] for row in range(len(batch["input_ids"]))])
        else:
            inputs = {key: batch[key] for key in ("input_ids", "decoder_input_ids", "labels") if key in batch}
            if self.lm_type != "causal":  # there, no token sees the padding after it
                inputs |= padding_mask(batch)
        return inputs | scored_positions(inputs.pop("labels"))

    def features(self, inputs: Batch) -> Tensor:
        if "segments" in inputs:
            arguments = packing.model_inputs(self.model, inputs) | {"use_cache": False}
        else:
            arguments = {
                k: inputs[k] for k in ("input_ids", "attention_mask", "decoder_input_ids") if k in inputs
            }
            if self.lm_type != "masked":
                # Without a cache, causal models read their positions back to look for packed rows.
                arguments["use_cache"] = self.lm_type == "causal" and self.training and not self.avoids_cache
        return self.output_layer.features(arguments, inputs["positions"])

    def forward(self, inputs: Batch) -> dict[str, Tensor]:
        targets, guessing = inputs["targets"], self.lm_type == "masked" and not self.training
        guesses = torch.empty_like(targets)

        def guess(rows: slice, probs: Tensor) -> None:
            guesses[rows] = probs.argmax(-1)

        with self.output_layer.one_gradient():
            hidden = self.features(inputs)  # [scored, width]
            nll = self.output_layer.nll(hidden, targets, guess if guessing else None)
        output = {"nll": nll, "hidden": hidden, "targets": targets}
        return output | ({"correct": (guesses == targets).sum()} if guessing else {})

    def _isolates(self, layout: str) -> bool:
        """Whether examples give in `layout` what they give alone, and would not if the masks let them mix."""
        sides = ["input_ids", "labels"] + ["decoder_input_ids"] * (self.lm_type == "seq2seq")
        examples = [dict.fromkeys(sides, ids) for ids in ([5, 6, 7], [8, 4, 9, 5, 6])]

        def run(inputs: Batch) -> Tensor:
            return self.features(inputs | scored_positions(inputs["labels"]))

        with probing(self):
            alone = torch.cat([run({k: torch.tensor([v]) for k, v in e.items()}) for e in examples])
            try:
                packed = packing.pack(collate(examples, 0), [[0, 1]] if layout == "packed" else [[0], [1]])
                mixed = {k: torch.zeros_like(v) if k.endswith("segments") else v for k, v in packed.items()}
                error, leak = ((run(inputs) - alone).abs().max() for inputs in (packed, mixed))
            except (RuntimeError, ValueError, TypeError, IndexError):  # it takes no such masks
                return False
        return bool(error <= 1e-4 * alone.abs().max() and leak > 10 * error)
