"""The options of the commands that use a trained model, and opening the model by them."""

import functools
import inspect
from pathlib import Path
from typing import Any

import click

from ignite_lm.cli.options import ONCE, option_for
from ignite_lm.config.given import gather
from ignite_lm.config.groups import DecodingOptions
from ignite_lm.config.option import declared
from ignite_lm.config.recipes import BUILT_IN
from ignite_lm.config.schema import FinetuningConfig

DECODING = tuple(declared(DecodingOptions))
PATH = click.Path(path_type=Path)
moved_base = click.option(
    "--model", help="For a LoRA checkpoint: where its base model is now, if it has moved."
)
own_workload = click.option("--workload", metavar="FILE", help="The file of a workload of your own.")


def run_settings(*names: str) -> Any:
    """Options that change a run's own settings, with the settings' own types and help."""

    def add(command: Any) -> Any:
        settings = {
            name: own
            for recipe in reversed(BUILT_IN.values())
            for name, own in declared(recipe.schema).items()
        }
        settings |= declared(FinetuningConfig)
        command.params += [option_for(name, settings[name]) for name in names]
        return command

    return add


def model_command(function: Any) -> Any:
    """A command that puts texts or a file through a trained model."""
    options = [
        run_settings(
            *DECODING,
            "system",
            "prefix",
            "source_lang",
            "target_lang",
            "max_length",
            "eval_batch_size",
            "device",
            "precision",
        ),
        click.command(),
        click.argument("run_dir", metavar="RUN"),
        click.argument("texts", metavar="[TEXT]...", nargs=-1),
        click.option(
            "--input", "table", type=PATH, **ONCE, help="A table, or a text file with one input a line."
        ),
        click.option(
            "--source", help="The table's column, or a Jinja template over its columns. Default: the run's."
        ),
        click.option("--second-source", help="The column with the second text of a pair."),
        click.option("--encoding", help="The input's encoding, where it is not UTF-8 or UTF-16."),
        click.option(
            "--no-header/--header",
            default=None,
            help="Whether the table has no header. Default: as in the run.",
        ),
        click.option("--sheet", help="The sheet to read, in a workbook that has several with data."),
        click.option(
            "--output",
            type=PATH,
            help="A .csv, .tsv, .xlsx, .jsonl, .json or .parquet table, .npy for vectors, or else text.",
        ),
        click.option("--temperature", type=click.FloatRange(0), help="Sample, at this temperature."),
        click.option(
            "--top-p", type=click.FloatRange(0, 1, min_open=True), help="Sample, from this much probability."
        ),
        click.option(
            "--top-k",
            type=click.IntRange(0),
            help="Sample, from this many tokens. For a classifier, list this many labels.",
        ),
        click.option(
            "--num-return-sequences",
            type=click.IntRange(1, 1024),
            help="Outputs for each input: the n best, or samples.",
        ),
        click.option("--seed", type=click.IntRange(0, 2**32), help="For samples that repeat."),
        moved_base,
        own_workload,
    ]
    return functools.reduce(lambda command, option: option(command), reversed(options), function)


def opened(
    run_dir: str, workload: str | None, seed: int | None, device: str | None, **more: Any
) -> tuple[Any, Any, Any]:
    """The model, how it decodes, and what it is asked."""
    import torch

    from ignite_lm.cli.files import Asked
    from ignite_lm.models.decoding.settings import Decoding
    from ignite_lm.running.using.trained import load

    decoding = {
        name: more.pop(name) for name in (*DECODING, "temperature", "top_p", "top_k", "num_return_sequences")
    }
    asked = Asked(**{name: more.pop(name) for name in inspect.signature(Asked).parameters})
    gather(
        FinetuningConfig,
        {"device": device, "precision": more["precision"]} | {n: decoding[n] for n in DECODING},
    )
    asked.check(run_dir)
    model = load(run_dir, workload, device or "auto", **more)
    torch.manual_seed(torch.seed() if seed is None else seed)
    return model, Decoding(**decoding), asked
