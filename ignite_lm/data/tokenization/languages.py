"""Telling a translation model's tokenizer which languages a run has."""

import difflib
import re
from typing import Any

from ignite_lm import console
from ignite_lm.errors import InputError

_CODE = re.compile(r"[a-z]{2,3}_[A-Z][A-Za-z]{1,3}")


def _codes(tokenizer: Any) -> list[str]:
    listed = getattr(tokenizer, "lang_code_to_id", None)
    return list(listed or filter(_CODE.fullmatch, tokenizer.get_added_vocab()))


def _code(asked: str, codes: list[str], option: str) -> str:
    """`de` will do for mBART's `de_DE`."""
    matches = [code for code in codes if asked in (code, code.split("_")[0])]
    if len(matches) != 1:
        close = [code for code in codes if code.startswith(asked[:2])] or difflib.get_close_matches(
            asked, codes
        )
        raise InputError(
            f"{option} {asked} is none of the model's languages. It has {console.some(close or codes, 12)}."
        )
    return matches[0]


def set_languages(tokenizer: Any, source: str | None, target: str | None) -> None:
    if not hasattr(tokenizer, "src_lang") or not (codes := _codes(tokenizer)):
        return
    # A tokenizer always has a source language, so only a target shows that someone chose the two.
    if not (source and target) and not tokenizer.tgt_lang:
        raise InputError(
            "This model translates between many languages. Name yours with --source-lang and --target-lang. "
            f"It has {console.some(codes, 8)}."
        )
    tokenizer.tgt_lang = _code(target or tokenizer.tgt_lang, codes, "--target-lang")
    tokenizer.src_lang = _code(source or tokenizer.src_lang, codes, "--source-lang")
    tokenizer.init_kwargs |= {
        "src_lang": tokenizer.src_lang,
        "tgt_lang": tokenizer.tgt_lang,
    }  # for the export


def target_tag(tokenizer: Any, target: str | None) -> str:
    """What a Marian model with several target languages wants before each source."""
    tags = sorted(getattr(tokenizer, "supported_language_codes", None) or ())
    return f">>{_code(target, [tag[2:-2] for tag in tags], '--target-lang')}<< " if tags and target else ""
