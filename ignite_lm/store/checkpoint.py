"""The checkpoint format: a folder of weights, state and a manifest with their checksums.

A sharded run adds a file for each rank, with its rows of the sharded tensors. Joined in the order of their
numbers they give the whole tensors, so a reader need not know how the run was spread.

ignite's Checkpoint is not used: it deletes the old file before it writes the new one, does not fsync,
and forgets its files on a resume. torch.distributed.checkpoint keeps its index in a pickle.
"""

import copy
import functools
import pickle
import re
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from ignite_lm import console, shards
from ignite_lm.errors import InputError, RunError, first_line
from ignite_lm.store import atomic
from ignite_lm.store.folder import FORMAT, check_format

_WEIGHTS, _STATE, _MANIFEST = "weights.safetensors", "state.pt", "manifest.json"
FROZEN = "frozen.crc32"  # among the weights of format 2, in place of those that do not train
_IN_PARTS = "\0in parts: "  # in the state, before the name under which the parts hold a tensor
_NEWEST = 3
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


def _part(number: int) -> str:
    return f"part-{number:05d}.safetensors"


class Contents(NamedTuple):
    """What one rank has to write."""

    weights: Weights
    state: dict[str, Any]
    part: Weights

    @classmethod
    def of(cls, weights: Weights, state: dict[str, Any]) -> "Contents":
        part = {f"weights/{name}": shards.local(t) for name, t in weights.items() if shards.is_sharded(t)}

        def set_aside(leaf: Any, _: Any) -> Any:
            if not shards.is_sharded(leaf):
                return shards.whole(leaf)
            part[name := f"state/{len(part)}"] = shards.local(leaf.detach())
            return _IN_PARTS + name

        whole = {name: tensor for name, tensor in weights.items() if not shards.is_sharded(tensor)}
        return cls(whole, shards.map_leaves(set_aside, state) if part else state, part)

    def nbytes(self) -> int:
        sizes: list[int] = []
        shards.map_leaves(lambda leaf, _: sizes.append(getattr(leaf, "nbytes", 0)), list(self))
        return sum(sizes)

    def copied(self) -> "Contents":
        """On the CPU, and safe from the updates to come."""

        def copied(leaf: Any, _: Any) -> Any:
            return (
                leaf.detach().to("cpu", copy=True) if isinstance(leaf, torch.Tensor) else copy.deepcopy(leaf)
            )

        return Contents(*shards.map_leaves(copied, list(self)))


def write_files(folder: Path, rank: int, contents: Contents) -> dict[str, int]:
    """Write this rank's files, and give their checksums."""
    files = {_part(rank): contents.part} if contents.part else {}
    files |= {_WEIGHTS: contents.weights} if rank == 0 else {}
    for name, tensors in files.items():
        # Copied if they overlap, as a handler's state may with itself.
        save_file(_apart({key: t.cpu().contiguous() for key, t in tensors.items()}), folder / name)
    if rank == 0:
        _write_state(folder / _STATE, contents.state)
    names = [*files, *[_STATE] * (rank == 0)]
    for name in names:
        atomic.sync(folder / name)
    return {name: atomic.checksum(folder / name) for name in names}


def _apart(tensors: Weights) -> Weights:
    first: dict[int, str] = {}
    return {
        name: t if first.setdefault(t.untyped_storage().data_ptr(), name) == name else t.clone()
        for name, t in tensors.items()
    }


def _write_state(path: Path, state: dict[str, Any]) -> None:
    with path.open("wb") as file:
        torch.save(state, file)
    try:
        unsafe = torch.serialization.get_unsafe_globals_in_checkpoint(path)
    except pickle.UnpicklingError:
        unsafe = ["Python objects"]
    if unsafe:
        raise InputError(
            f"A handler's state holds {console.some(unsafe)}, which a resume could not load safely. "
            "Keep to tensors, numbers, strings, lists and dicts."
        )


def write_manifest(
    folder: Path, step: int, best_step: int | None, frozen: bool, sums: dict[str, int], parts: list[int]
) -> None:
    """`parts` are the checksums of the ranks' own files. The format is the lowest that can say all this."""
    found = {"format": 3 if parts else 2 if frozen else FORMAT, "step": step, "best_step": best_step}
    more = {"parts": len(parts), "frozen": frozen} if parts else {}
    crc32 = sums | {_part(number): sum_ for number, sum_ in enumerate(parts)}
    atomic.write_json(folder / _MANIFEST, found | more | {"crc32": crc32})


def part_checksum(sums: dict[str, int], rank: int) -> int:
    return sums.get(_part(rank), 0)


def has_all_weights(path: Path) -> bool:
    found = manifest(path)
    return not found.get("frozen", found.get("format") == 2)


def is_whole(path: Path) -> bool:
    try:
        found = manifest(path)
        check_format(found.get("format", FORMAT), path, newest=_NEWEST)
        names = (_WEIGHTS, _STATE, *map(_part, range(found.get("parts", 0))))
        return all(found["crc32"][name] == atomic.checksum(path / name) for name in names)
    except (FileNotFoundError, KeyError, TypeError):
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


def _in_parts(path: Path) -> dict[str, shards.Parts]:
    def read(name: str, number: int) -> torch.Tensor:
        # Opened anew, or all the pages that were ever read would count as this process's memory.
        with safe_open(path / _part(number), "pt") as file:
            return file.get_tensor(name)

    shapes = defaultdict(list)
    for number in range(manifest(path).get("parts", 0)):
        with safe_open(path / _part(number), "pt") as file:
            for name in list(file.keys()):
                shapes[name].append(file.get_slice(name).get_shape())
    return {name: shards.Parts(own, functools.partial(read, name)) for name, own in shapes.items()}


def read_weights(path: Path, like: Weights) -> dict[str, Any]:
    """The saved tensors, once they are known to have the names and shapes of those in `like`."""
    parts = {n.removeprefix("weights/"): t for n, t in _in_parts(path).items() if n.startswith("weights/")}
    saved: dict[str, Any] = load_file(path / _WEIGHTS) | parts
    if FROZEN in saved:  # the strategy checks the rest by their checksum
        like = {name: tensor for name, tensor in like.items() if name in saved} | {FROZEN: saved[FROZEN]}
    odd = [name for name in saved.keys() & like.keys() if saved[name].shape != like[name].shape]
    if odd := odd + sorted(saved.keys() ^ like.keys()):
        raise InputError(f"{path} does not fit the model at {console.some(odd)}. Has --model changed?")
    return saved


def load_state(path: Path, mapped: bool = False) -> dict[str, Any]:
    """What was sharded is there as `Parts`. With `mapped`, the rest too is read only when used."""
    state = torch.load(path / _STATE, map_location="cpu", weights_only=True, mmap=mapped)
    parts = {_IN_PARTS + name: tensor for name, tensor in _in_parts(path).items()}
    return (
        shards.map_leaves(lambda leaf, _: parts.get(leaf, leaf) if isinstance(leaf, str) else leaf, state)
        if parts
        else state
    )
