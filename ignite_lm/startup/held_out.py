"""Keeping the rows that --model was trained on out of the held-out splits."""

from pathlib import Path
from typing import Any

from ignite_lm import console
from ignite_lm.config.groups import AdapterOptions
from ignite_lm.config.option import Trait, Values
from ignite_lm.data.cache import Cache
from ignite_lm.data.files.splits import Splits
from ignite_lm.errors import InputError
from ignite_lm.resume import exported


def holding_out(config: Any, splits: Splits) -> tuple[Splits, Values]:
    """The splits and settings under which no row that --model was trained on is called held out."""
    adapter, cache = AdapterOptions.of(config).adapter, Cache(config.cache_dir)
    record = (adapter and exported.of_adapter(Path(adapter))) or exported.read(config.model)
    # Data with no splits is scored whole if nothing trains, and so has become the validation split.
    pooled = "valid" if list(splits.files) == ["valid"] and config.data and not config.valid else "train"
    if not record or pooled not in splits.files or config.random_init:
        return splits, {}
    as_trained = splits.for_training(pooled)
    contents, then = as_trained.contents("train", cache), record["data"]
    if "train" not in then and then["fingerprint"] == as_trained.fingerprint(cache):
        then = {"train": contents, "splits": list(as_trained.files)}
    if set(contents).isdisjoint(then.get("train", ())):
        return splits, {}
    own = exported.settings(record, config, Trait.SPLITTING)
    asked = {
        name: getattr(config, name) if name in config.chosen or config.trains else own[name] for name in own
    }
    drawn = _drawn(asked, list(as_trained.files))
    if not drawn or (contents == then["train"] and asked == own and drawn == _drawn(own, then["splits"])):
        return as_trained, asked
    name = adapter or config.model
    said = f"{name} was trained on this data, and the rows that would be held out now were among it."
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
