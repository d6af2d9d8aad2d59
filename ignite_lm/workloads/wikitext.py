"""Causal or masked language modelling."""

import re
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from ignite.metrics import Metric

from ignite_lm.config.resolve import Values
from ignite_lm.config.schema import WikitextConfig
from ignite_lm.data.batches import Example
from ignite_lm.data.text.blocks import CausalWindows, Masking
from ignite_lm.errors import InputError
from ignite_lm.metrics.collapse import EffectiveRank
from ignite_lm.metrics.sums import mean, text_scores
from ignite_lm.models import generation, loading
from ignite_lm.models.residual_dropout import add_residual_dropout
from ignite_lm.objectives.token_prediction import TokenPrediction
from ignite_lm.workloads.pretraining import Pretraining

QUICK = {
    "tokenizer": "train",
    "vocab_size": 8192,
    "embed_dim": 192,
    "num_layers": 3,
    "init_std": 0.04,
    "dropout": 0.0,
    "max_length": 256,
    "batch_size": 8,
    "epochs": 1,
    "min_steps": 300,
    "optimizer": "muon",
    "lr": 0.006,
    "embedding_lr_scale": 1.5,
    "weight_decay": 0.1,
    "adam_beta2": 0.99,
    "adam_eps": 1e-10,
    "schedule": "wsd",
    "warmup_steps": 10,
}
SPEEDRUN = QUICK | {"num_layers": 4, "epochs": 2, "weight_decay": 0.15}
# Only 15% of the tokens teach, so it takes a lower learning rate, a smaller vocabulary and a narrow window.
MASKED: Values = {"vocab_size": 4096, "num_layers": 4, "local_window": 8, "max_length": 128, "batch_size": 16}
MASKED |= {
    "lr": 0.0035,
    "embedding_lr_scale": 1.0,
    "weight_decay": 0.0,
    "adam_beta1": 0.8,
    "adam_beta2": 0.95,
}
# Chosen by how the default architecture fine-tunes afterwards.
ENCODER = {"mlm_probability": 0.3, "weight_decay": 0.3, "embedding_gain": 3.0}
# The quick learning rates suit Muon and the default architectures alone.
GENTLE = {"lr": 0.002, "embedding_lr_scale": 1.0}
REFERENCE = {
    "tokenizer": "google-bert/bert-base-cased",
    "embed_dim": 410,
    "hidden_dim": 2100,
    "num_heads": 10,
    "num_layers": 16,
    "dropout": 0.1,
    "init_std": 0.02,
    "max_length": 256,
    "batch_size": 8,
    "epochs": 200,
    "lr": 2.5e-4,
    "max_grad_norm": 0.25,
    "schedule": "cosine",
    "warmup_steps": 1000,
    "keep_checkpoints": "3",
}


class Wikitext(Pretraining):
    config: WikitextConfig
    objective: TokenPrediction
    schema = WikitextConfig
    presets = {"quick": QUICK, "speedrun": SPEEDRUN, "reference": REFERENCE}
    best_metric = "nll"

    @classmethod
    def _recipe(cls, given: Values) -> Values:
        masked = given.get("mlm", False)
        if "model" in given:  # an architecture that the presets were not tuned for
            return (MASKED if masked else {}) | GENTLE if given.get("preset") != "reference" else {}
        if given.get("preset") == "reference":
            return {"arch": "bert" if masked else "gpt2"}
        arch = "modernbert" if masked else "lfm2" if "budget" in given else "nanochat"
        suited = (arch,) if masked else ("nanochat", "lfm2")
        tuned = given.get("arch", arch) in suited and given.get("optimizer", "muon") == "muon"
        width = given.get("embed_dim", QUICK["embed_dim"])
        shape = {"arch": arch, "hidden_dim": 2 * width}
        shape |= {"num_heads": width // 32} if masked and width % 32 == 0 else {}
        if not tuned:
            return shape | (MASKED if masked else {}) | GENTLE
        return shape | (MASKED | ENCODER if masked else {})

    @property
    def lm_type(self) -> str:  # type: ignore[override]
        return "masked" if self.config.mlm else "causal"

    @property
    def scored_fraction(self) -> float:
        return self.config.mlm_probability if self.config.mlm else 1.0

    def build_objective(self) -> TokenPrediction:
        model = loading.load_model(self.config, self.lm_type, self.tokenizer)
        if self.config.residual_dropout:
            add_residual_dropout(model, self.config.residual_dropout)
        if not self.config.mlm:
            positions = loading.usable_positions(model) or self.config.max_length
            generation.set_decoding(model, self.codec, generation.Decoding(1, min(64, positions // 2)))
        return TokenPrediction(model, self.lm_type, balancing=self.config.rules > 1)

    def build_datasets(self) -> dict[str, Sequence[Example]]:
        length, stride = self.max_length, self.config.stride
        if stride and (self.config.mlm or stride > length):
            raise InputError(f"--stride is for causal windows, and at most their --max-length of {length}.")
        if self.config.mlm:
            return self._encoder_blocks()
        start, recut = self.codec.start_id, self.config.recut
        return {
            split: CausalWindows(stream, start, length, None if split == "train" else stride, recut)
            for split, stream in self._streams.items()
        }

    def build_metrics(self) -> dict[str, Metric]:
        more = {"unigram_nll": mean("unigram_nll", "tokens")} if self.config.trains else {}
        if self.config.mlm and self.objective.output_layer.chunked:
            more["effective_rank"] = EffectiveRank(self.objective.model.get_output_embeddings().in_features)
        return {**text_scores(self.config.mlm), **more}

    def scoring(self) -> dict[str, Any]:
        return super().scoring() | (
            {} if self.config.mlm else {"stride": self.config.stride or self.max_length}
        )

    @cached_property
    def _masking(self) -> Masking:
        return Masking.of(self.codec, self.config.mlm_probability, masked=0.8, random=0.1)

    def corrupt(self, example: Example, rng: np.random.Generator) -> Example:
        return self._masking(example, rng) if self.config.mlm else example

    def respond(self, texts: Sequence[str], decoding: generation.Decoding) -> list[str]:
        if self.config.mlm:
            return [self._filled(text) for text in texts]
        model, codec = self.objective.model, self.codec
        room = generation.prompt_room(model, self.max_length, decoding.max_new_tokens)
        prompts = [(codec.prefix + codec.encode(text))[-room:] or [codec.start_id] for text in texts]
        generated = generation.generate(model, prompts, **decoding.overrides())
        each = decoding.num_return_sequences or 1
        texts, prompts = [t for t in texts for _ in range(each)], [p for p in prompts for _ in range(each)]
        # Decoded with the prompt, since some tokenizers drop the space before a first word.
        whole = [(codec.decode(p), codec.decode(p + w.ids)) for p, w in zip(prompts, generated, strict=True)]
        return [text + after[len(before) :] for text, (before, after) in zip(texts, whole, strict=True)]

    def _filled(self, text: str) -> str:
        """Here alone does a mask token in the user's text count as one."""
        codec, mask, model = self.codec, self.tokenizer.mask_token, self.objective.model
        parts = re.split(rf" ?(?:{re.escape(mask)}|\[MASK\]|<mask>)", text)
        if len(parts) == 1:
            raise InputError(f"A masked model fills in blanks. Put {mask} where one is in {text[:40]!r}.")
        inside = codec.encode_markup(mask.join(map(codec.escape, parts))).ids
        ids = torch.tensor(codec.with_special_tokens(inside, self.max_length, cut=False), device=model.device)
        logits = model(input_ids=ids[None]).logits[0, :, : len(self.tokenizer)]
        logits[:, codec.special_ids] = -torch.inf
        return codec.decode(ids.where(ids != self.tokenizer.mask_token_id, logits.argmax(-1)).tolist())
