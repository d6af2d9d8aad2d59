"""Lines that start with their label: fastText's `__label__x text`, and `1 text` as SST-2 has it."""

import itertools
import re
from collections.abc import Iterator

from ignite_lm.data.files.columns import Input
from ignite_lm.data.labelled.layout import Labelled, LabelledFile
from ignite_lm.errors import InputError

AFTER_NUMBER = "the line after its number"
_FAST_TEXT, _NUMBERED = re.compile(r"(?<!\S)__label__(\S+)"), re.compile(r"(-?\d{1,3}) ([^\t]+)")


def find(given: Input, numbered: bool) -> LabelledFile | None:
    """A line that starts with a number may be plain text, so that is looked for only if `numbered`."""
    if given.is_table:
        return None
    head = [line.strip() for line in itertools.islice(given.lines(), 200) if line.strip()]
    is_fast_text = 2 * sum(map(bool, map(_FAST_TEXT.search, head))) > len(head)
    if not (is_fast_text or (numbered and head and all(map(_NUMBERED.fullmatch, head)))):
        return None

    def rows() -> Iterator[Labelled]:
        for number, line in enumerate(map(str.strip, given.lines()), 1):
            if is_fast_text:
                labels, text = _FAST_TEXT.findall(line), _FAST_TEXT.sub("", line).strip()
            elif match := _NUMBERED.fullmatch(line):
                labels, text = [match[1]], match[2].strip()
            elif line:
                raise InputError(
                    f"{given.path}, line {number}: the line has no label before its text. Add it."
                )
            else:
                labels, text = [], ""
            if line or given.blanks:
                fields = {"text": text, "label": labels[0] if len(labels) == 1 else labels or None}
                yield Labelled(
                    (text,) if text else (), tuple(dict.fromkeys(labels)) or None, "", number, fields
                )

    return (
        LabelledFile(["the rest of the line"], "__label__", rows())
        if is_fast_text
        else LabelledFile([AFTER_NUMBER], "the number", rows())
    )
