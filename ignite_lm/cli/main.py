"""The command line: options in, a Run out. Heavy imports wait until a command runs."""

import functools
import os
import sys
import time
import traceback
from pathlib import Path
from typing import Any, NoReturn

import click

from ignite_lm import __version__, console, workloads
from ignite_lm.cli.options import ONCE, WorkloadCommand, option_for
from ignite_lm.config.given import gather
from ignite_lm.config.groups import DecodingOptions
from ignite_lm.config.option import declared
from ignite_lm.config.recipes import BUILT_IN
from ignite_lm.config.schema import Config, FinetuningConfig
from ignite_lm.errors import InputError, RunError, first_line, is_out_of_memory
from ignite_lm.parallel.heartbeat import exit_now
from ignite_lm.patches import allocator

_STARTED = time.monotonic()  # what --max-time counts from
_DECODING = tuple(declared(DecodingOptions))
_PATH = click.Path(path_type=Path)
_moved_base = click.option(
    "--model", help="For a LoRA checkpoint: where its base model is now, if it has moved."
)
_own_workload = click.option("--workload", metavar="FILE", help="The file of a workload of your own.")


def _train(spec: str, dry_run: bool, as_json: bool, prepare_only: bool, **options: Any) -> None:
    if as_json and not dry_run:
        raise InputError("--json goes with --dry-run. A run's result is in its metrics.json.")
    from ignite_lm.cli import dry_run as inspection
    from ignite_lm.training.build import build_run, set_up_only

    workload_class = workloads.find(spec)
    if not (dry_run or prepare_only):
        build_run(workload_class, options, _STARTED, final=True).fit()
        return
    setup = set_up_only(workload_class, options, for_later=not dry_run)
    if dry_run:
        inspection.show(setup, as_json)
    else:
        examples = sum(len(dataset.examples) for dataset in setup.datasets.values())
        console.say(f"{examples:,} examples are ready in {setup.workload.data_source.cache.root}.")


class Commands(click.Group):
    """Beside its own commands, one for each workload, a user's `file.py[:Class]` too."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return [*BUILT_IN, *self.commands]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name in BUILT_IN or "." in cmd_name or ":" in cmd_name:
            recipe = BUILT_IN.get(cmd_name) or workloads.find(cmd_name)
            return WorkloadCommand(cmd_name, recipe, functools.partial(_train, cmd_name))
        return super().get_command(ctx, cmd_name)


@click.group(
    cls=Commands,
    context_settings={
        "help_option_names": ["-h", "--help"],
        "max_content_width": 120,
        "token_normalize_func": lambda name: name.replace("_", "-"),
    },
)
@click.version_option(__version__)
def cli() -> None:
    """Train small and mid-sized language models. COMMAND may also be a workload's file.py."""


def _run_settings(*names: str) -> Any:
    """Options that change a run's own settings, with the settings' own types and help."""

    def add(command: Any) -> Any:
        settings = {
            name: own for recipe in BUILT_IN.values() for name, own in declared(recipe.schema).items()
        }
        settings |= declared(FinetuningConfig)
        command.params += [option_for(name, settings[name]) for name in names]
        return command

    return add


@_run_settings(*_DECODING, "system", "prefix", "source_lang", "target_lang", "device", "precision")
@cli.command()
@click.argument("run_dir", metavar="RUN")
@click.argument("text", nargs=-1)
@click.option("--input", "table", type=_PATH, **ONCE, help="A table, or a text file with one input a line.")
@click.option("--source", help="The table's column, or a Jinja template over its columns.")
@click.option("--encoding", help="The input's encoding, where it is not UTF-8 or UTF-16.")
@click.option(
    "--output", type=_PATH, help="A .csv, .tsv, .xlsx, .jsonl, .json or .parquet table, or else text."
)
@click.option("--temperature", type=click.FloatRange(0), help="Sample, at this temperature.")
@click.option(
    "--top-p", type=click.FloatRange(0, 1, min_open=True), help="Sample, from this much probability."
)
@click.option("--top-k", type=click.IntRange(0), help="Sample, from this many tokens.")
@click.option(
    "--num-return-sequences",
    type=click.IntRange(1, 1024),
    help="Outputs for each input: the n best, or samples.",
)
@click.option("--seed", type=click.IntRange(0, 2**32), help="For samples that repeat.")
@_moved_base
@_own_workload
def generate(run_dir: str, text: list[str], workload: str | None, **more: Any) -> None:
    """Put TEXT, --input or standard input through a run's best model.

    RUN may also be a checkpoint, a model's folder or a name on the hub. Settings default to the run's.
    """
    from ignite_lm.cli import generate as command
    from ignite_lm.inference.trained import load
    from ignite_lm.models.generation import Decoding

    names = (*_DECODING, "temperature", "top_p", "top_k", "num_return_sequences")
    decoding = {name: more.pop(name) for name in names}
    own = {
        name: more.pop(name)
        for name in ("system", "prefix", "source_lang", "target_lang", "precision", "model")
    }
    device = more.pop("device") or "auto"
    gather(
        FinetuningConfig,
        {"device": device, "precision": own["precision"]} | {n: decoding[n] for n in _DECODING},
    )
    with console.quiet_libraries():
        command.generate(load(run_dir, workload, device, **own), Decoding(**decoding), text, **more)


@_run_settings(
    "source", "target", "encoding", *_DECODING, "system", "prefix", "generate", "stride", "max_length"
)
@_run_settings("eval_limit", "eval_batch_size", "device", "precision", "cache_dir")
@cli.command()
@click.argument("run_dir", metavar="RUN", type=_PATH)
@click.option("--test", **ONCE, help="The data to score: a file, folder or glob. Default: the run's own.")
@click.option("--json", "as_json", is_flag=True, help="Print the scores as JSON.")
@_moved_base
@_own_workload
def evaluate(run_dir: Path, test: str | None, as_json: bool, workload: str | None, **options: Any) -> None:
    """Score a run's best model, or a checkpoint. Settings default to the run's.

    With --test, RUN may also be a model's folder or a name on the hub.
    """
    from ignite_lm.cli import evaluate as command

    gather(Config, {"test": test, "device": options["device"]})
    with console.quiet_libraries():
        command.evaluate(run_dir, test, workload, as_json, options)


@cli.command()
@click.argument("run_dirs", nargs=-1, required=True, type=_PATH)
@click.option("--output", type=_PATH, default="report.html", show_default=True)
def report(run_dirs: list[Path], output: Path) -> None:
    """Write one HTML page about one run or several."""
    from ignite_lm.reporting.report import differently_scored, page, read
    from ignite_lm.store.atomic import write_text
    from ignite_lm.store.folder import RunFolder

    if output.is_dir():
        raise InputError(f"--output {output} is a folder. Name a file, such as {output / 'report.html'}.")
    runs = [read(RunFolder(path)) for path in run_dirs]
    write_text(output, page(runs))
    if splits := differently_scored(runs):
        console.notice(f"The {' and '.join(splits)} scores are over different data, so they do not compare.")
    console.say(f"Wrote {output}.")


@cli.command()
@click.argument("checkpoint", type=_PATH)
@click.argument("output", type=_PATH)
@click.option("--adapter", is_flag=True, help="The LoRA adapter alone; of a run, that of its best model.")
@_moved_base
@_own_workload
def export(checkpoint: Path, output: Path, workload: str | None, adapter: bool, model: str | None) -> None:
    """Turn a checkpoint, a run's newest one, or RUN/best into a transformers folder."""
    from ignite_lm.export.runs import export_run

    with console.quiet_libraries():
        step = export_run(checkpoint, output, workload, adapter, model)
    console.say(f"{'The adapter of step' if adapter else 'Step'} {step} is in {output}.")


@cli.command()
@click.option("--device", type=click.Choice(["auto", "cpu", "cuda", "mps"]), default="auto")
@click.option("--json", "as_json", is_flag=True, help="Print the results as JSON.")
def check(device: str, as_json: bool) -> None:
    """Try every workload on this machine, offline, and measure its speed."""
    from ignite_lm.cli import check as command

    if not command.check(device, as_json):
        sys.exit(1)


@cli.command()
@click.option("--cache-dir", help="Default: $IGNITE_LM_CACHE or ~/.cache/ignite_lm.")
@click.option("--clear", is_flag=True, help="Empty it. No run may be live.")
def cache(cache_dir: str | None, clear: bool) -> None:
    """Show where the cache is and how large, or empty it."""
    from ignite_lm.data.cache import Cache

    found = Cache(cache_dir)
    if clear:
        found.clear()
    console.table(
        {"Folder": str(found.root)} | {name: f"{size / 1e6:,.1f} MB" for name, size in found.sizes().items()}
    )


@cli.command()
@click.argument("workload", required=False)
@click.argument("preset", required=False)
@click.option("--mlm", is_flag=True, help="As it is for wikitext --mlm.")
def presets(workload: str | None, preset: str | None, mlm: bool) -> None:
    """List the presets, or print one as TOML for --config."""
    from ignite_lm.cli import presets as command

    command.show(workload, preset, mlm) if workload and preset else command.list_all(workload)


def _fail(error: BaseException) -> NoReturn:
    ranked = int(os.environ.get("WORLD_SIZE", "1")) > 1
    if ranked:
        from ignite_lm.parallel.ranks import first_to_fail

        if not first_to_fail():
            time.sleep(3)  # for torchrun to name the first, and not kill it before it has spoken
            os._exit(1)
    notes = "".join(f"\n{note}" for note in getattr(error, "__notes__", []))
    if isinstance(error, click.ClickException):
        error.show()
    elif isinstance(error, InputError | RunError):
        print(f"Error: {console.printable(str(error) + notes)}", file=sys.stderr)
    elif is_out_of_memory(error):
        print(
            "Error: Out of memory for the model and its optimizer. Train a smaller one, or less of it.",
            file=sys.stderr,
        )
    elif not notes and (cause := _disk_trouble(error)):
        print(
            f"Error: {console.printable(cause)}. Mend that, and run the command again to resume.",
            file=sys.stderr,
        )
    else:
        traceback.print_exception(error)
    status = 2 if isinstance(error, InputError | click.ClickException) else 1
    if ranked:
        exit_now(status)
    sys.exit(status)


def _disk_trouble(error: BaseException | None) -> str | None:
    """torch and safetensors wrap these in errors of their own."""
    signs = (
        "No space left",
        "quota exceeded",
        "File too large",
        "Read-only file system",
        "Permission denied",
    )
    while error and not any(sign in str(error) for sign in signs):
        error = error.__context__
    return first_line(error) if error else None


def invoke(arguments: list[str]) -> None:
    try:
        cli.main(arguments, standalone_mode=False)
    except click.Abort:
        sys.exit(130)
    except Exception as error:
        _fail(error)


def main() -> None:
    if "--help" not in sys.argv:
        allocator.restart_tuned()
    # Its warnings are about choices that are ours, but between nodes they may be the only clue to a fault.
    if os.environ.get("LOCAL_WORLD_SIZE") == os.environ.get("WORLD_SIZE"):
        os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    for stream in (sys.stdout, sys.stderr):
        getattr(stream, "reconfigure", dict)(errors="backslashreplace")
    sys.stdout, sys.stderr = console.Lasting(sys.stdout), console.Lasting(sys.stderr)  # type: ignore[assignment]
    invoke(sys.argv[1:])
