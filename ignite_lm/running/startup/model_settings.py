"""The settings that come with --model: an adapter's, a bare config's, and those of a run's own export."""

from collections.abc import Iterable
from pathlib import Path

from ignite_lm import console
from ignite_lm.config.option import Trait, Values, declared, flag
from ignite_lm.config.option import named as named_options
from ignite_lm.errors import InputError
from ignite_lm.models import loading
from ignite_lm.running.resume import exported
from ignite_lm.store import atomic
from ignite_lm.store.folder import run_around
from ignite_lm.workloads.base import Workload

_INHERITED = (
    "max_length",
    "source_lang",
    "target_lang",
    "pooling",
    "mlm_probability",
    "d_loss_weight",
    "correction_weight",
)
_RULED_OUT_BY = {"system": ("separator",), "separator": ("system", "chat_template")}
_OTHER_LORAS = ("use_dora", "use_rslora", "rank_pattern", "alpha_pattern", "target_parameters")


def _adapter(given: Values, folder: Path) -> Values:
    try:
        lora = atomic.read_json(folder / "adapter_config.json")
        own = {"lora_rank": lora["r"], "lora_alpha": float(lora["lora_alpha"])}
    except (OSError, ValueError, KeyError, TypeError):
        raise InputError(
            f"{folder} has no LoRA adapter. Name a folder with its adapter_config.json."
        ) from None
    targets = lora.get("target_modules") or ()
    if odd := [name for name in _OTHER_LORAS if lora.get(name)] + [
        "target_modules as a pattern"
    ] * isinstance(targets, str):
        raise InputError(
            f"The adapter in {folder} has {odd[0]}, which is not supported. Merge it with peft first."
        )
    own["lora_target"] = tuple(sorted(targets))
    if differing := [name for name in own if given.get(name, own[name]) != own[name]]:
        raise InputError(
            f"{flag(differing[0])} differs from that of the adapter in {folder}. Drop the option."
        )
    base = given["model"] if "adapter" in given and "model" in given else lora.get("base_model_name_or_path")
    if not base and (run := run_around(str(folder))):  # an export does not name a local folder
        base = run.require()["settings"]["model"]
    if not base:
        raise InputError(
            f"The adapter in {folder} names no base. Give it with --adapter, and the base with --model."
        )
    tokenizer = {"tokenizer": str(folder)} if (folder / "tokenizer_config.json").is_file() else {}
    dropout = {"lora_dropout": float(lora.get("lora_dropout") or 0)}
    return tokenizer | dropout | given | own | {"model": base, "adapter": str(folder)}


def _as_before(given: Values, before: Values, carried: Iterable[str]) -> Values | None:
    """What the same adapter or bare config gave the run's first start. It may be gone by now.

    `carried` are the settings that may have come with an adapter's record of its run.
    """
    named = {Path(given[name]).expanduser() for name in ("adapter", "model") if name in given}
    if before.get("adapter") and Path(before["adapter"]).expanduser() in named:
        base = given["model"] if len(named) == 2 else before["model"]
        own = {
            name: before[name]
            for name in ("lora_rank", "lora_alpha", "lora_dropout", "tokenizer")
            if before[name]
        }
        own["lora_target"] = tuple(before["lora_target"])
        own |= {
            name: tuple(before[name]) if isinstance(before[name], list) else before[name] for name in carried
        }
        return own | given | {"model": base, "adapter": before["adapter"]}
    if (
        before.get("random_init")
        and named == {Path(before["model"]).expanduser()}
        and not min(named).exists()
    ):
        return (
            ({"tokenizer": "train"} if before["tokenizer"] == "train" else {}) | given | {"random_init": True}
        )
    return None


def _scores_only(given: Values) -> bool:
    return bool(given.get("eval_only") or 0 in (given.get("epochs"), given.get("max_steps")))


def inherited_settings(workload_class: type[Workload]) -> list[str]:
    """The settings that say how a model is prompted and how it replies, if the workload takes them over."""
    schema = workload_class.schema
    own = [*named_options(schema, Trait.PROMPT | Trait.DECODING), *_INHERITED]
    return [name for name in own if name in declared(schema)] if schema.inherits_from else []


def _with_its_format(workload_class: type[Workload], record: Values, given: Values, resumes: bool) -> Values:
    """A run's export is scored as that run scored it, and some workloads go on in its format."""
    if _scores_only(given) and record.get("workload") == workload_class.name:
        own = exported.format_of(record, workload_class.schema)
    elif record.get("workload") in workload_class.schema.inherits_from and not resumes:
        inherited = inherited_settings(workload_class)
        own = {n: v for n, v in exported.format_of(record, workload_class.schema).items() if n in inherited}
        # An option of one format sets aside what the run said of the other.
        own = {n: v for n, v in own.items() if given.keys().isdisjoint(_RULED_OUT_BY.get(n, ()))}
    else:
        return given
    own = {n: v for n, v in own.items() if n != "length_penalty" or given.get("beam_size") != 1}
    if "max_length" in given:
        own.pop("stride", None)
    return own | given


def _with_its_labels(workload_class: type[Workload], record: Values, given: Values) -> Values:
    """An adapter holds a classifier's head, and no config that names its outputs."""
    own = record.get("inferred", {}) if record.get("workload") == workload_class.name else {}
    own = {name: tuple(value) for name, value in own.items()}
    if differing := [name for name in own if given.get(name, own[name]) != own[name]]:
        raise InputError(
            f"{flag(differing[0])} differs from the adapter's. "
            "Drop it, or give --model the merged best/ of its run."
        )
    return own | given


def settings_of_model(workload_class: type[Workload], given: Values, stored: Values | None) -> Values:
    """`given`, with what --model says where the user is silent. `stored` is of a run that is resumed."""
    traits = Trait.INFERRED | (Trait.FORMAT if _scores_only(given) else Trait(0))
    carried = set(named_options(workload_class.schema, traits)).intersection(
        stored["chosen"] if stored else ()
    )
    if stored and (again := _as_before(given, stored["settings"], carried)):
        return again
    folder = Path(given.get("adapter") or given.get("model") or "").expanduser()
    names = declared(workload_class.schema)
    holds_adapter = "model" in given and (folder / "adapter_config.json").is_file()
    if "adapter" in given or (holds_adapter and "adapter" in names and not (folder / "config.json").exists()):
        record = exported.of_adapter(folder)
        return _with_its_format(
            workload_class,
            record,
            _with_its_labels(workload_class, record, _adapter(given, folder)),
            bool(stored),
        )
    if "model" not in given:
        return given
    if loading.has_no_weights(given["model"]) and "weights" not in given:
        if _scores_only(given) and not given.get("random_init"):
            raise InputError(
                f"{folder} has a config and no weights, so there is nothing to score. Name another."
            )
        console.remark(f"{folder} has a config and no weights, so that architecture starts from scratch.")
        has_tokenizer = "tokenizer" in given or any(folder.glob("tokenizer*")) or any(folder.glob("vocab*"))
        return ({} if has_tokenizer else {"tokenizer": "train"}) | given | {"random_init": True}
    return _with_its_format(workload_class, exported.read(given["model"]), given, bool(stored))
