"""`export`: any checkpoint as a transformers folder."""

from pathlib import Path

import torch

from ignite_lm import console
from ignite_lm.errors import InputError
from ignite_lm.parallel.ranks import Ranks
from ignite_lm.parallel.single import SingleProcess
from ignite_lm.reporting import card
from ignite_lm.store import atomic, checkpoint
from ignite_lm.store.folder import RunFolder
from ignite_lm.training.startup import reopen


def export(source: Path, output: Path, spec: str | None) -> None:
    """`source` is a checkpoint, or a run's folder for its newest."""
    if output.is_file() or any(output.glob("*")):
        raise InputError(f"{output} is in use. Name a new or empty folder.")
    source = source.resolve()
    is_checkpoint = source.parent.name == "checkpoints"
    folder = RunFolder(source.parent.parent if is_checkpoint else source)
    workload = reopen(folder, spec)
    path = source if is_checkpoint else checkpoint.newest_whole(folder.checkpoints)
    if path is None or not checkpoint.is_whole(path):
        there = console.some(p.name for p in checkpoint.listed(folder.checkpoints)) or "none yet"
        raise InputError(f"{source} is no whole checkpoint. The run has: {there}.")
    strategy = SingleProcess(workload.objective, Ranks(torch.device("cpu")))
    strategy.load_weights(checkpoint.read_weights(path, strategy.weights()))
    with atomic.new_folder(output.resolve()) as aside:
        card.export(workload, aside, folder.require()["data"]["name"], checkpoint.step_of(path), {})
    console.say(f"Step {checkpoint.step_of(path)} is in {output}.")
