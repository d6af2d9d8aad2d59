"""Batched decoding, with no setting taken from a checkpoint unasked."""

import math
import threading
import weakref
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

import torch
from transformers import GenerationConfig

from ignite_lm.config.option import flag
from ignite_lm.data.tokenization.codec import Codec
from ignite_lm.errors import InputError
from ignite_lm.models.loading import usable_positions
from ignite_lm.models.patches.decoding import open_rows_only
from ignite_lm.models.patches.packed_weights import packed_weights

_SAMPLING = ("temperature", "top_p", "top_k")
_MAY_BE_ZERO = ("temperature", "top_k", "min_new_tokens", "no_repeat_ngram_size")
# A model is patched for the length of one call, so threads that share it take turns.
_locks: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class Decoding:
    """How to generate. None keeps the run's own setting."""

    beam_size: int | None = None
    max_new_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_new_tokens: int | None = None
    length_penalty: float | None = None
    repetition_penalty: float | None = None
    no_repeat_ngram_size: int | None = None
    num_return_sequences: int | None = None
    streamer: Any = None  # as transformers' generate takes it

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if name == "streamer" or value is None:
                continue
            if not isinstance(value, int | float) or not math.isfinite(value):
                raise InputError(f"{flag(name)} must be a finite number, not {value!r}.")
            if name != "length_penalty" and (value < 0 or (value == 0 and name not in _MAY_BE_ZERO)):
                raise InputError(f"{flag(name)} must be {'at least' if name in _MAY_BE_ZERO else 'above'} 0.")

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> "Decoding":
        names = [field.name for field in fields(cls)]
        if unknown := options.keys() - names:
            raise InputError(f"Decoding has no option {min(unknown)}. Choose from {', '.join(names[:-1])}.")
        return cls(**options)

    def overrides(self) -> dict[str, Any]:
        """In transformers' words."""
        changed = {name: value for name, value in vars(self).items() if name not in _SAMPLING}
        changed["num_beams"] = changed.pop("beam_size")
        if self.temperature != 0 and (self.temperature or self.top_p or self.top_k):
            changed |= {"do_sample": True, "num_beams": self.beam_size or 1, "top_k": self.top_k or 0}
            changed |= {"temperature": self.temperature and float(self.temperature), "top_p": self.top_p}
        changed["repetition_penalty"] = self.repetition_penalty and float(self.repetition_penalty)
        return {name: value for name, value in changed.items() if value is not None}


def _checked(settings: Any, overrides: dict[str, Any]) -> dict[str, Any]:
    """`overrides`, with enough beams for the n best."""

    def value(name: str) -> Any:
        return overrides.get(name, getattr(settings, name))

    wanted, beams = value("num_return_sequences") or 1, value("num_beams")
    if wanted > beams and (beams > 1 or not value("do_sample")):
        if "num_beams" in overrides:
            raise InputError(
                f"--num-return-sequences {wanted} needs as many beams. Raise --beam-size, or sample."
            )
        overrides = overrides | {"num_beams": wanted}
    if overrides.get("length_penalty") not in (None, 1) and value("num_beams") == 1:
        raise InputError("--length-penalty chooses among beams. Add --beam-size.")
    if (value("min_new_tokens") or 0) > value("max_new_tokens"):
        raise InputError(
            f"--min-new-tokens is above the {value('max_new_tokens')} of --max-new-tokens. Raise that."
        )
    return overrides | ({"streamer": None} if value("num_beams") > 1 or wanted > 1 else {})


class Generated(NamedTuple):
    ids: list[int]
    at_limit: bool


def listed(ids: int | list[int] | None) -> list[int]:
    return [ids] if isinstance(ids, int) else list(ids or [])


def set_decoding(
    model: Any,
    codec: Codec,
    decoding: Decoding,
    end_of_turn: int | None = None,
    decoder_start: int | None = None,
    first_token: int | None = None,
) -> None:
    """Replace the checkpoint's settings with ours, keeping only its token ids. They are exported too."""
    old, own = model.generation_config, {name: value for name, value in decoding.overrides().items() if value}
    _checked(GenerationConfig(), own)
    ends = [
        codec.end_id,
        *listed(end_of_turn),
        *(listed(old.eos_token_id) if codec.tokenizer.chat_template else []),
    ]
    if model.config.is_encoder_decoder and decoder_start is None:
        decoder_start = _declared_start(model)
    model.generation_config = GenerationConfig(
        **own,
        do_sample=False,
        eos_token_id=list(dict.fromkeys(ends)),
        pad_token_id=codec.pad_id,
        bos_token_id=codec.start_id,
        decoder_start_token_id=decoder_start,
        forced_bos_token_id=first_token,
        # Marian's decoder starts from the padding token, which it was never trained not to generate.
        bad_words_ids=[[codec.pad_id]] if old.bad_words_ids == [[codec.pad_id]] else None,
    )


def _declared_start(model: Any) -> int:
    ids = (getattr(model.config, "decoder_start_token_id", None), model.config.pad_token_id, 0)
    return next(id_ for id_ in ids if id_ is not None)


def decoder_start(model: Any, labels: list[int]) -> int:
    """The token that the stock model puts before these labels."""
    if shift := getattr(model, "prepare_decoder_input_ids_from_labels", None):
        return int(shift(torch.tensor([labels]))[0, 0])
    return _declared_start(model)


def prompt_room(model: Any, max_length: int, new_tokens: int | None = None) -> int:
    """The longest prompt that leaves the model positions for what it generates."""
    positions, new_tokens = usable_positions(model), new_tokens or model.generation_config.max_new_tokens
    if positions is not None and new_tokens >= positions:
        raise InputError(
            f"--max-new-tokens {new_tokens}: the model has only {positions} positions. Lower it."
        )
    shares_positions = positions is not None and not model.config.is_encoder_decoder
    return min(max_length, positions - new_tokens) if positions and shares_positions else max_length


@torch.no_grad()
def generate(model: Any, prompts: Sequence[Sequence[int]], **overrides: Any) -> list[Generated]:
    """What the model generates after each prompt, up to its end token. A prompt's n best are together."""
    settings, continues = model.generation_config, not model.config.is_encoder_decoder
    overrides = _checked(settings, overrides)
    if getattr(model.config, "output_router_logits", False):  # their loss fails on a cached step
        overrides |= {"output_router_logits": False}
    # transformers looks for repeats in the padding too, so then only prompts of one length go together.
    apart = continues and overrides.get("no_repeat_ngram_size", settings.no_repeat_ngram_size)
    groups = defaultdict(list)
    found: dict[int, list[Generated]] = {}
    for row, prompt in enumerate(prompts):
        groups[len(prompt) if apart else 0].append(row)
    for rows in groups.values():
        batch = _generate_batch(model, [prompts[row] for row in rows], overrides)
        each = len(batch) // len(rows)
        found |= {row: batch[at * each : (at + 1) * each] for at, row in enumerate(rows)}
    return [output for row in sorted(found) for output in found[row]]


def _generate_batch(
    model: Any, prompts: Sequence[Sequence[int]], overrides: dict[str, Any]
) -> list[Generated]:
    settings, continues = model.generation_config, not model.config.is_encoder_decoder
    width = max(map(len, prompts))
    ids = torch.full((len(prompts), width), settings.pad_token_id)
    mask = torch.zeros_like(ids)
    for row, prompt in enumerate(prompts):
        if continues and overrides.get("repetition_penalty", settings.repetition_penalty):
            ids[row] = int(prompt[0])  # it is penalised anyway, and the padding may be the end token
        # A model that continues its input needs the padding on the left.
        place = slice(width - len(prompt), width) if continues else slice(len(prompt))
        ids[row, place], mask[row, place] = torch.tensor(prompt), 1
    ends, generated = listed(overrides.get("eos_token_id", settings.eos_token_id)), []
    by_beams = (overrides.get("num_beams", settings.num_beams) or 1) > 1
    caches = not (by_beams and model.config.model_type == "minimax")  # whose cache loses track of the beams
    with (
        _locks.setdefault(model, threading.RLock()),
        open_rows_only(model, len(prompts), ends, by_beams),
        packed_weights(model),
    ):
        sequences = model.generate(
            input_ids=ids.to(model.device),
            attention_mask=mask.to(model.device),
            use_cache=caches,
            **overrides,
        )
    first = width if continues else 1 + (settings.forced_bos_token_id is not None)
    for tokens in sequences[:, first:].tolist():
        end = next((at for at, token in enumerate(tokens) if token in ends), None)
        generated.append(Generated(tokens[:end], end is None))
    return generated
