"""Which files belong to which split."""

import glob
import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import TypeVar

from ignite_lm import console
from ignite_lm.config.schema import Config
from ignite_lm.data.cache import Cache, digest
from ignite_lm.data.files import hub, records, text_encoding
from ignite_lm.errors import InputError

SPLITS = ("train", "valid", "test")
WIKITEXT = {
    f"wikitext-{size}{raw}{version}": f"hf:Salesforce/wikitext:wikitext-{size}{raw}-v1"
    for size in (2, 103)
    for raw in ("", "-raw")
    for version in ("", "-v1")
}
_NAMES = {
    "train": re.compile("train(ing)?(set|data)?"),
    "valid": re.compile("(valid|val|dev|validation)(set|data)?"),
    "test": re.compile("test(ing)?(set|data)?"),
}
_DATA = (".txt", ".text", ".md", ".tokens", ".raw", *records.TABLES, *records.ALIGNED)
_NOT_DATA = re.compile(r"(readme|licen[cs]e|copying|notice|dataset_infos?|dataset_dict)\b|~\$", re.I)
_SHARD = re.compile(r"-[0-9a-f]{16}|(?<![vV\d])\d+")  # not a version, as in train_v2
P = TypeVar("P", bound=PurePath)


@dataclass(frozen=True)
class Splits:
    name: str
    files: dict[str, list[Path]]

    @property
    def is_wikitext(self) -> bool:
        return self.name in WIKITEXT or self.name in WIKITEXT.values()

    def contents(self, split: str, cache: Cache) -> list[str]:
        """A hash of each of the split's files."""
        files = [side for path in self.files[split] for side in (path, records.partner(path)) if side]
        return [cache.content(path) for path in files]

    def fingerprint(self, cache: Cache) -> str:
        return digest({split: self.contents(split, cache) for split in self.files})


def _words(name: str) -> list[str]:
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]


def _split_in(name: str, alone: bool) -> str | None:
    """The split that a name gives; with `alone`, only if it has no other word."""
    words = [word for word in _words(name.split(".")[0] if alone else name) if word != "of"]
    found = [split for split, pattern in _NAMES.items() if any(map(pattern.fullmatch, words))]
    return found[0] if len(found) == 1 and not (alone and len(words) > 1) else None


def _split_folder(path: PurePath) -> str | None:
    return next(filter(None, (_split_in(part, alone=True) for part in path.parts[:-1])), None)


def _is_data(path: PurePath) -> bool:
    ending = text_encoding.suffix(Path(path))
    named_only = ending == "" or bool(_split_in(ending, alone=True))  # `train`, `ptb.valid`
    return not _NOT_DATA.match(path.name) and (ending in _DATA or named_only)


def _is_visible(path: PurePath) -> bool:
    """Not hidden, and not the second half of a pair of aligned files."""
    hidden = any(part.startswith((".", "__")) for part in path.parts)
    return not hidden and text_encoding.suffix(Path(path)) not in records.ALIGNED.values()


def _assign(paths: Sequence[P]) -> dict[P, str | None]:
    """The split that each name gives. In a collection of documents, train-station.txt is just another one."""
    loose = {path: _split_folder(path) or _split_in(path.name, alone=False) for path in paths}
    unnamed = Counter(text_encoding.suffix(Path(path)) for path in paths if not loose[path])
    splits_of_stem = defaultdict(set)
    for path in paths:
        splits_of_stem[_stem(path)].add(loose[path])

    def believed(path: P) -> bool:
        plain = _split_folder(path) or _split_in(path.name, alone=True)
        has_siblings = len(splits_of_stem[_stem(path)] - {None}) > 1
        return (
            bool(plain) or has_siblings or unnamed[text_encoding.suffix(Path(path))] <= max(3, len(paths) / 2)
        )

    return {path: split if split and believed(path) else None for path, split in loose.items()}


def _stem(path: PurePath) -> tuple[str, ...]:
    return tuple(word for word in _words(path.name) if not _split_in(word, alone=True))


def _say_ignored(paths: Iterable[PurePath], where: str) -> None:
    if ignored := sorted(path for path in paths if not _NOT_DATA.match(path.name)):
        console.notice(f"Ignoring {console.some(ignored)} in {where}.")


def classify(paths: Sequence[P], where: str, settled: Collection[str] = ()) -> dict[str, list[P]]:
    """Sort the files of a folder, given relative to it, into the splits that no option has `settled`."""
    visible = sorted(filter(_is_visible, paths))
    split_of = _assign(list(filter(_is_data, visible)))
    found = {s: [path for path in split_of if split_of[path] == s] for s in SPLITS if s not in settled}
    for split, files in found.items():
        if len({_split_folder(path) or _SHARD.sub("", str(path)) for path in files}) > 1:
            raise InputError(
                f"{where} has several candidates for the {split} split: {console.some(files, 10)}. "
                f"Name the one you mean with --{split}."
            )
    if found.get("train") == []:
        rest = [path for path, split in split_of.items() if split is None]
        found["train"] = [path for path in rest if text_encoding.suffix(Path(path)) == ".txt"] or rest
    _say_ignored(set(visible).difference(*found.values()), where)
    return {split: files for split, files in found.items() if files}


def _under(folder: Path) -> list[Path]:
    """The files, through links too, but not those of runs that were written there."""
    found, seen = [], set()
    for parent, folders, names in os.walk(folder, followlinks=True):
        is_run = "config.json" in names and not {".lock", "history.jsonl"}.isdisjoint(names)
        if is_run or (real := os.path.realpath(parent)) in seen:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        found += [path.relative_to(folder) for name in names if (path := Path(parent, name)).is_file()]
    return sorted(found)


def _expand(spec: str, option: str) -> list[Path]:
    path = Path(spec).expanduser()
    if path.is_file():
        return [path]
    if path.is_dir():
        visible = list(filter(_is_visible, _under(path)))
        files = [path / file for file in visible if _is_data(file)]
        _say_ignored((file for file in visible if not _is_data(file)), spec)
    elif path.exists():
        raise InputError(f"{option} {spec} is a pipe or a device, and data is read twice. Give a file.")
    else:
        matches = map(Path, sorted(glob.glob(str(path), recursive=True)))
        files = [match for match in matches if match.is_file() and _is_visible(Path(match.name))]
    if not files:
        others = ", `sample`, wikitext-2 or hf:REPO" if option == "--data" else ""
        raise InputError(f"{option} {spec}: found no data file. Give a file, a folder, a glob{others}.")
    return files


def _discover(data: str, named: dict[str, list[Path]]) -> dict[str, list[Path]]:
    """The splits in --data, but for those that options have `named`, and their files."""
    folder, taken = Path(data).expanduser(), {path.resolve() for paths in named.values() for path in paths}
    if data.startswith("hf:") or (data in WIKITEXT and not folder.exists()):
        repo = hub.Repository(WIKITEXT.get(data, data))
        return {split: repo.download(files) for split, files in classify(repo.files(), data, named).items()}
    if folder.is_dir():
        paths = [path for path in _under(folder) if (folder / path).resolve() not in taken]
        return {split: [folder / f for f in files] for split, files in classify(paths, data, named).items()}
    if len(files := _expand(data, "--data")) == 1:
        return {"train": files}
    common, found = os.path.commonpath(files), defaultdict(list)
    for path, split in _assign([f.relative_to(common) for f in files if f.resolve() not in taken]).items():
        found[split or "train"].append(common / path)
    return dict(found)


def find_splits(config: Config, sample: Callable[[], dict[str, list[Path]]]) -> Splits:
    """The files that --data, --train, --valid and --test name."""
    data = config.data
    named = {split: _expand(spec, f"--{split}") for split in SPLITS if (spec := getattr(config, split))}
    files = (sample() if data == "sample" else _discover(data, named) if data else {}) | named
    if "train" not in files and (config.trains or not files):
        has = f" It has only {' and '.join(files)}." if files else ""
        raise InputError(f"Found no training data in {data or 'the options'}.{has} Name it with --train.")
    for split, paths in files.items():
        filled = [path for path in paths if os.path.getsize(path)]
        if not filled:
            raise InputError(f"{console.some(paths)} is empty. The {split} split needs some data.")
        if len(filled) < len(paths):
            console.notice(f"Ignoring the empty {console.some(sorted(set(paths) - set(filled)))}.")
        files[split] = filled
    name = data or config.train or config.valid or config.test or ""
    return Splits(name, {split: files[split] for split in SPLITS if split in files})
