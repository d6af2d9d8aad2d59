"""`sweep`: what it prints at its end."""

import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ignite_lm import console
from ignite_lm.cli import report
from ignite_lm.config.option import flag
from ignite_lm.engine.handlers.progress import show_scores
from ignite_lm.tools.sweeping.sweep import Sweep
from ignite_lm.tools.sweeping.trials import Paused


def _words(name: str, value: Any) -> list[str]:
    if value is None:
        return []
    if isinstance(value, bool):
        return [flag(name if value else f"no_{name}")]
    return [
        word for item in (value if isinstance(value, list) else [value]) for word in (flag(name), str(item))
    ]


def sweep(search: Sweep, arguments: Sequence[str]) -> None:
    """`arguments` are the workload and its options, as they were typed."""
    try:
        search()
    except (Paused, KeyboardInterrupt, SystemExit) as stop:
        console.say("\nThe sweep is interrupted. To resume it, repeat the sweep's own command unchanged.")
        if isinstance(stop, Paused):
            return
        raise
    if not search.ranks.is_main:
        return
    best, statuses = search.record["best"], [trial["status"] for trial in search.record["trials"]]
    own = [word for name, value in (best["settings"] | best["added"]).items() for word in _words(name, value)]
    console.say("")
    report.write([search.folder.path], search.folder.path / "report.html", as_json=False)
    rows = {
        "Trials": ", ".join(f"{statuses.count(status)} {status}" for status in dict.fromkeys(statuses)),
        "Winner": f"{search.folder.path / Path(best['run']).name}, with a "
        f"validation {search.record['metric']} of {best['score']:.4g}",
        "Test": show_scores(best["test"]),
        "Model": str(search.folder.path / "best"),
        "Command": shlex.join(["ignite-lm", *arguments, *own]),
    }
    console.say("")
    console.table({label: text for label, text in rows.items() if text})
