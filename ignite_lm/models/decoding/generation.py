"""Prompts in, and outputs out: by our own loop, or for beams and unusual models by transformers'."""

import inspect
import itertools
import threading
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ignite_lm.config.json_schema import FREE
from ignite_lm.data.tokenization.codec import Codec
from ignite_lm.models.decoding import loop
from ignite_lm.models.decoding.choosing import Chooser
from ignite_lm.models.decoding.grammar import Grammar, Masks
from ignite_lm.models.decoding.settings import Decoding, settings_for
from ignite_lm.models.patches import global_state
from ignite_lm.models.patches.decoding import open_rows_only
from ignite_lm.models.patches.packed_weights import packed_weights

_CPU_CACHE = 1 << 29  # values in the keys and values of a batch, if every row reached the limit
_ROWS = 256  # in a batch, beyond which a CPU gains nothing
_ONE_PASS = 8192  # tokens of prompts, where they go through the model together
# A model is patched for the length of one call, so threads that share it take turns.
_locks: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


class Generated(NamedTuple):
    ids: list[int]  # without the end token
    end: int | None  # None if it reached the limit first
    log_probs: list[float]  # if they were asked for, of the ids and the end, as they were drawn

    @property
    def at_limit(self) -> bool:
        return self.end is None


def _most_tokens(model: Any) -> int:
    """That a batch's cache may hold."""
    shape = model.config.get_text_config(decoder=True)
    heads = getattr(shape, "num_attention_heads", 1)
    shared = getattr(shape, "num_key_value_heads", None)
    share = shared / heads if isinstance(shared, int) and isinstance(heads, int) else 1
    width = 2 * getattr(shape, "num_hidden_layers", 1) * getattr(shape, "hidden_size", 1) * share
    on_gpu = model.device.type == "cuda"
    values = torch.cuda.get_device_properties(model.device).total_memory // 16 if on_gpu else _CPU_CACHE
    return int(values / width)


def _batches(model: Any, lengths: Sequence[int], settings: Any) -> Iterator[list[int]]:
    """Prompts of like length go together."""
    # Padding would count as repeated tokens, and would shift a model that cannot be told its positions.
    is_shifted = loop.knows(model) and "position_ids" not in inspect.signature(model.forward).parameters
    is_shifted |= model.config.model_type == loop.SEES_AHEAD
    apart = not model.config.is_encoder_decoder and (settings.no_repeat_ngram_size or is_shifted)
    by_length = sorted(range(len(lengths)), key=lambda row: -lengths[row])
    for _, group in itertools.groupby(by_length, lambda row: lengths[row] if apart else 0):
        rows, copies = list(group), max(settings.num_beams, settings.num_return_sequences)
        size = min(_ROWS, _most_tokens(model) // (lengths[rows[0]] + settings.max_new_tokens)) // copies
        if model.config.is_encoder_decoder or settings.num_beams > 1 or not loop.knows(model):
            size = min(size, _ONE_PASS // lengths[rows[0]])
        # Sampled beams draw from torch's generator, which a batch would share.
        size = 1 if settings.do_sample and settings.num_beams > 1 else max(1, size)
        yield from (batch.tolist() for batch in np.array_split(rows, -(-len(rows) // size)))


def _padded(model: Any, prompts: Sequence[Sequence[int]], settings: Any) -> tuple[Tensor, Tensor]:
    width, continues = max(map(len, prompts)), not model.config.is_encoder_decoder
    ids = torch.full((len(prompts), width), settings.pad_token_id)
    mask = torch.zeros_like(ids)
    for row, prompt in enumerate(prompts):
        if continues and settings.repetition_penalty:
            ids[row] = int(prompt[0])  # it is penalised anyway, and the padding may be the end token
        # A model that continues its input needs the padding on the left.
        place = slice(width - len(prompt), width) if continues else slice(len(prompt))
        ids[row, place], mask[row, place] = torch.tensor(prompt), 1
    return ids, mask


def _by_transformers(model: Any, ids: Tensor, mask: Tensor, settings: Any, **more: Any) -> Tensor:
    by_beams = settings.num_beams > 1
    if getattr(model.config, "output_router_logits", False):  # their loss fails on a cached step
        more["output_router_logits"] = False
    caches = not (by_beams and model.config.model_type == "minimax")  # whose cache loses track of the beams
    with open_rows_only(model, len(ids), settings.eos_token_id, by_beams):
        return model.generate(
            input_ids=ids.to(model.device),
            attention_mask=mask.to(model.device),
            **settings.to_diff_dict() | {"use_cache": caches} | more,
        )


def _generate_batch(
    model: Any,
    prompts: Sequence[Sequence[int]],
    keys: Sequence[tuple[int, ...]],
    settings: Any,
    grammar: Grammar | None,
    decoding: Decoding,
) -> Iterator[Generated]:
    (ids, mask), copies = _padded(model, prompts, settings), settings.num_return_sequences
    forced = model.config.is_encoder_decoder and settings.forced_bos_token_id is not None
    start = 1 + forced if model.config.is_encoder_decoder else ids.shape[1]
    streamer = decoding.streamer if copies == 1 else None
    if settings.num_beams > 1:
        with global_state.preserved(model.device):
            torch.manual_seed(int(np.random.SeedSequence(keys[0]).generate_state(1)[0]))
            masks = [Masks(grammar, start)] if grammar else []
            beams = _by_transformers(model, ids, mask, settings, logits_processor=masks)
        rows: list[tuple[list[int], list[float]]] = [(row, []) for row in beams[:, start:].tolist()]
    else:
        draws = [(*key, draw) for key in keys for draw in range(copies)]
        chooser = Chooser(settings, draws, grammar, start, decoding.log_probs)
        if loop.knows(model):
            loop.decode(model, ids, mask, settings, chooser, streamer)
        else:
            greedy = dict.fromkeys(("temperature", "top_k", "top_p")) | {
                "do_sample": False,
                "num_return_sequences": 1,
            }
            ids, mask = ids.repeat_interleave(copies, 0), mask.repeat_interleave(copies, 0)
            _by_transformers(
                model, ids, mask, settings, logits_processor=[chooser], streamer=streamer, **greedy
            )
        rows = [(tokens[forced:], log_probs[forced:]) for tokens, log_probs in chooser.chosen()]
    for tokens, log_probs in rows:
        size = next((at for at, token in enumerate(tokens) if token in settings.eos_token_id), len(tokens))
        end = tokens[size] if size < len(tokens) else None
        yield Generated(tokens[:size], end, log_probs[: size + 1] if decoding.log_probs else [])


@torch.no_grad()
def generate(
    model: Any, prompts: Sequence[Sequence[int]], decoding: Decoding | None = None, codec: Codec | None = None
) -> list[Generated]:
    """What the model generates after each prompt. A prompt's outputs are together. A schema needs `codec`."""
    decoding = (decoding or Decoding()).seeded()
    settings, schema = settings_for(model, decoding), decoding.json_schema
    grammar = Grammar(schema, codec, settings.eos_token_id) if codec and schema and schema != FREE else None
    places, copies = decoding.rows or range(len(prompts)), settings.num_return_sequences
    found: dict[int, list[Generated]] = {}
    with _locks.setdefault(model, threading.RLock()), packed_weights(model):
        for rows in _batches(model, list(map(len, prompts)), settings):
            keys = [(*decoding.seed, places[row]) for row in rows]
            outputs = _generate_batch(
                model, [prompts[row] for row in rows], keys, settings, grammar, decoding
            )
            found |= {row: list(itertools.islice(outputs, copies)) for row in rows}
    return [output for row in sorted(found) for output in found[row]]
