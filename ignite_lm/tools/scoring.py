"""Scoring a trained model on its run's own data or on other data."""

import contextlib
import math
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from ignite_lm import console
from ignite_lm.config.option import Values, flag
from ignite_lm.data.files.columns import Account
from ignite_lm.data.files.splits import find_splits
from ignite_lm.data.loaders import EvaluationLoader
from ignite_lm.data.source import Source
from ignite_lm.engine.acceleration import set_to_work
from ignite_lm.engine.evaluator import Evaluator
from ignite_lm.engine.handlers.evaluation import Result, result_of
from ignite_lm.engine.handlers.progress import EvaluationProgress
from ignite_lm.engine.metrics.by_source import attach_for_sources
from ignite_lm.engine.parallel.ranks import Ranks
from ignite_lm.errors import InputError, RunError
from ignite_lm.running.resume import exported, identity, trained_rows
from ignite_lm.running.resume.plan import Plan
from ignite_lm.running.startup import reference
from ignite_lm.running.startup.datasets import build_datasets
from ignite_lm.running.using import opening
from ignite_lm.store.folder import RunFolder
from ignite_lm.workloads.base import Workload

_COLUMNS = ("source", "target", "score_column", "class_column", "negative", "rejected", "rating")
_OF_OTHER_DATA = (*_COLUMNS, "label_names", "no_header", "sheet")


class Scored(NamedTuple):
    workload: str
    split: str
    result: Result
    scoring: dict[str, Any]  # the settings that the scores depend on
    groups: dict[str, dict[str, Any]] = {}  # of multiple choice
    account: Account = {}  # of the split's rows


def _check_own_data(source: Source, folder: RunFolder) -> None:
    with console.collected_remarks():  # the run has said it all
        identity.check_data(folder.require(), source, folder)


def _has_own_data(folder: RunFolder, spec: opening.Spec, changes: Values) -> bool:
    """Whether scoring other data needs the run's own, and finds it as it was."""
    workload_class, config = opening.stored_settings(folder, spec, changes)
    with contextlib.suppress(InputError):
        if workload_class.scores_by_training_data:
            _check_own_data(Source(config, lambda: workload_class.find_data(config)), folder)
            return True
    return False


def _other_data(workload: Workload, test: str, folder: RunFolder | None, with_own: bool) -> Source:
    only = replace(workload.config, data=None, train=None, valid=None, test=test, eval_only=True, pinned=())
    other, seen = find_splits(only, dict), trained_rows.after(folder)
    data = exported.read(str(folder.best) if folder else only.model).get("data", {})
    cache = workload.data_source.cache
    is_its_file = exported.was_trained_on(data, other.contents("test", cache))
    lacks_rows = trained_rows.lacks_rows_of(seen, workload.name, other, "test", cache)
    if lacks_rows or (is_its_file and not trained_rows.has_rows(seen)):
        raise InputError(
            f"The model was trained on {test}, so a score would flatter it. Name other rows with --test."
        )
    if other.left_out:
        console.remark(f"Left out: {console.some(other.left_out)}.")
    if not with_own:
        return Source.of(replace(only, hold_out="content"), other, seen)
    own = workload.data_source.splits
    files = own.files | other.files
    return Source.of(
        replace(workload.config, hold_out="content"), replace(own, files=files, sources=()), seen
    )


def score(
    path: Path, test: str | None, spec: opening.Spec, changes: Values, ranks: Ranks, shows_progress: bool
) -> Scored:
    """Without `test`, on the run's test split, or on its validation split if it has none."""
    folder = opening.run_of(path.expanduser())
    if test is None and (given := [name for name in _OF_OTHER_DATA if name in changes]):
        raise InputError(f"{flag(given[0])} describes other data. Name it with --test.")
    if test is None and not folder:
        raise InputError(f"{path} is no run's folder, and so has no data of its own. Name some with --test.")
    if changes.get("beam_size") == 1 and folder and folder.require()["settings"].get("length_penalty"):
        changes = {"length_penalty": None} | changes
    with ranks.main_first():
        with_own = bool(test and folder and _has_own_data(folder, spec, changes))
        changes = changes | ({"eval_only": True} if test and not with_own else {})
        workload = opening.open_any(path, spec, changes)[0]
        if folder and (with_own or not test):  # which also finds its files, with no word
            _check_own_data(workload.data_source, folder)
        source = _other_data(workload, test, folder, with_own) if test else workload.data_source
        datasets, accounts = build_datasets(workload, source)
        if folder and not test and "train" in datasets:
            plan = Plan.of(workload.config, len(datasets["train"].examples))
            identity.rows_differ(folder.require(), source, accounts, plan)
    if test and "test" not in datasets:
        raise InputError(
            f"The {workload.name} workload builds no test split. Return one from build_datasets()."
        )
    split = "test" if "test" in datasets else "valid"

    config, like = workload.config, datasets.get("train") or datasets[split]
    strategy, precision = set_to_work(workload.objective, config, ranks, like)
    reference.provide(workload, {split: datasets[split]}, strategy, precision, folder, is_run=False)
    evaluator = Evaluator(strategy, workload.infer_from, precision)
    for name, metric in workload.all_metrics().items():
        metric.attach(evaluator, name)
    attach_for_sources(workload.all_metrics, evaluator, source.parts)
    for event, handler in EvaluationProgress().handlers() if shows_progress else ():
        evaluator.add_event_handler(event, handler)
        evaluator.built_in.append(handler)
    with precision.backend_settings():
        loader = EvaluationLoader(datasets[split], config.eval_batch_size, ranks.rank, ranks.size)
        result = result_of(evaluator.score(split, loader))
    if not all(math.isfinite(result.scores.get(name, 0)) for name in ("loss", "nll")):
        remedy = "Add --precision fp32." if precision.name == "fp16" else "Has its training diverged?"
        raise RunError(f"The model's outputs are not finite in {precision.name}. {remedy}")
    scoring = workload.scoring() | {"precision": precision.name}
    return Scored(workload.name, split, result, scoring, account=accounts.get(split, {}))
