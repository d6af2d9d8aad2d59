"""Which of a run's models an export is of: a checkpoint's or the best, whole or its adapter alone."""

import shutil
from pathlib import Path

from ignite_lm import console
from ignite_lm.errors import InputError
from ignite_lm.models.merging import ADAPTER
from ignite_lm.running.model_folder import write_folder
from ignite_lm.running.resume import exported, origins
from ignite_lm.running.using import opening
from ignite_lm.store import atomic, checkpoint, exports
from ignite_lm.store.folder import RunFolder


def _copy_best(folder: RunFolder, step: int, output: Path, adapter: bool) -> bool:
    """Whether best/ had it whole."""
    part = folder.best / ADAPTER if adapter else folder.best
    damaged = exports.damaged_file(folder.best) if part.is_dir() else part
    if not damaged:
        shutil.copytree(part, output, dirs_exist_ok=True)
        if adapter:
            origins.saved_tokenizer(folder).save_pretrained(output)
            exported.write_for_adapter(output, folder.best, folder.require())
        return True
    if not checkpoint.path_of(folder.checkpoints, step).is_dir():
        there = console.some(checkpoint.listed(folder.checkpoints)) or "none yet"
        raise InputError(
            f"{damaged} is damaged or missing, and no checkpoint has the best model. "
            f"Restore it, or export one of the run's checkpoints: {there}."
        )
    console.notice(f"{damaged} is damaged or missing, so the checkpoint of step {step} is used.")
    return False


def check_free(output: Path) -> None:
    if output.is_file() or any(output.glob("*")):
        raise InputError(f"{output} is in use. Name a new or empty folder.")
    atomic.check_writable(output)


def export_run(source: Path, output: Path, spec: opening.Spec, adapter: bool, model: str | None) -> int:
    """The step that was exported. A run's folder means its best model, or if it has none yet its newest."""
    check_free(output)
    source = source.resolve()
    folder = opening.run_of(source) or RunFolder(source)
    stored, best = folder.require(), exports.record(folder.best).get("step")
    if adapter and not stored["settings"].get("lora_rank"):
        raise InputError(
            f"{folder.path} has no adapter, since it was trained without --lora-rank. Drop --adapter."
        )
    named = source if opening.is_checkpoint(source) else None
    with atomic.new_folder(output.resolve()) as aside:
        if source == folder.best or (not named and folder.best.is_dir()):
            if _copy_best(folder, best or 0, aside, adapter):
                return best or 0
            named = checkpoint.path_of(folder.checkpoints, best or 0)
        workload, path = opening.open_checkpoint(folder, named, spec, {"model": model} if model else {})
        step = checkpoint.step_of(path)
        if adapter:
            workload.objective.export_adapter(aside)
            workload.tokenizer.save_pretrained(aside)
            exported.write(aside, workload, stored["data"])
        else:
            write_folder(workload, stored["data"], aside, step, {})
    return step
