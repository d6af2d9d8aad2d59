"""A workload's command-line options, made from its settings."""

from typing import Any

import click

from ignite_lm.config.resolve import DATA, Setting, declared, flag
from ignite_lm.config.schema import SECTIONS, Config
from ignite_lm.errors import InputError

_TYPES = {int: (click.INT, "N"), float: (click.FLOAT, "X")}


def _only_value(context: click.Context, option: click.Parameter, values: tuple[Any, ...]) -> Any:
    if len(set(values)) > 1:
        hint = " Put the files in one folder, or name them with a glob." * (option.name in DATA)
        raise InputError(f"{option.opts[0]} is given {len(values)} times, and takes one value.{hint}")
    return values[0] if values else None


# For an option that names a file: click would keep the last one, and drop the others in silence.
ONCE: dict[str, Any] = {"multiple": True, "callback": _only_value}
_FILES = (*DATA[1:], "weights", "adapter", "teacher", "source", "target")


def _option(name: str, value_type: type, choices: tuple[str, ...], **more: Any) -> click.Option:
    if value_type is bool:
        opposite = name.removeprefix("no_") if name.startswith("no_") else f"no_{name}"
        return click.Option([f"{flag(name)}/{flag(opposite)}", name], default=None, **more)
    click_type, metavar = _TYPES.get(value_type, (click.STRING, "|".join(choices) or "TEXT"))
    more |= ONCE if name in _FILES else {"multiple": value_type is tuple or name == "data"}
    return click.Option([flag(name), name], type=click_type, metavar=metavar, **more)


def option_for(name: str, setting: Setting) -> click.Option:
    return _option(name, setting.value_type, setting.rules.choices, help=setting.rules.help)


class WorkloadCommand(click.Command):
    """Its help comes in sections, with the workload's own settings first."""

    def __init__(self, name: str, schema: type[Config], callback: Any) -> None:
        general = [
            click.Option(
                ["--config"], metavar="FILE", **ONCE, help="Settings from TOML, or from a run's config.json."
            ),
            click.Option(["--dry-run"], is_flag=True, help="Check and show data and settings, and stop."),
            click.Option(["--json", "as_json"], is_flag=True, help="With --dry-run: as JSON."),
            click.Option(
                ["--prepare-only"], is_flag=True, help="Tokenize into the cache, and stop. Needs no GPU."
            ),
        ]
        self._sections: dict[str, list[click.Option]] = {"Options": general, "This workload": []}
        heading, aliases, shared = "Options", [], declared(Config)
        for key, (value_type, _, rules) in declared(schema).items():
            heading = SECTIONS.get(key, heading) if key in shared else "This workload"
            self._sections.setdefault(heading, []).append(
                _option(key, value_type, rules.choices, help=rules.help)
            )
            aliases += [_option(other, value_type, rules.choices, hidden=True) for other in rules.also]
        shown = [option for options in self._sections.values() for option in options]
        epilog = f"Defaults come from the preset: `presets {name} quick` prints them."
        super().__init__(
            name, params=[*shown, *aliases], callback=callback, help=schema.__doc__, epilog=epilog
        )

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for heading, options in self._sections.items():
            if rows := [row for option in options if (row := option.get_help_record(ctx))]:
                with formatter.section(heading):
                    formatter.write_dl([(names.split(" / ")[0], text) for names, text in rows])
