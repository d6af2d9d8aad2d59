"""How commands and options are shown: their groups, examples and defaults."""

import json
from collections import defaultdict

from ignite_lm.config.option import declared
from ignite_lm.config.recipes.base import Recipe
from ignite_lm.config.resolve import is_honoured
from ignite_lm.config.schema import Config

BY_THE_BUDGET, BY_THE_DATA = "by the budget", "by the data"
OWN = "This workload"
# By what they are for, the commands with the arguments of an example.
GROUPS = {
    "Label text": {
        "classify": "--data examples/tickets.csv --run-dir runs/tickets",
        "tag": "--data examples/entities.jsonl",
        "audit": "runs/tickets --output doubts.csv",
    },
    "Write text": {
        "dialogue": "--data examples/questions.csv --run-dir runs/chat",
        "seq2seq": "--data examples/questions.csv",
        "summarize": "--data examples/questions.csv",
        "prefer": "--model runs/chat/best --data examples/preferences.jsonl",
        "reinforce": "--data examples/questions.csv --reward examples/scores.py:brief",
    },
    "Find text": {
        "embed": "--data examples/questions.csv --run-dir runs/search",
        "rerank": "--data examples/questions.csv",
        "search": 'runs/search "Has it been sent?" --corpus examples/questions.csv',
    },
    "Pretrain": {"wikitext": "--mlm", "electra": "--data sample"},
    "Use a model": {
        "predict": "runs/tickets --input examples/new_tickets.csv --output labelled.csv",
        "generate": 'runs/chat "Is shipping free?"',
        "export": "runs/tickets tickets-model",
    },
    "Compare models": {
        "evaluate": "runs/chat --beam-size 4",
        "sweep": "classify --data examples/tickets.csv --vary lr=1e-4,3e-4 --run-dir runs/sweep",
        "report": "runs/sweep --output sweep.html",
    },
    "Set up": {"check": "--json", "presets": "wikitext quick", "cache": "--clear"},
}
EXAMPLES = {name: f"ignite-lm {name} {own}" for group in GROUPS.values() for name, own in group.items()}


def sections(schema: type[Config]) -> dict[str, list[str]]:
    """The options that the workload honours, by their heading, with its own first."""
    found: dict[str, list[str]] = defaultdict(list, {OWN: [], "General": []})
    for name, setting in declared(schema).items():
        if is_honoured(schema, name):
            found[setting.heading or OWN].append(name)
    return {heading: names for heading, names in found.items() if names}


def defaults(recipe: type[Recipe]) -> dict[str, str]:
    """As text, which is empty for an option that is off."""
    values = {name: setting.default for name, setting in declared(recipe.schema).items()}
    if "quick" not in recipe.presets:
        return {name: _shown(value) for name, value in values.items()}
    shown = {name: _shown(value) for name, value in (values | recipe.defaults({})).items()}
    return shown | dict.fromkeys(recipe.planned({}), BY_THE_BUDGET if recipe.decided({}) else BY_THE_DATA)


def _shown(value: object) -> str:
    if value is None or value is False or value in ("", ()):
        return ""
    if isinstance(value, str):
        return json.dumps(value) if " " in value else value
    return "on" if value is True else f"{value:.3g}" if isinstance(value, float) else str(value)
