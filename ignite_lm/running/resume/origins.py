"""What a run started from, kept in its folder so that a resume needs nothing else but the data."""

import contextlib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file, save_file

from ignite_lm import console
from ignite_lm.config.option import Trait, Values, defaults_of, named
from ignite_lm.config.schema import Config
from ignite_lm.data.cache import Cache, digest
from ignite_lm.data.tokenization.tokenizer import load_tokenizer
from ignite_lm.errors import InputError
from ignite_lm.models import loading
from ignite_lm.store import atomic, checkpoint, exports, migrate
from ignite_lm.store.folder import RunFolder
from ignite_lm.workloads.base import Workload

_DEFINING = (".safetensors", ".bin", ".model", "config.json", "tokenizer.json")
_INCIDENTAL = ("_name_or_path", "architectures", "dtype", "transformers_version")  # in a model's config


def _fingerprint(name: Any, cache: Cache) -> str | None:
    """Of a file, or of the files that define a model. A name on the hub has none."""
    if not (isinstance(name, str) and name and (path := Path(name).expanduser()).exists()):
        return None
    files = [path] if path.is_file() else sorted(p for p in path.iterdir() if p.name.endswith(_DEFINING))
    return digest([cache.content(file) for file in files])


def fingerprints(config: Config, cache: Cache, stored: Mapping[str, Any] | None) -> dict[str, str]:
    if stored:
        return stored["origins"]
    found = {name: _fingerprint(getattr(config, name), cache) for name in named(config, Trait.ORIGIN)}
    return {name: value for name, value in found.items() if value}


def has_changed(option: str, name: str | None, stored: Mapping[str, Any], cache: Cache) -> bool:
    """Whether `name` is not what that option named when the run started, as far as can be known."""
    return bool(name and (known := stored["origins"].get(option)) and known != _fingerprint(name, cache))


def check_teacher(name: str | None, stored: Mapping[str, Any], cache: Cache) -> None:
    """Checkpoints leave the teacher out, so a resume needs it as it was."""
    if has_changed("teacher", name, stored, cache):
        raise InputError(
            f"The run's teacher, {name}, is gone or has changed. "
            "Restore it, or name its new place with --teacher."
        )


def of_code(workload: Workload, resumed: RunFolder | None) -> dict[str, Any]:
    """For config.json. A reward's file stays as it is, unless its fault has ended the run."""
    files = workload.code_files()
    found = {name: digest(Path(file).read_text("latin-1")) for name, file in files.items()}
    is_bound = resumed and not str(resumed.result().get("error")).startswith("--reward")
    for name in files if is_bound else ():
        if resumed and resumed.require()["code"][name] != found[name]:
            raise InputError(
                f"{files[name]} has changed since the run in {resumed.path} started, and its rewards "
                f"would not compare. Restore it, or start a new run from --model {resumed.best}."
            )
    return {"code": found} if found else {}


def check_base(folder: RunFolder, workload: Workload) -> None:
    """A LoRA run's checkpoints hold a checksum of its base's weights, and say nothing of its config."""
    base, known = workload.config.model, folder.require()["origins"].get("model")
    if workload.objective.saves_frozen or not known or exports.damaged_file(folder.architecture):
        return
    if (folder.architecture / "config.json").is_file() and known != _fingerprint(
        base, workload.data_source.cache
    ):
        then = loading.read_architecture(str(folder.architecture)).to_dict()
        now = workload.objective.model.config.to_dict()
        if changed := [
            key for key in then if key not in _INCIDENTAL and then[key] != now.get(key, then[key])
        ]:
            raise InputError(
                f"The config.json of {base} has changed since this run's adapters were trained on it: "
                f"{changed[0]} was {then[changed[0]]!r}, and is {now[changed[0]]!r}. Restore it."
            )


def same_files(schema: type[Config], given: Values, stored: Mapping[str, Any]) -> list[str]:
    """The given settings that name what the run started from in another way, or in a new place."""

    def is_same(name: str, now: str, before: str) -> bool:
        if os.path.realpath(os.path.expanduser(now)) == os.path.realpath(os.path.expanduser(before)):
            return True
        known = stored["origins"].get(name)
        if known == migrate.UNKNOWN:
            return Path(now).expanduser().exists() and not Path(before).expanduser().exists()
        return known is not None and known == _fingerprint(now, Cache(given.get("cache_dir")))

    pairs = ((name, given.get(name), stored["settings"].get(name)) for name in named(schema, Trait.ORIGIN))
    return [
        name for name, now, before in pairs if now and before and now != before and is_same(name, now, before)
    ]


def save(folder: RunFolder, workload: Workload) -> None:
    if not folder.tokenizer.is_dir() or exports.damaged_file(folder.tokenizer):
        with atomic.new_folder(folder.tokenizer) as aside:
            workload.tokenizer.save_pretrained(aside)
    if workload.kept:
        with atomic.new_file(folder.kept) as aside:
            save_file(workload.kept, aside)
    if (workload.config.model or workload.config.weights) and workload.config.loads_model:
        with atomic.new_folder(folder.architecture) as aside:
            for name, model in workload.objective.parts().items():
                loading.save_architecture(model, aside / name)


def kept(folder: RunFolder | None, config: Config) -> dict[str, np.ndarray]:
    """What the run's own retriever found. What is lost is searched again."""
    if folder and folder.require()["settings"].get("retriever") == getattr(config, "retriever", None):
        with contextlib.suppress(OSError, SafetensorError):
            return load_file(folder.kept)
    return {}


def saved_tokenizer(folder: RunFolder) -> Any:
    """None if the run has not saved one yet."""
    if not folder.tokenizer.is_dir():
        return None
    if not (damaged := exports.damaged_file(folder.tokenizer)):
        return load_tokenizer(str(folder.tokenizer))
    if not folder.best.is_dir() or exports.damaged_file(folder.best):
        raise InputError(
            f"{damaged} is damaged. Restore it, or remove {folder.tokenizer} to have it made again."
        )
    console.notice(f"{damaged} is damaged, so the copy in {folder.best} is used.")
    return load_tokenizer(str(folder.best))


def stand_in(folder: RunFolder, config: Config) -> Values:
    """Settings that build the model from the run's own folder, for a checkpoint to fill."""
    if not ((config.model or config.weights) and checkpoint.listed(folder.checkpoints)):
        return {}
    # The files that went into the model, beside --model.
    empty = {name: None for name in defaults_of(config, Trait.TUNING) if name in named(config, Trait.ORIGIN)}
    if not all(map(checkpoint.has_all_weights, checkpoint.listed(folder.checkpoints))):
        if "model" in folder.require()["origins"] and not Path(config.model or "").expanduser().exists():
            raise InputError(
                f"The checkpoints of {folder.path} hold only its adapters, and their base "
                f"{config.model} is gone. Name its new place with --model."
            )
        return {"adapter": None}
    if folder.architecture.is_dir() and not exports.damaged_file(folder.architecture):
        return empty | {"model": str(folder.architecture)}
    # An older run, or a user's own workload, which loads its model in its own way.
    local = folder.require()["origins"].keys() & {"model", *empty}
    names = (getattr(config, name) for name in local)
    gone = any(not (Path(name).expanduser().exists() or loading.public_name(name)) for name in names)
    usable = gone and folder.best.is_dir() and not exports.damaged_file(folder.best)
    if usable:
        console.notice(f"{config.model or config.weights} is gone, so the model is built from {folder.best}.")
    return empty | {"model": str(folder.best)} if usable else {}
