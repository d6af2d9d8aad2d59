"""The keys of the rows that a run's model has been trained on, so that no later command scores them.

They stay in the run's folder. An export has none, since they would let anyone test a guess at a text.
Where the rows of a file are unknown, negative keys stand for the whole file, by its content and its path.
"""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file
from safetensors.numpy import save as as_bytes

from ignite_lm import console, workloads
from ignite_lm.config.groups import AdapterOptions
from ignite_lm.config.schema import Config
from ignite_lm.data import held_out
from ignite_lm.data.cache import Cache
from ignite_lm.data.files.splits import Splits
from ignite_lm.data.source import NO_ROWS, Source
from ignite_lm.errors import InputError
from ignite_lm.running.resume import identity
from ignite_lm.running.resume.settings import as_stored
from ignite_lm.store import atomic
from ignite_lm.store.folder import RunFolder, run_around


def _read(folder: RunFolder | None) -> dict[str, np.ndarray]:
    if not (folder and folder.trained_rows.is_file()):
        return {}
    try:
        return load_file(folder.trained_rows)
    except SafetensorError:
        raise InputError(
            f"{folder.trained_rows} is damaged. Restore it, or remove it to go on without it."
        ) from None


def parent_of(config: Config) -> RunFolder | None:
    """The run that --model is from."""
    return None if config.random_init else run_around(AdapterOptions.of(config).adapter or config.model)


def _file_keys(workload: str, contents: Iterable[str], paths: Iterable[str | Path]) -> np.ndarray:
    names = [*contents, *(str(Path(path).resolve()) for path in paths)]
    return np.array([~held_out.key([workload, name]) for name in names], np.int64)


def _whole_files(stored: Mapping[str, Any]) -> np.ndarray:
    contents, files = (stored["data"].get(name, {}).get("train", ()) for name in ("contents", "files"))
    return _file_keys(stored["workload"], contents, files)


def lacks_rows_of(seen: np.ndarray, workload: str, splits: Splits, split: str, cache: Cache) -> bool:
    """Whether the model was trained on one of the split's files, and it is unknown on which rows."""
    files = _file_keys(workload, splits.contents(split, cache), splits.files[split])
    return bool(np.isin(files, seen).any())


def has_rows(seen: np.ndarray) -> bool:
    return bool((seen >= 0).any())


def _own(source: Source, stored: Mapping[str, Any]) -> np.ndarray:
    if not source.config.trains:
        return NO_ROWS
    keys = np.unique(np.concatenate([part.trained_rows for part in source.each]))
    # Text that is held out by position is cut into other passages than any later run's.
    is_cut_otherwise = source.config.reads_running_text and source.config.hold_out == "position"
    return np.concatenate([keys, _whole_files(stored)]) if is_cut_otherwise else keys


def _read_again(folder: RunFolder) -> np.ndarray:
    """Of a run that kept no keys, from its data if that is still there."""
    stored = folder.require()
    if not (stored["built_in"] and "migrated" in stored):
        return _whole_files(stored)
    workload = workloads.find(stored["workload"])
    try:
        config = as_stored(workload.schema, stored, {})
        with console.collected_remarks():
            source = Source.of(config, workload.find_data(config))
            identity.check_data(stored, source, folder)
            for part in source.each:
                workload.divide(part)
    except InputError:
        return _whole_files(stored)
    return _own(source, stored)


def after(folder: RunFolder | None) -> np.ndarray:
    """All that the run's model was trained on, by this run and by those before it."""
    found: dict[Path, np.ndarray] = {}
    while folder and not folder.trained_rows.is_file() and folder.path.resolve() not in found:
        found[folder.path.resolve()] = _read_again(folder)
        settings = folder.require()["settings"]
        folder = (
            None
            if settings.get("random_init")
            else run_around(settings.get("adapter") or settings.get("model"))
        )
    return np.concatenate([NO_ROWS, *found.values(), *_read(folder).values()])


def before(folder: RunFolder | None, config: Config) -> np.ndarray:
    """What the models that a run starts from were trained on. `folder` is that run's, if it has one yet."""
    own = _read(folder)
    if own:
        return own["before"]
    other = config.scored_together_with
    its_run = run_around(other) or run_around(other and f"{other}/best")
    return np.concatenate([after(parent_of(config)), after(its_run)])


def save(folder: RunFolder, source: Source) -> None:
    with atomic.new_file(folder.trained_rows) as aside:
        aside.write_bytes(as_bytes({"before": np.unique(source.seen), "own": _own(source, folder.require())}))
