"""How many of a split's shards a run needs from the hub."""

import itertools
import shutil
from pathlib import Path, PurePosixPath
from typing import Any

from huggingface_hub import constants

from ignite_lm import console
from ignite_lm.config.groups import PretrainingOptions
from ignite_lm.config.schema import LONGEST_PLANNED, Config
from ignite_lm.data.files import records, text_encoding
from ignite_lm.data.files.hub import Repository, Sizes
from ignite_lm.errors import InputError
from ignite_lm.legacy import rules

_CHARACTERS_A_TOKEN = 6  # more than tokenizers reach, so that the text does not run out


def _is_known(config: Config, name: str) -> bool:
    """A budget chooses the batch and the length only once it has seen the text."""
    return name in config.chosen or not PretrainingOptions.of(config).budget


def _examples_needed(config: Config, split: str) -> int | None:
    if split != "train":
        return config.eval_limit
    known = config.max_steps if _is_known(config, "batch_size") else None
    limits = [config.train_limit, known and known * config.batch_size]
    return min(filter(None, limits), default=None)


def _longest(fields: dict[str, Any]) -> int:
    return max((len(value) for value in fields.values() if isinstance(value, str)), default=0)


def _examples_in(path: Path, config: Config, enough: int) -> float:
    """Counted only until there are `enough`."""
    if not config.reads_running_text:
        return sum(
            1 for _ in itertools.islice(records.read_records(path, records.Reading.of(config)), enough)
        )
    if records.is_table(path, config.encoding):
        sizes = (_longest(record.fields) for record in records.read_records(path, records.Reading.of(config)))
    else:
        sizes = (len(line) for line in text_encoding.lines(path, config.encoding))
    length = config.max_length if _is_known(config, "max_length") else LONGEST_PLANNED
    each, total = _CHARACTERS_A_TOKEN * length, 0
    for total in itertools.accumulate(sizes):
        if total >= enough * each:
            break
    return total / each


def _size(count: float) -> str:
    return next(
        f"{count / 10**power:,.1f} {unit}"
        for power, unit in ((12, "TB"), (9, "GB"), (6, "MB"), (3, "kB"))
        if count >= 10**power or power == 3
    )


def _fetch(repo: Repository, files: list[PurePosixPath], sizes: Sizes, split: str) -> list[Path]:
    if not repo.offline and (missing := [file for file in files if not repo.is_here(file)]):
        size, cache = sum(sizes[file] for file in missing), Path(constants.HF_HUB_CACHE)
        said = f"{_size(size)} in {len(missing):,} of the {len(sizes):,} {split} files of {repo.name}"
        free = shutil.disk_usage(next(folder for folder in (cache, *cache.parents) if folder.exists())).free
        if size > free:
            raise InputError(
                f"This run needs {said}, and {cache} has {_size(free)} free. "
                "Take less with --train-limit or --max-steps, or set HF_HOME to a larger disk."
            )
        console.status(f"Downloading {said}, at revision {repo.commit[:12]}.")
    return repo.fetch(files)


def download(repo: Repository, sizes: Sizes, split: str, config: Config) -> list[Path]:
    """All the files, or the first few if a limit or --max-steps uses no more."""
    files, needed = list(sizes), _examples_needed(config, split)
    if needed and len(files) > 1 and not rules.ALL_HUB_SHARDS(config) and sizes[files[0]]:
        held = [config.valid_size or 0.05, config.test_size] if split == "train" else []
        needed = (
            int((needed + sum(n for n in held if n >= 1)) / max(0.01, 1 - sum(n for n in held if n < 1))) + 1
        )
        a_byte = _examples_in(_fetch(repo, files[:1], sizes, split)[0], config, needed) / sizes[files[0]]
        reached = (total * a_byte >= needed - 1e-6 for total in itertools.accumulate(sizes.values()))
        files = files[: next((count for count, enough in enumerate(reached, 1) if enough), len(files))]
        if len(files) < len(sizes):
            console.remark(
                f"The first {len(files):,} of the {len(sizes):,} {split} files of {repo.name} are enough for "
                f"this run, so the rest of its {_size(sum(sizes.values()))} is left out."
            )
    return _fetch(repo, files, sizes, split)
