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
    settings, planned = declared(workload_class.schema), workload_class.planned(given)
    values = given | {name: v for name, v in workload_class.defaults(given).items() if name not in planned}
    if amount := workload_class.decided(given).get("budget_flops"):
        del values["tokenizer"]  # it goes with the vocabulary's size
        console.say(
            f"# The other settings are chosen for {console.flops(amount)} FLOPs. --dry-run --json shows them."
        )
    elif planned:
        console.say(f"# The data decides {', '.join(planned)}. --dry-run --json shows them.")
    for name, value in values.items():
        console.say(f"{name} = {json.dumps(value, ensure_ascii=False)}  # {settings[name].rules.help}")
