"""Greedy decoding and sampling. A prompt is computed once for all its samples, and a row until it ends."""

import inspect
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationMixin
from transformers.cache_utils import (
    DynamicCache,
    DynamicLayer,
    DynamicSlidingWindowLayer,
    EncoderDecoderCache,
)

from ignite_lm.models.decoding.cache import filled, new_cache
from ignite_lm.models.decoding.choosing import Chooser, penalties
from ignite_lm.models.patches.attention import known_padding

# A look at which rows have ended waits for the device.
STEPS_BETWEEN_LOOKS = {"cpu": 1, "cuda": 8}
_SPARE = 96  # tokens that the cache has room for before it first grows
SEES_AHEAD = "doge"  # where it has no padding, in some releases of transformers


def knows(model: Any) -> bool:
    """Whether the model keeps only keys and values, and takes its inputs as most models do."""
    if type(model).prepare_inputs_for_generation is not GenerationMixin.prepare_inputs_for_generation:
        return False
    kinds = {type(layer) for layer in DynamicCache(config=model.config).layers}
    is_plain = kinds <= {DynamicLayer, DynamicSlidingWindowLayer} and not getattr(
        model, "_is_stateful", False
    )
    takes_a_cache = {"cache", "past_key_values"} & inspect.signature(model.forward).parameters.keys()
    return bool(is_plain and takes_a_cache) and model.config.model_type not in ("prophetnet", SEES_AHEAD)


class _Rows:
    """The rows that are being computed, with all that the model needs for their next token."""

    def __init__(self, model: Any, ids: Tensor, mask: Tensor, spare: int) -> None:
        self._model, self._takes = model, inspect.signature(model.forward).parameters
        self._is_padded, device = not mask.all(), model.device
        self._own = {"mask": mask.to(device, non_blocking=True), "ids": ids.to(device, non_blocking=True)}
        if model.config.is_encoder_decoder:
            with known_padding(self._is_padded):
                encoded = model.get_encoder()(input_ids=self.ids, attention_mask=self._own["mask"])
            start = torch.full_like(self.ids[:, :1], model.generation_config.decoder_start_token_id)
            self._own |= {"encoded": encoded[0], "ids": start}
            self._as_encoded = type(encoded)
            self._caches = [new_cache(spare), new_cache()]
            self._cache: Any = EncoderDecoderCache(*self._caches)
        else:
            texts = [row[seen.bool()].tolist()[:-1] for row, seen in zip(ids, mask, strict=True)]
            self._cache = filled(self._read, texts, spare, device)
            self._caches = [self._cache]
        self._own["ended"] = torch.zeros(len(ids), dtype=torch.bool, device=device)

    @property
    def ids(self) -> Tensor:
        return self._own["ids"]

    def _run(self, cache: Any, is_padded: bool, **inputs: Any) -> Tensor:
        inputs["cache" if "cache" in self._takes else "past_key_values"] = cache
        inputs |= {"logits_to_keep": 1} if "logits_to_keep" in self._takes else {}
        if getattr(self._model.config, "output_router_logits", False):  # their loss fails on a cached step
            inputs["output_router_logits"] = False
        with known_padding(is_padded):
            return self._model(**inputs, use_cache=True).logits[:, -1]

    def _read(self, ids: Tensor, cache: Any) -> None:
        positions = torch.arange(ids.shape[1], device=ids.device).expand_as(ids) + cache.get_seq_length()
        self._run(
            cache,
            False,
            input_ids=ids,
            **{"position_ids": positions} if "position_ids" in self._takes else {},
        )

    def logits(self) -> Tensor:
        last, mask = self.ids[:, -1:], self._own["mask"]
        inputs: dict[str, Any] = {"input_ids": last}
        if "encoded" in self._own:
            encoded = self._as_encoded(last_hidden_state=self._own["encoded"])
            inputs = {"decoder_input_ids": last, "encoder_outputs": encoded}
        elif "position_ids" in self._takes:
            inputs["position_ids"] = mask.sum(1, keepdim=True) - 1
        return self._run(self._cache, self._is_padded, attention_mask=mask, **inputs).float()

    def repeat(self, copies: int) -> None:
        self._own = {name: own.repeat_interleave(copies, 0) for name, own in self._own.items()}
        for cache in self._caches:
            cache.batch_repeat_interleave(copies)

    def append(self, tokens: Tensor, ends: Tensor) -> None:
        self._own["ids"] = torch.cat([self.ids, tokens[:, None]], 1)
        self._own["ended"] |= (tokens[:, None] == ends).any(1)
        if "encoded" not in self._own:
            self._own["mask"] = torch.nn.functional.pad(self._own["mask"], (0, 1), value=1)

    def drop_ended(self) -> list[int]:
        """The former places of those that stay. The last rows take the places of those that go."""
        ended = self._own["ended"].tolist()
        places = list(range(count := ended.count(False)))
        if 0 < count < len(ended):
            gaps = [at for at in places if ended[at]]
            fillers = [at for at in range(count, len(ended)) if not ended[at]]
            for gap, filler in zip(gaps, fillers, strict=True):
                places[gap] = filler
            kept, *moves = (
                torch.tensor(own, dtype=torch.long).to(self.ids.device, non_blocking=True)
                for own in (places, gaps, fillers)
            )
            self._own = {name: own[kept] for name, own in self._own.items()}
            for layer in (layer for cache in self._caches for layer in cache.layers):
                layer.shrink(count, *moves)
        return places


def decode(model: Any, ids: Tensor, mask: Tensor, settings: Any, chooser: Chooser, streamer: Any) -> None:
    """`chooser` then has the tokens. `ids` and `mask` are on the CPU, and padded as for transformers."""
    rows, device = _Rows(model, ids, mask, min(_SPARE, settings.max_new_tokens)), model.device
    processors = penalties(settings, rows.ids.shape[1], device)
    ends = torch.tensor(settings.eos_token_id, dtype=torch.long).to(device, non_blocking=True)
    looks_every = 1 if streamer else STEPS_BETWEEN_LOOKS.get(device.type, 8)
    if streamer:
        streamer.put(rows.ids.cpu())
    for step in range(settings.max_new_tokens):
        scores = rows.logits()
        if step == 0 and (copies := settings.num_return_sequences) > 1:
            rows.repeat(copies)
            scores = scores.repeat_interleave(copies, 0)
        for processor in processors:
            scores = processor(rows.ids, scores)
        rows.append(tokens := chooser.choose(rows.ids, scores), ends)
        if streamer:
            streamer.put(tokens.cpu())
        if (step + 1) % looks_every == 0:
            if not (places := rows.drop_ended()):
                break
            chooser.keep(places)
    if streamer:
        streamer.end()
