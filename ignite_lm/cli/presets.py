"""`presets`: their names, or one as TOML that --config reads."""

import json

from ignite_lm import console, workloads
from ignite_lm.config import resolve
from ignite_lm.config.schema import SCHEMAS


def list_all(spec: str | None) -> None:
    console.table({name: ", ".join(workloads.find(name).presets) for name in ([spec] if spec else SCHEMAS)})


def show(spec: str, preset: str, mlm: bool) -> None:
    kind = workloads.find(spec)
    given = resolve.gather(kind.schema, {"preset": preset} | ({"mlm": True} if mlm else {}))
    declared = resolve.declared(kind.schema)
    for name, value in (given | kind.defaults(given)).items():
        console.say(f"{name} = {json.dumps(value, ensure_ascii=False)}  # {declared[name].rules.help}")
