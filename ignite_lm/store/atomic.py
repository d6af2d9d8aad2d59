"""Write aside, fsync, rename: a reader finds the old version or the new one, whole."""

import contextlib
import ctypes
import glob
import json
import math
import os
import re
import shutil
import sys
import tempfile
import uuid
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ignite_lm.errors import InputError

_ASIDE, _REPLACED = ".partial-", ".replaced-"


def _aside(path: Path) -> Path:
    return path.with_name(f"{_ASIDE}{uuid.uuid4().hex[:8]}-{path.name}")


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def sync(path: Path) -> None:
    if path.is_dir():
        # Windows and some network file systems cannot sync a folder.
        with contextlib.suppress(OSError):
            descriptor = os.open(path, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)
    elif os.access(path, os.W_OK):
        with path.open("rb+") as file:
            os.fsync(file.fileno())


def _exchange(one: Path, other: Path) -> bool:
    """Swap two folders in one step, where the system can."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    at_cwd, exchange = -100, 2
    return bool(rename and rename(at_cwd, os.fsencode(one), at_cwd, os.fsencode(other), exchange) == 0)


def check_writable(path: Path) -> None:
    """Before the work whose result goes there. What a killed writer of that path left is removed."""
    try:
        for left in path.resolve().parent.glob(f"{_ASIDE}{'?' * 8}-{glob.escape(path.resolve().name)}"):
            _remove(left)
        tempfile.TemporaryFile(
            dir=next(parent for parent in path.resolve().parents if parent.exists())
        ).close()
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Name another place.") from None


@contextlib.contextmanager
def new_file(path: Path) -> Iterator[Path]:
    """Yield a path to write; it takes the place of `path` if the block ends well."""
    if path.exists() and not path.is_file():  # such as /dev/stdout, which must not be replaced
        yield path
        return
    path = path.resolve() if path.is_symlink() else path
    path.parent.mkdir(parents=True, exist_ok=True)
    aside = _aside(path)
    try:
        yield aside
        sync(aside)
        os.replace(aside, path)
        sync(path.parent)
    finally:
        aside.unlink(missing_ok=True)


@contextlib.contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """Yield a folder to fill; it takes the place of `path` if the block ends well."""
    aside = _aside(path)
    aside.mkdir(parents=True)
    try:
        yield aside
        for entry in [*aside.rglob("*"), aside]:
            if entry.is_file():  # safetensors makes its files for their owner alone, whatever the umask
                with contextlib.suppress(OSError):
                    entry.chmod(aside.stat().st_mode & 0o666)
            sync(entry)
        if not path.exists():
            aside.rename(path)
        elif not _exchange(aside, path):
            remove_folder(old := path.with_name(_REPLACED + path.name))
            path.rename(old)
            aside.rename(path)
            remove_folder(old)
        sync(path.parent)
    finally:
        shutil.rmtree(aside, ignore_errors=True)


def remove_folder(path: Path) -> None:
    if path.exists():
        shutil.rmtree(path.rename(_aside(path)), ignore_errors=True)


def is_partial(path: Path) -> bool:
    return path.name.startswith(_ASIDE)


def sweep(folder: Path) -> None:
    """Remove what killed writers left. The caller holds the folder's lock."""
    for old in folder.glob(f"{_REPLACED}*"):  # the kill came between two renames
        path = old.with_name(old.name.removeprefix(_REPLACED))
        remove_folder(old) if path.exists() else old.rename(path)
    for entry in folder.glob(f"{_ASIDE}*"):
        _remove(entry)


def clone_folder(source: Path, target: Path) -> None:
    """Copy by hard links, where the file system has them."""

    def link(old: str, new: str) -> None:
        try:
            os.link(old, new)
        except OSError:
            shutil.copy2(old, new)

    with new_folder(target) as aside:
        shutil.copytree(source, aside, copy_function=link, dirs_exist_ok=True)


def checksum(path: Path) -> int:
    total = 0
    with path.open("rb") as file:
        while block := file.read(1 << 22):
            total = zlib.crc32(block, total)
    return total


def strict(value: Any) -> Any:
    """`value` with null for NaN and infinity, which JSON does not have."""
    if isinstance(value, dict):
        return {key: strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [strict(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def json_line(value: Any) -> str:
    line = json.dumps(strict(value), ensure_ascii=False, default=str)
    # Some readers would end the line at these, a terminal would act on them, or UTF-8 has no bytes for them.
    return (
        re.sub("[\x7f-\x9f\u2028\u2029\ud800-\udfff]", lambda match: f"\\u{ord(match[0]):04x}", line) + "\n"
    )


def write_text(path: Path, text: str) -> None:
    with new_file(path) as aside:
        aside.write_text(text, encoding="utf-8", newline="\n")


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(strict(value), indent=2) + "\n")


def read_json(path: Path) -> Any:
    return json.loads(path.read_text(encoding="utf-8"))
