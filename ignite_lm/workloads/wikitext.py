"""Causal or masked language modelling."""

import re
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from ignite.metrics import Metric

from ignite_lm import console
from ignite_lm.config.recipes.pretraining import WikitextRecipe
from ignite_lm.config.schema import WikitextConfig
from ignite_lm.data.batches import Example
from ignite_lm.data.text.blocks import CausalWindows, Masking
from ignite_lm.data.text.corpus import TokenStream, load_streams
from ignite_lm.engine.metrics.collapse import EffectiveRank
from ignite_lm.engine.metrics.sums import mean, text_scores
from ignite_lm.engine.objectives.sampled_softmax import Candidates
from ignite_lm.engine.objectives.token_prediction import TokenPrediction
from ignite_lm.errors import InputError
from ignite_lm.models import adapting, loading
from ignite_lm.models.decoding.generation import generate
from ignite_lm.models.decoding.settings import Decoding, prompt_room, set_decoding
from ignite_lm.models.residual_dropout import add_residual_dropout
from ignite_lm.workloads.in_use import MANY
from ignite_lm.workloads.pretraining import Pretraining
from ignite_lm.workloads.queries import Query


class Wikitext(WikitextRecipe, Pretraining[WikitextConfig]):
    objective: TokenPrediction
    best_metric = "nll"

    @classmethod
    def lm_type_for(cls, config: WikitextConfig) -> str:
        return "masked" if config.mlm else "causal"

    def build_objective(self) -> TokenPrediction:
        dtype = adapting.base_dtype(self.config, self.in_bf16)
        model = loading.load_model(self.config, self.lm_type, self.tokenizer, dtype)
        if self.config.residual_dropout:
            add_residual_dropout(model, self.config.residual_dropout)
        if not self.config.mlm:
            positions = loading.usable_positions(model) or self.config.max_length
            set_decoding(model, self.codec, Decoding(1, min(64, positions // 2)))
        objective = TokenPrediction(model, self.lm_type)
        if self.config.sampled_softmax and self.config.trains:
            if not objective.output_layer.can_sample:
                raise InputError("--sampled-softmax needs logits that are not capped or scaled. Drop it.")
            size, parts = model.get_output_embeddings().out_features, self.data_source.parts.values()
            if self.config.sampled_softmax >= size:
                console.notice(
                    f"--sampled-softmax has no effect, since the vocabulary has only {size:,} tokens."
                )
            streams = (part.read(load_streams, self.codec)[0] for part in parts or [self.data_source])
            counts = sum((own["train"].counts(size) for own in streams if "train" in own), np.ones(size))
            objective.candidates = Candidates(self.config.sampled_softmax, counts)
        return objective

    def _blocks(self, stream: TokenStream, split: str) -> Sequence[Example]:
        length, stride, recut = self.max_length, self.config.stride, self.config.recut
        if stride and (self.config.mlm or stride > length):
            raise InputError(f"--stride is for causal windows, and at most their --max-length of {length}.")
        if self.config.mlm:
            return super()._blocks(stream, split)
        return CausalWindows(stream, self.codec.start_id, length, None if split == "train" else stride, recut)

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

    def queries_at_once(self) -> int:
        return super().queries_at_once() if self.config.mlm else MANY

    def cuts(self, query: Query, decoding: Decoding) -> bool:
        if self.config.mlm:  # it refuses a text that is too long
            return False
        room = prompt_room(self.objective.model, self.max_length, decoding.max_new_tokens)
        return len(self.codec.prefix + self.codec.encode(query.text)) > room

    def respond(self, texts: Sequence[str], decoding: Decoding) -> list[str]:
        if self.config.mlm:
            return [self._filled(text) for text in texts]
        model, codec = self.objective.model, self.codec
        room = prompt_room(model, self.max_length, decoding.max_new_tokens)
        prompts = [(codec.prefix + codec.encode(text))[-room:] or [codec.start_id] for text in texts]
        generated = generate(model, prompts, decoding, codec)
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
