"""Whether an exported model is whole."""

import json
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from ignite_lm.store import atomic, migrate

RECORD, FORMAT_RECORD, SCHEMA = "training.json", "ignite_lm.json", "json_schema.json"


def write_record(folder: Path, step: int, scores: dict[str, Any]) -> None:
    weights = sorted(folder.rglob("*.safetensors"))
    sums = {path.relative_to(folder).as_posix(): atomic.checksum(path) for path in weights}
    atomic.write_json(folder / RECORD, {"step": step, "valid": scores, "crc32": sums})


def record(folder: Path) -> dict[str, Any]:
    try:
        found = atomic.read_json(folder / RECORD)
    except (OSError, ValueError):
        return {}
    return found if isinstance(found, dict) and {"step", "valid"} <= found.keys() else {}


def format_record(folder: Path) -> dict[str, Any]:
    """What an export says of its run. Any other model says nothing."""
    try:
        found = atomic.read_json(folder / FORMAT_RECORD)
    except (OSError, ValueError):
        found = {}
    return migrate.export(found, folder)


def damaged_file(folder: Path, but: str = "") -> Path | None:
    """`but` names a folder inside it that is not needed."""
    sums = {folder / name: sum_ for name, sum_ in record(folder).get("crc32", {}).items()}
    for path in [*(sums or folder.rglob("*.safetensors")), *folder.rglob("*.json")]:
        if path.relative_to(folder).parts[0] == but:
            continue
        try:
            if path.suffix == ".json":
                json.loads(path.read_bytes())
            elif path in sums:
                if sums[path] != atomic.checksum(path):
                    return path
            else:
                safe_open(path, "pt")
        except (FileNotFoundError, ValueError, SafetensorError):
            return path
    return None
