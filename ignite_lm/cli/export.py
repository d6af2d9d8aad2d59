"""`export`: any checkpoint as a transformers folder, or a run's adapter alone."""

import shutil
from pathlib import Path

from ignite_lm import console
from ignite_lm.errors import InputError
from ignite_lm.models import merging
from ignite_lm.store import atomic, checkpoint, exports
from ignite_lm.store.folder import RunFolder
from ignite_lm.training import exporting, origins, trained


def export(source: Path, output: Path, spec: str | None, adapter: bool, model: str | None) -> None:
    """`source` is a checkpoint, or a run's folder: for its newest checkpoint, or for its best adapter."""
    if output.is_file() or any(output.glob("*")):
        raise InputError(f"{output} is in use. Name a new or empty folder.")
    source = source.resolve()
    named = source if trained.is_checkpoint(source) else None
    folder = RunFolder(source.parent.parent if named else source)
    stored, best = folder.require(), folder.best / merging.ADAPTER
    if adapter and not stored["settings"].get("lora_rank"):
        raise InputError(
            f"{folder.path} has no adapter, since it was trained without --lora-rank. Drop --adapter."
        )
    with atomic.new_folder(output.resolve()) as aside:
        if adapter and not named and best.is_dir() and not exports.damaged_file(folder.best):
            shutil.copytree(best, aside, dirs_exist_ok=True)
            step, tokenizer = exports.record(folder.best)["step"], origins.saved_tokenizer(folder)
        else:
            # An older run's best adapter is in its checkpoints, if anywhere.
            kept = checkpoint.path_of(folder.checkpoints, exports.record(folder.best).get("step", 0))
            named = named or (kept if adapter and kept.is_dir() else None)
            workload, path = trained.open_checkpoint(
                folder, named, spec, **({"model": model} if model else {})
            )
            step, tokenizer = checkpoint.step_of(path), workload.tokenizer
            if adapter:
                merging.save_adapter(workload.objective.adapters[0], aside)
            else:
                exporting.export(workload, stored["data"], aside, step, {})
        if adapter:
            tokenizer.save_pretrained(aside)
    console.say(f"{'The adapter of step' if adapter else 'Step'} {step} is in {output}.")
