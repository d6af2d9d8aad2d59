"""From options to a Run in its folder. Everything that can be refused is, before a folder is made."""

import contextlib
import dataclasses
import os
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from ignite_lm import console, workloads
from ignite_lm.config.amounts import parse_budget
from ignite_lm.config.given import gather
from ignite_lm.config.option import values_of
from ignite_lm.engine.parallel.ranks import Ranks, choose_device
from ignite_lm.errors import InputError, first_line
from ignite_lm.models.patches import global_state
from ignite_lm.plugins import blame
from ignite_lm.running.resume import identity
from ignite_lm.running.run import Run
from ignite_lm.running.startup.sequence import Setup, start_up
from ignite_lm.running.using import python_objects
from ignite_lm.store.folder import RunFolder
from ignite_lm.workloads.base import Workload


def build(workload: str | type[Workload], **options: Any) -> Run:
    """A Run that is ready for handlers and `fit()`. `options` are the command line's, as keywords."""
    started = time.monotonic()
    with console.quiet_libraries(), global_state.preserved(torch.device("cpu")):  # some imports draw numbers
        workload_class, options = workloads.find(workload), python_objects.as_files(options)
    return build_run(workload_class, options, started)


def set_up_only(workload_class: type[Workload], options: Mapping[str, Any], for_later: bool = False) -> Setup:
    """Start-up alone, with no folder or ranks. `for_later` fills the caches for a run on another machine."""
    given, device = gather(workload_class.schema, options), torch.device("cpu")
    if workload_class.schema.reads_running_text and "budget" in given:
        if for_later and parse_budget(given["budget"])[1]:
            raise InputError(
                "With a --budget of time the vocabulary follows the machine, so --prepare-only cannot know "
                "it. Give FLOPs, or prepare with no --budget and give both commands one --vocab-size."
            )
        device = device if for_later else choose_device(given.get("device", "auto"))
    with console.quiet_libraries():
        return start_up(workload_class, given, Ranks(device))


def build_run(
    workload_class: type[Workload],
    options: Mapping[str, Any],
    started: float,
    final: bool = False,
    ranks: Ranks | None = None,
) -> Run:
    """`final` says that no handler will come but those in `options`."""
    try:
        return _build_run(workload_class, options, started, final, ranks)
    except Exception as error:
        if console.speaks() and isinstance(named := options.get("run_dir"), str | os.PathLike):
            with contextlib.suppress(InputError):
                (folder := RunFolder(Path(named).expanduser())).refuse_if_live()
                folder.record_failed_start(first_line(error))
        raise


def _build_run(
    workload_class: type[Workload],
    options: Mapping[str, Any],
    started: float,
    final: bool,
    ranks: Ranks | None,
) -> Run:
    given, launch = gather(workload_class.schema, options), identity.launch_id()
    ranks = ranks or Ranks.join(given.get("device", "auto"))
    if "run_dir" not in given:
        earlier = ranks.broadcast(ranks.is_main and identity.earlier_attempt(workload_class.name, launch))
        given |= {"run_dir": earlier} if earlier else {}
    elif ranks.is_main:
        RunFolder(Path(given["run_dir"]).expanduser()).refuse_if_live()  # now, and not after the tokenizing
    with ranks.watching(), console.quiet_libraries(), global_state.preserved(ranks.device):
        setup = start_up(workload_class, given, ranks, final)
        with _claimed(setup, ranks, launch) as (setup, folder):
            run = Run(setup, ranks, folder, started)
            for plugin in setup.plugins:
                try:
                    plugin.attach(run, **plugin.arguments)
                except Exception as error:
                    blame(error, [plugin])
                    raise
            if final:
                run.check_metrics()
    return run


@contextlib.contextmanager
def _claimed(setup: Setup, ranks: Ranks, launch: str | None) -> Iterator[tuple[Setup, RunFolder]]:
    """The run's folder, and `setup` with its name.

    If it is new and the block fails, it is taken away again.
    """
    named = setup.config.run_dir
    existed = named is not None and Path(named).expanduser().exists()
    try:
        name = setup.workload.name + ("-sample" if setup.is_on_the_sample else "")
        path = named or ranks.broadcast(ranks.is_main and str(RunFolder.new(name).path))
    except OSError as error:
        raise InputError(f"Cannot make a folder in runs/: {first_line(error)}. Set --run-dir.") from None
    folder = RunFolder(Path(path).expanduser())
    config = dataclasses.replace(setup.config, run_dir=str(folder.path))
    record = setup.record | {"settings": values_of(config), "launch": launch}
    owned = ranks.is_main and not setup.resumes
    if owned:
        with folder.locked():
            if folder.stored():
                raise InputError(f"Another run has just taken {folder.path}. Choose another --run-dir.")
            folder.write_config(record)
    ranks.wait()
    try:
        yield dataclasses.replace(setup, config=config, record=record), folder
    except Exception:
        if owned:
            folder.discard(keep_folder=existed)
        raise
