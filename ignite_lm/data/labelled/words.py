"""Raw text to words, and words back to their places in it."""

import itertools
from collections.abc import Collection, Iterator, Sequence

import regex

# Each punctuation mark is a word, and so is each letter of a script without spaces.
_ALONE = r"\p{P}$+<=>^`|~\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
_WORD = regex.compile(rf"[{_ALONE}]\p{{M}}*|[^\s\x1c-\x1f{_ALONE}]+")
Place = tuple[int, int]


def places(text: str, cuts: Collection[int] = ()) -> Iterator[Place]:
    """Where each word starts and ends. A word is also split at `cuts`."""
    for start, end in (match.span() for match in _WORD.finditer(text)):
        inside = [at for at in range(start + 1, end) if at in cuts] if cuts else []
        yield from itertools.pairwise([start, *inside, end])


def split(text: str) -> tuple[str, ...]:
    return tuple(text[start:end] for start, end in places(text))


def located(words: Sequence[str], text: str) -> list[Place]:
    """`text` has these words in this order."""
    found, end = [], 0
    for word in words:
        start = text.index(word, end)
        found.append((start, end := start + len(word)))
    return found
