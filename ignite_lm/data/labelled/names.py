"""Which of a model's labels a file's label means."""

import functools
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence

from ignite_lm.data.labelled import tags

UNLABELLED = "-1"
# Where a run's names came from, as its opening lines say it.
OPTION, FILE, MODEL, ROWS = "--label-names", "the file", "the model", "the rows"
MODELS_ROWS = "the model's training rows"


def number(text: str) -> float | None:
    """With a decimal comma too, but not where that may separate thousands."""
    try:
        value = float(re.sub(r"^(-?\d+),(?!\d{3}$)(\d+)$", r"\1.\2", text))
    except ValueError:
        return None
    return value if math.isfinite(value) else None


def folded(label: str) -> str:
    """What labels that look alike share: `Very good` and `very_good`, or `1`, `1.0` and `LABEL_1`."""
    text = "_".join(unicodedata.normalize("NFKC", label).casefold().split())
    return match[1] if (match := re.fullmatch(r"(?:label_)?(-?\d+)(?:\.0*)?(?:e\+?0+)?", text)) else text


def are_placeholders(names: Sequence[str]) -> bool:
    return list(map(folded, names)) == list(map(str, range(len(names))))


class Names:
    """A model's labels, in the order of its outputs."""

    def __init__(self, names: Sequence[str], problem: str, origin: str = "") -> None:
        self.names, self.problem, self.origin = tuple(names), problem, origin
        self.identity = (self.names, problem, origin)
        self.ids = {name: at for at, name in enumerate(names)}
        self.mark_entities = problem == "tags" and tags.mark_entities(names)
        self._only_b_and_i = self.mark_entities and not any(map(tags.marks_an_end, names))
        counts = Counter(map(self._key, names))
        self._alike = {self._key(name): name for name in names if counts[self._key(name)] == 1}
        self._are_numbers = any(key.lstrip("-").isdecimal() for key in counts)
        self.read = functools.lru_cache(1 << 16)(self._read)

    def _key(self, label: str) -> str:
        return folded(tags.standard(label) if self.mark_entities else label)

    def by_name(self, label: str) -> str | None:
        found = label if label in self.ids else self._alike.get(self._key(label))
        return found or (
            self._alike.get(folded(tags.as_begin_or_inside(label))) if self._only_b_and_i else None
        )

    def _read(self, label: str, numbered: bool) -> str:
        """With `numbered`, a number is a place among the names. A label that is unknown stays as it is."""
        key = folded(label)
        if numbered and not self._are_numbers and key.isdecimal() and int(key) < len(self.names):
            return self.names[int(key)]
        return self.by_name(label) or (tags.standard(label) if self.mark_entities else label)

    def of_file(self, written: Sequence[str], declared: Sequence[str]) -> dict[str, str | None]:
        """What each label that a file has means, or None for the mark of a row that has no label.

        `declared` are the file's own names for its numbers. Names from --label-names may replace them.
        """
        if self.problem == "regression":
            return dict.fromkeys(written) if list(map(folded, written)) == [UNLABELLED] else {}
        if (self.origin == OPTION or are_placeholders(self.names)) and not any(map(self.by_name, declared)):
            declared = ()
        # Among B- and I- tags, 0 is a way to write O.
        numbered = not (self.mark_entities and tags.mark_entities(written))
        numbered &= self.origin in (OPTION, FILE, MODEL)  # names from the rows have no order of their own
        found: dict[str, str | None] = {}
        for label in written:
            name = self.read(declared_name(label, declared), numbered)
            is_mark = folded(name) == UNLABELLED and name not in self.ids and self.problem != "tags"
            found[label] = None if is_mark else name
        return found

    def outputs_for(self, labels: Sequence[str], renamed: bool) -> list[int | None]:
        """Which of these outputs stands for each label. With `renamed`, other names go by their places."""
        found = [self.ids.get(self.by_name(label) or "") for label in labels]
        if renamed and len(labels) == len(self.names) and set(found) == {None}:
            return list(range(len(labels)))
        return found


def declared_name(label: str, declared: Sequence[str]) -> str:
    return (
        declared[int(key)]
        if declared and (key := folded(label)).isdecimal() and int(key) < len(declared)
        else label
    )
