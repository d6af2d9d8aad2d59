"""`evaluate`: a model on other data or with other decoding, beside its run's own results."""

import contextlib
import itertools
import json
from pathlib import Path

from ignite_lm import console
from ignite_lm.config.option import Values
from ignite_lm.engine.handlers.evaluation import examples_of
from ignite_lm.engine.handlers.progress import show_scores
from ignite_lm.engine.metrics.calibration import threshold_record
from ignite_lm.engine.parallel.ranks import Ranks
from ignite_lm.errors import InputError
from ignite_lm.running.reporting.summary import describe_rows, other_searches
from ignite_lm.running.using import opening
from ignite_lm.store import atomic
from ignite_lm.store.folder import FORMAT, RunFolder
from ignite_lm.tools import choosing, scoring


def _new_folder(parent: Path, name: str) -> RunFolder:
    for number in itertools.count(1):
        with contextlib.suppress(FileExistsError):
            (path := parent / "evaluations" / (name if number == 1 else f"{name}-{number}")).mkdir(
                parents=True
            )
            break
    return RunFolder(path)


def _report(scored: scoring.Scored, path: Path, test: str | None, as_json: bool) -> None:
    split = scored.split
    scores, predictions, thresholds = scored.result
    run = opening.run_of(path.expanduser())
    output = _new_folder(
        run.path if run else Path("runs"), Path(test or "").name.split(".")[0].strip("*?[] ") or split
    )
    found = {"format": FORMAT, "workload": scored.workload, "model": str(path), "data": test}
    found |= {split: scores, "scoring": scored.scoring} | ({"groups": scored.groups} if scored.groups else {})
    found |= threshold_record(thresholds if split == "valid" else [])
    output.write_predictions(split, predictions)
    atomic.write_json(output.metrics, found)
    if as_json:
        console.say(json.dumps(atomic.strict(found | {"folder": str(output.path)}), indent=2))
    else:
        if scored.groups:
            console.table(
                {
                    console.excerpt(name, 40): f"{show_scores(own)}  of {own['examples']:,}"
                    for name, own in scored.groups.items()
                }
            )
        console.say("" if scored.groups else f"{examples_of(predictions)}\n".lstrip())
        rows = {split.capitalize(): show_scores(scores) or "no row has a label"} | other_searches(scores)
        rows |= {"Rows": said} if (said := describe_rows([scored.account])) else {}
        rows |= {"Questions": f"{scores['examples']:,}"} if "chance" in scores else {}
        console.table(rows | {"Folder": str(output.path)})


def evaluate(path: Path, test: str | None, spec: str | None, as_json: bool, options: Values) -> None:
    changes = {name: value for name, value in options.items() if value not in (None, ())}
    if "choices" not in changes and not {"choices_prompt", "choices_key", "choices_group"}.isdisjoint(
        changes
    ):
        raise InputError("Those options describe a file of questions. Name it with --choices.")
    if (choices := changes.get("choices")) and test:
        raise InputError("--choices and --test each name what to score. Give one.")
    ranks = Ranks.join(changes.get("device", "auto"))
    with ranks.watching():
        if choices:
            scored = choosing.score_choices(path, spec, changes, ranks)
        else:
            scored = scoring.score(path, test, spec, changes, ranks, shows_progress=not as_json)
        if ranks.is_main:
            _report(scored, path, test or choices, as_json)
        ranks.wait()
