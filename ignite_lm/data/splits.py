"""Which files belong to which split."""

import glob
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import TypeVar

from ignite_lm import console
from ignite_lm.config import Config
from ignite_lm.data import decoding, hub, records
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
P = TypeVar("P", bound=PurePath)


@dataclass(frozen=True)
class Splits:
    name: str
    files: dict[str, list[Path]]

    @property
    def is_wikitext(self) -> bool:
        return self.name in WIKITEXT or self.name in WIKITEXT.values()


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
    ending = decoding.suffix(Path(path))
    named_only = ending == "" or bool(_split_in(ending, alone=True))  # `train`, `ptb.valid`
    return not _NOT_DATA.match(path.name) and (ending in _DATA or named_only)


def classify(paths: Sequence[P], where: str) -> dict[str, list[P]]:
    """Sort the files of a folder, given relative to it, into splits."""
    visible = [path for path in paths if not any(part.startswith((".", "__")) for part in path.parts)]
    visible = [path for path in visible if decoding.suffix(Path(path)) not in records.ALIGNED.values()]
    data = sorted(filter(_is_data, visible))
    split_of = {path: _split_folder(path) or _split_in(path.name, alone=False) for path in data}
    if list(split_of.values()).count(None) > max(3, len(data) / 2):
        # In a collection of documents, train-station.txt is just another one.
        split_of = {path: _split_folder(path) or _split_in(path.name, alone=True) for path in data}
    found = {split: [path for path in data if split_of[path] == split] for split in SPLITS}
    for split, files in found.items():
        families = {_split_folder(path) or re.sub(r"\d+|-[0-9a-f]{16}", "", str(path)) for path in files}
        if len(families) > 1:
            raise InputError(
                f"{where} has several candidates for the {split} split: {console.some(files, 10)}. "
                f"Name the one you mean with --{split}."
            )
    if not found["train"]:
        rest = [path for path in data if split_of[path] is None]
        found["train"] = [path for path in rest if decoding.suffix(Path(path)) == ".txt"] or rest
    used = {path for files in found.values() for path in files}
    if ignored := [path for path in sorted(visible) if path not in used and not _NOT_DATA.match(path.name)]:
        console.notice(f"Ignoring {console.some(ignored)} in {where}.")
    return {split: files for split, files in found.items() if files}


def _under(folder: Path) -> list[Path]:
    return sorted(path.relative_to(folder) for path in folder.rglob("*") if path.is_file())


def _expand(spec: str, option: str) -> list[Path]:
    path = Path(spec).expanduser()
    if path.is_file():
        return [path]
    if path.is_dir():
        files = [path / file for file in _under(path) if _is_data(file) and not file.name.startswith(".")]
    elif path.exists():
        raise InputError(f"{option} {spec} is a pipe or a device, and data is read twice. Give a file.")
    else:
        matches = map(Path, sorted(glob.glob(str(path), recursive=True)))
        files = [m for m in matches if m.is_file() and decoding.suffix(m) not in records.ALIGNED.values()]
    if not files:
        others = ", `sample`, wikitext-2 or hf:REPO" if option == "--data" else ""
        raise InputError(f"{option} {spec}: found no data file. Give a file, a folder, a glob{others}.")
    return files


def _discover(data: str, named: set[str]) -> dict[str, list[Path]]:
    folder = Path(data).expanduser()
    if data.startswith("hf:") or (data in WIKITEXT and not folder.exists()):
        repo = hub.Repository(WIKITEXT.get(data, data))
        found = classify(repo.files(), data)
        return {split: repo.download(files) for split, files in found.items() if split not in named}
    if not folder.is_dir():
        return {"train": _expand(data, "--data")}
    # An option settles its split, even where the folder has two candidates for it.
    paths = [p for p in _under(folder) if (_split_folder(p) or _split_in(p.name, alone=False)) not in named]
    return {split: [folder / file for file in files] for split, files in classify(paths, data).items()}


def find_splits(config: Config, sample: Callable[[], dict[str, list[Path]]]) -> Splits:
    """The files that --data, --train, --valid and --test name."""
    data = config.data
    named = {split: _expand(spec, f"--{split}") for split in SPLITS if (spec := getattr(config, split))}
    files = (sample() if data == "sample" else _discover(data, set(named)) if data else {}) | named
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
