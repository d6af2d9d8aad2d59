"""Replaced-token detection: a generator fills in masks, and a discriminator finds what it changed."""

import copy
import math
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor
from torch.nn import functional

from ignite_lm.config.schema import ElectraConfig
from ignite_lm.data.batches import IGNORE, Batch
from ignite_lm.errors import InputError
from ignite_lm.models import loading, scratch
from ignite_lm.objectives.base import Objective
from ignite_lm.objectives.head import Head
from ignite_lm.objectives.token_prediction import padding_mask, scored_positions

_DISCRIMINATORS = {"electra": "AutoModelForPreTraining", "modernbert": "AutoModelForTokenClassification"}
_LEVELS = 3


def noise_shape(vocabulary: int) -> tuple[int, int]:
    return _LEVELS, math.ceil(vocabulary ** (1 / _LEVELS) + 1e-9)


def sample(probs: Tensor, noise: Tensor) -> Tensor:
    """One token for each row of [rows, vocabulary], from exponential `noise` of [rows, *noise_shape].

    It is the Gumbel-max trick down a three-level tree. A draw needs about a hundred random numbers, so
    they can come with the example, and unlike an inverted CDF it hardly ever flips with rounding.
    """
    rows, levels, fan = noise.shape
    vocabulary = probs.shape[1]
    probs = functional.pad(probs.float(), (0, fan**levels - vocabulary))
    every_row = torch.arange(rows, device=probs.device)
    tokens = torch.zeros_like(every_row)
    for level in range(levels):
        probs = probs.view(rows, fan, fan ** (levels - level - 1))
        branch = (probs.sum(-1) / noise[:, level]).argmax(-1)
        probs, tokens = probs[every_row, branch], tokens * fan + branch
    return tokens.clamp_(max=vocabulary - 1)  # NaN logits could point into the padding


class ReplacedTokenDetection(Objective):
    def __init__(self, discriminator: Any, generator: Any, weight: float) -> None:
        super().__init__(discriminator)
        self.generator = generator
        self.terms = {"generator_nll": (1.0, "picked"), "discriminator_loss": (weight, "tokens")}
        generator.base_model.embeddings = discriminator.base_model.embeddings
        generator.tie_weights()
        self.head = Head(generator)

    def parts(self) -> dict[str, Any]:
        return {".": self.model, "generator": self.generator}

    def count(self, batch: Batch) -> dict[str, int]:
        picked, real = batch["labels"].numpy() != IGNORE, batch["attention_mask"].numpy()
        return {"picked": int(picked.sum()), "tokens": int(real.sum())}

    def prepare(self, batch: Batch) -> Batch:
        shape = noise_shape(self.generator.config.vocab_size)
        picks = (batch["labels"].numpy() != IGNORE).sum(1)
        noise = [
            np.random.default_rng(seed).standard_exponential((count, *shape), dtype=np.float32)
            for seed, count in zip(batch["noise_seed"].numpy(), picks, strict=True)
        ]
        return {
            "input_ids": batch["input_ids"],
            "real": batch["attention_mask"].flatten().nonzero()[:, 0],
            "noise": torch.from_numpy(np.concatenate(noise)).clamp_(min=1e-20),
            **scored_positions(batch["labels"]),
            **padding_mask(batch),
        }

    def detect(self, input_ids: Tensor, **mask: Tensor) -> Tensor:
        """[rows, length]: the log-odds that each token was replaced."""
        logits = self.model(input_ids=input_ids, **mask).logits.float()
        return logits if logits.ndim == 2 else logits[..., 1] - logits[..., 0]

    def forward(self, inputs: Batch) -> dict[str, Tensor]:
        ids, picked, targets = inputs["input_ids"], inputs["positions"], inputs["targets"]
        mask = {key: inputs[key] for key in ("attention_mask",) if key in inputs}
        samples, guesses = torch.empty_like(targets), torch.empty_like(targets)

        def draw(rows: slice, probs: Tensor) -> None:
            samples[rows] = sample(probs, inputs["noise"][rows])
            if not self.training:
                guesses[rows] = probs.argmax(-1)

        with self.head.one_gradient():
            hidden = self.head.features({"input_ids": ids, **mask}, picked)
            generator_nll = self.head.nll(hidden, targets, draw)

        corrupted = ids.flatten().scatter(0, picked, samples)
        replaced = torch.zeros_like(corrupted, dtype=torch.bool).scatter(0, picked, samples != targets)
        logits = self.detect(corrupted.view_as(ids), **mask).flatten()
        logits, replaced = logits.index_select(0, inputs["real"]), replaced.index_select(0, inputs["real"])
        loss = functional.binary_cross_entropy_with_logits(logits, replaced.float(), reduction="sum")
        output = {"generator_nll": generator_nll, "discriminator_loss": loss, "logits": logits}
        return (
            output
            | {"replaced": replaced}
            | ({} if self.training else {"correct": (guesses == targets).sum()})
        )


def _smaller(architecture: Any, share: float) -> Any:
    small = copy.deepcopy(architecture)
    if small.model_type == "modernbert":  # it cannot project, so shared embeddings fix its width
        small.num_hidden_layers = max(1, round(share * small.num_hidden_layers))
        small.layer_types = small.layer_types[: small.num_hidden_layers]
        return small
    small.num_attention_heads = heads = max(1, round(share * small.num_attention_heads))
    small.hidden_size = max(1, round(share * small.hidden_size / heads)) * heads
    small.intermediate_size = max(1, round(share * small.intermediate_size))
    return small


def _discriminator_class(architecture: Any, name: str) -> Any:
    if architecture.model_type not in _DISCRIMINATORS:
        raise InputError(f"{name} is a {architecture.model_type}. This workload takes electra or modernbert.")
    if architecture.model_type == "modernbert":
        architecture.id2label = {0: "original", 1: "replaced"}
        architecture.label2id = {"original": 0, "replaced": 1}
    return getattr(transformers, _DISCRIMINATORS[architecture.model_type])


def _from_scratch(config: ElectraConfig, tokenizer: Any) -> tuple[Any, Any]:
    architecture = loading.with_dropout(scratch.architecture(config, "masked", tokenizer), config.dropout)
    generator = transformers.AutoModelForMaskedLM.from_config(_smaller(architecture, config.generator_size))
    discriminator = _discriminator_class(architecture, "--arch").from_config(architecture)
    for model in (generator, discriminator):
        scratch.initialize(model)
    if config.sinusoidal_embeddings:
        scratch.fix_sinusoidal_positions(discriminator)
    return discriminator, generator


def _pretrained(name: str, config: ElectraConfig, tokenizer: Any) -> tuple[Any, Any]:
    architecture = loading.with_dropout(loading.read_architecture(name), config.dropout)
    auto = _discriminator_class(architecture, name)
    beside = Path(name, "generator").expanduser()
    if not (config.generator or beside.is_dir()):
        raise InputError(f"{name} has no generator/ folder. Name its generator with --generator.")
    other = config.generator or str(beside)
    small = loading.with_dropout(loading.read_architecture(other), config.dropout)
    pair = (
        loading.load_pretrained(auto, name, architecture),
        loading.load_pretrained(transformers.AutoModelForMaskedLM, other, small),
    )
    shapes = [model.get_input_embeddings().weight.shape for model in pair]
    if small.model_type != architecture.model_type or shapes[0] != shapes[1]:
        raise InputError(
            f"{name} and {other} cannot share embeddings. Name a pair that was trained together."
        )
    for model in pair:
        loading.fit_vocabulary(model, tokenizer)
    return pair


def load_pair(config: ElectraConfig, tokenizer: Any) -> tuple[Any, Any]:
    """The discriminator and the generator."""
    if config.weights or (config.generator and not config.model):
        raise InputError("ELECTRA continues from two models. Give --model, with --generator if it has none.")
    return _pretrained(config.model, config, tokenizer) if config.model else _from_scratch(config, tokenizer)
