"""A data set on the Hugging Face hub, at one commit: its card, its listing and its files."""

import contextlib
import json
import re
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import quote

import huggingface_hub
import yaml
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, http_backoff

from ignite_lm import console
from ignite_lm.data.cache import Cache, digest
from ignite_lm.errors import InputError, first_line
from ignite_lm.store import atomic

_TO_CONNECT, _TO_ANSWER = 5, 15  # seconds
_RETRIES, _FIRST_WAIT = 4, 1.0  # the wait doubles, unless the hub says how long it must be
_BUSY = (429, 500, 502, 503, 504)
_AT_ONCE = 8  # downloads
_IN_THE_CACHE = re.compile(r"datasets--([^/]+)/snapshots/([0-9a-f]{40})/(.+)")
_NUMBERED = re.compile(r"(.*?)(\d+)-of-(\d+)")
Sizes = dict[PurePosixPath, int]  # bytes


class HubUnavailable(InputError):
    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


def _status(error: BaseException | None) -> int | None:
    """Of the hub's answer, if it gave one. A failed download has it in its cause."""
    status = getattr(getattr(error, "response", None), "status_code", None)
    return status or (error and _status(error.__cause__)) or None


def _trouble(error: Exception) -> tuple[str, str]:
    """What the hub did, and the remedy."""
    status = _status(error)
    if status in (401, 403):
        return (
            f"it refuses access (HTTP {status})",
            "Check the name, `hf auth login` and the data set's terms",
        )
    if status == 404:
        return "it has no such data set, revision or file (HTTP 404)", "Check the name"
    if status == 429:
        return "it has had too many requests (HTTP 429)", "Wait some minutes, or use `hf auth login`"
    if status:
        return f"it answers with an error (HTTP {status})", "Try again later"
    if isinstance(error, json.JSONDecodeError):
        return "something else answers in its place", "Check the network's proxy or login page"
    return f"it cannot be reached ({first_line(error)})", "Check the network"


def _unavailable(name: str, error: Exception) -> HubUnavailable:
    cause, remedy = _trouble(error)
    return HubUnavailable(
        f"The hub does not give the data set {name}: {cause}. {remedy}, or give local files to --data.",
        _status(error),
    )


def _say_busy(status: int | None, how_long: str = "") -> None:
    console.notice(f"The hub is busy (HTTP {status}). Waiting{how_long}, to ask again.")


def _get(url: str, stalls: int = 0) -> Any:
    """HfApi would wait for a listing for ever, and give up at the first 429. `stalls` are the retries."""
    timeout = (_TO_CONNECT, _TO_ANSWER, _TO_ANSWER, _TO_ANSWER)
    options: dict[str, Any] = {
        "headers": build_hf_headers(),
        "timeout": timeout,
        "base_wait_time": _FIRST_WAIT,
    }
    response = http_backoff("GET", url, max_retries=stalls, retry_on_status_codes=(), **options)
    if response.status_code in _BUSY:
        asked = response.headers.get("Retry-After", "")
        _say_busy(response.status_code, f" for the {asked} seconds that it asks for" * asked.isdecimal())
        response = http_backoff("GET", url, max_retries=_RETRIES, retry_on_status_codes=_BUSY, **options)
    hf_raise_for_status(response)
    return response


def place_of(path: Path) -> tuple[str, str, str] | None:
    """The repository, the commit and the name of a file in the hub's cache."""
    found = _IN_THE_CACHE.search(path.as_posix())
    return (found[1].replace("--", "/"), found[2], found[3]) if found else None


def _cached(name: str, commit: str, file: str) -> Path | None:
    found = huggingface_hub.try_to_load_from_cache(name, file, revision=commit, repo_type="dataset")
    return Path(found) if isinstance(found, str) else None


def _fetch(name: str, commit: str, file: str, tried: int = 0) -> Path:
    try:
        return _cached(name, commit, file) or Path(
            huggingface_hub.hf_hub_download(name, file, repo_type="dataset", revision=commit)
        )
    except Exception as error:  # the client lets its transport's errors through
        if _status(error) not in _BUSY or tried == _RETRIES:
            raise _unavailable(name, error) from None
        _say_busy(_status(error))
    time.sleep(_FIRST_WAIT * 2**tried)
    return _fetch(name, commit, file, tried + 1)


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
        self._cause, self._remedy = "", ""  # of being offline
        self._unlisted = False  # the listing is of the hub's cache, and so may have gaps
        self._url = f"{self._api.endpoint}/api/datasets/{self.name}"
        try:
            at = f"/revision/{quote(revision[1], safe='')}" if revision else ""
            self._info = _get(self._url + at).json()
            self.commit: str = self._note(("commit", self._revision), self._info["sha"])
        except Exception as error:
            self.offline, (self._cause, self._remedy) = _unavailable(self.name, error), _trouble(error)
            self.commit = self._noted(("commit", self._revision)) or self._snapshot().name
            console.notice(f"The hub does not give {self.name}: {self._cause}. Using the copy in its cache.")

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
                page = _get(url, stalls=1)
                sizes |= {entry["path"]: entry["size"] for entry in page.json() if entry["type"] == "file"}
                url = page.links.get("next", {}).get("url")
        except Exception as error:
            if not (folder and _status(error) == 404):
                raise _unavailable(self.name, error) from None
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
        return _cached(self.name, self.commit, str(file)) is not None

    def fetch(self, files: Sequence[PurePosixPath]) -> list[Path]:
        if self.offline and (missing := [file for file in files if not self.is_here(file)]):
            raise self._incomplete(
                f"lacks {len(missing):,} of the {len(files):,} files that are needed, such as {missing[0]}"
            )
        pool = ThreadPoolExecutor(_AT_ONCE)
        try:
            return list(pool.map(lambda file: _fetch(self.name, self.commit, str(file)), files))
        finally:
            pool.shutdown(cancel_futures=True)
