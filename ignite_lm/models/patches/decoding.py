"""transformers' `generate`, with the model computing only the rows that can still change a text.

`generate` keeps its whole batch and makes every choice, so the texts are its own. The model sees each
example once in the first step, where its beams are equal, and no longer once it has ended.
For t5-small on E2E that gains 21% with two beams, and 83% with four.
"""

import contextlib
import copy
import functools
import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import Cache
from transformers.utils import ModelOutput

from ignite_lm.errors import is_out_of_memory
from ignite_lm.models.patches.attention import ATTENTION
from ignite_lm.models.patches.autocast import autocast_dtype
from ignite_lm.models.patches.model import replaced_forward

_HEURISTIC = "_check_early_stop_heuristic"  # it tells which examples' beams can still improve
_narrowable: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()


class _Rows:
    """A stand-in for the model's forward, for one call of `generate`."""

    _live: Tensor  # the rows of `generate` that the last step computed
    _places: Tensor  # for each row of `generate`, its row in the cache; one that has ended has any
    _sources: Tensor  # the same, in the cache of cross-attention
    open: Tensor  # whether each example, or without beams each row, is still to be computed

    def __init__(self, model: Any, examples: int, ends: list[int], by_beams: bool) -> None:
        self._forward, self._examples, self._by_beams = model.forward, examples, by_beams
        self._ends = torch.tensor(ends, dtype=torch.long, device=model.device)
        self._ids = "decoder_input_ids" if model.config.is_encoder_decoder else "input_ids"
        # Ours lets beams share their source's keys and values.
        attention = getattr(model.get_decoder().config, "_attn_implementation", None)
        self._shares = by_beams and attention == ATTENTION
        self._started = False
        self._encoded: Any = None

    def reorder(self, cache: Any, beams: Tensor) -> Any:
        """Only noted, so that the next step copies the cache once."""
        self._places = self._places[beams]
        return cache

    def __call__(self, **inputs: Any) -> Any:
        tokens = inputs[self._ids][:, -1]
        if self._started:
            self._narrow(next(value for value in inputs.values() if isinstance(value, Cache)), tokens)
        else:
            numbers, copies = torch.arange(len(tokens), device=tokens.device), len(tokens) // self._examples
            self._started, self._live = True, numbers[::copies]
            self._places = self._sources = numbers // copies
            self.open = numbers.new_ones(self._examples if self._by_beams else len(tokens), dtype=torch.bool)
        if len(self._live) == len(tokens):
            return self._forward(**inputs)
        output = self._forward(**self._select(inputs, len(tokens)))
        output["logits"] = output.logits[:, -1:].index_select(0, self._places)
        return output

    def _narrow(self, cache: Any, tokens: Tensor) -> None:
        if not self._by_beams:
            self.open &= (tokens[:, None] != self._ends).all(1)
        beams = len(tokens) // len(self.open)
        is_open = self.open.repeat_interleave(beams)
        live = is_open.nonzero()[:, 0]
        if not len(live):  # `generate` may be a step late in stopping
            is_open = torch.ones_like(is_open)
            live = torch.arange(len(tokens), device=tokens.device)
        changed, places = not torch.equal(live, self._live), (is_open.cumsum(0) - 1).clamp(min=0)
        if changed or self._by_beams:
            getattr(cache, "self_attention_cache", cache).reorder_cache(self._places[live])
        if changed and hasattr(cache, "cross_attention_cache"):
            share = beams if self._shares else 1
            cache.cross_attention_cache.reorder_cache(self._sources[live][::share])
            self._sources, self._encoded = places // share, None
        self._live, self._places = live, places

    def _select(self, inputs: dict[str, Any], rows: int) -> dict[str, Any]:
        def of_live(value: Any) -> Any:
            if isinstance(value, dict) and not isinstance(value, ModelOutput):
                return {name: of_live(each) for name, each in value.items()}
            has_rows = isinstance(value, Tensor) and value.ndim > 1 and len(value) == rows
            return value[self._live] if has_rows else value

        if (encoded := inputs.get("encoder_outputs")) is not None:
            if self._encoded is None:
                self._encoded = copy.copy(encoded)
                self._encoded["last_hidden_state"] = encoded.last_hidden_state[self._live]
            inputs = inputs | {"encoder_outputs": self._encoded}
        return of_live(inputs)


@contextlib.contextmanager
def _narrowed(model: Any, examples: int, ends: list[int], by_beams: bool) -> Iterator[_Rows]:
    rows, heuristic = _Rows(model, examples, ends, by_beams), getattr(model, _HEURISTIC)

    def note(*arguments: Any, **options: Any) -> Tensor:
        found = heuristic(*arguments, **options)
        rows.open = rows.open & found[:, 0]
        return found

    @functools.wraps(model.forward)  # `generate` reads its signature
    def forward(**inputs: Any) -> Any:
        return rows(**inputs)

    own = {"_reorder_cache": rows.reorder, _HEURISTIC: note}
    vars(model).update(own)
    try:
        with replaced_forward(model, forward):
            yield rows
    finally:
        for name in own:
            delattr(model, name)


def _trial(model: Any, narrows: bool) -> Tensor:
    """The last example's scores along fixed beams, while the one before it ends."""
    ids = torch.tensor([[5, 6, 7], [8, 9, 4], [4, 7, 9]], device=model.device)
    seen: list[Tensor] = []

    def steer(tokens: Tensor, scores: Tensor) -> Tensor:
        seen.append(scores[4:].nan_to_num(0, 0, 0))
        if rows and len(seen) == 2:
            rows.open[1] = False
        made_up = torch.full_like(scores, -1e4)
        made_up[:, 4:8] = (torch.arange(24.0, device=ids.device).view(6, 4) * len(seen)).square().sin()
        return made_up

    settings = {"num_beams": 2, "max_new_tokens": 4, "min_new_tokens": 0, "no_repeat_ngram_size": 0}
    if getattr(model.config, "output_router_logits", False):  # their loss fails on a cached step
        settings["output_router_logits"] = False
    with _narrowed(model, 3, [], True) if narrows else contextlib.nullcontext() as rows:
        model.generate(
            input_ids=ids,
            attention_mask=torch.ones_like(ids),
            use_cache=True,
            logits_processor=[steer],
            **settings,
        )
    return torch.stack(seen)


def _agrees(model: Any) -> bool:
    # Such a model keeps its state in a place of its own, or reorders it in its own way.
    if getattr(model, "_is_stateful", False) or hasattr(model, "_reorder_cache"):
        return False
    try:
        found, expected = _trial(model, True), _trial(model, False)
    except Exception as error:  # each model that cannot take it has its own error
        if is_out_of_memory(error):
            raise
        return False
    rounding = 1e-3 if (autocast_dtype(model.device) or model.dtype) == torch.float32 else 0.1
    spread = (expected - expected.mean(-1, keepdim=True)).norm()
    return found.shape == expected.shape and bool((found - expected).norm() <= rounding * spread)


def open_rows_only(model: Any, examples: int, ends: list[int], by_beams: bool) -> AbstractContextManager[Any]:
    """Around one call of `generate`."""
    if examples == 1 and not by_beams:
        return contextlib.nullcontext()
    if model not in _narrowable:
        _narrowable[model] = _agrees(model)
    return _narrowed(model, examples, ends, by_beams) if _narrowable[model] else contextlib.nullcontext()
