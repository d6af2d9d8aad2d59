"""Trying a tokenizer on the user's own text."""

from collections import Counter
from collections.abc import Callable, Iterable

from ignite_lm import console
from ignite_lm.data.tokenization.codec import Codec

_OPENING = 4000  # characters of each text
_MOST_TRIED = 5000  # different characters


def report_lost(texts: Iterable[str], encode: Callable[[str], list[int]], codec: Codec, what: str) -> None:
    """Name the characters that become the unknown token, vanish, or turn into a space."""
    counts = Counter(character for text in texts for character in text[:_OPENING])
    without = (encode("aa"), encode("a a"))

    def is_lost(character: str) -> bool:
        ids = encode(f"a{character}a")
        is_space = character.isspace() and character not in "\n\t"
        return codec.unknown_id in ids or (ids in without and not is_space)

    if lost := {character: n for character, n in counts.most_common(_MOST_TRIED) if is_lost(character)}:
        first, fraction = repr(next(iter(lost))), sum(lost.values()) / counts.total()
        console.notice(
            f"The tokenizer loses {console.some(map(repr, lost), 12)}: {fraction:.2%} "
            f"of the characters of the {what}. The model cannot read or generate them. "
            f"Add each with --add-token, as in --add-token {first}, or choose another model."
        )
