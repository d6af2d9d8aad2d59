"""From options to a Run. Everything that can be refused is, before a folder is made."""

import contextlib
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ignite_lm import console, workloads
from ignite_lm.config import resolve
from ignite_lm.errors import InputError, first_line
from ignite_lm.handlers import trackers
from ignite_lm.parallel.ranks import Ranks, world_size
from ignite_lm.plugins import blame, load_handler
from ignite_lm.reporting.plan import Plan
from ignite_lm.store import atomic
from ignite_lm.store.folder import RunFolder
from ignite_lm.training import identity
from ignite_lm.training.run import Run
from ignite_lm.workloads.base import Workload


def build(workload: str | type[Workload], **options: Any) -> Run:
    """A Run that is ready for handlers and `fit()`. `options` are the command line's, as keywords."""
    return assemble(workloads.find(workload), options, time.monotonic())


def unattached(kind: type[Workload], options: Mapping[str, Any]) -> Workload:
    """The workload alone, checked and prepared, with no folder, device or ranks."""
    given = resolve.gather(kind.schema, options)
    workload, _, _ = _workload(kind, given, world_size())
    plugins = [load_handler(spec) for spec in workload.config.handler]
    with console.quiet_libraries():
        workload.prepare(check_best=not plugins)
    return workload


def assemble(kind: type[Workload], options: Mapping[str, Any], started: float, final: bool = False) -> Run:
    """`final` says that no handler will come but those in `options`."""
    given, launch = resolve.gather(kind.schema, options), identity.launch_id()
    ranks = Ranks.join(given.get("device", "auto"))
    if "run_dir" not in given:
        earlier = ranks.share(identity.earlier_attempt(kind.name, launch) if ranks.is_main else None)
        given |= {"run_dir": earlier} if earlier else {}
    workload, folder, stored = _workload(kind, given, ranks.size)
    if folder and stored and ranks.is_main:
        with folder.locked():
            pass  # refuse a live run's folder now, and not after the tokenizing
    plugins = [load_handler(spec) for spec in workload.config.handler]
    trackers.check_installed(workload.config)
    with console.quiet_libraries():
        _prepare(workload, ranks, folder, stored, check_best=final and not plugins)
        with _claimed(folder, workload, ranks, launch, is_new=not stored) as claimed:
            run = Run(workload, ranks, claimed, started, launch, plugins)
            for plugin in plugins:
                try:
                    plugin.attach(run, **plugin.arguments)
                except Exception as error:
                    blame(error, [plugin])
                    raise
            if final:
                run.choose_metric()
    return run


def _workload(
    kind: type[Workload], given: resolve.Values, ranks: int
) -> tuple[Workload, RunFolder | None, dict[str, Any] | None]:
    """With the folder that --run-dir names, and the config.json of the run in it."""
    folder = RunFolder(Path(given["run_dir"]).expanduser()) if "run_dir" in given else None
    stored = folder.stored() if folder else None
    if folder and stored:
        identity.check_workload(stored, kind.name, folder)
    config = resolve.resolve(kind.schema, given, kind.defaults, ranks, stored)
    return kind(config, folder.tokenizer if folder and folder.tokenizer.is_dir() else None), folder, stored


def _prepare(
    workload: Workload,
    ranks: Ranks,
    folder: RunFolder | None,
    stored: dict[str, Any] | None,
    check_best: bool,
) -> None:
    # Whether the hub answers is for rank 0 to find out, so that all ranks take the same data.
    if ranks.is_main:
        workload.find_data()
    workload.settle(data=ranks.share(workload.config.data))
    with ranks.main_first():
        if folder and stored:
            identity.check_data(stored, workload, folder)
        workload.prepare(check_best)
        plan = Plan.of(workload)
    if folder and stored:
        identity.check_plan(stored, plan, folder)


@contextlib.contextmanager
def _claimed(
    folder: RunFolder | None, workload: Workload, ranks: Ranks, launch: str | None, is_new: bool
) -> Iterator[RunFolder]:
    """The run's folder. If it is new and the block fails, it is taken away again."""
    existed = folder is not None and folder.path.exists()
    try:
        folder = folder or RunFolder(
            Path(ranks.share(ranks.is_main and str(RunFolder.new(workload.name).path)))
        )
    except OSError as error:
        raise InputError(f"Cannot make a folder in runs/: {first_line(error)}. Set --run-dir.") from None
    workload.settle(run_dir=str(folder.path))
    owned = is_new and ranks.is_main
    if owned:
        with folder.locked():
            if folder.stored():
                raise InputError(f"Another run has just taken {folder.path}. Choose another --run-dir.")
            atomic.write_json(folder.config, identity.record(workload, launch))
    ranks.wait()
    try:
        yield folder
    except Exception:
        if owned:
            folder.discard(keep_folder=existed)
        raise
