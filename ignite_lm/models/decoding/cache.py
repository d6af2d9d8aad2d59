"""A cache of keys and values that has room to grow, and from which a row leaves at the cost of one row."""

import functools
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer

from ignite_lm.models.patches.autocast import product_dtype

_CPU_PASS, _GPU_PASS = 512, 16_384  # tokens of prompts. Smaller passes have less padding


class Layer(DynamicLayer):
    """`keys` and `values` are views into `_room`: [rows, heads, tokens, width]."""

    keys: Any
    values: Any
    _room: list[Tensor]

    def __init__(self, spare: int = 0) -> None:
        super().__init__()
        self._spare = spare  # tokens, at first

    def update(self, key_states: Tensor, value_states: Tensor, *more: Any, **options: Any) -> tuple[Any, Any]:
        new = [x.to(product_dtype(x)) for x in (key_states, value_states)]
        start = self.get_seq_length()
        end = start + key_states.shape[2]
        if not start or end > self._room[0].shape[2]:
            size = end + (end // 2 if start else self._spare)
            self._room = [x.new_empty(*x.shape[:2], size, x.shape[3]) for x in new]
            for room, old in zip(self._room, (self.keys, self.values) if start else (), strict=False):
                room[:, :, :start] = old
        for room, x in zip(self._room, new, strict=True):
            room[:, :, start:end] = x
        self.is_initialized, self.dtype, self.device = True, new[0].dtype, new[0].device
        return self._show(end)

    def _show(self, length: int) -> tuple[Tensor, Tensor]:
        self.keys, self.values = (room[:, :, :length] for room in self._room)
        return self.keys, self.values

    def batch_repeat_interleave(self, repeats: int) -> None:
        self._room = [room.repeat_interleave(repeats, 0) for room in self._room]
        self._show(self.get_seq_length())

    def shrink(self, rows: int, gaps: Tensor, fillers: Tensor) -> None:
        """Keep the first `rows`, once the `fillers` have moved into the `gaps`."""
        for x in (self.keys, self.values):
            x.index_copy_(0, gaps, x.index_select(0, fillers))
        self._room = [room[:rows] for room in self._room]
        self._show(self.get_seq_length())


def new_cache(spare: int = 0) -> Any:
    cache: Any = DynamicCache()
    cache.layer_class_to_replicate = functools.partial(Layer, spare)
    return cache


def _passes(lengths: Sequence[int], most: int) -> Iterator[slice]:
    first, longest = 0, 0
    for at, length in enumerate(lengths):
        if at > first and (at + 1 - first) * max(longest, length) > most:
            yield slice(first, at)
            first, longest = at, 0
        longest = max(longest, length)
    yield slice(first, len(lengths))


def filled(
    run: Callable[[Tensor, Any], Any], texts: Sequence[list[int]], spare: int, device: torch.device
) -> Any:
    """With the keys and values of these texts, each at the right of its row. `run` takes ids and a cache.

    What all of them start with is computed once. The rest is padded on the right, which needs no mask.
    """
    cache, start, width = new_cache(spare), len(os.path.commonprefix(list(texts))), max(map(len, texts))  # type: ignore
    if start:
        run(torch.tensor([texts[0][:start]]).to(device, non_blocking=True), cache)
    if start == width:
        cache.batch_repeat_interleave(len(texts))
        return cache
    parts = []
    for rows in _passes(
        [len(text) - start for text in texts], _CPU_PASS if device.type == "cpu" else _GPU_PASS
    ):
        longest = max(start + 1, *map(len, texts[rows]))
        own = new_cache(longest - start if start else 0)
        ids = torch.tensor([text[start:] + [0] * (longest - len(text)) for text in texts[rows]])
        for number, layer in enumerate(cache.layers):
            own.update(*(x.expand(len(ids), -1, -1, -1) for x in (layer.keys, layer.values)), number)
        run(ids.to(device, non_blocking=True), own)
        places = torch.tensor([len(text) for text in texts[rows]])[:, None] + torch.arange(-width, 0)
        parts.append((own.layers, places.clamp(min=0).to(device, non_blocking=True)))
    whole = new_cache(spare)
    for number in range(len(parts[0][0])):
        moved = [_moved(layers.pop(0), places) for layers, places in parts]  # which frees them as it goes
        whole.update(*map(torch.cat, zip(*moved, strict=True)), number)
    return whole


def _moved(layer: Layer, places: Tensor) -> list[Tensor]:
    rows = torch.arange(len(places), device=places.device)[:, None]
    return [x[rows, :, places].transpose(1, 2) for x in (layer.keys, layer.values)]
