"""The one decision about a folder: it is laid out in splits, or it is a collection of documents."""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from pathlib import PurePath
from typing import TypeVar

from ignite_lm import console
from ignite_lm.data.files import names
from ignite_lm.errors import InputError

_SHARD = re.compile(r"-[0-9a-f]{16}|(?<![vV\d])\d+")  # not a version, as in train_v2
_ONE_WORD = re.compile(r"[a-z]+([-_]?(set|data))?([-_]?v?\d+(-of-\d+)?)?(-[0-9a-f]{16})?", re.I)
P = TypeVar("P", bound=PurePath)


def _split_said(path: PurePath) -> str | None:
    return names.split_folder(path) or names.split_in(path.name, alone=False)


def _pattern(path: PurePath) -> tuple[str, ...]:
    """What `wiki.train.tokens` and `wiki.valid.tokens` share. It is empty for `dev.csv` and `train/a`."""
    stem = path.name.split(".")[0]
    if names.split_folder(path) or (_ONE_WORD.fullmatch(stem) and names.split_in(stem, alone=False)):
        return ()
    return (*(word for word in names.words(path.name) if not names.split_in(word, alone=True)), "")


def split_names(paths: Sequence[P], where: str, settled: Collection[str] = ()) -> dict[P, str | None]:
    """Each file's split. In a collection none has one: `The Girl on the Train.txt` is one more document."""
    said = {path: _split_said(path) for path in paths}
    named, others = ([path for path in paths if bool(said[path]) == has] for has in (True, False))
    kinds = set(map(names.is_table, named))
    rivals = [path for path in others if names.is_table(path) in kinds and "submission" not in path.name]
    splits_of: dict[tuple[str, ...], set[str | None]] = defaultdict(set, {(): {*settled}})
    for path in named:
        splits_of[_pattern(path)].add(said[path])
    # `corpus_test.txt` has its partner in `corpus.txt`, if the folder has nothing else.
    if len(rivals) == 1 and "train" not in said.values():
        splits_of[_pattern(rivals[0])].add("train")
    in_step = [path for path in named if len(splits_of[_pattern(path)]) > 1]
    plain = [path for path in named if not _pattern(path)]
    among_subjects = any(map(names.split_folder, named)) and any(len(path.parts) > 1 for path in rivals)
    tables = all(map(names.is_table, named))

    believed: Sequence[P] | None
    if among_subjects and not (in_step and any("train" in path.parts for path in named)):
        believed = None if in_step or tables else []  # `training/` beside `sales/`
    elif not rivals:
        believed = named
    elif in_step:
        believed = named if tables else [*in_step, *plain]
    elif plain:  # a lone `train.txt` could be one document among others, but not beside one `notes.md`
        lone = [path for path in plain if said[path] == "train" and not names.split_folder(path)]
        alike = len(rivals) > 1 or any(path.suffix == rivals[0].suffix for path in lone)
        believed = None if lone and alike and not tables else plain
    else:
        believed = None if tables else []
    if believed == [] and any(said[path] != "train" for path in named):
        believed = None
    if believed is None:
        raise InputError(
            f"Is {console.some(named)} in {where} a split, or data like {console.some(rivals, 3)}? "
            f"Name the training files with --train. `--train {where}` takes them all."
        )
    return dict.fromkeys(paths) | {path: said[path] for path in believed}


def classify(paths: Sequence[P], where: str, settled: Collection[str], tables: bool) -> dict[str, list[P]]:
    """Sort a folder's data files into the splits that no option has `settled`.

    Of a collection that has both, the workload gets the `tables`, or else the documents.
    """
    split_of = split_names(sorted(paths), where, settled)
    found = {s: [path for path in split_of if split_of[path] == s] for s in names.SPLITS if s not in settled}
    for split, files in found.items():
        if len({names.split_folder(path) or _SHARD.sub("", str(path)) for path in files}) > 1:
            raise InputError(
                f"{where} has several candidates for the {split} split: {console.some(files, 10)}. "
                f"Name the one you mean with --{split}."
            )
    if found.get("train") == []:
        rest = [path for path, split in split_of.items() if split is None]
        documents = [path for path in rest if not names.is_table(path)]
        # A few Markdown files beside tables are notes about them.
        notes = len(rest) >= 2 * len(documents) and all(path.suffix in (".md", "") for path in documents)
        found["train"] = [path for path in rest if names.is_table(path) == (tables or notes)] or rest
    return {split: files for split, files in found.items() if files}
