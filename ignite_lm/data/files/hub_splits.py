"""Which of a hub data set's files are which split: by its card, or failing that by their names.

`datasets.load_dataset_builder` reads cards too, and is not used. It does not know a config that is only a
folder, and it gives neither the files' sizes, which a limit and the check of the disk need, nor a say in its
time-outs. So the listing would stay ours, and every install would need pandas, dill and multiprocess.
"""

import functools
import re
from collections.abc import Callable, Sequence
from pathlib import PurePosixPath
from typing import Any

from ignite_lm import console
from ignite_lm.data.files import names
from ignite_lm.data.files.hub import Repository, Sizes
from ignite_lm.data.files.hub_requests import HubUnavailable
from ignite_lm.errors import InputError

ByName = Callable[[Sequence[PurePosixPath]], dict[str, list[PurePosixPath]]]
_GLOB = {"**/": "(.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]"}


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _matching(repo: Repository, patterns: list[str]) -> Sizes:
    found: Sizes = {}
    for pattern in (str(PurePosixPath(each)) for each in patterns):
        pieces = re.split(r"(\*\*/|\*\*|\*|\?|\[\w[\w-]*\])", pattern)
        regex = "".join(_GLOB.get(p, p) if at % 2 else re.escape(p) for at, p in enumerate(pieces))
        folder = pieces[0].rpartition("/")[0]  # only that part of the repository is listed
        files = repo.files(folder, recursive=bool(re.search(r"/|\*\*", pattern[len(folder) + 1 :])))
        found |= {
            path: size
            for path, size in files.items()
            if re.fullmatch(regex, str(path)) and not (names.is_hidden(path) or names.is_paperwork(path))
        }
    return found


def _no_such_config(repo: Repository, configs: Sequence[str]) -> InputError:
    return (HubUnavailable if repo.offline else InputError)(
        f"{repo.spec}: choose a config, as hf:{repo.name}:CONFIG. "
        f"It has {console.some(configs, 20) or 'none, so leave that part out'}."
    )


def _patterns(config: dict[str, Any]) -> dict[str, list[str]]:
    """Of each split. Files that are listed without one are for training."""
    entries, found = config.get("data_files"), dict[str, list[str]]()
    if isinstance(entries, dict) and "path" not in entries:
        entries = [{"split": split, "path": paths} for split, paths in entries.items()]
    for entry in _listed(entries):
        split, paths = (
            (entry.get("split", "train"), entry.get("path")) if isinstance(entry, dict) else ("train", entry)
        )
        inside = PurePosixPath(str(config.get("data_dir") or ""))
        found.setdefault(str(split), []).extend(str(inside / str(path)) for path in _listed(paths))
    return found


def _from_card(repo: Repository, configs: dict[str, Any]) -> dict[str, Any]:
    marked = [name for name, own in configs.items() if str(own.get("default")).lower() == "true"]
    default = marked or [name for name in configs if name == "default" or len(configs) == 1]
    if (
        repo.config not in configs
        and default
        and not repo.split
        and repo.config in _patterns(configs[default[0]])
    ):
        repo.config, repo.split = "", repo.config  # hf:REPO:SPLIT
    name = (
        repo.config
        if repo.config in configs
        else default[0]
        if default and repo.config in ("", "default")
        else None
    )
    if name is None:
        raise _no_such_config(repo, list(configs))
    return configs[name]


def _by_folders(repo: Repository) -> Sizes:
    """A repository with no configs in its card keeps each in a folder of that name."""
    files, plain = repo.files(), {"data", "train", "valid", "val", "dev", "validation", "test"}
    tables = [path for path in files if path.suffix in (".parquet", ".jsonl", ".json", ".csv", ".gz")]
    configs = sorted({part for path in tables for part in path.parts[:-1]} - plain)
    if repo.config in configs:
        return {path: size for path, size in files.items() if repo.config in path.parts[:-1]}
    if not repo.split and names.split_in(repo.config, alone=True):
        repo.config, repo.split = "", repo.config
    if repo.config not in ("", "default") or len(configs) > 1:
        raise _no_such_config(repo, configs)
    return files


def _splits(repo: Repository, by_name: ByName) -> dict[str, Callable[[], Sizes]]:
    """By the data set's own names. A split is listed only if it is used."""
    entries = [each for each in _listed(repo.card().get("configs")) if isinstance(each, dict)]
    configs = {str(each.get("config_name", "default")): each for each in entries}
    if configs and (patterns := _patterns(config := _from_card(repo, configs))):
        return {split: functools.partial(_matching, repo, own) for split, own in patterns.items()}
    files = _matching(repo, [f"{config.get('data_dir') or '.'}/**"]) if configs else _by_folders(repo)
    found = by_name(list(files))
    return {
        split: functools.partial(dict, {path: files[path] for path in own}) for split, own in found.items()
    }


def _meant(repo: Repository, own: Sequence[str], split: str) -> str | None:
    """The data set's name for one of our three splits."""
    exact = [name for name in own if names.split_in(name, alone=True) == split and name.isalpha()]
    found = exact or [name for name in own if names.split_in(name, alone=False) == split]
    if len(found) > 1 and (split == "train" or exact or not any(map(str.isalpha, own))):
        raise InputError(
            f"{repo.spec} has the splits {console.some(own, 20)}. Name those that you mean, "
            f"as in --{split} hf:{repo.name}:{repo.config}:{found[0]}."
        )
    return found[0] if len(found) == 1 else None


def choose(
    repo: Repository, wanted: Sequence[str], alone: bool, by_name: ByName
) -> tuple[dict[str, Sizes], list[str]]:
    """The files of the `wanted` splits, and the data set's other splits. With `alone`, one must be found."""
    own = _splits(repo, by_name)
    only = next(iter(own)) if len(own) == 1 else ""
    if asked := repo.split or (only if alone or not names.split_in(only, alone=False) else ""):
        # Where files' names gave the splits, `validation` is called `valid`.
        name = asked if asked in own else names.split_in(asked, alone=True)
        chosen = {wanted[0]: name} if name in own and name and (alone or "train" in wanted) else {}
    else:
        chosen = {split: name for split in wanted if (name := _meant(repo, list(own), split))}
    if not chosen and (alone or "train" in wanted):
        raise InputError(
            f"{repo.spec} has no split {repo.split or wanted[0]}, only {console.some(own, 20)}. "
            f"Name one, as in hf:{repo.name}:{repo.config}:{next(iter(own), 'SPLIT')}."
        )
    found = {split: own[name]() for split, name in chosen.items()}
    for split, files in found.items():
        if not files:
            raise (HubUnavailable if repo.offline else InputError)(
                f"No file of {repo.spec} is in its split {chosen[split]}. Choose another config or revision."
            )
        repo.check_whole(list(files))
    return found, [] if repo.split else [name for name in own if name not in chosen.values()]
