"""Replaced-token detection: a generator fills in masks, and a discriminator finds what it changed."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ignite_lm.data.batches import IGNORE, Batch
from ignite_lm.engine.objectives.base import Objective, StepSettings
from ignite_lm.engine.objectives.output_layer import Features, OutputLayer
from ignite_lm.engine.objectives.token_prediction import padded_rows, scored_positions
from ignite_lm.models.patches.attention import known_padding
from ignite_lm.models.scratch import head_norm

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
    """With a `correction` weight, the discriminator also names the original tokens at some positions.

    One bit a token is so little to predict that a small discriminator forgets all else about its input.
    """

    prepares_ahead = True
    judges_by = "detection"
    needs_extras = False

    def __init__(self, discriminator: Any, generator: Any, weight: float, correction: float = 0.0) -> None:
        super().__init__(discriminator)
        self.generator = generator
        self.terms = {"generator_nll": (1.0, "picked"), "discriminator_loss": (weight, "tokens")}
        self.terms |= {"correction_nll": (correction, "picked")} if correction else {}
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

    def _discriminate(self, input_ids: Tensor, **mask: Tensor) -> tuple[Tensor, Tensor]:
        """The log-odds of `detect`, and the last layer's output."""
        body, seen = self.model.base_model, []
        with body.register_forward_hook(lambda module, inputs, output: seen.append(output[0])):
            logits = self.model(input_ids=input_ids, **mask).logits.float()
        return logits if logits.ndim == 2 else logits[..., 1] - logits[..., 0], seen[0]

    def detect(self, input_ids: Tensor, **mask: Tensor) -> Tensor:
        """[rows, length]: the log-odds that each token was replaced."""
        return self._discriminate(input_ids, **mask)[0]

    def _correction(self, hidden: Tensor, original: Tensor, masked: Tensor) -> Tensor:
        """It has no parameters of its own, so the two exported models are all that there is to a run."""
        # Each masked position's left neighbour too, which mostly has its own token to name.
        positions = torch.cat([masked, masked - (masked % original.shape[1] > 0).long()])
        hidden, targets = hidden.index_select(0, positions), original.flatten().index_select(0, positions)
        if projection := getattr(self.model.base_model, "embeddings_project", None):
            hidden = hidden @ projection.weight
        hidden = hidden * head_norm(self.generator).weight.detach().mean()  # it suits the embeddings' size
        return self.output_layer.nll(Features(hidden, None, None), targets) / 2

    def forward(self, inputs: Batch) -> dict[str, Tensor]:
        ids, masked, targets = inputs["input_ids"], inputs["positions"], inputs["targets"]
        mask = {key: inputs[key] for key in ("attention_mask",) if key in inputs}
        samples, guesses = torch.empty_like(targets), torch.empty_like(targets)

        def draw(rows: slice, probs: Tensor) -> None:
            samples[rows] = sample(probs, inputs["noise"][rows])
            if not self.training:
                guesses[rows] = probs.argmax(-1)

        with known_padding(bool(mask)):
            features = self.output_layer.features({"input_ids": ids, **mask}, masked)
            output = {"generator_nll": self.output_layer.nll(features, targets, draw)}

        corrupted = ids.flatten().scatter(0, masked, samples)
        replaced = torch.zeros_like(corrupted, dtype=torch.bool).scatter(0, masked, samples != targets)
        with known_padding(bool(mask)):
            logits, hidden = self._discriminate(corrupted.view_as(ids), **mask)
            hidden = hidden.flatten(0, 1)
            if "correction_nll" in self.terms:
                original = ids.flatten().scatter(0, masked, targets).view_as(ids)
                output["correction_nll"] = self._correction(hidden, original, masked)
        logits, replaced = (each.flatten().index_select(0, inputs["real"]) for each in (logits, replaced))
        loss = functional.binary_cross_entropy_with_logits(logits, replaced.float(), reduction="sum")
        output |= {"discriminator_loss": loss, "logits": logits, "replaced": replaced}
        if not self.training:
            output |= {
                "correct": (guesses == targets).sum(),
                "hidden": hidden.index_select(0, inputs["real"]),
            }
        return output
