"""Start-up: settings, data, tokenizer, model, lengths and data sets, in that order. It writes only caches."""

import contextlib
import dataclasses
import functools
import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from ignite_lm import console, workloads
from ignite_lm.config.resolve import DATA, Values, as_stored, parse_budget, resolve
from ignite_lm.config.schema import RULES
from ignite_lm.data import sampling
from ignite_lm.data.batches import Example
from ignite_lm.data.loaders import Dataset
from ignite_lm.data.mixture import Mixture
from ignite_lm.data.tokenization.codec import codec_of
from ignite_lm.data.tokenization.tokenizer import add_tokens
from ignite_lm.engines.precision import has_native_bf16
from ignite_lm.errors import InputError
from ignite_lm.handlers import trackers
from ignite_lm.metrics.directions import check_metric
from ignite_lm.models import scratch
from ignite_lm.parallel.ranks import Ranks, world_size
from ignite_lm.plugins import Plugin, load_handler
from ignite_lm.reporting import summary
from ignite_lm.store.folder import RunFolder
from ignite_lm.training import budgeting, capacity, identity, inherited, mixing, origins, teaching, timing
from ignite_lm.training.plan import Plan
from ignite_lm.workloads.base import Workload


@dataclass(frozen=True)
class Setup:
    """All that a Run is made from."""

    workload: Workload
    datasets: dict[str, Dataset]
    fingerprint: str
    plan: Plan
    plugins: list[Plugin]
    origins: dict[str, str]
    resumes: bool

    def evaluated(self) -> dict[str, Dataset]:
        """`valid` is scored as training goes, and the others once, at the end."""
        more = {
            name: _dataset(self.workload, rows) for name, rows in self.workload.final_evaluations().items()
        }
        return {split: dataset for split, dataset in self.datasets.items() if split != "train"} | more

    def describe(self) -> dict[str, str]:
        examples = {split: len(dataset.examples) for split, dataset in self.datasets.items()}
        train = self.datasets["train"].examples if "train" in self.datasets else None
        mixture = train.describe() if isinstance(train, Mixture) else ""
        rows = summary.describe(
            self.workload, examples, self.plan.updates, self.plan.updates_per_epoch, mixture
        )
        if train is not None and budgeting.budget_of(self.workload.config):
            del rows["Preset"]
            rows |= budgeting.describe(self.workload, self.plan, self.datasets["train"])
        return rows


def start_up(workload_class: type[Workload], given: Values, ranks: Ranks, final: bool = True) -> Setup:
    """`final` says that no handler will come but those in `given`. Quick checks come before slow work."""
    # 1. Settings. A folder that holds a run has its say in them.
    folder = RunFolder(Path(given["run_dir"]).expanduser()) if "run_dir" in given else None
    stored = identity.stored_run(folder, workload_class) if folder else None
    given = inherited.settings_of_model(workload_class, given, stored)
    moved = origins.same_files(given, stored) if stored else []
    workload = workload_class(
        resolve(workload_class.schema, given, workload_class.defaults, world_size(), stored, moved)
    )
    amend(workload, best_metric=workload.config.best_metric or workload.best_metric)
    plugins = [load_handler(spec) for spec in workload.config.handler]
    trackers.check_installed(workload.config)
    budget = None if stored else budgeting.budget_of(workload.config)
    if budgeting.from_scratch(workload.config) and not budget:
        scratch.check_sizes(workload.config)

    if stored:
        origins.check_teacher(teaching.teacher_of(workload.config), stored, workload.cache)
    else:
        amend(workload, **teaching.tokenizer_settings(workload.config))

    # 2. Data.
    _find_data(workload, ranks)
    # Each source of a mixture may have the same to say, and so may each trial of a budget.
    with console.recorded_notices(once=True):
        with ranks.main_first():
            if not (stored and workload.config.trains) and workload.config.rules > 1:
                workload.splits, held = inherited.holding_out(workload)
                amend(workload, **held)
            fingerprint = workload.splits.fingerprint(workload.cache)
            if folder and stored:
                identity.check_data(stored, workload.splits.name, fingerprint, folder)

        # 3. A budget's FLOPs. For a time, the next steps are tried and timed first.
        if budget:
            amount, is_time = parse_budget(budget)
            trial = functools.partial(_trial, workload, ranks)
            amend(workload, budget_flops=timing.flops_in(amount, trial, ranks) if is_time else amount)

        # 4. Tokenizer. 5. Model and lengths. 6. Data sets, and with them the number of updates.
        with ranks.main_first():
            _assemble(workload, folder, bool(stored), ranks)
            if final and not (plugins or workload.splits.sources):
                check_metric(workload.config.best_metric, workload.build_metrics(), workload.better)
            datasets = _planned_datasets(workload, bool(stored), ranks)
            if workload.config.rules == 1 and ranks.is_main:
                _compare_with_todays_rules(workload)
    plan = Plan.of(workload.config, len(datasets["train"].examples) if "train" in datasets else 0)
    if folder and stored:
        identity.check_plan(stored, plan, folder)
    elif budget and plan.updates:
        budgeting.warn(workload, plan, datasets["train"])
    return Setup(
        workload,
        datasets,
        fingerprint,
        plan,
        plugins,
        origins.fingerprints(workload, stored),
        resumes=bool(stored),
    )


def _assemble(workload: Any, folder: RunFolder | None, resumes: bool, ranks: Ranks) -> None:
    plans = not resumes and budgeting.budget_of(workload.config)
    amend(workload, **budgeting.tokenizer_settings(workload) if plans else {})
    _load_tokenizer(workload, folder)
    if teacher := teaching.open_teacher(workload):
        amend(workload, max_length=teacher.max_length)
    if plans and budgeting.from_scratch(workload.config):
        amend(workload, **budgeting.model_settings(workload, teacher))
        scratch.check_sizes(workload.config)
    asked = workload.config.precision
    workload.in_bf16 = asked == "bf16" or (asked == "auto" and has_native_bf16(ranks.device))
    _build_model(workload, origins.stand_in(folder, workload) if folder and resumes else {})
    amend(workload, **workload.fitted_lengths())
    if teacher:
        teaching.attach(teacher, workload)


def _planned_datasets(workload: Any, resumes: bool, ranks: Ranks) -> dict[str, Dataset]:
    datasets = build_datasets(workload)
    if budgeting.budget_of(workload.config) and "train" in datasets:
        amend(workload, **{} if resumes else budgeting.length_settings(workload, datasets))
        if not workload.config.micro_batch_size:  # a run does not keep this setting, so each start finds it
            size = capacity.micro_batch_size(workload.objective, workload.config, ranks)
            amend(workload, micro_batch_size=size)
    return datasets


def _trial(workload: Workload, ranks: Ranks, budget: float) -> tuple[Any, Dataset]:
    """A workload like this one, as it would be for that budget, and its training examples."""
    trial = type(workload)(dataclasses.replace(workload.config, budget_flops=budget))
    trial.splits = workload.splits
    with ranks.main_first():
        _assemble(trial, None, False, ranks)
        return trial, _planned_datasets(trial, False, ranks)["train"]


def stored_workload(folder: RunFolder, spec: str | None, **changes: Any) -> Workload:
    """A stored run's workload, with its settings and nothing loaded.

    `spec` names a user's own workload. A run's files never do, so opening a run executes nothing.
    """
    stored = folder.require()
    if not spec and not identity.is_built_in(stored):
        raise InputError(
            f"{folder.path} is a {stored['workload']} run. Name that workload's file with --workload."
        )
    workload_class = workloads.find(spec or stored["workload"])
    if workload_class.name != stored["workload"]:
        raise InputError(
            f"{folder.path} is a {stored['workload']} run, not {workload_class.name}. Change --workload."
        )
    return workload_class(as_stored(workload_class.schema, stored, changes))


def load_model(workload: Workload, folder: RunFolder | None, stand_in: Values) -> Workload:
    """Start-up's tokenizer, model and lengths, for the commands that use a model without training it."""
    _load_tokenizer(workload, folder)
    _build_model(workload, stand_in)
    amend(workload, **workload.fitted_lengths())
    return workload


def amend(workload: Workload, **values: Any) -> None:
    """Record what a setting came to, once the data, the model or the folder has had its say."""
    workload.config = dataclasses.replace(workload.config, **values)


def _find_data(workload: Workload, ranks: Ranks) -> None:
    """Rank 0 goes first: it finds out whether the hub answers, and the others take the data that it took."""
    if ranks.is_main:
        workload.splits = workload.find_data_files()
    name = ranks.broadcast(ranks.is_main and workload.splits.name)
    if not any(getattr(workload.config, option) for option in DATA):
        amend(workload, data=name)
    if not ranks.is_main:
        workload.splits = workload.find_data_files()


def _load_tokenizer(workload: Workload, folder: RunFolder | None) -> None:
    if folder and (saved := origins.saved_tokenizer(folder)) is not None:
        workload.tokenizer = saved
    else:
        workload.tokenizer = workload.find_tokenizer()
        add_tokens(workload.tokenizer, workload.config.add_token)
    workload.adapt_tokenizer()
    workload.codec = codec_of(workload.tokenizer)


def _build_model(workload: Workload, stand_in: Values) -> None:
    own = {name: getattr(workload.config, name) for name in stand_in}
    amend(workload, **stand_in)
    torch.manual_seed(workload.config.seed)
    workload.objective = workload.build_objective()
    amend(workload, **own)
    for wrapper in workload.objective.adapters if own.get("model") else ():
        wrapper.peft_config["default"].base_model_name_or_path = own["model"]  # and not its stand-in


def _compare_with_todays_rules(workload: Workload) -> None:
    """A run keeps the rules that it started under. Say so if they gave it other data than today's would."""
    today = type(workload)(dataclasses.replace(workload.config, rules=RULES))
    today.tokenizer, today.codec, today.objective = workload.tokenizer, workload.codec, workload.objective
    try:
        with contextlib.redirect_stderr(io.StringIO()):
            differs = today.data_as_read() != workload.data_as_read()
    except InputError:
        differs = True
    if differs:
        console.notice(
            "This run started under an earlier release, which misread this data: a new run would get other "
            "examples from it. It goes on with the examples that it had. To start anew, choose another "
            "--run-dir, and look at the data with --dry-run first."
        )


def _dataset(workload: Workload, examples: Sequence[Example]) -> Dataset:
    return Dataset(examples, workload.codec.pad_id, workload.corrupt)


def _examples(workload: Workload) -> dict[str, Sequence[Example]]:
    config = workload.config
    built: Mapping[str, Sequence[Example]] = workload.build_datasets()
    for split in ("train", "valid") if config.trains and "train" in workload.splits.files else built:
        if not len(built.get(split, ())):
            raise InputError(f"The {split} split has no examples. Name some with --{split}.")
    limits = {"train": config.train_limit}
    if workload.limits_itself:
        limits = dict.fromkeys(built)
    return {
        split: sampling.limited(own, limits.get(split, config.eval_limit)) for split, own in built.items()
    }


def build_datasets(workload: Workload) -> dict[str, Dataset]:
    mixing.split_up(workload)
    built = mixing.joined(workload, _examples) if workload.sources else _examples(workload)
    return {split: _dataset(workload, built[split]) for split in sorted(built, key=lambda s: s == "test")}
