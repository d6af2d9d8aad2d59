"""One check for each shared feature. It compares values, or returns why the workload lacks the feature."""

import contextlib
import json
import math
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file
from torch import nn

from ignite_lm.cli import dry_run
from ignite_lm.cli.files import Asked
from ignite_lm.cli.generate import generate
from ignite_lm.config.given import hint
from ignite_lm.config.groups import AdapterOptions, TeacherOptions
from ignite_lm.config.option import declared, values_of
from ignite_lm.data.files.columns import Input
from ignite_lm.engine.parallel.ranks import Ranks
from ignite_lm.models.adapting import is_head
from ignite_lm.models.decoding.settings import Decoding
from ignite_lm.running.build import set_up_only
from ignite_lm.running.run import Run
from ignite_lm.running.using.trained import load
from ignite_lm.store import checkpoint
from ignite_lm.store.folder import RunFolder
from ignite_lm.testing.subject import HALF_WAY, UPDATES, Subject
from ignite_lm.tools import scoring
from ignite_lm.tools.diagnostics.trials import Enough, at_update
from ignite_lm.tools.export.runs import export_run
from ignite_lm.workloads.base import Workload

_ROUNDING = 2e-4


def _expect(holds: Any, otherwise: str) -> None:
    if not holds:
        raise AssertionError(otherwise)


def _agree(found: Mapping[str, Any], expected: Mapping[str, Any], what: str) -> None:
    """On every number that `found` has."""
    numbers = {name: value for name, value in found.items() if isinstance(value, int | float)}
    _expect(numbers, f"{what}: there are no scores.")
    for name, value in numbers.items():
        other = expected.get(name)
        same = (
            math.isnan(value)
            if other is None
            else math.isclose(value, other, rel_tol=_ROUNDING, abs_tol=1e-5)
        )
        _expect(same, f"{what}: {name} is {value}, and should be {other}.")


def _result(run: Run) -> dict[str, Any]:
    return RunFolder(run.dir).result()


def _logged(run: Run, step: int, kind: str) -> dict[str, Any]:
    row = next(row for row in RunFolder(run.dir).rows() if row["step"] == step)
    own = (name for name in row if name.startswith(f"{kind}/") and "per_second" not in name)
    return {name.partition("/")[2]: row[name] for name in own}


def _same_weights(one: Run, other: Run, what: str) -> None:
    paths = (checkpoint.path_of(run.dir / "checkpoints", UPDATES) for run in (one, other))
    found, expected = (load_file(path / "weights.safetensors") for path in paths)
    differing = [name for name in expected if not torch.equal(found[name], expected[name])]
    _expect(not differing, f"{what} ends with other weights, such as {differing[:1]}.")


def _scored(subject: Subject, run: Run, file: Path | None) -> dict[str, Any]:
    ranks = Ranks(torch.device("cpu"))
    return scoring.score(
        run.dir, str(file) if file else None, subject.workload, {}, ranks, False
    ).result.scores


def switch_off_dropout(run: Run) -> None:
    for module in run.objective.modules():
        rates = (
            name for name, value in vars(module).items() if "dropout" in name and isinstance(value, float)
        )
        for name in ["p"] if isinstance(module, nn.Dropout) else list(rates):
            setattr(module, name, 0.0)


def _fitted_without_dropout(run: Run) -> Run:
    switch_off_dropout(run)
    run.fit()
    return run


def resume(subject: Subject) -> None:
    def kill() -> None:
        raise Enough

    at_update(cut := subject.build("resumed"), HALF_WAY + 1, kill)
    with contextlib.suppress(Enough):
        cut.fit()
    resumed = subject.fit("resumed")
    _same_weights(
        resumed, subject.plain, "A run that was resumed (is all randomness from corrupt's `rng` or torch?)"
    )
    _agree(_result(resumed)["test"], _result(subject.plain)["test"], "After a resume")


def micro_batches(subject: Subject) -> None:
    whole, split = (
        _fitted_without_dropout(subject.build(f"passes-{size}", micro_batch_size=size, eval_batch_size=size))
        for size in (16, 1)
    )
    for step, kind in ((1, "train"), (HALF_WAY, "valid")):
        what = "With one example a pass (does forward return sums, and is padding masked?)"
        _agree(_logged(split, step, kind), _logged(whole, step, kind), what)


def mixture(subject: Subject) -> None:
    run = subject.fit("mixture", data=[subject.folder / "first", subject.folder / "second"])
    scores = _result(run)["valid"]
    first = {name.removesuffix("/first"): value for name, value in scores.items() if name.endswith("/first")}
    _agree(_scored(subject, run, subject.file("first", "valid")), first, "A mixture's first source alone")
    joined = _scored(subject, run, subject.file("joined", "valid"))
    if run.config.reads_running_text:  # a block of the joined text may span both sources
        totals = (name for name in ("examples", "tokens", "words") if name in scores)
        joined = {name: first[name] + scores[f"{name}/second"] for name in totals}
    elif run.config.scored_together_with:  # which searches each source by itself
        name, share = str(run.config.best_metric), first["examples"] / scores["examples"]
        joined = {name: share * first[name] + (1 - share) * scores[f"{name}/second"]}
    _agree(joined, scores, "The joined rows of a mixture")


def evaluate(subject: Subject) -> None:
    run = subject.plain
    _agree(_scored(subject, run, None), _result(run)["test"], "`evaluate`")
    _agree(_scored(subject, run, subject.file("joined", "valid")), _result(run)["valid"], "`evaluate --test`")


def export(subject: Subject) -> None:
    run, output = subject.plain, subject.folder / "exported"
    export_run(checkpoint.path_of(run.dir / "checkpoints", HALF_WAY), output, subject.workload, False, None)
    missing = type(run.model).from_pretrained(output, output_loading_info=True)[1]["missing_keys"]
    _expect(not missing, f"The export lacks {missing}.")
    # An export does not name a local model that its rewards are measured from.
    reference = {"reference": run.config.model} if "reference" in declared(run.config) else {}
    again = subject.fit("reloaded", model=output, eval_only=True, **reference)
    _agree(_result(again)["valid"], _logged(run, HALF_WAY, "valid"), "An export that was loaded back")


def lora(subject: Subject) -> str | None:
    if not issubclass(subject.workload.schema, AdapterOptions):
        return hint(subject.workload.schema, "lora_rank")
    base = subject.plain.model.state_dict()
    run = subject.fit("lora", model=subject.plain.dir / "best", lora_rank=2)
    merged = type(run.model).from_pretrained(run.dir / "best").state_dict()
    changed = [name for name in base if not torch.equal(base[name], merged[name])]
    _expect(changed, "LoRA changed nothing.")
    for name in (name for name in changed if not is_head(run.model, name)):
        change = merged[name] - base[name]
        is_low = change.ndim == 2 and torch.linalg.matrix_rank(change, atol=1e-6) <= 2
        _expect(is_low, f"LoRA changed {name} by more than an adapter of rank 2 can.")
    _agree(_scored(subject, run, subject.file("joined", "valid")), _result(run)["valid"], "The merged model")
    return None


def teacher(subject: Subject) -> str | None:
    if not issubclass(subject.workload.schema, TeacherOptions):
        return hint(subject.workload.schema, "teacher")
    best = subject.plain.dir / "best"
    run = _fitted_without_dropout(subject.build("student", model=best, teacher=best))
    first, last = (_logged(run, step, "train")["kl"] for step in (1, UPDATES))
    _expect(
        abs(first) < 1e-6 < last, f"A student that starts as its teacher diverges by {first}, then {last}."
    )
    _agree(_scored(subject, run, None), _result(run)["test"], "The student alone")
    return None


def _inherits(subject: Subject, *methods: str) -> bool:
    return all(getattr(subject.workload, name) is getattr(Workload, name) for name in methods)


def generating(subject: Subject) -> str | None:
    model, file = load(subject.plain.dir, subject.workload, "cpu"), subject.file("joined", "test")
    if subject.texts:
        (file := subject.folder / "texts.txt").write_text("\n".join(subject.texts), encoding="utf-8")
    if _inherits(subject, "respond", "answer_queries"):
        return subject.workload.generates_nothing()
    generate(model, Decoding(), Asked(table=file, output=(output := subject.folder / "generated.jsonl")))
    found = [json.loads(line)["prediction"] for line in output.read_text(encoding="utf-8").splitlines()]
    alone = [
        next(model.answer([query], Decoding())).outputs[0]
        for query in model.read(Input(file, model.reading()))
    ]
    _expect(len(found) == len(subject.texts or subject.rows["test"]), "A row has no output, or several.")
    _expect(found == alone, f"From a file it generates {found}, and one at a time {alone}.")
    if (written := RunFolder(subject.plain.dir).predictions("test")).is_file() and not subject.texts:
        evaluated = {
            json.loads(line)["prediction"] for line in written.read_text(encoding="utf-8").splitlines()
        }
        _expect(set(found) == evaluated, f"It generates {found}, and evaluation gave {evaluated}.")
    return None


def predicting(subject: Subject) -> str | None:
    if _inherits(subject, "respond", "answer_queries", "predict_queries"):
        return subject.workload.generates_nothing()
    model, rows = load(subject.plain.dir, subject.workload, "cpu"), subject.texts or subject.rows["test"]
    found = model.predict(rows)
    _expect(len(found) == len(rows), "A row has no prediction, or several.")
    for row, own in zip(rows, found, strict=True):
        fields = row if isinstance(row, Mapping) else {"text": row}
        kept = all(value in (own.get(name), own.get(f"input_{name}")) for name, value in fields.items())
        _expect(kept, f"The prediction {own} has lost a field of {row}.")
        alone = model.predict([row])[0]["prediction"]
        same = (
            np.allclose(alone, own["prediction"], atol=1e-4)
            if np.asarray(alone).dtype == float
            else alone == own["prediction"]
        )
        _expect(same, f"Among others {row} gets {own['prediction']}, and alone {alone}.")
    return None


def python_objects(subject: Subject) -> None:
    _same_weights(subject.fit("objects", data=subject.rows), subject.plain, "A run on lists of rows")


def dry_running(subject: Subject) -> None:
    found = dry_run.inspect(set_up_only(subject.workload, subject.options))
    record, batch_size = RunFolder(subject.plain.dir).require(), subject.plain.config.batch_size
    per_epoch = math.ceil(found["examples"]["train"] / batch_size)
    _expect(per_epoch == record["plan"]["updates_per_epoch"], "A dry run counts other examples.")
    _expect(
        found["settings"] == values_of(subject.plain.config) | {"run_dir": None},
        "A dry run has other settings.",
    )
    _expect(all("[[" in text for text in found["preview_scored"]), "A dry run does not show what is scored.")


def report(subject: Subject) -> None:
    run = subject.plain
    page, name = RunFolder(run.dir).report.read_text(encoding="utf-8"), run.config.best_metric
    cells = (
        float(text.replace(",", ""))
        for text in re.findall(r">\s*(-?\d[\d,]*(?:\.\d+)?(?:e[-+]\d+)?)\s*<", page)
    )
    score = _result(run)["valid"][name]
    shown = any(math.isclose(cell, score, rel_tol=1e-3, abs_tol=1e-3) for cell in cells)
    _expect(str(name) in page and shown, f"The report does not show the {name} of {score}.")


CHECKS: dict[str, Callable[[Subject], str | None]] = {
    "resume": resume,
    "micro-batches": micro_batches,
    "mixture": mixture,
    "evaluate": evaluate,
    "export": export,
    "LoRA": lora,
    "teacher": teacher,
    "generate": generating,
    "predict": predicting,
    "Python objects": python_objects,
    "dry run": dry_running,
    "report": report,
}
