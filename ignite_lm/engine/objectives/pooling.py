"""A vector for each text, from a stock model's last hidden states, with the texts packed where it allows."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ignite_lm.data.batches import Batch, collate, widened
from ignite_lm.engine.objectives import packing
from ignite_lm.engine.objectives.base import Objective, StepSettings
from ignite_lm.engine.objectives.shapes import Shapes
from ignite_lm.models import sentence_modules
from ignite_lm.models.patches import probe
from ignite_lm.models.patches.attention import known_padding

_HALVES = ("long/", "short/")


def pooled(hidden: Tensor, mask: Tensor, modules: sentence_modules.Modules) -> Tensor:
    """From [texts, length, width] with the padding on the right, for an export."""
    weights, places = mask.to(hidden.dtype), mask.cumsum(1)
    if modules.pooling != "mean":
        weights = weights * (places == (1 if modules.pooling == "cls" else mask.sum(1, keepdim=True)))
    vectors = (hidden * weights[..., None]).sum(1) / weights.sum(1, keepdim=True)
    return functional.normalize(vectors) if modules.normalizes else vectors


class Pooling(Objective):
    prepares_ahead = True

    def __init__(self, model: Any, modules: sentence_modules.Modules, length: int) -> None:
        super().__init__(model)
        self.sentence_modules, self._first_position = modules, packing.first_position(model)
        self._shapes: Shapes | None = None
        self._token_multiple, self._causal, self.packs = 1, False, False
        self._no_cache = {"use_cache": False} if getattr(model.config, "use_cache", False) else {}
        if packing.may_pack(model, length):
            texts = probe.texts(model, length)
            self.packs = self._packs_exactly(texts, causal=False) or self._packs_exactly(texts, causal=True)
        with probe.probing(self):
            self.width = self.vectors(self.rows([[5]])).shape[1]

    def configure_step(self, settings: StepSettings) -> None:
        self._shapes, self._token_multiple = settings.shapes, settings.token_multiple

    def rows(self, texts: Sequence[Any]) -> Batch:
        """The inputs of `vectors`."""
        sizes = np.array(list(map(len, texts)))
        inputs = self._packed(texts, self._shapes) if self.packs else self._padded(texts, sizes)
        return inputs | self._pooled_tokens(inputs["owners"].numpy(), sizes)

    def _packed(self, texts: Sequence[Any], shapes: Shapes | None) -> Batch:
        batch = collate([{"input_ids": ids, "labels": ids} for ids in texts], 0)
        packed = packing.pack_tightly(batch, shapes, self._token_multiple)
        packed["position_ids"] += self._first_position
        return packed | {"owners": packed["segments"].flatten()}

    def _padded(self, texts: Sequence[Any], sizes: np.ndarray) -> Batch:
        """The long texts apart from the short ones, or each query would be padded to a passage's length."""
        inputs, owners, pad = Batch(), [], getattr(self.model.config, "pad_token_id", None) or 0
        for name, half in zip(_HALVES, np.array_split(np.argsort(-sizes, kind="stable"), 2), strict=True):
            if len(half):
                batch = collate([{"input_ids": texts[at], "labels": texts[at]} for at in half], pad)
                batch = widened(batch, self._shapes.padded_width if self._shapes else int)
                inputs |= {name + key: batch[key] for key in ("input_ids", "attention_mask")}
                owners.append(np.where(batch["attention_mask"].numpy(), half[:, None], -1).ravel())
        return inputs | {"owners": torch.from_numpy(np.concatenate(owners))}

    def _pooled_tokens(self, owners: np.ndarray, sizes: np.ndarray) -> Batch:
        """The places of the tokens that count, text by text, and how many each text has."""
        places, ends = np.argsort(owners, kind="stable")[-sizes.sum() :], sizes.cumsum()
        if (pooling := self.sentence_modules.pooling) != "mean":
            places, sizes = places[ends - (sizes if pooling == "cls" else 1)], np.ones_like(sizes)
        return {"places": torch.from_numpy(places), "sizes": torch.from_numpy(sizes)}

    def _hidden(self, inputs: Batch) -> Tensor:
        if "segments" in inputs:
            mask = packing.attention_mask(inputs["segments"], inputs["segments"], self._causal)
            calls = [{key: inputs[key] for key in ("input_ids", "position_ids")} | {"attention_mask": mask}]
        else:
            halves = (name for name in _HALVES if name + "input_ids" in inputs)
            calls = [{key: inputs[name + key] for key in ("input_ids", "attention_mask")} for name in halves]
        with known_padding(True):
            return torch.cat([self.model(**own, **self._no_cache)[0].flatten(0, 1) for own in calls])

    def vectors(self, inputs: Batch) -> Tensor:
        """[texts, width], before any normalising."""
        tokens, sizes = self._hidden(inputs).index_select(0, inputs["places"]).float(), inputs["sizes"]
        return packing.sums(tokens, sizes) / sizes[:, None]

    def _packs_exactly(self, texts: list[list[int]], causal: bool) -> bool:
        self._causal, sizes = causal, np.array(list(map(len, texts)))
        packed = self._packed(texts, packing.one_row(texts))

        def run(inputs: Batch) -> Tensor:
            return self._hidden(inputs)[np.argsort(inputs["owners"].numpy(), kind="stable")[-sizes.sum() :]]

        return probe.agrees(
            self,
            lambda: run(self._padded(texts, sizes)),
            lambda: run(packed),
            lambda: run(packing.mixed(packed)),
        )

    def export(self, folder: Path, tokenizer: Any) -> None:
        super().export(folder, tokenizer)
        sentence_modules.write(folder, self.sentence_modules, self.width)
