"""The checkpoint format: a folder of weights, state and a manifest with their checksums.

ignite's Checkpoint is not used: it deletes the old file before it writes the new one, does not fsync,
and forgets its files on a resume.
"""

import pickle
import re
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file

from ignite_lm import console
from ignite_lm.errors import InputError, RunError, first_line
from ignite_lm.store import atomic
from ignite_lm.store.folder import FORMAT, check_format

_WEIGHTS, _STATE, _MANIFEST = "weights.safetensors", "state.pt", "manifest.json"
FROZEN = "frozen.crc32"  # among the weights of format 2, in place of those that do not train
Weights = dict[str, torch.Tensor]


def listed(folder: Path) -> list[Path]:
    """Checkpoints, oldest first."""
    found = [path for path in folder.glob("step-*") if re.fullmatch(r"step-\d+", path.name)]
    return sorted(found, key=step_of)


def path_of(folder: Path, step: int) -> Path:
    return folder / f"step-{step:08d}"


def step_of(path: Path) -> int:
    return int(path.name.removeprefix("step-"))


def manifest(path: Path) -> dict[str, Any]:
    try:
        found = atomic.read_json(path / _MANIFEST)
    except (FileNotFoundError, ValueError):
        return {}
    return found if isinstance(found, dict) else {}


def write(folder: Path, step: int, best_step: int | None, weights: Weights, state: dict[str, Any]) -> None:
    with atomic.new_folder(path_of(folder, step)) as aside:
        save_file({name: t.cpu().contiguous() for name, t in weights.items()}, aside / _WEIGHTS)
        with (aside / _STATE).open("wb") as file:
            torch.save(state, file)
        try:
            unsafe = torch.serialization.get_unsafe_globals_in_checkpoint(aside / _STATE)
        except pickle.UnpicklingError:
            unsafe = ["Python objects"]
        if unsafe:
            raise InputError(
                f"A handler's state holds {console.some(unsafe)}, which a resume could not load safely. "
                "Keep to tensors, numbers, strings, lists and dicts."
            )
        sums = {name: atomic.checksum(aside / name) for name in (_WEIGHTS, _STATE)}
        atomic.write_json(
            aside / _MANIFEST,
            {
                "format": 2 if FROZEN in weights else FORMAT,
                "step": step,
                "best_step": best_step,
                "crc32": sums,
            },
        )


def has_all_weights(path: Path) -> bool:
    return manifest(path).get("format", FORMAT) == FORMAT


def is_whole(path: Path) -> bool:
    try:
        found = manifest(path)
        check_format(found.get("format", FORMAT), path, newest=2)
        return all(found["crc32"][name] == atomic.checksum(path / name) for name in (_WEIGHTS, _STATE))
    except (FileNotFoundError, KeyError):
        return False
    except OSError as error:  # that may pass, and a checkpoint that counts as damaged is removed
        raise RunError(f"Cannot read {path}: {first_line(error)}. Mend that, and resume.") from None


def newest_whole(folder: Path) -> Path | None:
    paths = listed(folder)
    for path in reversed(paths):
        if is_whole(path):
            if damaged := paths[paths.index(path) + 1 :]:
                console.notice(f"{console.some(damaged)} is damaged. Falling back to {path}.")
            return path
    if paths:
        raise InputError(
            f"Every checkpoint in {folder} is damaged. Restore one, or start again in another --run-dir."
        )
    return None


def read_weights(path: Path, like: Weights) -> Weights:
    """The saved tensors, once they are known to have the names and shapes of those in `like`."""
    saved = load_file(path / _WEIGHTS)
    if FROZEN in saved:  # the strategy checks the rest by their checksum
        like = {name: tensor for name, tensor in like.items() if name in saved} | {FROZEN: saved[FROZEN]}
    odd = [name for name in saved.keys() & like.keys() if saved[name].shape != like[name].shape]
    if odd := odd + sorted(saved.keys() ^ like.keys()):
        raise InputError(f"{path} does not fit the model at {console.some(odd)}. Has --model changed?")
    return saved


def load_state(path: Path) -> dict[str, Any]:
    return torch.load(path / _STATE, map_location="cpu", weights_only=True)
