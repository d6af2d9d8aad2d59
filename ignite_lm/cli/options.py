"""A workload's command-line options, made from its settings."""

from typing import Any

import click

from ignite_lm.cli import listing
from ignite_lm.config.given import hint
from ignite_lm.config.option import Setting, Trait, declared, flag, named
from ignite_lm.config.recipes.base import Recipe
from ignite_lm.config.schema import Config
from ignite_lm.errors import InputError

_TYPES = {int: (click.INT, "N"), float: (click.FLOAT, "X")}


def _only_value(context: click.Context, option: click.Parameter, values: tuple[Any, ...]) -> Any:
    if len(set(values)) > 1:
        remedy = " Put the files in one folder, or name them with a glob." * (
            option.name in named(Config, Trait.DATA)
        )
        raise InputError(f"{option.opts[0]} is given {len(values)} times, and takes one value.{remedy}")
    return values[0] if values else None


# For an option that names a file: click would keep the last one, and drop the others in silence.
ONCE: dict[str, Any] = {"multiple": True, "callback": _only_value}


def option_for(name: str, setting: Setting, **more: Any) -> click.Option:
    value_type, rules, more = setting.value_type, setting.rules, {"help": setting.rules.help} | more
    if value_type is bool:
        opposite = name.removeprefix("no_") if name.startswith("no_") else f"no_{name}"
        return click.Option([f"{flag(name)}/{flag(opposite)}", name], default=None, **more)
    click_type, metavar = _TYPES.get(value_type, (click.STRING, "|".join(rules.choices) or "TEXT"))
    more |= ONCE if Trait.ONCE in rules.traits else {"multiple": value_type is tuple or name == "data"}
    return click.Option([flag(name), name], type=click_type, metavar=metavar, **more)


class WorkloadCommand(click.Command):
    """Its help comes in sections, with the workload's own settings first."""

    def __init__(self, name: str, recipe: type[Recipe], callback: Any) -> None:
        self.general = [
            click.Option(
                ["--config"], metavar="FILE", **ONCE, help="Settings from TOML, or from a run's config.json."
            ),
            click.Option(["--dry-run"], is_flag=True, help="Check and show data and settings, and stop."),
            click.Option(["--json", "as_json"], is_flag=True, help="With --dry-run: as JSON."),
            click.Option(
                ["--prepare-only"], is_flag=True, help="Tokenize into the cache, and stop. Needs no GPU."
            ),
        ]
        everything = click.Option(
            ["--help-all"],
            is_flag=True,
            is_eager=True,
            expose_value=False,
            callback=self._show_all,
            help="Show the settings that a recipe chooses too.",
        )
        self._sections, self._schema = {"Options": [*self.general, everything]}, recipe.schema
        settings, defaults = declared(recipe.schema), listing.defaults(recipe)
        for heading, names in listing.sections(recipe.schema).items():
            helps = {
                key: f"{settings[key].rules.help} {f'[{defaults[key]}]' if defaults[key] else ''}"
                for key in names
            }
            self._sections[heading] = [option_for(key, settings[key], help=helps[key]) for key in names]
        shown = [option for options in self._sections.values() for option in options]
        accepted = {
            other: setting for key, setting in settings.items() for other in (key, *setting.rules.also)
        }
        visible = {option.name for option in shown}
        hidden = [
            option_for(key, setting, hidden=True) for key, setting in accepted.items() if key not in visible
        ]
        epilog = "In brackets are the defaults. --dry-run shows what the data, the model or a budget decides."
        self._rare = set(named(recipe.schema, Trait.RECIPE))
        super().__init__(
            name, params=[*shown, *hidden], callback=callback, help=recipe.schema.__doc__, epilog=epilog
        )

    def _show_all(self, ctx: click.Context, option: click.Parameter, is_asked: bool) -> None:
        if is_asked:
            self._rare = set()
            click.echo(ctx.get_help())
            ctx.exit()

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, args)
        except click.NoSuchOption as error:
            said = f"{self.name} has no option {error.option_name}."
            raise InputError(f"{said} {hint(self._schema, error.option_name)}") from None

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for heading, options in self._sections.items():
            usual = (option for option in options if option.name not in self._rare)
            if rows := [row for option in usual if (row := option.get_help_record(ctx))]:
                with formatter.section(heading):
                    formatter.write_dl([(names.split(" / ")[0], text) for names, text in rows])
