"""The group of commands, with one that trains for each workload."""

import functools
import inspect
import os
import time
from typing import Any

import click

from ignite_lm import __version__, console, workloads
from ignite_lm.cli import listing
from ignite_lm.cli.failure import ending_cleanly
from ignite_lm.cli.options import WorkloadCommand
from ignite_lm.config import resolve
from ignite_lm.config.given import gather
from ignite_lm.config.recipes import BUILT_IN
from ignite_lm.config.recipes.base import Recipe
from ignite_lm.errors import InputError

STARTED = time.monotonic()  # what --max-time counts from


def _refuse_early(recipe: type[Recipe], options: dict[str, Any]) -> None:
    """What is wrong in the command itself, before the seconds that torch takes to import."""
    if options["run_dir"] and os.path.exists(options["run_dir"]):  # a stored run has its say
        return
    given = gather(recipe.schema, options)
    if not given.keys() & {"model", "adapter", "train_batch_size"}:  # and so have those
        resolve.check(resolve.resolve(recipe, given))
    from ignite_lm.data.files.splits import check_names  # brings NumPy, which --help need not wait for

    check_names(given)


def _train(spec: str, dry_run: bool, as_json: bool, prepare_only: bool, **options: Any) -> None:
    if as_json and not dry_run:
        raise InputError("--json goes with --dry-run. A run's result is in its metrics.json.")
    if spec in BUILT_IN:
        _refuse_early(BUILT_IN[spec], options)
    from ignite_lm.cli import dry_run as inspection
    from ignite_lm.running.build import build_run, set_up_only

    workload_class = workloads.find(spec)
    if not (dry_run or prepare_only):
        build_run(workload_class, options, STARTED, final=True).fit()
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
        command = super().get_command(ctx, cmd_name)
        if cmd_name in BUILT_IN or "." in cmd_name or ":" in cmd_name:
            recipe = BUILT_IN.get(cmd_name) or workloads.find(cmd_name)
            command = WorkloadCommand(cmd_name, recipe, functools.partial(_train, cmd_name))
        if command and (example := listing.EXAMPLES.get(cmd_name)) and example not in (command.epilog or ""):
            command.epilog = f"{command.epilog or ''}\n\n\b\nExample:\n  {example}".lstrip("\n")
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for heading, names in listing.GROUPS.items():
            helps = {name: getattr(self.get_command(ctx, name), "help", "") for name in names}
            with formatter.section(heading):
                formatter.write_dl(
                    [(f"{name:9}", inspect.cleandoc(own).split("\n")[0]) for name, own in helps.items()]
                )


@click.group(
    cls=Commands,
    context_settings={
        "help_option_names": ["-h", "--help"],
        "max_content_width": 120,
        "token_normalize_func": lambda name: name.replace("_", "-"),
    },
)
@click.version_option(__version__)
@click.pass_context
def cli(context: click.Context) -> None:
    """Train small and mid-sized language models. COMMAND may also be a workload's file.py."""
    if context.invoked_subcommand in ("generate", "predict", "search", "audit", "report", "export"):
        context.with_resource(ending_cleanly())
