"""`presets`: their names, or one as TOML that --config reads."""

import json

from ignite_lm import console, workloads
from ignite_lm.config.given import gather
from ignite_lm.config.option import declared
from ignite_lm.config.recipes import BUILT_IN


def list_all(spec: str | None) -> None:
    console.table({name: ", ".join(workloads.find(name).presets) for name in ([spec] if spec else BUILT_IN)})


def show(spec: str, preset: str, mlm: bool) -> None:
    workload_class = workloads.find(spec)
    given = gather(workload_class.schema, {"preset": preset} | ({"mlm": True} if mlm else {}))
    settings = declared(workload_class.schema)
    if amount := workload_class.decided(given).get("budget_flops"):
        console.say(
            f"# The other settings are chosen for {console.flops(amount)} FLOPs. --dry-run --json shows them."
        )
    for name, value in (given | workload_class.fixed_defaults(given)).items():
        console.say(f"{name} = {json.dumps(value, ensure_ascii=False)}  # {settings[name].rules.help}")
