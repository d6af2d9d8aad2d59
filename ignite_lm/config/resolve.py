"""From preset, file and options to one checked Config."""

import codecs
import contextlib
import dataclasses
import difflib
import json
import math
import os
import re
import tomllib
import typing
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ignite_lm import console
from ignite_lm.config.schema import AdaptingConfig, Config, Option, PretrainingConfig, StudentConfig
from ignite_lm.errors import InputError, first_line

Values = dict[str, Any]

_LENGTH = ("epochs", "max_steps", "min_steps")
DATA = ("data", "train", "valid", "test")
SCRATCH = (
    "arch",
    "embed_dim",
    "hidden_dim",
    "num_layers",
    "num_heads",
    "local_window",
    "init_std",
    "embedding_size",
    "generator_size",
    "sinusoidal_embeddings",
    "local_init",
    "induction_init",
    "embedding_scale",
    "embedding_gain",
)
_NEVER_EMPTY: tuple[str, ...] = (
    *DATA,
    "model",
    "weights",
    "tokenizer",
    "generator",
    "run_dir",
    "cache_dir",
    "handler",
)
_NEVER_EMPTY += ("source", "target", "chat_template", "sheet", "adapter", "teacher")
# These may change on a resume, but only when asked: a default must not prune kept checkpoints.
_STICKY = ("keep_checkpoints", "save_every", "save_minutes", "log_every")
# Giving the setting on the left sets aside what a lower layer said about those on the right.
_REPLACES = {
    "epochs": _LENGTH,
    "max_steps": _LENGTH,
    "warmup_steps": ("max_warmup_share",),
    "tokenizer": ("vocab_size",),
    "model": (*SCRATCH, "tokenizer", "vocab_size"),
    "arch": ("model",),
    "data": (*DATA, "data_weights"),
}


class Setting(NamedTuple):
    value_type: type
    default: Any
    rules: Option


def declared(schema: type[Config]) -> dict[str, Setting]:
    hints = typing.get_type_hints(schema)
    found = {}
    for field in dataclasses.fields(schema):
        if "option" in field.metadata:
            hint = hints[field.name]
            value_type = tuple if typing.get_origin(hint) is tuple else (typing.get_args(hint) or (hint,))[0]
            found[field.name] = Setting(value_type, field.default, field.metadata["option"])
    return found


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def values_of(config: Config) -> Values:
    return {name: getattr(config, name) for name in declared(type(config))}


def seconds(duration: str) -> float:
    if match := re.fullmatch(r"(\d+(?:\.\d+)?)([smhd]?)", duration):
        return float(match[1]) * {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}[match[2]]
    if match := re.fullmatch(r"(\d+):(\d\d):(\d\d)", duration):
        return int(match[1]) * 3600 + int(match[2]) * 60 + int(match[3])
    raise InputError(f"--max-time {duration!r} is not a duration. Write it as 90, 45m, 2h or 1:30:00.")


def parse_budget(budget: str) -> tuple[float, bool]:
    """The amount, and whether it is of seconds and not of FLOPs."""
    with contextlib.suppress(ValueError):
        if 1e6 <= float(budget) < 1e30:
            return float(budget), False
    with contextlib.suppress(InputError):
        if re.search("[smhd:]", budget) and seconds(budget):
            return seconds(budget), True
    raise InputError(
        f"--budget {budget!r} is neither a time nor a number of FLOPs. Write it as 90s, 30m, 2h or 2e14."
    )


def data_weights(config: Config) -> list[float] | None:
    if config.data_weights is None:
        return None
    count = len(config.data) if isinstance(config.data, tuple) else 1
    try:
        weights = [float(part) for part in config.data_weights.split(",")]
    except ValueError:
        weights = []
    if (
        count < 2
        or len(weights) != count
        or not (all(w >= 0 for w in weights) and 0 < sum(weights) < math.inf)
    ):
        raise InputError(
            f"--data-weights {config.data_weights} needs a number from 0 for each of several --data. "
            "Write it as --data A --data B --data-weights 3,1."
        )
    return weights


def overlay(base: Mapping[str, Any], top: Mapping[str, Any]) -> Values:
    replaced = {name for key in top for name in _REPLACES.get(key, ())}
    return {name: value for name, value in base.items() if name not in replaced} | dict(top)


def _convert(name: str, setting: Setting, value: Any) -> Any:
    value_type, default, rules = setting
    if name == "data" and isinstance(value, list | tuple):  # one source stays a string
        sources = tuple(_convert(name, setting, item) for item in value)
        return sources if len(sources) > 1 else sources[0]
    if name == "data_weights" and isinstance(value, list | tuple):
        value = ",".join(map(str, value))
    if value_type is tuple:
        items = value if isinstance(value, list | tuple) else [value]
        return tuple(_convert(name, Setting(str, None, rules), item) for item in items)
    if value_type is str and (isinstance(value, os.PathLike) or type(value) in (int, float)):
        value = str(value)
    if value_type is float and type(value) is int:
        value = float(value)
    if not isinstance(value, value_type) or isinstance(value, bool) != (value_type is bool):
        wanted = {int: "a whole number", float: "a number", bool: "true or false"}.get(value_type, "text")
        raise InputError(f"{flag(name)} must be {wanted}, not {console.excerpt(repr(value), 60)}.")
    # A user's own workload may have a setting of such a name, which is empty by default.
    if name in _NEVER_EMPTY and default != "" and isinstance(value, str) and not value.strip():
        raise InputError(f"{flag(name)} is empty. Is a shell variable unset? Give it a value, or drop it.")
    if isinstance(value, str) and re.search("[\ud800-\udfff]", value):
        raise InputError(f"{flag(name)} {ascii(value)} is not UTF-8, which the libraries need. Rename it.")
    if rules.choices and value not in rules.choices:
        raise InputError(f"{flag(name)} {value} is unknown. Choose from {', '.join(rules.choices)}.")
    if isinstance(value, int | float):
        if type(value) is int and value >= 1 << 53:
            raise InputError(f"{flag(name)} is too large. Lower it.")
        if not math.isfinite(value):
            raise InputError(f"{flag(name)} must be a finite number, not {value}.")
        if rules.low is not None and value < rules.low:
            bound = "above 0" if 0 < rules.low < 1e-6 else f"at least {rules.low}"
            raise InputError(f"{flag(name)} must be {bound}, not {value}.")
        if rules.high is not None and value > rules.high:
            raise InputError(f"{flag(name)} must be at most {rules.high}, not {value}.")
    return value


def _typed(schema: type[Config], values: Mapping[str, Any]) -> Values:
    """`values` under their main names, each checked on its own. None means not given."""
    settings = declared(schema)
    names = {other: name for name, setting in settings.items() for other in (name, *setting.rules.also)}
    typed: Values = {}
    for key, value in values.items():
        name = names.get(key.replace("-", "_"))
        if name is None:
            close = difflib.get_close_matches(key, settings, n=1)
            hint = f"Did you mean {close[0]}?" if close else "--help lists the settings."
            raise InputError(f"This workload has no setting {key!r}. {hint}")
        if value is not None and not (isinstance(value, list | tuple) and not value):
            value = _convert(name, settings[name], value)
            if name in DATA and typed.get(name, value) != value:
                raise InputError(f"{flag(name)} is given twice, once as {flag(key)}. Drop one.")
            typed[name] = value
    return typed


def _read_file(path: Path) -> Values:
    try:
        text = path.read_text(encoding="utf-8-sig")
        values = json.loads(text) if text.lstrip().startswith("{") else tomllib.loads(text)
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(
            f"Cannot read --config {path}: {first_line(error)}. Give a TOML file or a run's config.json."
        ) from None
    if isinstance(values.get("settings"), dict):
        # A copy of a run's settings starts a new run.
        return {name: value for name, value in values["settings"].items() if name != "run_dir"}
    return values


def gather(schema: type[Config], options: Mapping[str, Any]) -> Values:
    """All that the user gave: the --config file, then the options."""
    options = dict(options)
    path = options.pop("config", None)
    if path == "":
        raise InputError("--config is empty. Is a shell variable unset? Give it a value, or drop it.")
    return overlay(_typed(schema, _read_file(Path(path))) if path else {}, _typed(schema, options))


def resolve(
    schema: type[Config],
    given: Values,
    defaults: Callable[[Values], Values],
    ranks: int = 1,
    stored: Mapping[str, Any] | None = None,
    same_files: Collection[str] = (),
) -> Config:
    """`stored` is the config.json of a run that is being resumed.

    `same_files` are settings that name that run's files in another way, or in a new place.
    """
    values = overlay(_typed(schema, defaults(given)), given)
    if per_rank := given.get("train_batch_size"):
        values["micro_batch_size"] = given.get("micro_batch_size", per_rank)
        accumulation = given.get("gradient_accumulation_steps", 1)
        values["batch_size"] = given.get("batch_size", per_rank * accumulation * ranks)
    elif "gradient_accumulation_steps" in given:
        raise InputError(
            "--gradient-accumulation-steps needs --train-batch-size. "
            "Or give --batch-size and --micro-batch-size."
        )
    config = schema(**values, chosen=frozenset(given))
    if stored is not None:
        config = _resumed(config, stored, same_files)
    _check(config)
    return config


def _decided(schema: type[Config], stored: Mapping[str, Any]) -> Values:
    """What a run's first start decided, beside its settings."""
    names = ("token_rows", "label_names") if issubclass(schema, AdaptingConfig) else ()
    found: Values = {name: tuple(stored.get(name, ())) for name in names}
    found |= {"budget_flops": stored.get("budget_flops")} if issubclass(schema, PretrainingConfig) else {}
    data, settings = stored["data"], stored["settings"]
    pinned = tuple(
        (settings.get(split) or source["name"], split, path)
        for source in data.get("sources", [data])
        for split, paths in source.get("files", {}).items()
        for path in paths
    )
    return found | {"rules": stored.get("rules", 1), "pinned": pinned}


def as_stored(schema: type[Config], stored: Mapping[str, Any], changes: Mapping[str, Any]) -> Config:
    """The settings in a run's config.json. One that was added since has its default."""
    names = declared(schema)
    known = {name: value for name, value in (stored["settings"] | changes).items() if name in names}
    return schema(**_typed(schema, known), chosen=frozenset(stored["chosen"]), **_decided(schema, stored))


def _resumed(config: Config, stored: Mapping[str, Any], same_files: Collection[str]) -> Config:
    """Keep the run's own values where the user is silent, so that retuned presets strand no run."""
    settings = declared(type(config))
    before = values_of(as_stored(type(config), stored, {}))
    # Data is compared by content and the length in updates, once both are known.
    defining = [name for name, s in settings.items() if not s.rules.free and name not in _LENGTH + DATA]
    restated = config.chosen.intersection(defining).difference(same_files)  # a new place alone states nothing
    chosen = config.chosen if restated else config.chosen | set(stored["chosen"])
    stated = config.chosen | set(stored["chosen"]) if restated else set()
    differences = [
        f"  {flag(name)}: the run has {before[name]!r}, this command {getattr(config, name)!r}"
        for name in defining
        if name in stated and getattr(config, name) not in (before[name], "auto") and name not in same_files
    ]
    if differences:
        raise InputError(
            f"{config.run_dir} holds a run with other settings:\n"
            + "\n".join(differences)
            + "\nResume with the same settings (or none), or choose another --run-dir."
        )
    kept = [name for name in defining if name not in same_files]
    kept += [n for group in (_LENGTH, DATA) if config.chosen.isdisjoint(group) for n in group]
    kept += [name for name in _STICKY if name not in config.chosen]
    if before["handler"] and not config.handler:
        console.notice(f"The run had --handler {console.some(before['handler'])}, and this command has none.")
    if "precision" not in config.chosen and before["precision"] != config.precision:
        console.notice(f"The run had --precision {before['precision']}. Give it again to keep it.")
    return dataclasses.replace(
        config, **{name: before[name] for name in kept}, chosen=chosen, **_decided(type(config), stored)
    )


def _check(config: Config) -> None:
    if not re.fullmatch(r"all|[1-9]\d*", config.keep_checkpoints):
        raise InputError(f"--keep-checkpoints takes a count from 1, or `all`, not {config.keep_checkpoints}.")
    data_weights(config)
    if isinstance(config.data, tuple) and (config.train or len(set(config.data)) < len(config.data)):
        raise InputError("Give each source of a mixture once, with --data and without --train.")
    if config.max_time is not None:
        seconds(config.max_time)
    if bool(getattr(config, "conversation_column", None)) != bool(getattr(config, "role_column", None)):
        raise InputError("--conversation-column and --role-column go together. Give both.")
    if config.encoding:
        try:
            codecs.lookup(config.encoding)
            "".encode(config.encoding)
        except LookupError:
            raise InputError(f"--encoding {config.encoding} is unknown. Try cp1252 or cp949.") from None
    settings = declared(type(config))
    sizes = [n for n in SCRATCH if n in settings and getattr(config, n) != settings[n].default]
    if config.model and sizes:
        raise InputError(
            f"{flag(sizes[0])} describes a model from scratch, but --model brings its own. Drop one of them."
        )
    if config.induction_init and (config.arch != "lfm2" or config.num_layers == 1):
        raise InputError(
            "--induction-init is for --arch lfm2 with two layers or more. Choose that, or drop it."
        )
    if config.vocab_size and config.tokenizer != "train":
        raise InputError("--vocab-size sizes a trained tokenizer. Add --tokenizer train, or drop it.")
    if config.tokenizer == "train" and (config.model or config.weights) and not config.random_init:
        raise InputError("A newly trained tokenizer cannot fit trained weights. Name their own --tokenizer.")
    if config.random_init and (not config.model or config.weights):
        raise InputError("--random-init takes the architecture of --model. Give that, and no --weights.")
    lora = [name for name in ("lora_alpha", "lora_dropout", "lora_target") if getattr(config, name, None)]
    if lora and not getattr(config, "lora_rank", None):
        raise InputError(f"{flag(lora[0])} describes adapters. Add --lora-rank.")
    if isinstance(config, StudentConfig) and not config.teacher:
        for name in ("teacher_weight", "teacher_temperature"):
            if getattr(config, name) != settings[name].default:
                raise InputError(f"{flag(name)} describes distillation. Add --teacher.")
    if isinstance(config, PretrainingConfig) and config.budget is not None:
        parse_budget(config.budget)
        if config.preset != "quick":
            raise InputError(f"--budget and --preset {config.preset} both choose the recipe. Drop one.")
        if config.chosen.intersection(_LENGTH) == {"min_steps"}:
            raise InputError("--budget and --min-steps both choose the number of updates. Drop one.")
    if isinstance(config, PretrainingConfig) and config.recut and config.train_limit:
        raise InputError("--recut would read text outside the blocks of --train-limit. Drop one.")
    if config.eval_only and not (config.model or config.weights):
        raise InputError("--eval-only needs a model to score. Add --model.")
    if config.trains and config.epochs is None and config.max_steps is None:
        raise InputError("The run has no length. Give --epochs or --max-steps.")
