"""A data set on the Hugging Face hub, at one commit: its card, its listing and its files."""

import contextlib
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import quote

import huggingface_hub
import yaml

from ignite_lm import console
from ignite_lm.data.cache import Cache, digest
from ignite_lm.data.files import hub_requests
from ignite_lm.data.files.hub_requests import HubUnavailable
from ignite_lm.errors import InputError, first_line
from ignite_lm.store import atomic

_AT_ONCE = 8  # downloads
_IN_THE_CACHE = re.compile(r"datasets--([^/]+)/snapshots/([0-9a-f]{40})/(.+)")
_NUMBERED = re.compile(r"(.*?)(\d+)-of-(\d+)")
Sizes = dict[PurePosixPath, int]  # bytes


def place_of(path: Path) -> tuple[str, str, str] | None:
    """The repository, the commit and the name of a file in the hub's cache."""
    found = _IN_THE_CACHE.search(path.as_posix())
    return (found[1].replace("--", "/"), found[2], found[3]) if found else None


def fetch_again(paths: Sequence[Path]) -> list[Path]:
    """The files that a stored run had, at the commit that it had, wherever the hub's cache is now."""
    return [
        hub_requests.download(*place) if not path.exists() and (place := place_of(path)) else path
        for path in paths
    ]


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
        self._cause, self._remedy = "", ""  # of being offline
        self._unlisted = False  # the listing is of the hub's cache, and so may have gaps
        self._url = f"{self._api.endpoint}/api/datasets/{self.name}"
        try:
            at = f"/revision/{quote(revision[1], safe='')}" if revision else ""
            self._info = hub_requests.get(self._url + at).json()
            self.commit: str = self._note(("commit", self._revision), self._info["sha"])
        except Exception as error:
            self.offline = hub_requests.unavailable(self.name, error)
            self._cause, self._remedy = hub_requests.trouble(error)
            self.commit = self._noted(("commit", self._revision)) or self._snapshot().name
            console.remark(f"The hub does not give {self.name}: {self._cause}. Using the copy in its cache.")

    def _incomplete(self, what: str, otherwise: str = "") -> HubUnavailable:
        return HubUnavailable(
            f"The hub does not give {self.name}: {self._cause}. Its cache {what}. {self._remedy}{otherwise}.",
            self.offline.status if self.offline else None,
        )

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
        url = f"{self._url}/tree/{self.commit}" + f"/{quote(folder, safe='')}" * bool(folder)
        url += f"?recursive={str(recursive).lower()}"
        sizes: dict[str, int] = {}
        try:
            while url:
                page = hub_requests.get(url, stalls=1)
                sizes |= {entry["path"]: entry["size"] for entry in page.json() if entry["type"] == "file"}
                url = page.links.get("next", {}).get("url")
        except Exception as error:
            if not (folder and hub_requests.status_of(error) == 404):
                raise hub_requests.unavailable(self.name, error) from None
        return sizes

    def _in_snapshot(self) -> dict[str, int]:
        self._unlisted, folder = True, self._snapshot()
        return {p.relative_to(folder).as_posix(): p.stat().st_size for p in folder.rglob("*") if p.is_file()}

    def card(self) -> dict[str, Any]:
        """The front matter of its README."""
        if PurePosixPath("README.md") not in self.files(recursive=False):
            return {} if self.offline else self._info.get("cardData") or {}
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
            raise self._incomplete(
                f"may have only a part of it: {console.some(files, 3)}",
                f", or name the files in {self._snapshot()} yourself",
            )

    def is_here(self, file: PurePosixPath) -> bool:
        return hub_requests.cached(self.name, self.commit, str(file)) is not None

    def fetch(self, files: Sequence[PurePosixPath]) -> list[Path]:
        if self.offline and (missing := [file for file in files if not self.is_here(file)]):
            raise self._incomplete(
                f"lacks {len(missing):,} of the {len(files):,} files that are needed, such as {missing[0]}"
            )
        pool = ThreadPoolExecutor(_AT_ONCE)
        try:
            return list(
                pool.map(lambda file: hub_requests.download(self.name, self.commit, str(file)), files)
            )
        finally:
            pool.shutdown(cancel_futures=True)
