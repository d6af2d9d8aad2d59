"""A vector for each text, from a stock model's last hidden states, with the texts packed where it allows."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ignite_lm.data.batches import Batch, collate, widened
from ignite_lm.engine.objectives import packing
from ignite_lm.engine.objectives.encoder import Encoder
from ignite_lm.models import sentence_modules
from ignite_lm.models.patches import probe
from ignite_lm.models.patches.attention import known_padding

_HALVES, _PADDED = ("long/", "short/"), ("input_ids", "attention_mask")


def pooled(hidden: Tensor, mask: Tensor, pooling: str | None) -> Tensor:
    """From [texts, length, width], for an export."""
    weights, places = mask.to(hidden.dtype), mask.cumsum(1)
    if pooling != "mean":
        weights = weights * (places == (1 if pooling == "cls" else mask.sum(1, keepdim=True)))
    return (hidden * weights[..., None]).sum(1) / weights.sum(1, keepdim=True)


class Pooling(Encoder):
    needs_extras = False  # sentence-transformers' own files have them

    def __init__(self, model: Any, modules: sentence_modules.Modules, length: int) -> None:
        super().__init__(model)
        self.sentence_modules, self.dense = modules, sentence_modules.dense_layers(modules)
        self._try_packing(length)
        with probe.probing(self):
            self.width = self.vectors(self.rows([[5]])).shape[1]

    def rows(self, texts: Sequence[Any], unpooled: Sequence[int] = ()) -> Batch:
        """The inputs of `vectors`. `pooled` has the places of the tokens that count, text by text.

        `unpooled` says how many of each text's first tokens do not.
        """
        sizes = np.array(list(map(len, texts)))
        if self.packs:
            batch = collate([{"input_ids": ids} for ids in texts], 0)
            inputs = self._packed(batch, self._shapes)
            places = inputs.pop("places").numpy()[batch["attention_mask"].numpy() > 0]
        else:
            inputs, places = self._padded(texts, sizes)
        if any(unpooled):
            skipped = np.minimum(unpooled, sizes - 1)
            places = places[np.arange(len(places)) >= np.repeat(sizes.cumsum() - sizes + skipped, sizes)]
            sizes = sizes - skipped
        if (pooling := self.sentence_modules.pooling) != "mean":
            places, sizes = places[sizes.cumsum() - (sizes if pooling == "cls" else 1)], np.ones_like(sizes)
        return inputs | {"pooled": torch.from_numpy(places), "sizes": torch.from_numpy(sizes)}

    def _padded(self, texts: Sequence[Any], sizes: np.ndarray) -> tuple[Batch, np.ndarray]:
        """The long texts apart from the short ones, or each query would be padded to a passage's length."""
        inputs, owners, pad = Batch(), [], getattr(self.model.config, "pad_token_id", None) or 0
        for name, half in zip(_HALVES, np.array_split(np.argsort(-sizes, kind="stable"), 2), strict=True):
            if len(half):
                batch = collate([{"input_ids": texts[at], "labels": texts[at]} for at in half], pad)
                batch = widened(batch, self._shapes.padded_width if self._shapes else int)
                inputs |= {name + key: batch[key] for key in _PADDED}
                owners.append(np.where(batch["attention_mask"].numpy(), half[:, None], -1).ravel())
        return inputs, np.argsort(np.concatenate(owners), kind="stable")[-sizes.sum() :]

    def _hidden(self, inputs: Batch) -> Tensor:
        """[places, width]."""
        halves = (name for name in _HALVES if name + "input_ids" in inputs)
        padded = [{key: inputs[name + key] for key in _PADDED} | self._no_cache for name in halves]
        with known_padding(True):
            return torch.cat(
                [self.model(**own)[0].flatten(0, 1) for own in padded or [self._body_inputs(inputs)]]
            )

    def vectors(self, inputs: Batch) -> Tensor:
        """[texts, width], before any normalising."""
        tokens, sizes = self._hidden(inputs).index_select(0, inputs["pooled"]).float(), inputs["sizes"]
        return self.dense(packing.sums(tokens, sizes) / sizes[:, None]).float()

    def _probed(self, inputs: Batch) -> Tensor:
        real = inputs["attention_mask"] > 0
        if "places" in inputs:
            return self._hidden(inputs)[inputs["places"][real]]
        return self._hidden({_HALVES[0] + key: inputs[key] for key in _PADDED})[real.flatten()]

    def export(self, folder: Path, tokenizer: Any) -> None:
        super().export(folder, tokenizer)
        whole = self.whole or Tensor.detach
        weights = {name: whole(param).cpu().contiguous() for name, param in self.dense.named_parameters()}
        sentence_modules.write(folder, self.sentence_modules, self.width, weights)
