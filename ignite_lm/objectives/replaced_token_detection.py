"""Replaced-token detection: a generator fills in masks, and a discriminator finds what it changed."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ignite_lm.data.batches import IGNORE, Batch
from ignite_lm.objectives.base import Objective, StepSettings
from ignite_lm.objectives.output_layer import OutputLayer
from ignite_lm.objectives.token_prediction import padded_rows, scored_positions
from ignite_lm.patches.attention import known_padding

_LEVELS = 3


def noise_shape(vocabulary: int) -> tuple[int, int]:
    return _LEVELS, math.ceil(vocabulary ** (1 / _LEVELS) + 1e-9)


def sample(probs: Tensor, noise: Tensor) -> Tensor:
    """One token for each row of [rows, vocabulary], from exponential `noise` of [rows, *noise_shape].

    It is the Gumbel-max trick down a three-level tree. A draw needs about a hundred random numbers, so
    they can come with the example, and unlike an inverted CDF it hardly ever flips with rounding.
    """
    rows, levels, fan = noise.shape
    vocabulary, span = probs.shape[1], fan ** (levels - 1)
    # The first level reads `probs` where they lie, and only the chosen branch is copied.
    whole = vocabulary // span
    sums = [
        probs[:, : whole * span].unflatten(1, (whole, span)).sum(-1),
        probs[:, whole * span :].sum(-1, True),
    ]
    tokens = (torch.cat(sums, 1) / noise[:, 0, : whole + 1]).argmax(-1)
    leaves = tokens[:, None] * span + torch.arange(span, device=probs.device)
    probs = probs.gather(1, leaves.clamp(max=vocabulary - 1)) * (leaves < vocabulary)
    every_row = torch.arange(rows, device=probs.device)
    for level in range(1, levels):
        probs = probs.view(rows, fan, fan ** (levels - level - 1))
        branch = (probs.sum(-1) / noise[:, level]).argmax(-1)
        probs, tokens = probs[every_row, branch], tokens * fan + branch
    return tokens.clamp_(max=vocabulary - 1)  # NaN logits could point past the end


class ReplacedTokenDetection(Objective):
    prepares_ahead = True

    def __init__(self, discriminator: Any, generator: Any, weight: float) -> None:
        super().__init__(discriminator)
        self.generator = generator
        self.terms = {"generator_nll": (1.0, "picked"), "discriminator_loss": (weight, "tokens")}
        generator.base_model.embeddings = discriminator.base_model.embeddings
        generator.tie_weights()
        self.output_layer = OutputLayer(generator)

    def parts(self) -> dict[str, Any]:
        return {".": self.model, "generator": self.generator}

    def configure_step(self, settings: StepSettings) -> None:
        self.output_layer.configure_step(settings)

    def count(self, batch: Batch) -> dict[str, int]:
        masked, real = batch["labels"].numpy() != IGNORE, batch["attention_mask"].numpy()
        return {"picked": int(masked.sum()), "tokens": int(real.sum())}

    def prepare(self, batch: Batch) -> Batch:
        shape = noise_shape(self.generator.config.vocab_size)
        counts = (batch["labels"].numpy() != IGNORE).sum(1)
        noise = [
            np.random.default_rng(seed).standard_exponential((count, *shape), dtype=np.float32)
            for seed, count in zip(batch["noise_seed"].numpy(), counts, strict=True)
        ]
        inputs = padded_rows(batch, None)  # blocks are of one length already
        return inputs | {
            "real": batch["attention_mask"].flatten().nonzero()[:, 0],
            "noise": torch.from_numpy(np.concatenate(noise)).clamp_(min=1e-20),
            **scored_positions(inputs.pop("labels")),
        }

    def detect(self, input_ids: Tensor, **mask: Tensor) -> Tensor:
        """[rows, length]: the log-odds that each token was replaced."""
        logits = self.model(input_ids=input_ids, **mask).logits.float()
        return logits if logits.ndim == 2 else logits[..., 1] - logits[..., 0]

    def forward(self, inputs: Batch) -> dict[str, Tensor]:
        ids, masked, targets = inputs["input_ids"], inputs["positions"], inputs["targets"]
        mask = {key: inputs[key] for key in ("attention_mask",) if key in inputs}
        samples, guesses = torch.empty_like(targets), torch.empty_like(targets)

        def draw(rows: slice, probs: Tensor) -> None:
            samples[rows] = sample(probs, inputs["noise"][rows])
            if not self.training:
                guesses[rows] = probs.argmax(-1)

        with self.output_layer.one_gradient(), known_padding(bool(mask)):
            features = self.output_layer.features({"input_ids": ids, **mask}, masked)
            generator_nll = self.output_layer.nll(features, targets, draw)

        corrupted = ids.flatten().scatter(0, masked, samples)
        replaced = torch.zeros_like(corrupted, dtype=torch.bool).scatter(0, masked, samples != targets)
        with known_padding(bool(mask)):
            logits = self.detect(corrupted.view_as(ids), **mask).flatten()
        logits, replaced = logits.index_select(0, inputs["real"]), replaced.index_select(0, inputs["real"])
        loss = functional.binary_cross_entropy_with_logits(logits, replaced.float(), reduction="sum")
        output = {"generator_nll": generator_nll, "discriminator_loss": loss, "logits": logits}
        return (
            output
            | {"replaced": replaced}
            | ({} if self.training else {"correct": (guesses == targets).sum()})
        )
