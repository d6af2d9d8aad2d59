"""Batched decoding, with no setting taken from a checkpoint unasked."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from transformers import GenerationConfig

from ignite_lm.config.resolve import flag
from ignite_lm.data.tokenization.codec import Codec
from ignite_lm.errors import InputError
from ignite_lm.models.loading import usable_positions


@dataclass(frozen=True)
class Decoding:
    """What the `generate` command may change. None keeps the run's own."""

    beam_size: int | None = None
    max_new_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if isinstance(value, float) and not math.isfinite(value):
                raise InputError(f"{flag(name)} must be a finite number, not {value}.")

    def overrides(self) -> dict[str, Any]:
        changed: dict[str, Any] = {"num_beams": self.beam_size, "max_new_tokens": self.max_new_tokens}
        if self.temperature != 0 and (self.temperature or self.top_p):
            changed |= {"do_sample": True, "num_beams": self.beam_size or 1, "top_k": 0}
            changed |= {"temperature": self.temperature, "top_p": self.top_p}
        return {name: value for name, value in changed.items() if value is not None}


class Generated(NamedTuple):
    ids: list[int]
    at_limit: bool


def _listed(ids: int | list[int] | None) -> list[int]:
    return [ids] if isinstance(ids, int) else list(ids or [])


def set_decoding(
    model: Any,
    codec: Codec,
    beam_size: int,
    max_new_tokens: int,
    end_of_turn: int | None = None,
    decoder_start: int | None = None,
    first_token: int | None = None,
) -> None:
    """Replace the checkpoint's settings with ours, keeping only its token ids. They are exported too."""
    old = model.generation_config
    ends = [
        codec.end_id,
        *_listed(end_of_turn),
        *(_listed(old.eos_token_id) if codec.tokenizer.chat_template else []),
    ]
    if model.config.is_encoder_decoder and decoder_start is None:
        decoder_start = _declared_start(model)
    model.generation_config = GenerationConfig(
        num_beams=beam_size,
        max_new_tokens=max_new_tokens,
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
    """What the model generates after each prompt, up to its end token."""
    if not prompts:
        return []
    settings, continues = model.generation_config, not model.config.is_encoder_decoder
    width = max(map(len, prompts))
    ids = torch.full((len(prompts), width), settings.pad_token_id)
    mask = torch.zeros_like(ids)
    for row, prompt in enumerate(prompts):
        # A model that continues its input needs the padding on the left.
        place = slice(width - len(prompt), width) if continues else slice(len(prompt))
        ids[row, place], mask[row, place] = torch.tensor(prompt), 1
    if getattr(model.config, "output_router_logits", False):  # their loss fails on a cached step
        overrides |= {"output_router_logits": False}
    sequences = model.generate(
        input_ids=ids.to(model.device), attention_mask=mask.to(model.device), use_cache=True, **overrides
    )
    ends, generated = _listed(overrides.get("eos_token_id", settings.eos_token_id)), []
    for tokens in sequences[
        :, width if continues else 1 + (settings.forced_bos_token_id is not None) :
    ].tolist():
        end = next((at for at, token in enumerate(tokens) if token in ends), None)
        generated.append(Generated(tokens[:end], end is None))
    return generated
