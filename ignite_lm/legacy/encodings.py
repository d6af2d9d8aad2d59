"""Guesses at a file's encoding, which released commands rely on. They are frozen: add none."""

import re
from collections.abc import Iterable

import regex

# What other code pages look like when they are read as Windows-1252.
_NOT_WESTERN = regex.compile(
    r"[ðþýÐÞÝ¤¦¨¬¯¸ˆ˜]"  # Turkish, Czech, or signs that prose does not use
    r"|(?:(?![’‘“”«»…–—\xa0])[^\x00-\x7f]){4}"  # a script that is not Latin
    r"|\p{Ll}[\p{Lu}--\x00-\x7f]"  # a capital inside a word
    r"|\p{L}[^\p{L}\x00-\x7f’‘“”«»…–—\xa0\xad´·°®™]\p{L}"  # a sign inside a word
    r"|\p{L}{3}[¹³¿¼½¾±¶¥]|(?<!\S)[¹³¾]\p{L}|\p{L}ì\p{L}",  # Polish and Czech letters
    regex.V1,
)
_MULTIBYTE_UTF8 = re.compile(rb"[\xc2-\xdf][\x80-\xbf]|[\xe0-\xef][\x80-\xbf]{2}|[\xf0-\xf4][\x80-\xbf]{3}")


def is_plainly_western(blocks: Iterable[bytes]) -> bool:
    high = total = 0
    for block in blocks:
        text = block.decode("cp1252", errors="replace")
        if "\ufffd" in text or _MULTIBYTE_UTF8.search(block) or _NOT_WESTERN.search(text):
            return False
        high, total = high + len(text) - len(text.encode("ascii", errors="ignore")), total + len(text)
    return high <= max(3, 0.15 * total)


def unmarked_utf16(head: bytes) -> str | None:
    even, odd = head[0::2].count(0), head[1::2].count(0)
    if max(even, odd) > len(head) / 16 and min(even, odd) <= max(even, odd) / 20:
        return "utf-16-be" if even > odd else "utf-16-le"
    return None
