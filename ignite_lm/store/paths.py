"""A run keeps its paths as they were typed. Here they are made to work from any other folder."""

import glob
import os
from pathlib import Path
from typing import Any

_SETTINGS = (
    "data",
    "train",
    "valid",
    "test",
    "choices",
    "model",
    "weights",
    "tokenizer",
    "adapter",
    "teacher",
    "generator",
    "reference",
    "retriever",
    "chat_template",
    "cache_dir",
)
_NO_PATHS = ("sample", "train", "chatml", "none")


def _homes(record: dict[str, Any], run: Path) -> list[Path]:
    """Where the command was typed: first as seen from the run, for a project that has moved as a whole."""
    typed, place = Path(record["settings"].get("run_dir") or "/"), run.absolute()
    depth = len(typed.parts)
    is_relative = depth and not typed.is_absolute() and place.parts[-depth:] == typed.parts
    around = [place.parents[depth - 1]] if is_relative else []
    return around + ([Path(record["started_in"])] if "started_in" in record else [])


def from_here(record: dict[str, Any], run: Path) -> dict[str, Any]:
    """A run's config.json, in which relative paths lead to what they did where the run was started."""
    homes = _homes(record, run)

    def found(name: Any) -> Any:
        if isinstance(name, list):
            return list(map(found, name))
        if not isinstance(name, str) or not name or name in _NO_PATHS:
            return name
        for home in homes:
            if os.path.exists(home / name) or next(glob.iglob(name, root_dir=home, recursive=True), None):
                return name if home.resolve() == Path.cwd() else str(home / name)
        return name

    settings, data = record["settings"], record["data"]
    own = {name: found(settings[name]) for name in _SETTINGS if name in settings}
    files = (
        {"files": {split: found(each) for split, each in data["files"].items()}} if "files" in data else {}
    )
    return record | {"settings": settings | own, "data": data | files}
