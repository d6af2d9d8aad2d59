"""What a file's name says about it."""

import re
from pathlib import Path, PurePath

from ignite_lm.data.files import records, text_encoding

SPLITS = ("train", "valid", "test")
_NAMES = {
    "train": re.compile("train(ing)?(set|data)?"),
    "valid": re.compile("(valid|val|dev|validation)(set|data)?"),
    "test": re.compile("test(ing)?(set|data)?"),
}
_TEXT = (".txt", ".text", ".md", ".tokens", ".raw")
CONLL = (".conll", ".conllu", ".conll03", ".bio", ".iob", ".iob2")
_PAPERWORK = re.compile(r"(readme|licen[cs]e|copying|notice)(\.(md|txt|rst))?", re.I)
_ABOUT = re.compile(r"(readme|licen[cs]e|copying|changelog)([._-].*)?", re.I)  # left out, and named
_BY_TOOLS = re.compile(r"(dataset_infos?|dataset_dict)\.json|(vocab|merges)\.txt|~\$.*")


def words(name: str) -> list[str]:
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]


def split_in(name: str, alone: bool) -> str | None:
    """The split that a name gives; with `alone`, only if it has no other word."""
    own = [word for word in words(name.split(".")[0] if alone else name) if word != "of"]
    found = [split for split, pattern in _NAMES.items() if any(map(pattern.fullmatch, own))]
    return found[0] if len(found) == 1 and not (alone and len(own) > 1) else None


def split_folder(path: PurePath) -> str | None:
    return next(filter(None, (split_in(part, alone=True) for part in path.parts[:-1])), None)


def is_table(path: PurePath) -> bool:
    return text_encoding.suffix(Path(path)) in (*records.TABLES, *records.ALIGNED)


def looks_like_data(path: PurePath) -> bool:
    ending = text_encoding.suffix(Path(path))
    return ending in ("", *_TEXT) or is_table(path)


def ends_in_a_split(path: PurePath) -> bool:
    """Such as `ptb.valid`."""
    return bool(split_in(text_encoding.suffix(Path(path))[1:], alone=True))


def is_paperwork(path: PurePath) -> bool:
    """The only visible files that are passed over without a word."""
    return bool(_PAPERWORK.fullmatch(path.name))


def is_data(path: PurePath) -> bool:
    is_tagged = text_encoding.suffix(Path(path)) in CONLL
    return (is_tagged or looks_like_data(path)) and not (
        is_paperwork(path) or _ABOUT.fullmatch(path.name) or _BY_TOOLS.fullmatch(path.name)
    )


def is_hidden(path: PurePath) -> bool:
    return any(part.startswith(".") or part in ("__MACOSX", "__pycache__") for part in path.parts)


def is_second_half(path: PurePath) -> bool:
    return text_encoding.suffix(Path(path)) in records.ALIGNED.values()
