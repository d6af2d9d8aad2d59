"""The keys of the rows that a run's model has been trained on, so that no later command scores them.

They stay in the run's folder. An export has none, since they would let anyone test a guess at a text.
"""

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file
from safetensors.numpy import save as as_bytes

from ignite_lm import console, workloads
from ignite_lm.config.groups import AdapterOptions
from ignite_lm.config.schema import Config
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


def _read_again(folder: RunFolder) -> np.ndarray:
    """Of a run that kept no keys, from its data if that is still there."""
    try:
        stored = folder.require()
        if not (stored["built_in"] and "migrated" in stored):
            return NO_ROWS
        workload = workloads.find(stored["workload"])
        config = as_stored(workload.schema, stored, {})
        with console.collected_remarks():
            source = Source.of(config, workload.find_data(config))
            identity.check_data(stored, source, folder)
            for part in source.parts.values() or [source]:
                workload.divide(part)
    except InputError:
        return NO_ROWS
    return _own(source)


def _own(source: Source) -> np.ndarray:
    parts = (source.parts.values() or [source]) if source.config.trains else []
    return np.unique(np.concatenate([NO_ROWS, *(part.trained_rows for part in parts)]))


def after(folder: RunFolder | None) -> np.ndarray:
    """All that the run's model was trained on, by this run and by those before it."""
    if folder and not folder.trained_rows.is_file():
        return _read_again(folder)
    return np.concatenate([NO_ROWS, *_read(folder).values()])


def before(folder: RunFolder | None, config: Config) -> np.ndarray:
    """What the model that a run starts from was trained on. `folder` is that run's, if it has one yet."""
    own = _read(folder)
    return own["before"] if own else after(parent_of(config))


def save(folder: RunFolder, source: Source) -> None:
    with atomic.new_file(folder.trained_rows) as aside:
        aside.write_bytes(as_bytes({"before": np.unique(source.seen), "own": _own(source)}))
