"""The settings that come with --model: an adapter's, a bare config's, and those of a run's own export."""

from pathlib import Path
from typing import Any

from ignite_lm import console
from ignite_lm.config.resolve import Values, declared, flag
from ignite_lm.config.schema import DECODING
from ignite_lm.data.files.splits import Splits
from ignite_lm.errors import InputError
from ignite_lm.models import loading
from ignite_lm.store import atomic, exports
from ignite_lm.workloads.base import Workload

_OBJECTIVE = ("mlm_probability", "d_loss_weight", "correction_weight")
_FORMAT: tuple[str, ...] = (
    "mlm",
    "prefix",
    "separator",
    "system",
    "source_lang",
    "target_lang",
    "loss_on",
    "max_length",
)
_FORMAT += (
    "generate",
    "generate_on",
    "documents",
    "stride",
    *_OBJECTIVE,
    "problem",
    "second_source",
    "label_separator",
    *DECODING,
)
_HOLDING_OUT = (
    "valid_size",
    "test_size",
    "source",
    "target",
    "no_header",
    "conversation_column",
    "role_column",
)
_OTHER_LORAS = (
    "use_dora",
    "use_rslora",
    "rank_pattern",
    "alpha_pattern",
    "target_parameters",
)


def description(workload: Workload, data: dict[str, Any]) -> dict[str, Any]:
    """What an export records of its run. `data` is from the run's config.json."""
    names = [name for name in _FORMAT + _HOLDING_OUT if hasattr(workload.config, name)]
    settings = {name: getattr(workload.config, name) for name in names}
    trained_on = {"train": data.get("contents", {}).get("train", []), "splits": list(data.get("files", ()))}
    return {
        "workload": workload.name if workload.is_built_in() else f"own {workload.name}",
        "settings": settings,
        "rules": workload.config.rules,
        "data": trained_on,
    }


def described(model: str | None) -> dict[str, Any]:
    """That record, if `model` is an export. For an older best/ it is made from the run around it."""
    folder = Path(model or "").expanduser()
    if not (model and folder.is_dir()):
        return {}
    try:
        return atomic.read_json(folder / exports.FORMAT_RECORD)
    except (OSError, ValueError):
        pass
    try:
        stored = atomic.read_json(folder.resolve().parent / "config.json")
        settings = {
            name: value for name, value in stored["settings"].items() if name in _FORMAT + _HOLDING_OUT
        }
        data = {"fingerprint": stored["data"]["fingerprint"]}
        return {"workload": stored["workload"], "settings": settings, "rules": 1, "data": data}
    except (OSError, ValueError, KeyError, TypeError):
        return {}


def format_of(record: dict[str, Any]) -> Values:
    return {
        name: value for name, value in record["settings"].items() if name in _FORMAT and value is not None
    }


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
    if not base:
        raise InputError(
            f"The adapter in {folder} names no base. Give it with --adapter, and the base with --model."
        )
    tokenizer = {"tokenizer": str(folder)} if (folder / "tokenizer_config.json").is_file() else {}
    dropout = {"lora_dropout": float(lora.get("lora_dropout") or 0)}
    return tokenizer | dropout | given | own | {"model": base, "adapter": str(folder)}


def _as_before(given: Values, before: Values) -> Values | None:
    """What the same adapter or bare config gave the run's first start. It may be gone by now."""
    named = {Path(given[name]).expanduser() for name in ("adapter", "model") if name in given}
    if before.get("adapter") and Path(before["adapter"]).expanduser() in named:
        base = given["model"] if len(named) == 2 else before["model"]
        own = {
            name: before[name]
            for name in ("lora_rank", "lora_alpha", "lora_dropout", "tokenizer")
            if before[name]
        }
        own["lora_target"] = tuple(before["lora_target"])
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


def settings_of_model(workload_class: type[Workload], given: Values, stored: Values | None) -> Values:
    """`given`, with what --model says where the user is silent. `stored` is of a run that is resumed."""
    if stored and "rules" not in stored:
        return given
    if stored and (again := _as_before(given, stored["settings"])):
        return again
    folder, names = (
        Path(given.get("adapter") or given.get("model") or "").expanduser(),
        declared(workload_class.schema),
    )
    holds_adapter = "model" in given and (folder / "adapter_config.json").is_file()
    if "adapter" in given or (holds_adapter and "adapter" in names and not (folder / "config.json").exists()):
        return _adapter(given, folder)
    if "model" not in given:
        return given
    scores_only = given.get("eval_only") or 0 in (given.get("epochs"), given.get("max_steps"))
    if loading.has_no_weights(given["model"]) and "weights" not in given:
        if scores_only and not given.get("random_init"):
            raise InputError(
                f"{folder} has a config and no weights, so there is nothing to score. Name another."
            )
        console.notice(f"{folder} has a config and no weights, so that architecture starts from scratch.")
        has_tokenizer = "tokenizer" in given or any(folder.glob("tokenizer*")) or any(folder.glob("vocab*"))
        return ({} if has_tokenizer else {"tokenizer": "train"}) | given | {"random_init": True}
    record = described(given["model"])
    if scores_only and record.get("workload") == workload_class.name:
        own = {name: value for name, value in format_of(record).items() if name in names}
        own = {n: v for n, v in own.items() if n != "length_penalty" or given.get("beam_size") != 1}
        if "max_length" in given:
            own.pop("stride", None)
        return own | given
    if "correction_weight" in names and record.get("settings", {}).get("correction_weight"):
        # The paper's objective would collapse the pair that needed this one.
        return {name: record["settings"][name] for name in _OBJECTIVE} | given
    return given


def holding_out(workload: Workload) -> tuple[Splits, Values]:
    """The splits and settings under which no row that --model was trained on is called held out."""
    config, splits, record = workload.config, workload.splits, described(workload.config.model)
    # Data with no splits is scored whole if nothing trains, and so has become the validation split.
    pooled = "valid" if list(splits.files) == ["valid"] and config.data and not config.valid else "train"
    if not record or pooled not in splits.files or config.random_init:
        return splits, {}
    as_trained = splits.for_training(pooled)
    contents, then = as_trained.contents("train", workload.cache), record["data"]
    if "train" not in then and then["fingerprint"] == as_trained.fingerprint(workload.cache):
        then = {"train": contents, "splits": list(as_trained.files)}
    if set(contents).isdisjoint(then.get("train", ())):
        return splits, {}
    own = {
        name: value
        for name, value in record["settings"].items()
        if name in _HOLDING_OUT and hasattr(config, name)
    }
    asked = {
        name: getattr(config, name) if name in config.chosen or config.trains else own[name] for name in own
    }
    drawn = _drawn(asked, list(as_trained.files))
    if not drawn or (contents == then["train"] and asked == own and drawn == _drawn(own, then["splits"])):
        return as_trained, asked
    said = f"{config.model} was trained on this data, and the rows that would be held out now were among it."
    if not config.trains:
        raise InputError(
            f"{said} Score its own held-out rows with `evaluate RUN`, or name other data with --test."
        )
    console.notice(f"{said} Their scores will flatter it.")
    return splits, {}


def _drawn(settings: Values, present: list[str]) -> list[str]:
    return [
        split
        for split in ("valid", "test")
        if split not in present and (split == "valid" or settings["test_size"])
    ]
