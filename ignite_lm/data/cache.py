"""The cache: entries keyed by content, built once however many processes ask."""

import contextlib
import hashlib
import json
import os
import shutil
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, get_args

from filelock import FileLock

from ignite_lm.errors import InputError, first_line
from ignite_lm.store import atomic

_VERSION = 6  # raise it when the same input would give another entry
Section = Literal[
    "tokens",
    "rows",
    "pairs",
    "hub",
    "tokenizers",
    "sample",
    "objects",
    "reference",
    "vectors",
    "models",
    "hashes",
]
SECTIONS = get_args(Section)
_CHECKS = "checks.json"
_ALWAYS_CHECKED = 1 << 26  # bytes; a larger file is read again only when it has been touched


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

    def _path(self, section: Section, key: Any) -> Path:
        return self.root / section / digest(_VERSION, key) / "entry"

    def is_whole(self, entry: Path) -> bool:
        return _is_whole(entry)

    def has(self, section: Section, key: Any) -> bool:
        return _is_whole(self._path(section, key))

    def entry(self, section: Section, key: Any, build: Callable[[Path], None]) -> Path:
        """The folder for `key`. `build` fills it if it is missing or damaged."""
        path = self._path(section, key)
        home = path.parent
        if not _is_whole(path):
            home.mkdir(parents=True, exist_ok=True)
            with FileLock(home / "lock"):
                if not _is_whole(path):
                    atomic.sweep(home)
                    with atomic.new_folder(path) as aside:
                        build(aside)
                        checks = {
                            file.name: [*_stamp(file), atomic.checksum(file)] for file in aside.iterdir()
                        }
                        (aside / _CHECKS).write_text(json.dumps(checks))
        return path

    def sizes(self) -> dict[str, int]:
        """Bytes, by section."""
        files = {section: (self.root / section).rglob("*") for section in SECTIONS}
        return {
            section: sum(p.stat().st_size for p in paths if p.is_file()) for section, paths in files.items()
        }

    def clear(self) -> None:
        """Only entries go, since --cache-dir may name a folder that holds other things too."""
        for section in SECTIONS:
            for entry in (self.root / section).glob("[0-9a-f]" * 32):
                shutil.rmtree(entry) if entry.is_dir() else entry.unlink()


def _stamp(path: Path) -> tuple[int, int]:
    return path.stat().st_size, path.stat().st_mtime_ns


def _is_whole(path: Path) -> bool:
    try:
        return all(
            (size > _ALWAYS_CHECKED and _stamp(path / name) == (size, written))
            or atomic.checksum(path / name) == sum_
            for name, (size, written, sum_) in atomic.read_json(path / _CHECKS).items()
        )
    except (OSError, ValueError, TypeError, AttributeError):
        return False
