"""Start-up: settings, data, tokenizer, model and data sets, in that order. It writes only caches.

Each step takes what it needs and returns what it decides. What was asked stays as it was.
"""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, cast

from ignite_lm import console
from ignite_lm.config import resolve
from ignite_lm.config.amounts import parse_budget
from ignite_lm.config.groups import ChoicesOptions
from ignite_lm.config.option import Trait, Values, values_of
from ignite_lm.config.schema import Config, PretrainingConfig
from ignite_lm.data import sampling
from ignite_lm.data.loaders import Dataset
from ignite_lm.data.source import Source
from ignite_lm.engine import capacity
from ignite_lm.engine.handlers import trackers
from ignite_lm.engine.metrics.directions import check_metric
from ignite_lm.engine.parallel.ranks import Ranks, world_size
from ignite_lm.engine.precision import is_bf16
from ignite_lm.errors import InputError
from ignite_lm.models import adapting, scratch
from ignite_lm.plugins import NO_HANDLER, Plugin, load_handler
from ignite_lm.running.budget import settings as budget
from ignite_lm.running.budget import timing
from ignite_lm.running.model import texts
from ignite_lm.running.model.assembly import Use, assemble
from ignite_lm.running.model.tokenizer import find_codec
from ignite_lm.running.reporting import summary
from ignite_lm.running.resume import identity, origins, trained_rows
from ignite_lm.running.resume.plan import Plan
from ignite_lm.running.resume.settings import functions, handlers, resumed
from ignite_lm.running.startup import choices as choosing
from ignite_lm.running.startup import model_choice, recipe
from ignite_lm.running.startup import teacher as teaching
from ignite_lm.running.startup.choices import Choices
from ignite_lm.running.startup.datasets import Data, build_datasets, dataset
from ignite_lm.running.startup.held_out import holding_out
from ignite_lm.running.startup.model_settings import inherited_settings, settings_of_model
from ignite_lm.store.folder import RunFolder
from ignite_lm.workloads.base import Workload


class _Earlier(NamedTuple):
    """The run that is resumed."""

    folder: RunFolder
    record: dict[str, Any]  # its config.json


@dataclass(frozen=True)
class Setup:
    """All that a Run is made from."""

    asked: Any  # the settings from the options and the preset, or from a stored run
    config: Config  # the same, with what start-up decided
    workload: Workload
    datasets: dict[str, Dataset]
    plan: Plan
    plugins: list[Plugin]
    record: dict[str, Any]  # for config.json
    resumes: bool
    choices: Choices | None = None
    rescores: bool = False  # the scores that the run has stored are of other rows than today's
    remarks: tuple[str, ...] = ()  # on how the input was read

    @property
    def is_on_the_sample(self) -> bool:
        return self.record["data"]["name"] == "sample"

    @property
    def caveat(self) -> str:
        """What the last lines must say of the data, for the scores to be read rightly."""
        if self.is_on_the_sample:
            return "the built-in sample, which only shows that all works. Name your own with --data"
        if self.workload.data_source.splits.validates_on_training:
            return "--valid names the training rows, so its scores say nothing about new ones"
        size = sampling.counted(self.datasets["valid"].examples) if self.config.trains else 0
        if self.config.follows_data and 0 < size < summary.ROUGH and "test" not in self.datasets:
            return f"with {size} in validation, the scores are rough. Hold out a test split with --test-size"
        return ""

    def decided(self) -> Values:
        return {name: v for name, v in values_of(self.config).items() if v != getattr(self.asked, name)}

    def evaluated(self) -> dict[str, Dataset]:
        """`valid` is scored as training goes, and the others once, at the end."""
        skipped = ("train", "test") if self.config.skip_test and self.config.trains else ("train",)
        more = {
            name: dataset(self.workload, rows) for name, rows in self.workload.final_evaluations().items()
        }
        return {split: own for split, own in self.datasets.items() if split not in skipped} | more

    def describe(self) -> dict[str, str]:
        examples = {split: sampling.counted(own.examples) for split, own in self.datasets.items()}
        train = self.datasets.get("train")
        rows = summary.describe_data(
            self.workload.data_source.splits,
            examples,
            self.record["data"]["splits"],
            train.mixture.describe() if train and train.mixture else "",
        )
        rows |= self.workload.opening_lines(self.record["data"]["splits"])
        rows |= summary.describe_training(self.workload, self.plan.updates, self.plan.updates_per_epoch)
        if train and budget.is_planned(self.config):
            if budget.budget_of(self.config):
                del rows["Preset"]
            rows |= budget.describe(self.workload, self.plan, train)
        return rows | ({"Notes": "\n".join(self.remarks)} if self.remarks else {})


def start_up(workload_class: type[Workload], given: Values, ranks: Ranks, final: bool = True) -> Setup:
    """`final` says that no handler will come but those in `given`."""
    with console.no_repeats(), console.collected_remarks() as remarks:
        setup = _start_up(workload_class, given, ranks, final)
    return replace(setup, remarks=tuple(remarks))


def _start_up(workload_class: type[Workload], given: Values, ranks: Ranks, final: bool) -> Setup:
    """Quick checks come before slow work."""
    # 1. Settings. A folder that holds a run has its say in them.
    earlier = _earlier_run(workload_class, given)
    asked = _asked(workload_class, given, earlier)
    plugins = [load_handler(spec) for spec in asked.handler if spec != NO_HANDLER]
    trackers.check_installed(asked)
    amount = None if earlier else budget.budget_of(asked)
    if budget.from_scratch(asked) and (earlier or not budget.is_planned(asked)):
        scratch.check_sizes(asked)
    config = asked if earlier else replace(asked, **teaching.tokenizer_settings(asked))

    # 2. Data.
    source = _find_data(workload_class, config, earlier, ranks)
    config = source.config

    if not earlier:
        own_model = ranks.is_main and model_choice.choose(workload_class, config, source, Ranks(ranks.device))
        config = replace(config, **ranks.broadcast(own_model))

    # 3. A budget's FLOPs. For a time, the next steps are tried and timed first.
    if amount:
        config = replace(_pretraining(config), budget_flops=_flops(amount, workload_class, source, ranks))

    # 4. Tokenizer and model. 5. Data sets, and with them the number of updates.
    with ranks.main_first():
        workload = _with_model(workload_class, config, source, earlier, ranks)
        own = ChoicesOptions.of(config)
        choices = choosing.prepare(own, config, workload.objective, workload.codec) if own.choices else None
        if final and not (plugins or source.parts):
            scores = [*workload.build_metrics(), *[choosing.SCORE] * bool(choices)]
            check_metric(workload.config.best_metric, scores, workload.better)
        data = build_datasets(workload, source)
        config = _with_length(workload, data, earlier, ranks)
        config = config if earlier else replace(config, **recipe.for_the_validation(workload, data))
    workload.config = config
    plan = Plan.of(config, len(data.datasets["train"].examples) if "train" in data.datasets else 0)
    rescores = bool(earlier and identity.rows_differ(earlier.record, source, data.accounts, plan))
    if earlier:
        identity.check_plan(earlier.record, plan, earlier.folder)
    else:
        resolve.name_unused(workload_class, given, config, _ruled_out(source))
    if budget.is_planned(config) and plan.updates and not earlier:
        budget.warn(workload, plan, data.datasets["train"])
    record = identity.record(workload, config, identity.data_record(config, source, data.accounts), plan)
    record["origins"] = origins.fingerprints(config, source.cache, earlier and earlier.record)
    record |= origins.of_code(workload, earlier and earlier.folder)
    record |= {"tokenizer": workload.codec.identity} | ({"choices": choices.identity()} if choices else {})
    if earlier and earlier.record.get("choices") not in (None, record.get("choices")):
        raise InputError(
            f"The questions in {own.choices} are not those that the run in {earlier.folder.path} "
            "started with. "
            "Restore them, or choose another --run-dir."
        )
    return Setup(
        asked, config, workload, data.datasets, plan, plugins, record, bool(earlier), choices, rescores
    )


def _earlier_run(workload_class: type[Workload], given: Values) -> _Earlier | None:
    folder = RunFolder(Path(given["run_dir"]).expanduser()) if "run_dir" in given else None
    record = folder and identity.stored_run(folder, workload_class)
    return _Earlier(folder, record) if folder and record else None


def _asked(workload_class: type[Workload], given: Values, earlier: _Earlier | None) -> Any:
    left_open = {"max_length", "max_new_tokens"}.difference(given)
    given = settings_of_model(workload_class, given, earlier and earlier.record)
    config = resolve.resolve(workload_class, given, world_size())
    if config.trains:  # lengths that came with --model may still grow to hold the data
        config = replace(config, chosen=config.chosen - left_open)
    if earlier:
        moved = origins.same_files(workload_class.schema, given, earlier.record)
        config = resumed(
            config, earlier.record, moved, inherited_settings(workload_class) if config.model else ()
        )
        config = replace(config, **functions(config, earlier.record))
        is_over = identity.is_over(config, earlier.record, earlier.folder)
        config = replace(config, handler=handlers(config, earlier.record, is_over))
    resolve.check(config)
    return config


def _find_data(
    workload_class: type[Workload], config: Config, earlier: _Earlier | None, ranks: Ranks
) -> Source:
    """Rank 0 goes first: it finds out whether the hub answers, and the others take the data that it took."""
    found = workload_class.find_data(config) if ranks.is_main else None
    name = ranks.broadcast(found and found.name)
    if not any(values_of(config, Trait.DATA).values()):
        config = replace(config, data=name)
    splits, held = found or workload_class.find_data(config), dict[str, Any]()
    with ranks.main_first():
        seen = trained_rows.before(earlier and earlier.folder, config)
        if not (earlier and config.trains):
            splits, held = holding_out(workload_class.name, config, splits, seen)
        config = replace(config, **held)
        source = Source.of(config, splits, seen)
        if earlier:
            identity.check_data(earlier.record, source, earlier.folder)
    return source


def _pretraining(config: Config) -> PretrainingConfig:
    """Only these have a budget."""
    return cast(PretrainingConfig, config)


def _flops(amount: str, workload_class: type[Workload], source: Source, ranks: Ranks) -> float:
    def trial(flops: float) -> tuple[Workload, Any, Dataset]:
        config = replace(_pretraining(source.config), budget_flops=flops)
        own = Source.of(source.config, source.splits, source.seen)
        with ranks.main_first():
            workload = _with_model(workload_class, config, own, None, ranks)
            data = build_datasets(workload, own)
            return workload, _with_length(workload, data, None, ranks), data.datasets["train"]

    size, is_time = parse_budget(amount)
    return timing.flops_in(size, trial, ranks) if is_time else size


def _with_model(
    workload_class: type[Workload], config: Config, source: Source, earlier: _Earlier | None, ranks: Ranks
) -> Workload:
    if plans := not earlier and budget.is_planned(config):
        config = replace(
            config,
            **budget.tokenizer_settings(_pretraining(config), workload_class.lm_type_for(config), source),
        )
    codec, teacher = find_codec(workload_class, config, source, earlier and earlier.folder), None
    if not earlier:
        lm_type = workload_class.lm_type_for(config)
        rows = [row for part in source.each for row in workload_class.sample_texts(part)]
        texts.check_script(rows, codec, lm_type)
        config = replace(config, **texts.lengths(config, rows, codec, lm_type))
        config = replace(config, **workload_class.settings_from_targets(config, source, codec))
        config = replace(config, **recipe.for_the_model(workload_class, config, source))
    if (name := teaching.teacher_of(config)) and not (
        earlier and identity.is_over(config, earlier.record, earlier.folder)
    ):
        if earlier:
            origins.check_teacher(name, earlier.record, source.cache)
        teacher = teaching.open_teacher(workload_class, config, source, codec, name)
        config = replace(config, max_length=teacher.max_length)
    if plans and budget.from_scratch(config):
        config = replace(
            config, **budget.model_settings(_pretraining(config), lm_type, source, codec, teacher)
        )
        scratch.check_sizes(config)
    in_bf16 = is_bf16(config.precision, ranks.device) and adapting.keeps_base(config)
    stand_in = origins.stand_in(earlier.folder, config) if earlier and not config.needs_its_start else {}
    workload = assemble(workload_class, config, source, codec, stand_in, Use(in_bf16))
    if earlier:
        origins.check_base(earlier.folder, workload)
        workload.kept = origins.kept(earlier.folder, config)
    if teacher:
        teaching.attach(teacher, workload)
    return workload


def _with_length(workload: Workload, data: Data, earlier: _Earlier | None, ranks: Ranks) -> Any:
    """The workload's settings, with the updates that a budget pays for, and passes that fit the memory."""
    config = workload.config
    if "train" not in data.datasets:
        return config
    if budget.is_planned(config):
        config = config if earlier else replace(config, **budget.length_settings(workload, data.datasets))
        length = None
    elif config.trains and (
        workload.objective.compares
        or workload.objective.roll_out
        or (config.follows_data and ranks.device.type != "cuda")
    ):
        mean = workload.objective.tokens_in_training(capacity.mean_length(data.datasets["train"]))
        length = round((2 if ranks.device.type == "cuda" else 1.25) * mean)
    elif config.follows_data and config.trains and "max_length" not in config.chosen:
        length = max(1, config.max_length // 2)  # which has room to spare
    else:
        return config
    # A run does not keep this setting, so each start finds it.
    size = config.micro_batch_size or capacity.micro_batch_size(workload.objective, config, ranks, length)
    return replace(config, micro_batch_size=size)


def _ruled_out(source: Source) -> dict[str, str]:
    """The options to which this data leaves nothing to do."""
    present = (
        split for split in ("valid", "test") if all(split in part.splits.files for part in source.each)
    )
    return {f"{split}_size": f"where the data has a {split} split" for split in present}
