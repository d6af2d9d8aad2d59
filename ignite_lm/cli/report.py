"""`report`: the page about some runs, and their ranking as text or JSON."""

import json
from collections.abc import Sequence
from pathlib import Path

from ignite_lm import console
from ignite_lm.errors import InputError
from ignite_lm.running.reporting import ranking
from ignite_lm.running.reporting.report import is_a_report, page
from ignite_lm.running.reporting.stored import differently_scored, read
from ignite_lm.store import atomic
from ignite_lm.store.folder import SWEEP, RunFolder


def _runs(path: Path) -> list[Path]:
    """A sweep stands for its runs."""
    trials = (
        sorted(config.parent for config in path.glob("trial-*/config.json"))
        if (path / SWEEP).is_file()
        else []
    )
    return trials or [path]


def write(paths: Sequence[Path], output: Path, as_json: bool) -> None:
    if output.is_dir():
        raise InputError(f"--output {output} is a folder. Name a file, such as {output / 'report.html'}.")
    if output.is_file() and output.stat().st_size and not is_a_report(output):
        raise InputError(
            f"{output} is not a report, and would be overwritten. Name another file with --output."
        )
    runs = [
        read(RunFolder(run)) for run in {run.resolve(): run for path in paths for run in _runs(path)}.values()
    ]
    ranked = ranking.rank(runs, len(paths) == 1 and (paths[0] / SWEEP).is_file())
    atomic.write_text(output, page(runs, ranked))
    if splits := differently_scored(runs):
        console.status(f"The {' and '.join(splits)} scores are over different data, so they do not compare.")
    if as_json:
        console.say(json.dumps(atomic.strict(ranked), indent=2))
    elif len(runs) > 1 and ranked["ranking"]:
        console.say(ranking.as_text(ranked))
    (console.status if as_json else console.say)(f"Wrote {output}.")
