"""Which files belong to which split."""

import glob
import os
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePath

from ignite_lm import console
from ignite_lm.config.option import Trait, Values, flag, named
from ignite_lm.config.schema import Config
from ignite_lm.data.cache import Cache, digest
from ignite_lm.data.files import folders, hub, names, records
from ignite_lm.data.files.names import SPLITS
from ignite_lm.errors import InputError


@dataclass(frozen=True)
class Splits:
    name: str
    files: dict[str, list[Path]]
    left_out: list[str] = field(default_factory=list)
    sources: tuple["Splits", ...] = ()  # of a mixture, whose `files` are all of theirs

    @classmethod
    def mixed(cls, sources: Sequence["Splits"]) -> "Splits":
        files = {s: list(dict.fromkeys(p for each in sources for p in each.files.get(s, ()))) for s in SPLITS}
        name = " + ".join(each.name for each in sources)
        left_out = [p for each in sources for p in each.left_out]
        return cls(name, {split: paths for split, paths in files.items() if paths}, left_out, tuple(sources))

    def for_training(self, split: str) -> "Splits":
        """With that split as the training split."""
        files = {"train" if name == split else name: paths for name, paths in self.files.items()}
        return replace(self, files=files, sources=tuple(each.for_training(split) for each in self.sources))

    def without(self, splits: Collection[str]) -> "Splits":
        files = {name: paths for name, paths in self.files.items() if name not in splits}
        return replace(self, files=files, sources=tuple(each.without(splits) for each in self.sources))

    @property
    def is_wikitext(self) -> bool:
        return self.name in hub.WIKITEXT or self.name in hub.WIKITEXT.values()

    @property
    def validates_on_training(self) -> bool:
        """Whether --valid names the very training files, as one does to see that a model can fit them."""
        train, valid = (
            [path.resolve() for path in self.files.get(split, ())] for split in ("train", "valid")
        )
        return bool(train) and train == valid

    def contents(self, split: str, cache: Cache) -> list[str]:
        """A hash of each of the split's files."""
        found = []
        for path in self.files[split]:
            own = list(map(cache.content, records.with_partners(path)))
            found += [digest(own)] if records.judged_texts(path) else own  # the splits share those texts
        return found

    def fingerprint(self, cache: Cache) -> str:
        if self.sources:
            return digest([each.fingerprint(cache) for each in self.sources])
        return digest({split: self.contents(split, cache) for split in self.files})


def _under(folder: Path) -> list[Path]:
    """The files, through links too, but not those of runs that were written there."""
    found, seen = [], set()
    for parent, inner, files in os.walk(folder, followlinks=True):
        is_run = "config.json" in files and not {".lock", "history.jsonl"}.isdisjoint(files)
        if is_run or (real := os.path.realpath(parent)) in seen:
            inner.clear()
            continue
        seen.add(real)
        inner[:] = sorted(name for name in inner if not name.startswith("."))
        found += [path.relative_to(folder) for name in files if (path := Path(parent, name)).is_file()]
    return sorted(found)


def _is_visible(path: PurePath) -> bool:
    return not (names.is_hidden(path) or names.is_second_half(path))


def _data_among(paths: Sequence[Path]) -> list[Path]:
    return [
        path for path in paths if _is_visible(path) and (names.is_data(path) or names.ends_in_a_split(path))
    ]


class _Finder:
    """Keeps a list of each file that it sees and does not use."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self.left_out: list[str] = []

    def _account(self, where: str, seen: Sequence[PurePath], used: Sequence[PurePath]) -> None:
        halves = {records.partner_name(Path(path)) for path in used}
        unused = {p for p in seen if not (names.is_hidden(p) or names.is_paperwork(p) or Path(p) in halves)}
        self.left_out += [os.path.join(where, path) for path in sorted(unused.difference(used))]

    def expand(self, spec: str, option: str) -> list[Path]:
        path = Path(spec).expanduser()
        if path.is_file():
            return [path]
        if (path / "qrels").is_dir():
            raise InputError(f"{option} {spec} has the judgments of all splits. Name one file in its qrels/.")
        if path.is_dir():
            used = _data_among(seen := _under(path))
            self._account(spec, seen, used)
            files = [path / file for file in used]
        elif path.exists():
            raise InputError(f"{option} {spec} is a pipe or a device, and data is read twice. Give a file.")
        else:
            matches = map(Path, sorted(glob.glob(str(path), recursive=True)))
            files = [match for match in matches if match.is_file() and _is_visible(Path(match.name))]
        if not files:
            others = ", `sample`, wikitext-2 or hf:REPO" if option == "--data" else ""
            raise InputError(f"{option} {spec}: found no data file. Give a file, a folder, a glob{others}.")
        return files

    def _classify(self, paths: Sequence[Path], where: str, settled: list[str]) -> dict[str, list[Path]]:
        tables = not self._config.reads_running_text or bool(self._config.source)
        found = folders.classify(_data_among(paths), where, settled, tables)
        self._account(where, paths, [path for files in found.values() for path in files])
        return found

    def _pinned(self, spec: str, wanted: list[str]) -> dict[str, list[Path]]:
        """The files that a stored run took for `spec`, if they can still be had."""
        found: dict[str, list[Path]] = defaultdict(list)
        for name, split, path in self._config.pinned:
            if name == spec and split in wanted:
                place = None if Path(path).exists() else hub.place_of(Path(path))
                found[split].append(place.download() if place else Path(path))
        return dict(found) if all(path.is_file() for paths in found.values() for path in paths) else {}

    def named(self, spec: str, split: str) -> list[Path]:
        if pinned := self._pinned(spec, [split]):
            return pinned[split]
        if hub.is_named_by(spec):
            return hub.fetch(spec, [split], True, self._config)[0][split]
        return self.expand(spec, f"--{split}")

    def discover(self, data: str, named: dict[str, list[Path]]) -> dict[str, list[Path]]:
        """The splits in --data, but for those that options have `named`, and their files."""
        folder = Path(data).expanduser()
        taken = {path.resolve() for paths in named.values() for path in paths}
        wanted = [split for split in SPLITS if split not in named]
        if pinned := self._pinned(data, wanted):
            return pinned
        if hub.is_named_by(data):
            fetched, unused = hub.fetch(data, wanted, False, self._config)
            self.left_out += [f"{data}, split {name}" for name in unused]
            return fetched
        if folder.is_dir():
            paths = [path for path in _under(folder) if (folder / path).resolve() not in taken]
            if (folder / "qrels").is_dir():  # the judgments are the splits, and bring their texts
                paths = [path for path in paths if path.name not in records.JUDGED_TEXTS]
            return {
                s: [folder / f for f in files] for s, files in self._classify(paths, data, [*named]).items()
            }
        found: dict[str, list[Path]] = defaultdict(list)
        if len(files := self.expand(data, "--data")) == 1:
            found["train"] = files
        else:
            common = os.path.commonpath(files)
            paths = [file.relative_to(common) for file in files if file.resolve() not in taken]
            for path, split in folders.split_names(paths, data).items():
                found[split or "train"].append(common / path)
        replaced = [path for split in named for path in found.get(split, []) if path.resolve() not in taken]
        self._account(os.curdir, replaced, [])
        return dict(found)


def check_names(given: Values) -> None:
    """That each option which names data names something."""
    for name in named(Config, Trait.DATA):
        specs = given.get(name) or ()
        for spec in [specs] if isinstance(specs, str) else specs:
            if not (hub.is_named_by(spec) or spec == "sample" or Path(spec).expanduser().exists()):
                _Finder(Config()).expand(spec, flag(name))


def find_splits(config: Config, sample: Callable[[], dict[str, list[Path]]]) -> Splits:
    """The files that --data, --train, --valid and --test name."""
    if isinstance(config.data, tuple):
        return Splits.mixed([find_splits(replace(config, data=each), sample) for each in config.data])
    data, finder = config.data, _Finder(config)
    own = {split: finder.named(spec, split) for split in SPLITS if (spec := getattr(config, split))}
    files = (sample() if data == "sample" else finder.discover(data, own) if data else {}) | own
    if "train" not in files and (config.trains or not files):
        has = f" It has only {' and '.join(files)}." if files else ""
        raise InputError(f"Found no training data in {data or 'the options'}.{has} Name it with --train.")
    # With nothing to train and no part asked for, data that has no splits is all there to be scored.
    whole = not (config.trains or config.valid_size or config.test_size or config.train or data == "sample")
    if whole and list(files) == ["train"]:
        files = {"valid": files["train"]}
    for split, paths in files.items():
        filled = [path for path in paths if os.path.getsize(path)]
        if not filled:
            raise InputError(f"{console.some(paths)} is empty. The {split} split needs some data.")
        finder.left_out += map(str, sorted(set(paths) - set(filled)))
        files[split] = filled
        for path in filled:
            records.check_download(path)
    name = data or config.train or config.valid or config.test or ""
    return Splits(name, {split: files[split] for split in SPLITS if split in files}, finder.left_out)
