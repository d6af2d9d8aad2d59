"""How to generate, with no setting taken from a checkpoint unasked."""

import copy
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

import torch
from transformers import GenerationConfig

from ignite_lm.config import json_schema
from ignite_lm.config.option import flag
from ignite_lm.data.tokenization.codec import Codec
from ignite_lm.errors import InputError
from ignite_lm.models.loading import usable_positions

_SAMPLING = ("temperature", "top_p", "top_k")
_MAY_BE_ZERO = ("temperature", "top_k", "min_new_tokens", "no_repeat_ngram_size")
_FRACTIONAL = ("temperature", "top_p", "length_penalty", "repetition_penalty")
_OF_A_CALL = ("streamer", "seed", "rows", "log_probs")  # which are no options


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
    json_schema: str | None = None

    streamer: Any = None  # as transformers' generate takes it
    # A sample follows from these numbers, its row's, and which of the row's samples it is.
    seed: tuple[int, ...] = ()
    rows: Sequence[int] = ()  # of each prompt in all the input
    log_probs: bool = False

    def __post_init__(self) -> None:
        if self.json_schema is not None:
            object.__setattr__(self, "json_schema", json_schema.checked(self.json_schema))
        for name, value in self._numbers().items():
            if not isinstance(value, int | float) or not math.isfinite(value):
                raise InputError(f"{flag(name)} must be a finite number, not {value!r}.")
            if name != "length_penalty" and (value < 0 or (value == 0 and name not in _MAY_BE_ZERO)):
                raise InputError(f"{flag(name)} must be {'at least' if name in _MAY_BE_ZERO else 'above'} 0.")
            if name not in _FRACTIONAL and not isinstance(value, int):
                raise InputError(f"{flag(name)} must be a whole number, not {value!r}.")
            if name == "top_p" and value > 1:
                raise InputError(f"--top-p must be at most 1, not {value}.")

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> "Decoding":
        names = [field.name for field in fields(cls) if field.name not in _OF_A_CALL]
        if unknown := options.keys() - {*names, "streamer"}:
            raise InputError(f"Decoding has no option {min(unknown)}. Choose from {', '.join(names)}.")
        return cls(**options)

    def given(self) -> dict[str, Any]:
        return {name: v for name, v in vars(self).items() if v is not None and name not in _OF_A_CALL}

    def _numbers(self) -> dict[str, Any]:
        return {name: value for name, value in self.given().items() if name != "json_schema"}

    @property
    def samples(self) -> bool:
        return self.temperature != 0 and bool(self.temperature or self.top_p or self.top_k)

    def seeded(self) -> "Decoding":
        """With a seed from torch's generator, if it samples and has none."""
        return (
            replace(self, seed=(int(torch.randint(1 << 62, ())),)) if self.samples and not self.seed else self
        )

    def overrides(self) -> dict[str, Any]:
        """In transformers' words."""
        changed = {name: value for name, value in self._numbers().items() if name not in _SAMPLING}
        changed["num_beams"] = changed.pop("beam_size", None)
        if self.samples:
            changed |= {"do_sample": True, "num_beams": self.beam_size or 1, "top_k": self.top_k or 0}
            changed |= {"temperature": self.temperature and float(self.temperature), "top_p": self.top_p}
        changed["repetition_penalty"] = self.repetition_penalty and float(self.repetition_penalty)
        return {name: value for name, value in changed.items() if value is not None}


def _checked(own: Any, overrides: dict[str, Any]) -> Any:
    """A copy of `own` with the overrides, and with enough beams for the n best."""
    settings = copy.copy(own)
    vars(settings).update(overrides)
    wanted = settings.num_return_sequences = settings.num_return_sequences or 1
    beams = settings.num_beams = settings.num_beams or 1
    if wanted > beams and (beams > 1 or not settings.do_sample):
        if "num_beams" in overrides:
            raise InputError(
                f"--num-return-sequences {wanted} needs as many beams. Raise --beam-size, or sample."
            )
        settings.num_beams = wanted
    if overrides.get("length_penalty") not in (None, 1) and settings.num_beams == 1:
        raise InputError("--length-penalty chooses among beams. Add --beam-size.")
    if (settings.min_new_tokens or 0) > settings.max_new_tokens:
        raise InputError(
            f"--min-new-tokens is above the {settings.max_new_tokens} of --max-new-tokens. Raise that."
        )
    settings.eos_token_id = listed(settings.eos_token_id)
    return settings


def settings_for(model: Any, decoding: Decoding) -> Any:
    """A GenerationConfig."""
    return _checked(model.generation_config, decoding.overrides())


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
