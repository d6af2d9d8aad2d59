"""A model that is not being trained: a run's best, a checkpoint, an export, or any on the hub."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from ignite_lm import console, workloads
from ignite_lm.config import resolve
from ignite_lm.config.given import gather
from ignite_lm.config.option import Values, declared, flag, undecided
from ignite_lm.config.recipes import BUILT_IN
from ignite_lm.config.schema import Config
from ignite_lm.data.cache import Cache
from ignite_lm.data.files.splits import Splits
from ignite_lm.data.source import NO_ROWS, Source
from ignite_lm.data.tokenization.tokenizer import load_tokenizer
from ignite_lm.engine.parallel.ranks import Ranks
from ignite_lm.engine.parallel.single import SingleProcess
from ignite_lm.errors import InputError
from ignite_lm.models import loading, sentence_modules
from ignite_lm.models.classifier import own_labels
from ignite_lm.models.merging import ADAPTER
from ignite_lm.running.model import texts
from ignite_lm.running.model.assembly import USUAL, Use, as_trained, assemble
from ignite_lm.running.model.tokenizer import find_codec
from ignite_lm.running.resume import exported, origins, trained_rows
from ignite_lm.running.resume.settings import as_stored, without_code
from ignite_lm.store import checkpoint, exports
from ignite_lm.store.folder import RunFolder
from ignite_lm.workloads.base import Workload

# A user's own workload. A run's files never name one, so no code of theirs runs.
Spec = str | type[Workload] | None


def run_of(path: Path) -> RunFolder | None:
    """The run that `path` is, or whose best/ or checkpoint it is."""
    for folder in (
        path,
        path.parent if path.name == "best" else None,
        path.parent.parent if is_checkpoint(path) else None,
    ):
        if folder and any(
            (folder / name).exists() for name in ("history.jsonl", ".config.json", ".lock", "checkpoints")
        ):
            return RunFolder(folder)
    return None


def is_checkpoint(path: Path) -> bool:
    return path.parent.name == "checkpoints" and bool(re.fullmatch(r"step-\d+", path.name))


def _refuse_unknown(workload_class: type[Workload], changes: Values) -> None:
    if unknown := [name for name in changes if name not in declared(workload_class.schema)]:
        raise InputError(f"{flag(unknown[0])} has no meaning for a {workload_class.name} run. Drop it.")


def stored_settings(folder: RunFolder, spec: Spec, changes: Values) -> tuple[type[Workload], Any]:
    stored = folder.require()
    if not (spec or stored["built_in"]):
        raise InputError(
            f"{folder.path} is a {stored['workload']} run. Name that workload's file with --workload."
        )
    workload_class = workloads.find(spec or stored["workload"])
    if workload_class.name != stored["workload"]:
        raise InputError(
            f"{folder.path} is a {stored['workload']} run, not {workload_class.name}. Change --workload."
        )
    _refuse_unknown(workload_class, changes)
    config = as_stored(workload_class.schema, stored, without_code(workload_class.schema, stored) | changes)
    # Names that are given now have to be matched to the model's.
    anew: Values = (
        {"label_origin": ""} if "label_names" in changes and "label_origin" in undecided(config) else {}
    )
    return workload_class, replace(config, **anew)


def _training_data(workload_class: type[Workload], config: Config, folder: RunFolder | None) -> Splits:
    """For `evaluate`, and for a user's workload that reads `rows` to build its model."""
    advice = "A workload that builds its model from `rows` can keep what it needs with remember()."
    if not folder:
        raise InputError(f"{config.model} has no training data with it. Name its run's folder. {advice}")
    stored = folder.require()
    try:  # as the run found it: where nothing trains, data with no splits would be the validation split
        splits = workload_class.find_data(replace(config, eval_only=stored["settings"]["eval_only"]))
    except InputError as error:
        said = f"The data of the run in {folder.path} is needed, and is not where it was. {error}"
        raise InputError(f"{said} {advice * (not workload_class.is_built_in())}".strip()) from None
    if splits.fingerprint(Cache(config.cache_dir)) != stored["data"]["fingerprint"]:
        raise InputError(
            f"The data in {splits.name} has changed since the run in {folder.path} started on it. "
            + (
                "Restore it, or name other data with --test."
                if workload_class.is_built_in()
                else f"Restore it. {advice}"
            )
        )
    return splits


def _opened(
    workload_class: type[Workload],
    config: Config,
    folder: RunFolder | None,
    stand_in: Values,
    use: Use = USUAL,
) -> Workload:
    seen = trained_rows.before(folder, config) if folder and folder.trained_rows.is_file() else NO_ROWS
    source = Source(config, lambda: _training_data(workload_class, config, folder), seen)
    codec = find_codec(workload_class, config, source, folder)
    if not folder:
        config = replace(config, **texts.lengths(config, None, codec, workload_class.lm_type_for(config)))
    workload = assemble(workload_class, config, source, codec, stand_in, use)
    workload.kept, record = origins.kept(folder, config), exported.read(config.model)
    workload.source_columns = (
        exported.source_columns(folder.require()["data"]) if folder else record.get("source_columns", [])
    )
    return workload


def open_checkpoint(
    folder: RunFolder, path: Path | None, spec: Spec, changes: Values
) -> tuple[Workload, Path]:
    """The run's workload with the weights of this checkpoint, or of its newest."""
    workload_class, config = stored_settings(folder, spec, changes)
    found = path or checkpoint.newest_whole(folder.checkpoints)
    if found is None or not checkpoint.is_whole(found):
        there = console.some(p.name for p in checkpoint.listed(folder.checkpoints)) or "none yet"
        raise InputError(f"{path or folder.path} is no whole checkpoint. The run has: {there}.")
    workload = _opened(workload_class, config, folder, origins.stand_in(folder, config) | {"eval_only": True})
    origins.check_base(folder, workload)
    weights = checkpoint.read_weights(found, workload.objective.saved_tensors())
    SingleProcess(workload.objective, Ranks(torch.device("cpu"))).load_weights(weights)
    row = next((row for row in folder.rows() if row["step"] == checkpoint.step_of(found)), {})
    workload.objective.take_over({name.removeprefix("valid/"): value for name, value in row.items()})
    return workload, found


def _open_best(folder: RunFolder, spec: Spec, changes: Values, use: Use) -> Workload:
    folder.require()
    if not folder.best.is_dir():
        raise InputError(
            f"{folder.path} has no best/ yet. "
            "Let it train until its first evaluation, or name one of its checkpoints."
        )
    if damaged := exports.damaged_file(folder.best, but=ADAPTER):
        raise InputError(
            f"{damaged} is damaged. Run the training command again with --run-dir {folder.path}, which "
            "makes it again if a checkpoint has that model."
        )
    if "model" in changes:
        raise InputError("--model names the base of a LoRA checkpoint, and best/ needs none. Drop it.")
    return open_merged(folder, folder.best, spec, changes, use)


def open_merged(folder: RunFolder, model: Path, spec: Spec, changes: Values, use: Use = USUAL) -> Workload:
    """The run's workload with one of its exports as the model."""
    workload_class, config = stored_settings(folder, spec, changes)
    return _opened(
        workload_class, replace(config, **as_trained(config, str(model))), folder, {"eval_only": True}, use
    )


def _suited(name: str) -> tuple[str, Values]:
    """The workload for a model that says nothing of one, and its settings."""
    architecture = loading.read_architecture(name)
    if sentence_modules.is_listed(name):
        return "embed", {}
    for command, problem in (("tag", "tags"), ("classify", None)):
        if own_labels(architecture, problem):
            return command, {}
    if (lm_type := loading.lm_type_of(architecture)) == "seq2seq":
        return "seq2seq", {"beam_size": 1}
    if lm_type == "causal" and load_tokenizer(name, "--model").chat_template:
        return "dialogue", {}
    return "wikitext", {"mlm": lm_type == "masked"}


def _open_model(name: str, spec: Spec, changes: Values, use: Use) -> Workload:
    """An export keeps its run's format. Any other model gets the workload that suits its kind."""
    if "model" in changes:
        raise InputError("--model names the base of a LoRA checkpoint. Drop it.")
    record, given = exported.read(name), dict[str, Any]()
    if not spec and record.get("workload") not in BUILT_IN:
        spec, given = _suited(name)
    workload_class = workloads.find(spec or record["workload"])
    if record.get("workload", "").removeprefix("own ") == workload_class.name:
        given |= exported.format_of(record, workload_class.schema)
    _refuse_unknown(workload_class, changes)
    given = gather(workload_class.schema, given | changes | {"model": name, "eval_only": True})
    config = resolve.resolve(workload_class, given)
    resolve.check(config)
    return _opened(workload_class, config, None, {}, use)


def open_any(
    path: str | Path, spec: Spec, changes: Values, use: Use = USUAL
) -> tuple[Workload, RunFolder | None]:
    """With the run that it belongs to, if any."""
    place = Path(path).expanduser()
    if folder := run_of(place):
        if is_checkpoint(place):
            return open_checkpoint(folder, place, spec, changes)[0], folder
        return _open_best(folder, spec, changes, use._replace(in_bf16=False)), folder
    is_local = (
        place.exists()
        or place.is_absolute()
        or len(place.parts) > 2
        or (len(place.parts) == 2 and any(map(run_of, place.parent.glob("*"))))
    )
    if (place / "adapter_config.json").is_file() and not (place / "config.json").is_file():
        raise InputError(
            f"{path} is an adapter. Name its run, or score it with a workload's --model {path} --eval-only."
        )
    if not (place / "config.json").is_file() and is_local:
        raise InputError(
            f"{path} is not a run or a model. Give a run's folder, a model's folder or a hub name."
        )
    return _open_model(str(place) if place.exists() else str(path), spec, changes, use), None
