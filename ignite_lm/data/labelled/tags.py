"""What a tag says: its place in an entity, and the entity's type."""

import re
from collections.abc import Collection, Sequence

_OUTSIDE = ("O", "o", "0", "", "-", "_")
_SPELLINGS = (r"(?P<place>[BIESULM])(?:[-_](?P<type>.+))?", r"(?P<type>.+)[-_](?P<place>[BIESULM])")


def _parsed(tag: str) -> re.Match[str] | None:
    return next(filter(None, (re.fullmatch(pattern, tag, re.I) for pattern in _SPELLINGS)), None)


def mark_entities(tags: Collection[str]) -> bool:
    """Whether these are of the B-/I- kind, in any spelling. Parts of speech are not."""
    places = [
        match["place"].upper() if (match := _parsed(tag)) else "" for tag in tags if tag not in _OUTSIDE
    ]
    return 2 * sum(map(bool, places)) > len(places) and not {"B", "I"}.isdisjoint(places)


def standard(tag: str) -> str:
    """Of such tags: O for `0` or nothing, B-x for `b-x`, `B_x` or `x-B`, and I-x for `M-x`."""
    if tag in _OUTSIDE:
        return "O"
    if not (match := _parsed(tag)):
        return tag
    return "-".join(filter(None, (match["place"].upper().replace("M", "I"), match["type"])))


def marks_an_end(tag: str) -> bool:
    return bool(re.fullmatch("[ELSU](-.+)?", standard(tag)))


def as_begin_or_inside(tag: str) -> str:
    own = standard(tag)
    return ("I" if own[0] in "EL" else "B") + own[1:] if marks_an_end(own) else own


def completed(tags: Collection[str]) -> set[str]:
    """Standard tags, with each type in each place, since other rows may have a longer entity of it."""
    parts = [match for tag in tags if (match := re.fullmatch("([BIESUL])(-.+)?", tag))]
    places = {"I", *(match[1] for match in parts)}
    return {*tags, *(place + (match[2] or "") for match in parts for place in places)}


def spans(tags: Sequence[str], are_entities: bool = True) -> set[tuple[str, int, int]]:
    """Type, first word and last word, by the rules of conlleval and of seqeval's default mode.

    A tag with no B, I, E or S before it, such as a part of speech, is a span of one word.
    So is every tag unless they `are_entities`, since a plain tag may well be named E or S.
    """
    found: list[tuple[str, int, int]] = []
    open_ = False
    for at, tag in enumerate(tags):
        match = are_entities and re.fullmatch(r"([BIESUL])(?:-(.*))?", tag)
        place, name = (match[1], match[2] or "_") if match else ("S", tag)
        if tag != "O" and place in "IEL" and open_ and found[-1][0] == name:
            found[-1] = (name, found[-1][1], at)
        elif tag != "O":
            found.append((name, at, at))
        open_ = tag != "O" and place in "BI"
    return set(found)
