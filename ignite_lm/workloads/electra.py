"""ELECTRA: a discriminator learns which tokens a small generator has replaced."""

import itertools
from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from ignite.metrics import Metric

from ignite_lm.config.recipes.pretraining import ElectraRecipe
from ignite_lm.config.schema import ElectraConfig
from ignite_lm.data.batches import Example
from ignite_lm.data.text.blocks import Masking
from ignite_lm.engine.metrics.collapse import EffectiveRank
from ignite_lm.engine.metrics.detection import detection_scores
from ignite_lm.engine.metrics.sums import count, mean
from ignite_lm.engine.objectives.replaced_token_detection import ReplacedTokenDetection
from ignite_lm.models.decoding.settings import Decoding
from ignite_lm.models.electra import load_pair
from ignite_lm.workloads.pretraining import Pretraining


class Electra(ElectraRecipe, Pretraining[ElectraConfig]):
    objective: ReplacedTokenDetection

    def build_objective(self) -> ReplacedTokenDetection:
        weights = self.config.d_loss_weight, self.config.correction_weight
        return ReplacedTokenDetection(*load_pair(self.config, self.tokenizer), *weights)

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
