"""The options as people read of them, in --help and in the manual.

`python -m ignite_lm.config.reference > docs/options.md` writes the manual's page.
"""

import json
from collections import defaultdict
from collections.abc import Iterator

from ignite_lm.config.option import Setting, declared, flag
from ignite_lm.config.recipes import BUILT_IN
from ignite_lm.config.recipes.base import Recipe
from ignite_lm.config.resolve import is_honoured
from ignite_lm.config.schema import Config

_PLANNED = "by the budget"
_OWN = "This workload"
_OPENING = """# Options

This page lists the options of the training commands. In Python they are keywords of `build`, with \
underscores. The defaults are those of the `quick` preset, and some change with `--mlm`, `--model` or \
`--budget`. In pretraining, [the preset's budget](budget.md#the-rule) also sets `--recut`, and for a \
causal model `--decay-share`, `--sampled-softmax`, `--induction-init` and `--residual-lr-scale`. Add \
`--dry-run --json` to a command to print the values that it comes to.

Most options define a run, and must stay the same when it is resumed. The others say so.
"""


def sections(schema: type[Config]) -> dict[str, list[str]]:
    """The options that the workload honours, by their heading, with its own first."""
    found: dict[str, list[str]] = defaultdict(list, {_OWN: [], "General": []})
    for name, setting in declared(schema).items():
        if is_honoured(schema, name):
            found[setting.heading or _OWN].append(name)
    return {heading: names for heading, names in found.items() if names}


def defaults(recipe: type[Recipe]) -> dict[str, str]:
    """As text, which is empty for an option that is off."""
    values = {name: setting.default for name, setting in declared(recipe.schema).items()}
    if "quick" in recipe.presets:
        values |= dict.fromkeys(recipe.defaults({}), _PLANNED) | recipe.fixed_defaults({})
    return {name: value if value is _PLANNED else _shown(value) for name, value in values.items()}


def _shown(value: object) -> str:
    if value is None or value is False or value in ("", ()):
        return ""
    if isinstance(value, str):
        return json.dumps(value) if " " in value else value
    return "on" if value is True else f"{value:.3g}" if isinstance(value, float) else str(value)


def _row(name: str, setting: Setting, users: list[str]) -> str:
    by_default = defaultdict(list)
    for user in users:
        by_default[defaults(BUILT_IN[user])[name]].append(user)
    shown = (
        (text if text is _PLANNED else f"`{text}`") + f" in {', '.join(own)}" * (own != users)
        for text, own in by_default.items()
        if text
    )
    rules = setting.rules
    notes = [
        rules.help,
        rules.choices and f"One of {', '.join(rules.choices)}.",
        rules.free and "It may change on a resume.",
    ]
    return f"| `{flag(name)}` | {' '.join(str(note) for note in notes if note)} | {'; '.join(shown)} |"


def _lines() -> Iterator[str]:
    yield _OPENING
    groups: dict[str, list[str]] = defaultdict(list)
    for user, recipe in BUILT_IN.items():
        for heading in sections(recipe.schema):
            groups[f"Of {user} alone" if heading == _OWN else heading].append(user)
    for heading, users in sorted(groups.items(), key=lambda item: (item[0].startswith("Of "), -len(item[1]))):
        schema = BUILT_IN[users[0]].schema
        own = sections(schema)
        yield f"## {heading if heading in own else users[0]}\n"
        if heading in own and len(users) < len(BUILT_IN):
            yield f"These are options of {', '.join(f'`{user}`' for user in users)}.\n"
        yield "| Option | Meaning | Default |\n|---|---|---|"
        yield from (_row(name, declared(schema)[name], users) for name in own.get(heading) or own[_OWN])
        yield ""


def page() -> str:
    return "\n".join(_lines())


if __name__ == "__main__":
    print(page(), end="")
