"""Which files belonged to which split."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path, PurePath
from typing import TypeVar

from ignite_lm.data.files import text_encoding
from ignite_lm.data.files.names import SPLITS, is_second_half, looks_like_data, split_folder, split_in, words

_NOT_DATA = re.compile(r"(readme|licen[cs]e|copying|notice|dataset_infos?|dataset_dict)\b|~\$", re.I)
P = TypeVar("P", bound=PurePath)


def is_data(path: PurePath) -> bool:
    return not _NOT_DATA.match(path.name) and looks_like_data(path)


def is_visible(path: PurePath) -> bool:
    return not (any(part.startswith((".", "__")) for part in path.parts) or is_second_half(path))


def _stem(path: PurePath) -> tuple[str, ...]:
    return tuple(word for word in words(path.name) if not split_in(word, alone=True))


def assign(paths: Sequence[P]) -> dict[P, str | None]:
    loose = {path: split_folder(path) or split_in(path.name, alone=False) for path in paths}
    unnamed = Counter(text_encoding.suffix(Path(path)) for path in paths if not loose[path])
    splits_of_stem = defaultdict(set)
    for path in paths:
        splits_of_stem[_stem(path)].add(loose[path])

    def believed(path: P) -> bool:
        plain = split_folder(path) or split_in(path.name, alone=True)
        has_siblings = len(splits_of_stem[_stem(path)] - {None}) > 1
        return (
            bool(plain) or has_siblings or unnamed[text_encoding.suffix(Path(path))] <= max(3, len(paths) / 2)
        )

    return {path: split if split and believed(path) else None for path, split in loose.items()}


def classify(paths: Sequence[P], settled: Collection[str]) -> dict[str, list[P]]:
    split_of = assign([path for path in sorted(paths) if is_visible(path) and is_data(path)])
    found = {s: [path for path in split_of if split_of[path] == s] for s in SPLITS if s not in settled}
    if found.get("train") == []:
        rest = [path for path, split in split_of.items() if split is None]
        found["train"] = [path for path in rest if text_encoding.suffix(Path(path)) == ".txt"] or rest
    return {split: files for split, files in found.items() if files}
