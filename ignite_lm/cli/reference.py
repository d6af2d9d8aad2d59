"""The manual's page of options, which `python -m ignite_lm.cli.reference > docs/options.md` writes."""

from collections import defaultdict
from collections.abc import Iterator

import click

from ignite_lm.cli import listing
from ignite_lm.cli.main import cli
from ignite_lm.config.option import Setting, declared, flag
from ignite_lm.config.recipes import BUILT_IN

_OPENING = """# Options

In Python, these options are keywords with underscores. A default in brackets is the same for all \
workloads. `ignite-lm WORKLOAD --help` has the others, and `--dry-run --json` prints the values that a \
command comes to. An option with a star may change when a run is resumed.

These names from the classic scripts are accepted too: {}.
"""


def _some(names: list[str], among: list[str]) -> str:
    others = [name for name in among if name not in names]
    return f"all but {', '.join(others)}" if 0 < len(others) < len(names) / 2 else ", ".join(names)


def _setting(name: str, setting: Setting, users: list[str]) -> str:
    [default, *others] = {listing.defaults(BUILT_IN[user])[name] for user in users}
    notes = [f"- `{flag(name)}`" + ("\\*" if setting.rules.free else ""), setting.rules.help]
    if setting.rules.choices:
        notes.append(f"One of {', '.join(setting.rules.choices)}.")
    if default not in ("", listing.BY_THE_BUDGET, listing.BY_THE_DATA) and not others:
        notes.append(f"[{default}]")
    return " ".join(notes)


def _of_training() -> Iterator[str]:
    users: dict[tuple[str, str, str], list[str]] = defaultdict(list)
    for user, recipe in BUILT_IN.items():
        for heading, names in listing.sections(recipe.schema).items():
            for name in names:
                users[heading, name, declared(recipe.schema)[name].rules.help].append(user)
    sections: dict[str, list[str]] = defaultdict(list)
    for (heading, name, _), own in sorted(users.items(), key=lambda item: -len(item[1])):
        who = _some(own, list(BUILT_IN))
        title = (
            f"Of {who}"
            if heading == listing.OWN
            else heading
            if own == [*BUILT_IN]
            else f"{heading}, in {who}"
        )
        sections[title].append(_setting(name, declared(BUILT_IN[own[0]].schema)[name], own))
    general = cli.get_command(click.Context(cli), "wikitext").general  # type: ignore[union-attr]
    sections["General"] += [_option(own) for own in general]
    for title in sorted(sections, key=lambda title: title.startswith("Of ")):
        yield f"## {title}\n\n" + "\n".join(sections[title]) + "\n"


def _option(option: click.Option) -> str:
    choices = f" One of {', '.join(option.type.choices)}." if isinstance(option.type, click.Choice) else ""
    return f"- `{option.opts[0]}` {option.help or ''}{choices}".rstrip()


def _of_other_commands() -> Iterator[str]:
    """An option that has been described is only named."""
    settings = (own for recipe in BUILT_IN.values() for own in declared(recipe.schema).items())
    described = {(flag(name), own.rules.help) for name, own in settings}
    for name, command in cli.commands.items():
        lines, named = [], []
        for option in (own for own in command.params if isinstance(own, click.Option)):
            if (key := (option.opts[0], option.help or "")) in described:
                named.append(f"`{option.opts[0]}`")
            else:
                lines.append(_option(option))
                described.add(key)
        lines += [f"- As above: {', '.join(named)}."] if named else []
        yield f"## {name}\n\n" + "\n".join(lines) + "\n"


def _other_names() -> str:
    settings = (own for recipe in BUILT_IN.values() for own in declared(recipe.schema).values())
    return ", ".join(dict.fromkeys(f"`--{name}`" for own in settings for name in own.rules.also))


def page() -> str:
    return "\n".join([_OPENING.format(_other_names()), *_of_training(), *_of_other_commands()])


if __name__ == "__main__":
    print(page(), end="")
