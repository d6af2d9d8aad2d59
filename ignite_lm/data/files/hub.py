"""A data set on the Hugging Face hub, at one commit: its card, its listing and its files."""

import contextlib
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path, PurePosixPath
from typing import Any

import huggingface_hub
import yaml
from huggingface_hub.hf_api import RepoFile

from ignite_lm import console
from ignite_lm.data.cache import Cache, digest
from ignite_lm.errors import InputError, first_line
from ignite_lm.store import atomic

_TIMEOUT = 5  # seconds
_AT_ONCE = 8  # downloads
_IN_THE_CACHE = re.compile(r"datasets--([^/]+)/snapshots/([0-9a-f]{40})/(.+)")
_NUMBERED = re.compile(r"(.*?)(\d+)-of-(\d+)")
Sizes = dict[PurePosixPath, int]  # bytes


class HubUnavailable(InputError):
    pass


def _unavailable(name: str, error: Exception) -> HubUnavailable:
    return HubUnavailable(
        f"The hub does not give the data set {name}: {first_line(error)}. "
        "Check its name, the network and `hf auth login`, or give local files to --data."
    )


def place_of(path: Path) -> tuple[str, str, str] | None:
    """The repository, the commit and the name of a file in the hub's cache."""
    found = _IN_THE_CACHE.search(path.as_posix())
    return (found[1].replace("--", "/"), found[2], found[3]) if found else None


def _cached(name: str, commit: str, file: str) -> Path | None:
    found = huggingface_hub.try_to_load_from_cache(name, file, revision=commit, repo_type="dataset")
    return Path(found) if isinstance(found, str) else None


def _fetch(name: str, commit: str, file: str) -> Path:
    try:
        return _cached(name, commit, file) or Path(
            huggingface_hub.hf_hub_download(name, file, repo_type="dataset", revision=commit)
        )
    except Exception as error:  # the client lets its transport's errors through
        raise _unavailable(name, error) from None


def fetch_again(paths: Sequence[Path]) -> list[Path]:
    """The files that a stored run had, at the commit that it had, wherever the hub's cache is now."""
    return [_fetch(*place) if not path.exists() and (place := place_of(path)) else path for path in paths]


class Repository:
    """`spec` is hf:REPO[:CONFIG[:SPLIT]][@REVISION]. What the hub says is kept, for a start without it."""

    def __init__(self, spec: str, cache: Cache) -> None:
        self.spec, self._notes, self._api = spec, cache.root / "hub", huggingface_hub.HfApi()
        revision = re.search("@([^:]+)", spec)
        self.name, self.config, self.split, *more = [*re.sub("@[^:]+", "", spec).split(":")[1:], "", ""]
        if any(more) or not re.fullmatch(r"[\w.-]+(/[\w.-]+)?", self.name):
            raise InputError(
                f"{spec} names no data set. Write it as hf:OWNER/NAME[:CONFIG[:SPLIT]][@REVISION]."
            )
        self._revision = revision[1] if revision else "main"
        self.offline: HubUnavailable | None = None
        self._unlisted = False  # the listing is of the hub's cache, and so may have gaps
        try:
            self._info = self._api.dataset_info(
                self.name, revision=revision and revision[1], timeout=_TIMEOUT
            )
            self.commit: str = self._note(("commit", self._revision), self._info.sha)
        except Exception as error:
            self.offline = _unavailable(self.name, error)
            self.commit = self._noted(("commit", self._revision)) or self._snapshot().name
            console.notice(f"The hub cannot be reached. Using the copy of {self.name} in its cache.")

    def _note(self, key: Any, value: Any) -> Any:
        atomic.write_json(self._notes / digest(self.name, key), value)
        return value

    def _noted(self, key: Any) -> Any:
        with contextlib.suppress(OSError, ValueError):
            return atomic.read_json(self._notes / digest(self.name, key))

    def _snapshot(self) -> Path:
        """The copy that another program, or an earlier release, has left in the hub's cache."""
        with contextlib.suppress(Exception):
            # It asks for no file, or a copy of one config would count as incomplete.
            options: dict[str, Any] = {
                "revision": self._revision,
                "local_files_only": True,
                "allow_patterns": [],
            }
            return Path(str(self._api.snapshot_download(self.name, repo_type="dataset", **options)))
        assert self.offline
        raise self.offline

    def files(self, folder: str = "", recursive: bool = True) -> Sizes:
        key = ("files", self.commit, folder, recursive)
        if (listed := self._noted(key)) is None:
            listed = self._in_snapshot() if self.offline else self._note(key, self._tree(folder, recursive))
        return {
            PurePosixPath(name): size for name, size in sorted(listed.items()) if ".." not in name.split("/")
        }

    def _tree(self, folder: str, recursive: bool) -> dict[str, int]:
        """The `siblings` of a data set's info would be cut short in a large one."""
        options: dict[str, Any] = {"recursive": recursive, "revision": self.commit, "repo_type": "dataset"}
        try:
            tree = self._api.list_repo_tree(self.name, folder or None, **options)
            return {entry.path: entry.size for entry in tree if isinstance(entry, RepoFile)}
        except Exception as error:
            if folder and getattr(getattr(error, "response", None), "status_code", None) == 404:
                return {}
            raise _unavailable(self.name, error) from None

    def _in_snapshot(self) -> dict[str, int]:
        self._unlisted, folder = True, self._snapshot()
        return {p.relative_to(folder).as_posix(): p.stat().st_size for p in folder.rglob("*") if p.is_file()}

    def card(self) -> dict[str, Any]:
        """The front matter of its README."""
        if PurePosixPath("README.md") not in self.files(recursive=False):
            return self._info.card_data.to_dict() if not self.offline and self._info.card_data else {}
        text = self.fetch([PurePosixPath("README.md")])[0].read_text(encoding="utf-8-sig", errors="replace")
        try:
            matter = re.match(r"\s*---\s*\n(.*?)\n---", text, re.S)
            found = (
                yaml.load(matter[1], yaml.BaseLoader) if matter else {}
            )  # which makes only text, so `no` stays
        except (yaml.YAMLError, RecursionError) as error:
            raise InputError(
                f"{self.name} has a malformed card: {first_line(error)}. Download its files."
            ) from None
        return found if isinstance(found, dict) else {}

    def check_whole(self, files: Sequence[PurePosixPath]) -> None:
        """Without the hub's own listing, only numbered shards show that none is missing."""
        numbered = [_NUMBERED.match(str(file)) for file in files] if self._unlisted else []
        if not all(found and int(found[3]) == len(files) for found in numbered):
            raise HubUnavailable(
                f"The hub cannot be reached, and its cache may have only a part of {self.name}: "
                f"{console.some(files, 3)}. Connect, or name the files in {self._snapshot()} yourself."
            )

    def is_here(self, file: PurePosixPath) -> bool:
        return _cached(self.name, self.commit, str(file)) is not None

    def fetch(self, files: Sequence[PurePosixPath]) -> list[Path]:
        if self.offline and (missing := [file for file in files if not self.is_here(file)]):
            raise HubUnavailable(
                f"The hub cannot be reached, and its cache lacks {len(missing):,} of the {len(files):,} "
                f"files that are needed of {self.name}, such as {missing[0]}. Connect, and start again."
            )
        pool = ThreadPoolExecutor(_AT_ONCE)
        try:
            return list(pool.map(lambda file: _fetch(self.name, self.commit, str(file)), files))
        finally:
            pool.shutdown(cancel_futures=True)
