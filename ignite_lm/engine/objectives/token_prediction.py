"""Token prediction: causal, masked, or by a decoder from an encoder."""

import functools
from collections.abc import Callable
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from ignite_lm import console
from ignite_lm.data.batches import IGNORE, Batch, collate, lengths, to_device, widened
from ignite_lm.engine.objectives import distillation, packing
from ignite_lm.engine.objectives.base import Objective, StepSettings
from ignite_lm.engine.objectives.output_layer import Features, OutputLayer
from ignite_lm.engine.objectives.sampled_softmax import Candidates
from ignite_lm.engine.objectives.shapes import Shapes
from ignite_lm.models.patches import probe, varlen
from ignite_lm.models.patches.attention import known_padding, mask_of_no_padding


def scored_positions(labels: Tensor) -> Batch:
    flat = labels.flatten()
    positions = (flat != IGNORE).nonzero()[:, 0]
    return {"positions": positions, "targets": flat[positions]}


def padded_rows(batch: Batch, shapes: Shapes | None) -> Batch:
    """One example a row, with the mask only where the model will need one."""
    rounds = shapes is not None and not shapes.uniform
    inputs = widened(batch, shapes.padded_width if shapes and rounds else int)
    inputs.pop("decoder_attention_mask", None)  # there, no token sees the padding after it
    # With rounded shapes always, since a batch without a mask would need graphs of its own.
    if not (rounds or lengths(batch).min() < batch["input_ids"].shape[1]):
        del inputs["attention_mask"]
    return inputs


class TokenPrediction(Objective):
    terms = {"nll": (1.0, "tokens")}
    training_only = ("kl",)
    prepares_ahead = True

    def __init__(
        self, model: Any, lm_type: str, ragged_up_to: int | None = None, balancing: bool = True
    ) -> None:
        """`ragged_up_to` says that examples vary in length, up to that, and so are worth packing."""
        super().__init__(model)
        self.lm_type, self.output_layer = lm_type, OutputLayer(model)
        self.judges_by = lm_type
        self.layout, self.attends_by_boundaries = "padded", False
        self._shapes: Shapes | None = None
        self._token_multiple = 1
        self.teacher: TokenPrediction | None = None
        self.candidates: Candidates | None = None
        config = model.config.get_text_config()
        routes = getattr(config, "output_router_logits", False)
        if routes and balancing and lm_type == "causal":
            self.terms = self.terms | {"aux_loss": (getattr(config, "router_aux_loss_coef", 1.0), "examples")}
        elif balancing and (routes or getattr(config, "add_router_probs", False)):
            console.notice("This model's loss for balancing its experts is not part of the training loss.")
        self._probe_texts = probe.texts(model, ragged_up_to or 0)
        # A balancing loss needs to know the padding.
        if ragged_up_to and "aux_loss" not in self.terms and packing.may_pack(model, ragged_up_to):
            self.layout = next((name for name in ("packed", "rows") if self._isolates(name)), "padded")

    def learn_from(self, teacher: Self, weight: float, temperature: float, vocabulary: int) -> None:
        self.teacher, self._temperature, self._vocabulary = self.hold_frozen(teacher), temperature, vocabulary
        self.terms = self.terms | {"nll": (1 - weight, "tokens"), "kl": (weight, "tokens")}
        if teacher.layout != self.layout:  # the two see the same rows
            self.layout = teacher.layout = "padded"

    def configure_step(self, settings: StepSettings) -> None:
        self._shapes, self._token_multiple = settings.shapes, settings.token_multiple
        self.output_layer.configure_step(settings)
        if self.layout == "packed" and self.lm_type == "causal" and settings.shapes:
            is_exact = functools.partial(self._isolates, "boundaries")
            self.attends_by_boundaries = varlen.suits(is_exact, settings.device, settings.dtype)
        if self.teacher:
            self.teacher.configure_step(settings)
            self.attends_by_boundaries &= self.teacher.attends_by_boundaries

    def count(self, batch: Batch) -> dict[str, int]:
        return {"tokens": int((batch["labels"].numpy() != IGNORE).sum())}

    def inputs_of_update(
        self, batch: Batch, gather: Callable[[Any], list[Any]], rng: np.random.Generator
    ) -> Batch:
        if not self.candidates:
            return {}
        labels = batch["labels"].numpy()
        each = gather(np.unique(labels[labels != IGNORE]).tolist())
        return self.candidates.draw(np.concatenate(each).astype(np.int64), rng)

    def prepare(self, batch: Batch) -> Batch:
        shapes, examples = self._shapes, len(batch["input_ids"])
        if self.layout == "packed":
            inputs = packing.pack_tightly(batch, shapes, self._token_multiple)
            inputs |= (
                {"boundaries": packing.boundaries(inputs["segments"])} if self.attends_by_boundaries else {}
            )
        elif self.layout == "rows":
            rows = [[row] for row in range(examples)]
            inputs = packing.pack(batch, rows, shapes.padded_width if shapes else int)
        else:
            inputs = padded_rows(batch, shapes)
            # No token sees the padding after it, but a balancing loss would count it.
            if self.lm_type == "causal" and "aux_loss" not in self.terms:
                inputs.pop("attention_mask", None)
        return inputs | scored_positions(inputs.pop("labels"))

    def features(self, inputs: Batch) -> Features:
        if "segments" in inputs:
            arguments = packing.model_inputs(self.model, inputs)
        else:
            arguments = {
                k: inputs[k] for k in ("input_ids", "attention_mask", "decoder_input_ids") if k in inputs
            }
            if self.lm_type == "causal" and "attention_mask" not in inputs:
                arguments["attention_mask"] = mask_of_no_padding(self.model, inputs["input_ids"])
        arguments |= {} if self.lm_type == "masked" else {"use_cache": False}
        with known_padding("attention_mask" in inputs):
            return self.output_layer.features(arguments, inputs["positions"])

    def forward(self, inputs: Batch) -> dict[str, Tensor]:
        targets, guessing = inputs["targets"], self.lm_type == "masked" and not self.training
        guesses = torch.empty_like(targets)

        def guess(rows: slice, probs: Tensor) -> None:
            guesses[rows] = probs.argmax(-1)

        features = self.features(inputs)
        output = {"hidden": features.hidden, "targets": targets}
        if self.teacher and self.training:
            with torch.no_grad():
                theirs = self.teacher.output_layer.logits(
                    self.teacher.features(self._for(self.teacher, inputs))
                )
            output["nll"], output["kl"] = distillation.chunked_losses(
                self.output_layer.logits(features), theirs, targets, self._vocabulary, self._temperature
            )
        elif "candidates" in inputs:
            output["nll"] = self.output_layer.sampled_nll(features, targets, inputs)
        else:
            output["nll"] = self.output_layer.nll(features, targets, guess if guessing else None)
        if "aux_loss" in self.terms:  # a mean over the micro-batch, so it counts once for each example
            assert features.aux_loss is not None
            output["aux_loss"] = features.aux_loss * len(inputs["input_ids"])
        return output | ({"correct": (guesses == targets).sum()} if guessing else {})

    def _for(self, teacher: "TokenPrediction", inputs: Batch) -> Batch:
        """A decoder starts from a token of its own, which is padding or an end and so no other input."""
        if (ids := inputs.get("decoder_input_ids")) is None:
            return inputs
        ours, theirs = (each.model.generation_config.decoder_start_token_id for each in (self, teacher))
        return inputs | {"decoder_input_ids": ids.masked_fill(ids == ours, theirs)}

    def _isolates(self, layout: str) -> bool:
        """Whether examples give in `layout` what they give alone. `boundaries` is packed, with no masks."""
        sides = ["input_ids", "labels"] + ["decoder_input_ids"] * (self.lm_type == "seq2seq")
        examples = [dict.fromkeys(sides, ids) for ids in self._probe_texts]
        packed = packing.pack(collate(examples, 0), [[0], [1]] if layout == "rows" else [[0, 1]])
        if layout == "boundaries":
            packed["boundaries"] = packing.boundaries(packed["segments"])

        def run(inputs: Batch) -> Tensor:
            features = self.features(
                to_device(inputs | scored_positions(inputs["labels"]), self.model.device)
            )
            return features.hidden if features.logits is None else features.logits

        def alone() -> Tensor:
            return torch.cat([run({name: torch.tensor([ids]) for name, ids in e.items()}) for e in examples])

        # In rows of their own no examples can mix, and boundaries go round the masks.
        broken = (lambda: run(packing.mixed(packed))) if layout == "packed" else None
        return probe.agrees(self, alone, lambda: run(packed), broken)
