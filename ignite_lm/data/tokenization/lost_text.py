"""Trying a tokenizer on the user's own text."""

from collections import Counter
from collections.abc import Callable, Sequence

from ignite_lm import console
from ignite_lm.data.tokenization.codec import Codec
from ignite_lm.errors import InputError

_OPENING = 4000  # characters of each text
_MOST_TRIED = 5000  # different characters
_MOST_LOST = 0.1  # of the characters
_MOST_SPOILT = 0.2  # of the targets, which the model can then never give
_MULTILINGUAL = {
    "masked": "FacebookAI/xlm-roberta-base or sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
    "seq2seq": "google/mt5-small",
    "causal": "Qwen/Qwen2.5-0.5B",
}


def _lost(counts: Counter[str], encode: Callable[[str], list[int]], codec: Codec) -> dict[str, int]:
    """The characters that become the unknown token, vanish, or turn into a space."""
    without = (encode("aa"), encode("a a"))
    if codec.unknown_id in without[0]:  # it has whole words, and cannot be tried by the character
        return {}

    def is_lost(character: str) -> bool:
        ids = encode(f"a{character}a")
        return codec.unknown_id in ids or ids in without

    return {character: n for character, n in counts.most_common(_MOST_TRIED) if is_lost(character)}


def check_readable(texts: Sequence[str], codec: Codec, lm_type: str, are_targets: bool) -> None:
    """Refuse a tokenizer that loses much of the text. A few lost characters are named."""
    counts = Counter("".join(text[:_OPENING] for text in texts))
    for space in [character for character in counts if character.isspace()]:
        if not (are_targets and space in "\n\t"):
            del counts[space]
    if not (lost := _lost(counts, codec.encode_target if are_targets else codec.encode, codec)):
        return
    what, listed = "targets" if are_targets else "texts", console.some(map(repr, lost), 12)
    visible = {character: n for character, n in lost.items() if not character.isspace()}
    fraction = sum(n for character, n in lost.items() if character.isalpha()) / counts.total()
    if fraction > _MOST_LOST:
        raise InputError(
            f"The tokenizer cannot read {fraction:.0%} of the characters of the {what}: {listed}. "
            f"Choose a --model that knows their script, such as {_MULTILINGUAL[lm_type]}."
        )
    spoilt = sum(not visible.keys().isdisjoint(text[:_OPENING]) for text in texts) / len(texts)
    remedy = " ".join(f"--add-token {character!r}" for character in list(visible or lost)[:5])
    if are_targets and spoilt > _MOST_SPOILT:
        raise InputError(
            f"The model cannot write {listed}, and {spoilt:.0%} of the targets have such a character. "
            f"Add each, as in {remedy}, or choose another --model."
        )
    console.remark(
        f"The tokenizer loses {listed}: {sum(lost.values()) / counts.total():.2%} of the characters of the "
        f"{what}. Each can be added, as in {remedy}."
    )
