"""ELECTRA: a discriminator learns which tokens a small generator has replaced."""

import itertools
from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from ignite.metrics import Metric

from ignite_lm.config.resolve import Values
from ignite_lm.config.schema import ElectraConfig
from ignite_lm.data.batches import Example
from ignite_lm.data.text.blocks import Masking
from ignite_lm.metrics.collapse import EffectiveRank
from ignite_lm.metrics.detection import detection_scores
from ignite_lm.metrics.sums import count, mean
from ignite_lm.models.electra import load_pair
from ignite_lm.models.generation import Decoding
from ignite_lm.objectives.replaced_token_detection import ReplacedTokenDetection
from ignite_lm.workloads.pretraining import Pretraining

QUICK = {
    "arch": "electra",
    "tokenizer": "train",
    "vocab_size": 4096,
    "embed_dim": 192,
    "num_layers": 3,
    "generator_size": 1 / 3,
    "init_std": 0.04,
    "embedding_scale": 0.125,
    "dropout": 0.0,
    "max_length": 128,
    "batch_size": 16,
    "epochs": 1,
    "min_steps": 300,
    # Under the paper's objective a discriminator this small collapses.
    "d_loss_weight": 5.0,
    "correction_weight": 2.0,
    "optimizer": "muon",
    "lr": 0.002,
    "weight_decay": 0.3,
    "adam_beta1": 0.8,
    "adam_beta2": 0.95,
    "schedule": "wsd",
    "warmup_steps": 30,
}
_CLASSIC = {
    "arch": "electra",
    "tokenizer": "google-bert/bert-base-uncased",
    "dropout": 0.1,
    "weight_decay": 0.01,
    "adam_eps": 1e-6,
    "schedule": "linear",
    "warmup_steps": 10_000,
    "eval_every": 20_000,
    "save_every": 20_000,
}
REFERENCE = _CLASSIC | {
    "embed_dim": 128,
    "hidden_dim": 1024,
    "num_layers": 12,
    "num_heads": 4,
    "generator_size": 1.0,
    "max_length": 512,
    "batch_size": 128,
    "max_steps": 1_000_000,
    "lr": 2.5e-4,
    "max_grad_norm": 0.0,
    "keep_checkpoints": "all",
}
# From the paper: Clark, Luong, Le and Manning, 2020.
_SIZES = (
    "embed_dim",
    "num_layers",
    "embedding_size",
    "generator_size",
    "max_length",
    "batch_size",
    "lr",
    "max_steps",
)
SMALL = _CLASSIC | dict(zip(_SIZES, (256, 12, 128, 1 / 4, 128, 128, 5e-4, 1_000_000), strict=True))
BASE = _CLASSIC | dict(zip(_SIZES, (768, 12, 768, 1 / 3, 512, 256, 2e-4, 766_000), strict=True))
LARGE = _CLASSIC | dict(zip(_SIZES, (1024, 24, 1024, 1 / 4, 512, 2048, 2e-4, 400_000), strict=True))


class Electra(Pretraining):
    config: ElectraConfig
    objective: ReplacedTokenDetection
    schema = ElectraConfig
    presets = {
        "quick": QUICK,
        "reference": REFERENCE,
        "small": SMALL,
        "base": BASE,
        "large": LARGE | {"mlm_probability": 0.25},
    }

    @classmethod
    def _recipe(cls, given: Values) -> Values:
        if given.get("preset", "quick") != "quick":
            return {}
        own: Values = {"mlm_probability": 0.2} | ({"lr": 0.001} if given.get("optimizer") == "adamw" else {})
        width = given.get("embed_dim", QUICK["embed_dim"])
        own |= {"hidden_dim": 2 * width, "num_heads": 4 if width % 32 else width // 32}
        if given.get("arch") == "modernbert":
            return own | {"local_window": 8, "num_layers": 4, "generator_size": 0.25}
        return own | {"local_init": not given.get("sinusoidal_embeddings")}

    @property
    def scored_fraction(self) -> float:
        return self.config.mlm_probability * (3 if self.config.correction_weight else 1)

    def build_objective(self) -> ReplacedTokenDetection:
        weights = self.config.d_loss_weight, self.config.correction_weight
        return ReplacedTokenDetection(*load_pair(self.config, self.tokenizer), *weights)

    def build_datasets(self) -> dict[str, Sequence[Example]]:
        return self._encoder_blocks()

    def build_metrics(self) -> dict[str, Metric]:
        terms = {name: mean(name, per) for name, (_, per) in self.objective.terms.items()}
        weighted = [terms[name] * weight for name, (weight, _) in self.objective.terms.items()]
        return {
            "loss": sum(weighted[1:], weighted[0]),
            "generator_nll": terms.pop("generator_nll"),
            **({"unigram_nll": mean("unigram_nll", "picked")} if self.config.trains else {}),
            "generator_accuracy": mean("correct", "picked"),
            **terms,
            "effective_rank": EffectiveRank(self.objective.model.config.hidden_size),
            **detection_scores(),
            "tokens": count("tokens"),
            "picked": count("picked"),
        }

    @cached_property
    def _masking(self) -> Masking:
        return Masking.of(self.codec, self.config.mlm_probability, masked=0.85, random=0.0)

    def corrupt(self, example: Example, rng: np.random.Generator) -> Example:
        return self._masking(example, rng) | {"noise_seed": int(rng.integers(1 << 62))}

    def respond(self, texts: Sequence[str], decoding: Decoding) -> list[str]:
        return [self._marked(text) for text in texts]

    def _marked(self, text: str) -> str:
        """`text` with [[brackets]] around what the discriminator takes for replaced."""
        codec, escaped = self.codec, self.codec.escape(text)
        encoding = codec.encode_markup(escaped)
        room, odds = self.max_length - len(codec.prefix) - len(codec.suffix), []
        for block in (encoding.ids[start : start + room] for start in range(0, len(encoding.ids), room)):
            ids = torch.tensor(
                [codec.with_special_tokens(block, self.max_length)], device=self.objective.model.device
            )
            odds += self.objective.detect(ids)[0, len(codec.prefix) :][: len(block)].tolist()
        marked = {
            at for span, odd in zip(encoding.offsets, odds, strict=True) if odd > 0 for at in range(*span)
        }
        runs = itertools.groupby(enumerate(escaped), lambda item: item[0] in marked and not item[1].isspace())
        pieces = (("[[{}]]" if mark else "{}").format("".join(c for _, c in run)) for mark, run in runs)
        return codec.unescape("".join(pieces))
