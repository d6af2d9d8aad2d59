"""Python objects among `build`'s options, as files in the cache, from which a run is made as ever."""

import datetime
import functools
import glob
import json
import math
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import transformers

from ignite_lm.config.option import Trait, named
from ignite_lm.config.schema import Config
from ignite_lm.data.cache import Cache
from ignite_lm.data.files.hub import WIKITEXT
from ignite_lm.data.files.names import looks_like_data, split_in
from ignite_lm.errors import InputError

_DATA = named(Config, Trait.DATA)


def _is(value: Any, library: str, name: str) -> bool:
    """Without importing that library."""
    return any(c.__name__ == name and c.__module__.split(".")[0] == library for c in type(value).__mro__)


def plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if hasattr(value, "tolist"):  # numpy's and torch's
        return plain(value.tolist())
    if isinstance(value, list | tuple):
        return list(map(plain, value))
    if type(value).__name__ in ("NAType", "NaTType") or (isinstance(value, float) and math.isnan(value)):
        return None
    if isinstance(value, str | int | float | datetime.date | None):
        return value.isoformat() if isinstance(value, datetime.date) else value
    raise TypeError(type(value).__name__)


def rows_of(data: Any, option: str) -> Iterable[Any]:
    if _is(data, "pandas", "DataFrame"):
        if not data.columns.is_unique:
            raise InputError(f"{option} has two columns of one name. Rename one.")
        return data.to_dict("records")
    if _is(data, "datasets", "Dataset"):
        labels = {name: feature.names for name, feature in data.features.items() if hasattr(feature, "names")}
        lists = {
            n: f.feature.names for n, f in data.features.items() if hasattr(getattr(f, "feature", 0), "names")
        }
        return (
            row
            | {
                name: names[row[name]] if row[name] is not None and row[name] >= 0 else None
                for name, names in labels.items()
            }
            | {name: [names[id_] for id_ in row[name]] for name, names in lists.items()}
            for row in data.with_format(None)
        )
    if isinstance(data, list | tuple) or _is(data, "pandas", "Series"):
        return data
    raise InputError(
        f"{option} cannot be a {type(data).__name__}. Give a path, a list of dicts or strings, "
        "a pandas DataFrame or a datasets.Dataset."
    )


def _write_rows(data: Any, option: str, folder: Path) -> None:
    with (folder / "rows.jsonl").open("w", encoding="ascii") as file:
        for number, row in enumerate(rows_of(data, option)):
            try:
                if not isinstance(row, Mapping | str):
                    raise TypeError(type(row).__name__)
                file.write(json.dumps({"text": row} if isinstance(row, str) else plain(row)) + "\n")
            except TypeError as error:
                raise InputError(
                    f"{option}[{number}] is or holds a {error}. "
                    "A row is a string, or a dict of text, numbers and lists."
                ) from None
        if not file.tell():
            raise InputError(f"{option} has no rows. Give it some.")


def _cached(cache: Cache, write: Callable[[Path], Any]) -> Path:
    """A folder that is named by what `write` puts in it, so that the same object resumes the same run."""
    with tempfile.TemporaryDirectory(dir=cache.root) as scratch:
        write(Path(scratch))
        files = sorted(path for path in Path(scratch).iterdir() if path.is_file())

        def move(folder: Path) -> None:
            for path in files:
                shutil.move(path, folder)

        return cache.entry("objects", [(path.name, cache.content(path)) for path in files], move)


def _split_up(data: Mapping[Any, Any]) -> dict[str, Any]:
    """A DatasetDict, or a dict like one."""
    splits = {split_in(str(name), alone=True): rows for name, rows in data.items()}
    if None in splits or len(splits) < len(data):
        raise InputError(f"data has the keys {list(data)}. A dict names splits: train, valid and test.")
    return {split or "": rows for split, rows in splits.items()}


def _is_source(item: Any) -> bool:
    if not isinstance(item, str):
        return isinstance(item, os.PathLike)
    path = os.path.expanduser(item)
    is_glob = re.fullmatch(r"\S*[/.]\S*", item) and next(glob.iglob(path, recursive=True), None)
    return item.startswith("hf:") or item in ("sample", *WIKITEXT) or os.path.exists(path) or bool(is_glob)


def _looks_like_a_path(item: Any) -> bool:
    if not isinstance(item, str) or re.search(r"\s|://", item):
        return False
    in_a_folder = "/" in item and (
        item.endswith("/") or os.path.isdir(os.path.dirname(os.path.expanduser(item)))
    )
    return in_a_folder or (bool(Path(item).suffix) and looks_like_data(Path(item)))


def _names_sources(data: Any, weighted: bool) -> bool:
    """A list of strings is texts, unless they are paths. One that is missing then gets its own error."""
    if not (isinstance(data, list | tuple) and data):
        return False
    if weighted or all(_is_source(item) or _looks_like_a_path(item) for item in data):
        return True
    are_names = all(
        isinstance(item, os.PathLike) or (isinstance(item, str) and len(item.split()) == 1) for item in data
    )
    return are_names and 2 * sum(map(_is_source, data)) >= len(data)


def as_files(options: Mapping[str, Any]) -> dict[str, Any]:
    options = dict(options)
    if isinstance(options.get("data"), Mapping):
        options = _split_up(options.pop("data")) | {name: v for name, v in options.items() if v is not None}
    takers = (*_DATA, "model", "generator", "tokenizer")
    objects = {n: v for n in takers if not isinstance(v := options.get(n), str | os.PathLike | None)}
    if _names_sources(objects.get("data"), weighted=options.get("data_weights") is not None):
        cache_dir = {"cache_dir": options.get("cache_dir")}
        options["data"] = [as_files({"train": source} | cache_dir)["train"] for source in objects.pop("data")]
    if not objects:
        return options
    cache, model = Cache(options.get("cache_dir")), objects.get("model")
    for name, value in objects.items():
        if name in _DATA:
            folder = _cached(cache, functools.partial(_write_rows, value, name))
            options[name] = str(folder / "rows.jsonl")
            continue
        kinds = (
            (transformers.PreTrainedTokenizerBase,)
            if name == "tokenizer"
            else (transformers.PreTrainedModel, transformers.PreTrainedConfig)
        )
        if not isinstance(value, kinds):
            what = "tokenizer" if name == "tokenizer" else "model or config"
            raise InputError(
                f"{name} cannot be a {type(value).__name__}. Give a name, a folder or a transformers {what}."
            )
        options[name] = str(_cached(cache, value.save_pretrained))
    if isinstance(model, transformers.PreTrainedModel) and options.get("tokenizer") is None:
        if not model.name_or_path:
            raise InputError(
                "This model was not loaded from anywhere, so its tokenizer is unknown. Give tokenizer= too."
            )
        options["tokenizer"] = model.name_or_path
    return options
