"""`evaluate`: a run's model on other data or with other decoding, beside the run's own results."""

import contextlib
import dataclasses
import io
import itertools
import json
from pathlib import Path
from typing import Any

from ignite_lm import console
from ignite_lm.config.resolve import Values
from ignite_lm.data.files.splits import Splits, find_splits
from ignite_lm.data.loaders import EvaluationLoader
from ignite_lm.engines.acceleration import accelerate
from ignite_lm.engines.evaluator import Evaluator
from ignite_lm.engines.precision import Precision, choose_precision
from ignite_lm.errors import InputError
from ignite_lm.handlers.evaluation import examples_of, result_of
from ignite_lm.handlers.progress import EvaluationProgress, show_scores
from ignite_lm.parallel.ranks import Ranks
from ignite_lm.parallel.single import SingleProcess
from ignite_lm.store import atomic
from ignite_lm.store.folder import FORMAT, RunFolder
from ignite_lm.training import identity, mixing, startup, trained
from ignite_lm.workloads.base import Workload
from ignite_lm.workloads.finetuning import Finetuning
from ignite_lm.workloads.labelling import LabellingWorkload


def _own_data(workload: Workload, folder: RunFolder) -> Splits:
    with contextlib.redirect_stderr(io.StringIO()):  # the run has said it all
        splits = workload.find_data_files()
    identity.check_data(folder.require(), splits.name, splits.fingerprint(workload.cache), folder)
    return splits


def _choose_data(workload: Workload, folder: RunFolder, test: str | None) -> None:
    if test is None:
        workload.splits = _own_data(workload, folder)
        return
    only = dataclasses.replace(
        workload.config, data=None, train=None, valid=None, test=test, eval_only=True, pinned=()
    )
    other = find_splits(only, dict)
    # The training text gives the unigram baseline, and a user's workload may take its labels from it.
    with contextlib.suppress(InputError):
        if not isinstance(workload, Finetuning | LabellingWorkload):
            own = _own_data(workload, folder)
            workload.splits = dataclasses.replace(own, files=own.files | other.files, sources=())
            return
    workload.splits = other
    startup.amend(workload, eval_only=True)


def _new_folder(folder: RunFolder, name: str) -> str:
    for number in itertools.count(1):
        with contextlib.suppress(FileExistsError):
            (path := folder.path / "evaluations" / (name if number == 1 else f"{name}-{number}")).mkdir(
                parents=True
            )
            break
    return str(path)


def evaluate(path: Path, test: str | None, spec: str | None, as_json: bool, options: Values) -> None:
    changes = {name: value for name, value in options.items() if value is not None}
    ranks = Ranks.join(changes.get("device", "auto"))
    with ranks.watching():
        _evaluate(path, test, spec, as_json, changes, ranks)


def _evaluate(
    path: Path, test: str | None, spec: str | None, as_json: bool, changes: Values, ranks: Ranks
) -> None:
    folder = trained.run_of(path) or RunFolder(path)
    unused_penalty = (
        {"length_penalty": None}
        if changes.get("beam_size") == 1 and folder.require()["settings"].get("length_penalty")
        else {}
    )
    if test is None and not {"source", "target", "encoding"}.isdisjoint(changes):
        raise InputError("--source, --target and --encoding describe other data. Name it with --test.")
    with ranks.main_first():
        workload = trained.open_run(folder, path, spec, **unused_penalty | changes | {"compile": False})
        _choose_data(workload, folder, test)
        vars(workload).pop("rows", None)  # a user's workload may have read the run's own to build its model
        datasets = startup.build_datasets(workload)
    if test and "test" not in datasets:
        raise InputError(
            f"The {workload.name} workload builds no test split. Return one from build_datasets()."
        )
    split = "test" if "test" in datasets else "valid"

    config, objective = workload.config, workload.objective
    strategy = SingleProcess(objective, ranks)
    precision = Precision(
        choose_precision(config.precision, ranks.device, objective.model.config.model_type), ranks.device
    )
    accelerate(objective, config, ranks, precision.dtype, datasets.get("train") or datasets[split])
    evaluator, progress = Evaluator(strategy, workload.infer_from, precision), EvaluationProgress()
    for name, metric in workload.all_metrics().items():
        metric.attach(evaluator, name)
    mixing.attach_metrics(workload, evaluator)
    if not as_json:
        for event, handler in progress.handlers():
            evaluator.add_event_handler(event, handler)
            evaluator.built_in.append(handler)
    with precision.backend_settings():
        loader = EvaluationLoader(datasets[split], config.eval_batch_size, ranks.rank, ranks.size)
        result = result_of(evaluator.score(split, loader))
    if ranks.is_main:
        output = RunFolder(
            Path(
                _new_folder(folder, Path(test).name.split(".")[0].strip("*?[] ") or split if test else split)
            )
        )
        found: dict[str, Any] = {
            "format": FORMAT,
            "workload": workload.name,
            "model": str(path),
            "data": test,
        }
        found |= {split: result.scores, "scoring": workload.scoring() | {"precision": precision.name}}
        output.write_predictions(split, result.predictions)
        atomic.write_json(output.metrics, found)
        if as_json:
            console.say(json.dumps(atomic.strict(found | {"folder": str(output.path)}), indent=2))
        else:
            console.say(f"{examples_of(result.predictions)}\n".lstrip())
            console.table({split.capitalize(): show_scores(result.scores), "Folder": str(output.path)})
    ranks.wait()
