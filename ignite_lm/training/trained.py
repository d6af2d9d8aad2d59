"""A model that is not being trained: a run's best, a checkpoint, an export, or any on the hub."""

import re
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from ignite_lm import console, workloads
from ignite_lm.config.resolve import Values, declared, flag, gather, resolve
from ignite_lm.config.schema import SCHEMAS
from ignite_lm.data.paired.conversation import Conversation
from ignite_lm.data.tokenization.tokenizer import load_tokenizer
from ignite_lm.engines.precision import Precision, choose_precision
from ignite_lm.errors import InputError
from ignite_lm.models import loading
from ignite_lm.models.classifier import own_labels
from ignite_lm.models.generation import Decoding
from ignite_lm.objectives.output_layer import probing
from ignite_lm.parallel.ranks import Ranks, choose_device
from ignite_lm.parallel.single import SingleProcess
from ignite_lm.patches import global_state
from ignite_lm.store import checkpoint, exports
from ignite_lm.store.folder import RunFolder
from ignite_lm.training import inherited, origins, startup
from ignite_lm.workloads.base import Workload
from ignite_lm.workloads.finetuning import Finetuning
from ignite_lm.workloads.labelling import LabellingWorkload

# best/ has all of these in it already.
_BAKED_IN = {"lora_rank": None, "random_init": False, **origins.FROM_A_FOLDER}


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


def _stored(folder: RunFolder, spec: str | None, changes: Values) -> Workload:
    workload = startup.stored_workload(folder, spec, **changes)
    if unknown := [name for name in changes if name not in declared(workload.schema)]:
        raise InputError(f"{flag(unknown[0])} has no meaning for a {workload.name} run. Drop it.")
    return workload


def open_checkpoint(
    folder: RunFolder, path: Path | None, spec: str | None, **changes: Any
) -> tuple[Workload, Path]:
    """The run's workload with the weights of this checkpoint, or of its newest."""
    workload = _stored(folder, spec, changes)
    found = path or checkpoint.newest_whole(folder.checkpoints)
    if found is None or not checkpoint.is_whole(found):
        there = console.some(p.name for p in checkpoint.listed(folder.checkpoints)) or "none yet"
        raise InputError(f"{path or folder.path} is no whole checkpoint. The run has: {there}.")
    objective = startup.load_model(workload, folder, origins.stand_in(folder, workload)).objective
    weights = checkpoint.read_weights(found, objective.saved_tensors())
    SingleProcess(objective, Ranks(torch.device("cpu"))).load_weights(weights)
    return workload, found


def open_run(folder: RunFolder, path: Path, spec: str | None, **changes: Any) -> Workload:
    """With the checkpoint that `path` is, or else with the run's best model."""
    if is_checkpoint(path):
        return open_checkpoint(folder, path, spec, **changes)[0]
    workload = _stored(folder, spec, changes)
    if not folder.best.is_dir():
        raise InputError(f"{folder.path} has no best/ yet. Let it train until its first evaluation.")
    if damaged := exports.damaged_file(folder.best):
        raise InputError(
            f"{damaged} is damaged. Run the training command again with --run-dir {folder.path}, which "
            "makes it again if a checkpoint has that model."
        )
    if "model" in changes:
        raise InputError("--model names the base of a LoRA checkpoint, and best/ needs none. Drop it.")
    baked = {name: value for name, value in _BAKED_IN.items() if hasattr(workload.config, name)}
    startup.amend(workload, model=str(folder.best), **baked)
    return startup.load_model(workload, folder, {})


def _open_model(name: str, **changes: Any) -> Workload:
    """An export keeps its run's format. Any other model gets the workload that suits its kind."""
    if "model" in changes:
        raise InputError("--model names the base of a LoRA checkpoint. Drop it.")
    record = inherited.described(name)
    if record.get("workload") in SCHEMAS:
        command, given = record["workload"], inherited.format_of(record)
    else:
        architecture = loading.read_architecture(name)
        lm_type = loading.lm_type_of(architecture)
        chats = lm_type == "causal" and load_tokenizer(name, "--model").chat_template
        command = "seq2seq" if lm_type == "seq2seq" else "dialogue" if chats else "wikitext"
        given = {"mlm": True} if lm_type == "masked" else {"beam_size": 1} if lm_type == "seq2seq" else {}
        for labelling, problem in (("classify", None), ("tag", "tags")):
            command, given = (labelling, {}) if own_labels(architecture, problem) else (command, given)
    workload_class = workloads.find(command)
    given = gather(workload_class.schema, given | changes | {"model": name, "eval_only": True})
    workload = workload_class(resolve(workload_class.schema, given, workload_class.defaults))
    startup.amend(workload, rules=record.get("rules", workload.config.rules))
    return startup.load_model(workload, None, {})


class Trained:
    """Made by `load`."""

    def __init__(
        self, workload: Workload, folder: RunFolder | None, device: str, precision: str | None
    ) -> None:
        self.workload, self.config, self._folder = workload, workload.config, folder
        self.dir, where = folder and folder.path, choose_device(device)
        self.model, self.tokenizer = workload.objective.to(where).eval().model, workload.tokenizer
        name = choose_precision(precision or workload.config.precision, where, self.model.config.model_type)
        self._precision = Precision(name, where)

    @property
    def metrics(self) -> dict[str, Any]:
        """What the run's metrics.json holds."""
        return self._folder.result() if self._folder else {}

    @property
    def history(self) -> list[dict[str, Any]]:
        """The rows of the run's history.jsonl, which `pandas.DataFrame` takes as they are."""
        return self._folder.rows() if self._folder else []

    def generate(self, texts: str | Sequence[str], **decoding: Any) -> list[str]:
        """What the `generate` command would answer."""
        asked = [
            Conversation.saying(text) if isinstance(text, str) else Conversation.of_parts(text)
            for text in ([texts] if isinstance(texts, str) else texts)
        ]
        return [text for outputs in self.answer(asked, Decoding.of(decoding)) for text in outputs]

    def answer(self, rows: Sequence[Conversation], decoding: Decoding) -> list[list[str]]:
        """Each row's outputs, in order. An empty row gets empty ones."""
        filled = sorted(
            (at for at, row in enumerate(rows) if row.source.strip()), key=lambda at: -len(rows[at].source)
        )
        size = self.config.eval_batch_size
        outputs = [[""] * (decoding.num_return_sequences or 1) for _ in rows]
        # A bar would draw over what a streamer prints.
        with (
            console.progress("Generating", len(filled), "row", delay=1e9 if decoding.streamer else 1) as bar,
            console.quiet_libraries(),
        ):
            spoke = time.monotonic()
            for start in range(0, len(filled), size):
                texts = self._batch([rows[at] for at in filled[start : start + size]], decoding)
                each = len(texts) // len(filled[start : start + size])
                for number, at in enumerate(filled[start : start + size]):
                    outputs[at] = texts[number * each : (number + 1) * each]
                bar.update(len(texts) // each)
                if bar.disable and time.monotonic() - spoke > 15:
                    spoke = time.monotonic()
                    console.notice(f"Generated for {start + len(texts) // each:,} of {len(filled):,} rows.")
        return outputs

    def _batch(self, rows: Sequence[Conversation], decoding: Decoding) -> list[str]:
        with probing(self.workload.objective), self._precision.autocast(), self._precision.backend_settings():
            if isinstance(self.workload, Finetuning):
                return self.workload.generate(rows, decoding)
            if isinstance(
                self.workload, LabellingWorkload
            ):  # a pair's texts, or a sentence's words, are turns
                texts: list[Any] = [
                    [t.content for t in row.context] if len(row.context) > 1 else row.source for row in rows
                ]
                return self.workload.respond(texts, decoding)
            return self.workload.respond([row.source for row in rows], decoding)


def load(
    path: str | Path, workload: Any = None, device: str = "auto", precision: str | None = None, **changes: Any
) -> Trained:
    """A run's best model with its history. `path` may also be a checkpoint, a model's folder or a hub name.

    `workload` names a workload of your own, and `changes` are settings such as `system` or `prefix`.
    """
    place, changes = (
        Path(path).expanduser(),
        {name: value for name, value in changes.items() if value is not None},
    )
    with console.quiet_libraries(), global_state.preserved(torch.device("cpu")):
        if folder := run_of(place):
            return Trained(open_run(folder, place, workload, **changes), folder, device, precision)
        if (
            place.exists() != (place / "config.json").is_file()
            or str(path).count("/") > 1
            and not place.exists()
        ):
            raise InputError(
                f"{path} is not a run or a model. Give a run's folder, a model's folder or a hub name."
            )
        return Trained(
            _open_model(str(place) if place.exists() else str(path), **changes), None, device, precision
        )
