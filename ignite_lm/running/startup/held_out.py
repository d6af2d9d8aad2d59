"""Keeping the rows that --model was trained on out of the held-out splits, where only its files are known."""

from pathlib import Path

import numpy as np

from ignite_lm.config.groups import AdapterOptions
from ignite_lm.config.option import Trait, Values
from ignite_lm.config.schema import Config
from ignite_lm.data.cache import Cache
from ignite_lm.data.files.splits import Splits
from ignite_lm.errors import InputError
from ignite_lm.running.resume import exported, trained_rows


def holding_out(workload: str, config: Config, splits: Splits, seen: np.ndarray) -> tuple[Splits, Values]:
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
    lacks_rows = trained_rows.lacks_rows_of(seen, workload, as_trained, "train", cache)
    if not (lacks_rows or exported.was_trained_on(then, contents)):
        return splits, {}
    own = exported.settings(record, config, Trait.SPLITTING)
    own_format = exported.settings(record, config, Trait.FORMAT)
    asked = {
        name: getattr(config, name) if name in config.chosen or config.trains else own[name] for name in own
    }
    drawn = _drawn(asked, list(as_trained.files))
    if not drawn:
        return as_trained, asked
    if contents == then["train"] and asked == own and drawn == _drawn(own, then["splits"]):
        # Positions count passages, which follow from where documents end.
        cutting = {"documents": record["settings"]["documents"]} if "documents" in own_format else {}
        if record["hold_out"] == "content":
            return as_trained, asked
        if all(getattr(config, name) in (None, value) for name, value in cutting.items()):
            return as_trained, asked | cutting | {"hold_out": "position"}
    is_same_task = record["workload"].removeprefix("own ") == workload
    if is_same_task and trained_rows.has_rows(seen) and not lacks_rows:  # they are left out one by one
        return as_trained, asked
    if config.trains and not is_same_task:  # it has seen the texts, as in pretraining, and not these answers
        return splits, {}
    remedy = "Score its own held-out rows with `evaluate RUN`, or name other data with --test."
    if config.trains:
        remedy = "Give the data and --valid-size that its run had, or name other rows with --valid."
    raise InputError(
        f"{adapter or config.model} was trained on this data, and the rows that would be held out now were "
        f"among it. {remedy}"
    )


def _drawn(settings: Values, present: list[str]) -> list[str]:
    return [
        split
        for split in ("valid", "test")
        if split not in present and (split == "valid" or settings["test_size"])
    ]
