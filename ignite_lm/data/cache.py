"""The cache: entries keyed by content, built once however many processes ask."""

import contextlib
import hashlib
import json
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from filelock import FileLock

from ignite_lm.errors import InputError, first_line
from ignite_lm.store import atomic

_VERSION = 1  # raise it when the same input would give another entry


def digest(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, default=str).encode()).hexdigest()[:32]


class Cache:
    def __init__(self, folder: str | None = None) -> None:
        home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "ignite_lm")
        self.root = Path(folder or os.environ.get("IGNITE_LM_CACHE") or home).expanduser()
        try:
            self.root.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"Cannot make the cache: {first_line(error)}. Set --cache-dir.") from None

    def content(self, path: Path) -> str:
        """A hash of the file's bytes. A large file is read again only when it has been touched."""
        status = path.stat()
        stamp = digest(path.resolve(), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        memo = self.root / "hashes" / stamp
        with contextlib.suppress(FileNotFoundError):
            return memo.read_text()
        try:
            with path.open("rb") as file:
                found = hashlib.file_digest(file, "sha256").hexdigest()
        except OSError as error:
            raise InputError(f"Cannot read {path}: {first_line(error)}. Check its permissions.") from None
        # A file written within the clock's tick could change again and keep its stamp.
        if status.st_size > 1 << 16 and time.time() - status.st_ctime > 2:
            atomic.write_text(memo, found)
        return found

    def entry(self, section: str, key: Any, build: Callable[[Path], None]) -> Path:
        """The folder for `key`. `build` fills it if it is missing or has been cut short."""
        home = self.root / section / digest(_VERSION, key)
        path = home / "entry"
        if not _is_whole(path):
            home.mkdir(parents=True, exist_ok=True)
            with FileLock(home / "lock"):
                if not _is_whole(path):
                    atomic.sweep(home)
                    with atomic.new_folder(path) as aside:
                        build(aside)
                        sizes = {file.name: file.stat().st_size for file in aside.iterdir()}
                        (aside / "sizes.json").write_text(json.dumps(sizes))
        return path


def _is_whole(path: Path) -> bool:
    try:
        sizes = atomic.read_json(path / "sizes.json")
        return all((path / name).stat().st_size == size for name, size in sizes.items())
    except (OSError, ValueError):
        return False
