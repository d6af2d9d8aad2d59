"""The commands that do not train, and the entry point. Heavy imports wait until a command runs."""

import gc
import os
import sys
from pathlib import Path
from typing import Any

import click

from ignite_lm import console, workloads
from ignite_lm.cli.failure import fail
from ignite_lm.cli.group import STARTED, cli
from ignite_lm.cli.model_options import (
    DECODING,
    PATH,
    model_command,
    moved_base,
    opened,
    own_workload,
    run_settings,
)
from ignite_lm.cli.options import ONCE, WorkloadCommand
from ignite_lm.config.given import gather
from ignite_lm.config.schema import LabellingConfig
from ignite_lm.errors import InputError
from ignite_lm.models.patches import allocator


@cli.add_command
@model_command
def generate(**options: Any) -> None:
    """Print what a model writes for each input.

    The inputs are TEXT, --input or standard input. RUN may also be a checkpoint, a model's folder
    or a name on the hub. Settings default to the run's.
    """
    from ignite_lm.cli import generate as command

    with console.quiet_libraries():
        command.generate(*opened(**options))


@cli.add_command
@model_command
@click.option(
    "--threshold", type=click.FloatRange(0, 1), help="The least probability that a label or an entity needs."
)
@click.option("--prompt-name", help="For vectors: the model's prompt to use, such as query or passage.")
@click.option("--dims", type=click.IntRange(1), help="For vectors: how many of their first values to keep.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object for each input.")
def predict(
    threshold: float | None, prompt_name: str | None, dims: int | None, as_json: bool, **options: Any
) -> None:
    """Give each input its prediction, such as a label or a vector.

    The inputs are TEXT, --input or standard input. RUN may also be a checkpoint, a model's folder
    or a name on the hub. Settings default to the run's.
    """
    from ignite_lm.cli import predict as command
    from ignite_lm.workloads.queries import Wanted

    with console.quiet_libraries():
        model, decoding, asked = opened(**options)
        command.predict(model, decoding, Wanted(threshold, prompt_name, dims), asked, as_json)


@run_settings("query_prompt", "passage_prompt", "max_length", "device", "precision", "cache_dir")
@cli.command()
@click.argument("model", metavar="MODEL")
@click.argument("texts", metavar="[QUERY]...", nargs=-1)
@click.option(
    "--corpus",
    type=PATH,
    required=True,
    **ONCE,
    help="A table, a text file with one passage a line, or a folder of documents.",
)
@click.option(
    "--corpus-column", help="The table's column with the passages, or a Jinja template over its columns."
)
@click.option("--corpus-encoding", help="The corpus's encoding, where it is not UTF-8 or UTF-16.")
@click.option("--corpus-sheet", help="The corpus's sheet, in a workbook that has several with data.")
@click.option("--corpus-no-header", is_flag=True, help="The corpus has no header.")
@click.option("--top-k", type=click.IntRange(1), default=5, show_default=True, help="Hits for each query.")
@click.option(
    "--by",
    type=click.Choice(["both", "vectors", "words"]),
    help="Rank by the model's vectors, by BM25, or by both. Default: what the run found best, or both.",
)
@click.option(
    "--reranker", metavar="MODEL", help="A `rerank` run or a cross-encoder, to order the first 20 hits."
)
@click.option(
    "--input", "table", type=PATH, **ONCE, help="A table of queries, or a text file with one a line."
)
@click.option("--source", help="That table's column with the queries.")
@click.option("--encoding", help="The input's encoding, where it is not UTF-8 or UTF-16.")
@click.option("--sheet", help="The sheet to read, in a workbook that has several with data.")
@click.option("--no-header", is_flag=True, default=None, help="The input has no header.")
@click.option("--output", type=PATH, help="A .csv, .tsv, .xlsx, .jsonl, .json or .parquet table.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object for each query.")
@own_workload
def search(
    model: str, corpus: Path, top_k: int, by: str | None, reranker: str | None, as_json: bool, **options: Any
) -> None:
    """Find the passages that answer each query.

    The queries are QUERY, --input or standard input. MODEL is an `embed` run, or any embedding model in a
    folder or on the hub.
    """
    from ignite_lm.cli import search as command

    with console.quiet_libraries():
        command.search(*command.opened(model, corpus.expanduser(), **options), top_k, by, reranker, as_json)


@run_settings("device", "precision", "cache_dir")
@cli.command()
@click.argument("run_dir", metavar="RUN", type=PATH)
@click.option(
    "--output", type=PATH, help="A .csv, .tsv, .xlsx, .jsonl, .json or .parquet table, for all the rows."
)
@click.option(
    "--folds",
    type=click.IntRange(2, 20),
    default=3,
    show_default=True,
    help="Models to train, each without some of the rows.",
)
@click.option("--model", help="Where the model that the run started from is now, if it has moved.")
def audit(run_dir: Path, output: Path | None, folds: int, **options: Any) -> None:
    """Find the rows of a classify or tag run whose label is probably wrong."""
    from ignite_lm.cli import audit as command

    with console.quiet_libraries():
        command.audit(
            run_dir.expanduser(), output, folds, {name: v for name, v in options.items() if v is not None}
        )


@run_settings(
    "source",
    "target",
    "encoding",
    "no_header",
    "sheet",
    *DECODING,
    "system",
    "prefix",
    "generate",
    "metric",
    "reward",
    "reward_weights",
    "stride",
    "max_length",
)
@run_settings(
    "label_names",
    "reference",
    "loss",
    "rejected",
    "rating",
    "negative",
    "score_column",
    "class_column",
    "retriever",
    "eval_limit",
    "eval_batch_size",
    "device",
    "precision",
    "cache_dir",
)
@run_settings("choices", "choices_prompt", "choices_key", "choices_group")
@cli.command()
@click.argument("run_dir", metavar="RUN", type=PATH)
@click.option("--test", **ONCE, help="The data to score: a file, folder or glob. Default: the run's own.")
@click.option("--json", "as_json", is_flag=True, help="Print the scores as JSON.")
@moved_base
@own_workload
def evaluate(run_dir: Path, test: str | None, as_json: bool, workload: str | None, **options: Any) -> None:
    """Score a run's best model, or a checkpoint. Settings default to the run's.

    With --test or --choices, RUN may also be a model's folder or a name on the hub.
    """
    from ignite_lm.cli import evaluate as command

    given = gather(
        LabellingConfig, {"test": test, "device": options["device"], "label_names": options["label_names"]}
    )
    options["label_names"] = given.get("label_names")
    with console.quiet_libraries():
        command.evaluate(run_dir, test, workload, as_json, options)


@cli.command()
@click.argument("run_dirs", nargs=-1, required=True, type=PATH)
@click.option("--output", type=PATH, default="report.html", show_default=True, help="The page to write.")
@click.option("--json", "as_json", is_flag=True, help="Print the ranking as JSON.")
def report(run_dirs: list[Path], output: Path, as_json: bool) -> None:
    """Write one HTML page about one run, several or a sweep, and rank them."""
    from ignite_lm.cli import report as command

    command.write(run_dirs, output, as_json)


@cli.command(context_settings={"ignore_unknown_options": True, "token_normalize_func": None})
@click.argument("workload")
@click.argument("options", nargs=-1, type=click.UNPROCESSED)
@click.option(
    "--vary",
    multiple=True,
    required=True,
    help="A list or a range, as batch-size=16,32 or lr=1e-5..1e-3. Repeatable.",
)
@click.option(
    "--trials",
    type=click.IntRange(1),
    help="Default: every combination of the lists, and with a range at least 12.",
)
@click.option(
    "--seeds",
    type=click.IntRange(1),
    default=1,
    help="Train the three best trials with this many seeds each.",
)
@click.option(
    "--run-dir",
    "--run_dir",
    type=PATH,
    required=True,
    help="The sweep's folder; one that holds a sweep resumes it.",
)
@click.pass_context
def sweep(
    context: click.Context,
    workload: str,
    options: tuple[str, ...],
    vary: tuple[str, ...],
    trials: int | None,
    seeds: int,
    run_dir: Path,
) -> None:
    """Search for the settings with the best validation score.

    OPTIONS are those of the WORKLOAD.
    """
    from ignite_lm.cli import sweep as command
    from ignite_lm.tools.sweeping.sweep import Sweep

    found = workloads.find(workload)
    given = (
        WorkloadCommand(workload, found, dict).make_context(workload, list(options), context.parent).params
    )
    if sum(given.pop(name) for name in ("dry_run", "as_json", "prepare_only")):
        raise InputError(
            "A sweep takes no --dry-run, --json or --prepare-only. Give that to the workload alone."
        )
    with console.quiet_libraries():
        command.sweep(
            Sweep(found, given, vary, trials, seeds, run_dir.expanduser(), STARTED), [workload, *options]
        )


@cli.command()
@click.argument("checkpoint", type=PATH)
@click.argument("output", type=PATH)
@click.option("--adapter", is_flag=True, help="The LoRA adapter alone.")
@click.option(
    "--format",
    "format_",
    type=click.Choice(["transformers", "gguf", "onnx"]),
    default="transformers",
    help="gguf is for llama.cpp and Ollama, and onnx for onnxruntime.",
)
@click.option("--quantize", metavar="q8_0|q4_0|int8", help="q8_0 or q4_0 for gguf, and int8 for onnx.")
@moved_base
@own_workload
def export(
    checkpoint: Path,
    output: Path,
    workload: str | None,
    adapter: bool,
    model: str | None,
    format_: str,
    quantize: str | None,
) -> None:
    """Turn a run's best model or a checkpoint into a transformers folder, or into GGUF or ONNX."""
    if quantize and format_ == "transformers":
        raise InputError("--quantize needs --format gguf or --format onnx.")
    if adapter and format_ != "transformers":
        raise InputError(f"--format {format_} has the adapter merged in. Drop --adapter.")
    from ignite_lm.cli.export import show
    from ignite_lm.tools.export.runs import export_run
    from ignite_lm.tools.export.runtimes import export_for

    with console.quiet_libraries():
        if format_ != "transformers":
            with console.collected_remarks() as remarks:
                found = export_for(format_, checkpoint, output, quantize, workload, model)
            show(found, output, remarks)
            return
        step = export_run(checkpoint, output, workload, adapter, model)
    console.say(f"Wrote the {'adapter' if adapter else 'model'} of step {step} to {output}.")


@cli.command()
@click.option(
    "--device", type=click.Choice(["auto", "cpu", "cuda", "mps"]), default="auto", help="Where to compute."
)
@click.option("--json", "as_json", is_flag=True, help="Print the results as JSON.")
def check(device: str, as_json: bool) -> None:
    """Try every workload on this machine, offline, and measure its speed."""
    from ignite_lm.cli import check as command

    if not command.check(device, as_json):
        sys.exit(1)


@cli.command()
@click.option("--cache-dir", help="Default: $IGNITE_LM_CACHE or ~/.cache/ignite_lm.")
@click.option("--clear", is_flag=True, help="Empty the cache. No run may be active.")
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


def invoke(arguments: list[str]) -> None:
    try:
        cli.main(arguments, standalone_mode=False)
    except click.Abort:
        sys.exit(130)
    except Exception as error:
        fail(error)


def main() -> None:
    if "--help" not in sys.argv:
        allocator.restart_tuned()
    # Its warnings are about choices that are ours, but between nodes they may be the only clue to a fault.
    if os.environ.get("LOCAL_WORLD_SIZE") == os.environ.get("WORLD_SIZE"):
        os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    for stream in (sys.stdout, sys.stderr):
        getattr(stream, "reconfigure", dict)(errors="backslashreplace")
    sys.stdout, sys.stderr = console.Lasting(sys.stdout), console.Lasting(sys.stderr)  # type: ignore[assignment]
    gc.set_threshold(10_000, 10, 100)  # the libraries make a million objects, which all last
    try:
        invoke(sys.argv[1:])
    finally:
        gc.freeze()  # or the interpreter would search them all once more as it ends
