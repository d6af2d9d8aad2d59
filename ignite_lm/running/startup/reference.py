"""The reference model's log-probabilities, computed once so that no second model is held in training.

They come from the run's folder, or from the cache, or else from one pass of the model.
"""

import contextlib
import functools
import hashlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.numpy import load_file, save_file

from ignite_lm import console, shards
from ignite_lm.data.batches import to_device
from ignite_lm.data.loaders import Dataset, EvaluationLoader
from ignite_lm.engine.objectives.preference import Reference
from ignite_lm.engine.parallel.single import SingleProcess
from ignite_lm.engine.parallel.strategies import Strategy
from ignite_lm.engine.precision import Precision
from ignite_lm.errors import InputError
from ignite_lm.models.patches.model import apply_patches
from ignite_lm.models.patches.probe import probing
from ignite_lm.models.weights import signature
from ignite_lm.running.model.assembly import assemble
from ignite_lm.running.resume import origins
from ignite_lm.running.resume.settings import as_stored
from ignite_lm.running.startup.teacher import open_other
from ignite_lm.store import atomic, checkpoint
from ignite_lm.store.folder import RunFolder
from ignite_lm.workloads.base import Workload


def _opened(workload: Workload, folder: RunFolder | None, is_run: bool, is_new: bool) -> Workload | None:
    """None where the workload's own model is the reference."""
    config, source, stored = workload.config, workload.data_source, folder.require() if folder else {}
    start = workload.remember("reference", dict)
    if not config.reference and (not start or (is_new and config.trains)):
        if not start and config.loss != "simpo":
            raise InputError("The model would be its own, so that every reward is 0.")
        return None
    first: Any = config if is_run or not stored else as_stored(type(config), stored, {})
    is_the_runs = first.trains and stored and config.reference == first.reference
    files = ("reference",) if config.reference else ("model", "weights", "adapter")
    for option in files if is_the_runs else ():
        if origins.has_changed(option, getattr(first, option), stored, source.cache):
            raise InputError(f"{getattr(first, option)} is gone or has changed.")
    if is_the_runs and not config.reference:
        found = assemble(type(workload), first, source, workload.codec)
    elif name := config.reference or start["name"]:
        found = open_other(type(workload), config, source, workload.codec, name, "")
    else:
        raise InputError(f"{config.model} does not name the model that its run started from.")
    if not config.reference and signature(found.objective.model) != start["signature"]:
        raise InputError(f"{start['name'] or 'The first model'} has other weights than the run started from.")
    if found.max_length < workload.max_length:
        raise InputError(f"It has only {found.max_length} positions, for --max-length {workload.max_length}.")
    return found


def _content(strategy: Strategy) -> list[str]:
    """A hash of each rank's weights. Adapters that add nothing yet do not count."""
    model, found = strategy.objective.model, hashlib.sha256()
    tensors = {name: shards.local(tensor.detach()) for name, tensor in model.state_dict().items()}
    adds_nothing = not strategy.ranks.sum([any(t.any() for n, t in tensors.items() if "lora_B" in n)])[0]
    for name, tensor in tensors.items():
        if not (adds_nothing and "lora_" in name):
            found.update(tensor.cpu().flatten().view(torch.uint8).numpy().data)
    found.update(model.config.to_json_string().encode())
    return sorted(set(strategy.ranks.gather(found.hexdigest())))


def _measured(strategy: Strategy, dataset: Dataset, size: int, precision: Precision) -> np.ndarray:
    """In the batches of an evaluation, so that a model that has not changed gets the very same values."""
    ranks, own = strategy.ranks, []
    objective: Any = strategy.objective
    loader = EvaluationLoader(dataset, size, ranks.rank, ranks.size)
    with probing(objective), strategy.repeated_use(), precision.backend_settings(), precision.autocast():
        for batch in console.watched(
            "Scoring batches with the reference model", loader, len(loader), "batch"
        ):
            log_probs = objective(to_device(objective.prepare(batch), ranks.device))["log_probs"]
            own.append([batch["index"].tolist(), log_probs.tolist()])
        each = ranks.gather(own)
    found = np.empty((len(dataset.examples), 4), np.float32)
    for numbers, values in (part for parts in each for part in parts):
        found[numbers] = values
    if not np.isfinite(found).all():
        raise InputError(
            "The reference model's log-probabilities are not finite. Use --precision bf16 or fp32."
        )
    return found


def _write(measure: Callable[[], np.ndarray], entry: Path) -> None:
    np.save(entry / "log_probs", measure())


def provide(
    workload: Workload,
    datasets: Mapping[str, Dataset],
    strategy: Strategy,
    precision: Precision,
    folder: RunFolder | None,
    is_run: bool,
) -> None:
    """For an objective that has one. A run keeps the values, so that its resume needs no such model."""
    objective: Any = workload.objective
    if objective.reference is None:
        return
    ranks, cache, size = strategy.ranks, workload.data_source.cache, workload.config.eval_batch_size
    # Until its first checkpoint, a run starts from --model as that is now.
    is_new = is_run and not (folder and checkpoint.listed(folder.checkpoints))
    if (
        folder
        and not is_new
        and (is_run or workload.config.reference == folder.require()["settings"]["reference"])
    ):
        with contextlib.suppress(OSError, SafetensorError, TypeError):
            objective.reference = Reference(**load_file(folder.reference))

    @functools.cache
    def model() -> tuple[Strategy, list[str]]:
        try:
            other = _opened(workload, folder, is_run, is_new)
        except InputError as error:
            said = str(error).strip() + " Name it with --reference." * (not workload.config.reference)
            raise InputError(f"The reference model cannot be used. {said}") from None
        if other:
            apply_patches(other.objective.model, other.max_length)
        own = SingleProcess(other.objective, ranks) if other else strategy
        return own, _content(own)

    known = objective.reference
    for split, dataset in datasets.items():
        if split == "train" and not objective.trains_on_reference:
            continue
        keys = np.fromiter((example["key"] for example in dataset.examples), np.int64)
        if not ranks.sum([not np.isin(keys, known.keys).all()])[0]:
            continue
        key = (model()[1], hashlib.sha256(keys.data).hexdigest(), size, precision.name, ranks.device.type)
        measure = functools.cache(functools.partial(_measured, model()[0], dataset, size, precision))
        if ranks.sum([not cache.has("reference", key)])[0]:
            measure()  # by all the ranks together, and so not under the cache's lock
        entry = cache.entry("reference", key, functools.partial(_write, measure))
        objective.reference = objective.reference.with_more(keys, np.load(entry / "log_probs.npy"))
    if folder and is_run and ranks.is_main and objective.reference is not known:
        with atomic.new_file(folder.reference) as aside:
            save_file(objective.reference._asdict(), aside)
