"""The rule of --budget: from FLOPs and a corpus's size to a model and its recipe.

The width decides the model. The tokens that the FLOPs then buy decide the batch, the learning rate and
the regularisation. docs/pretraining.md says what was measured, and where the others come from.
"""

import math
from dataclasses import dataclass

import numpy as np

from ignite_lm.config.option import Values
from ignite_lm.config.schema import LONGEST_PLANNED
from ignite_lm.engine.muon import orthogonalizing_flops
from ignite_lm.models.scratch import ARCHS_OF, GATED

_WIDE = (*range(128, 256, 32), *range(256, 512, 64), *range(512, 1024, 128), *range(1024, 4097, 256))
# From the presets' size on they are multiples of 32, which GGUF's quantizing needs.
CAUSAL_WIDTHS, _ENCODER_WIDTHS = (32, 48, 64, 80, 96, *_WIDE), (64, 96, *_WIDE)
FEWEST_UPDATES, MOST_EPOCHS = 100, 50
# Tokens a parameter, by the FLOPs' power of ten. The 20 is that of Hoffmann and others, 2022.
_CAUSAL_RATIOS, _ENCODER_RATIOS = {13: 3, 17: 20}, {14: 7, 17: 20}
# The run that the `quick` learning rates were tuned on: its width, its tokens an update, and all its tokens.
_QUICK_WIDTH, _QUICK_BATCH, _QUICK_TOKENS = 192, 2048, 3e6


def _power_of_two(value: float, least: int, most: int) -> int:
    return min(max(2 ** round(math.log2(max(1, value))), least), max(least, most))


def _heads(width: int, *sizes: int) -> int:
    """Of the first of these sizes that divides the width, or else of the even one that is nearest to 48."""
    others = sorted(range(2, 129, 2), key=lambda size: abs(size - 48))
    return next(width // size for size in (*sizes, *others, width) if width % size == 0)


def _rounded(value: float) -> float:
    return float(f"{value:.2g}")


@dataclass(frozen=True)
class Rule:
    flops: float
    text_bytes: int
    arch: str
    scored: float  # rows of logits for each token
    fixed: Values  # the settings that are not the rule's to choose
    teacher: float = 0  # its FLOPs for a token

    @property
    def _causal(self) -> bool:
        return self.arch in ARCHS_OF["causal"]

    @property
    def _muon(self) -> bool:
        return self.fixed.get("optimizer", "muon") == "muon"

    def _causal_shape(self, width: int) -> Values:
        inner = width * (3 if width < 640 else 4)
        # A text has about as many common words as the root of its length (Heaps' law).
        vocabulary = min(1000 * width**0.5, 3 * self.text_bytes**0.5)
        return {
            "num_layers": max(2, round(width**0.5 / 2)),
            "hidden_dim": 32 * math.ceil(inner / 48) if self.arch in GATED else inner,
            "num_heads": _heads(width, 64, 56, 48, 80, 32, 16),
            "vocab_size": _power_of_two(vocabulary, 512, 32768),
            "max_length": _power_of_two(36 * width**0.5, 128, LONGEST_PLANNED),
        }

    def _encoder_shape(self, width: int) -> Values:
        return {
            "num_layers": max(2, round(0.1 * width**0.72)),
            "hidden_dim": width * (2 if width < 384 else 3 if width < 640 else 4),
            "num_heads": _heads(width, 64 if width >= 256 else 32, 16),
            "vocab_size": _power_of_two(min(28 * width, self.text_bytes / 300), 512, 32768),
            "max_length": _power_of_two(0.6 * width, 128, 512),
        }

    def shape_at(self, width: int) -> Values:
        shape = {"embed_dim": width} | (self._causal_shape if self._causal else self._encoder_shape)(width)
        return shape | {name: self.fixed[name] for name in shape if name in self.fixed}

    def _matrices(self, shape: Values) -> list[tuple[int, int]]:
        """Of one layer."""
        width = shape["embed_dim"]
        return [(width, width)] * 4 + [(width, shape["hidden_dim"])] * (3 if self.arch in GATED else 2)

    def parameters(self, shape: Values) -> int:
        layer = sum(map(math.prod, self._matrices(shape)))
        return shape["embed_dim"] * shape["vocab_size"] + shape["num_layers"] * layer

    def tokens(self, shape: Values) -> float:
        """About as many as the FLOPs buy."""
        width, layers, length = shape["embed_dim"], shape["num_layers"], shape["max_length"]
        attending, matrices = layers // 2 if self.arch == "lfm2" else layers, self._matrices(shape)
        in_layers = 6 * layers * sum(map(math.prod, matrices)) + 12 * attending * length * width
        update = layers * sum(orthogonalizing_flops(*matrix) for matrix in matrices) * self._muon

        def each(batch: int) -> float:
            logits = self.scored * (self.sampled_softmax(shape, batch) or shape["vocab_size"])
            return self.teacher + in_layers + 6 * width * logits + update / batch

        # The batch follows the tokens, and their cost follows the batch a little.
        return self.flops / each(self.batch_size(self.flops / each(_QUICK_BATCH), length) * length)

    def sampled_softmax(self, shape: Values, batch: int) -> int:
        """Some three times the distinct tokens of such a batch, if that is at most half the vocabulary."""
        size = 256 * math.ceil(8 * (batch / _QUICK_BATCH) ** 0.7)
        pays = self._causal and not self.teacher and 2 * size <= shape["vocab_size"]
        return min(self.fixed.get("sampled_softmax", size * pays), shape["vocab_size"])

    def shape(self, tokens: float | None = None) -> Values:
        """The one that the FLOPs train for the right number of tokens, or for `tokens` if those are fixed."""
        ratios, widths = (
            (_CAUSAL_RATIOS, CAUSAL_WIDTHS) if self._causal else (_ENCODER_RATIOS, _ENCODER_WIDTHS)
        )
        ratio = np.exp(np.interp(math.log10(self.flops), list(ratios), np.log(list(ratios.values()))))
        unit = 8 * self.fixed.get("num_heads", 1)
        fitting = [unit * math.ceil(width / unit) for width in widths]
        shapes = map(self.shape_at, [self.fixed["embed_dim"]] if "embed_dim" in self.fixed else fitting)
        return min(
            shapes, key=lambda s: abs(math.log(self.tokens(s) / (tokens or ratio * self.parameters(s))))
        )

    def batch_size(self, tokens: float, length: int) -> int:
        wanted = _QUICK_BATCH * (tokens / _QUICK_TOKENS) ** 0.6
        return self.fixed.get("batch_size") or _power_of_two(wanted / length, 4, 2**21 // length)

    def recipe(self, shape: Values, tokens: float, corpus: int, quick: Values) -> Values:
        """For `tokens` of training on a `corpus` of so many. `quick` has the preset's own values."""
        batch_size = self.batch_size(tokens, shape["max_length"])
        batch, epochs = batch_size * shape["max_length"], max(1, tokens / corpus)
        updates = max(1, tokens / batch)
        scale = (min(2, batch / _QUICK_BATCH) * _QUICK_WIDTH / shape["embed_dim"]) ** 0.5
        lr = self.fixed.get("lr") or _rounded(quick["lr"] * scale * (_QUICK_TOKENS / tokens) ** 0.1)
        # lr x decay x updates is how many times a run forgets its weights (Bergsma and others, 2025).
        decay = (tokens / self.parameters(shape) * epochs) ** 0.5 / (lr * updates)
        repeats = epochs if self._causal else epochs / 4  # an encoder has new masks in each
        recipe = {
            "batch_size": batch_size,
            "lr": lr,
            "init_std": _rounded(quick["init_std"] * min(1, _QUICK_WIDTH / shape["embed_dim"]) ** 0.5),
            "weight_decay": _rounded(min(decay, 3)) if self._causal else quick["weight_decay"],
            "warmup_steps": max(quick["warmup_steps"], min(round(updates / 100), 2000)),
            "recut": epochs > 1,
            "dropout": round(min(0.05 * math.log2(repeats / 2), 0.25), 2) if repeats > 5 else 0.0,
        }
        if self._causal:
            recipe |= {"decay_share": 1.0, "sampled_softmax": self.sampled_softmax(shape, batch)}
        if self.arch == "electra" and "generator_size" in quick:
            # In whole heads, since a GPU's fused attention needs their width to be a multiple of 8.
            heads = shape["num_heads"]
            recipe["generator_size"] = max(1, round(quick["generator_size"] * heads)) / heads
        if self.arch == "lfm2" and shape["num_layers"] > 1:
            recipe |= {"induction_init": True, "residual_lr_scale": 0.125 if self._muon else 1.0}
        return recipe
