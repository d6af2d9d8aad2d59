"""The one decision about a folder: it is laid out in splits, or it is a collection of documents."""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path, PurePath
from typing import TypeVar

from ignite_lm import console
from ignite_lm.data.files import names, text_encoding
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
    splits_of: dict[tuple[str, ...], set[str | None]] = defaultdict(set, {(): {*settled}})
    for path in paths:
        splits_of[_pattern(path)].add(said[path])
    in_step = [path for path in named if len(splits_of[_pattern(path)]) > 1]
    plain = [path for path in named if not _pattern(path)]
    kinds = {text_encoding.suffix(Path(path)) for path in named}
    rivals = [path for path in others if text_encoding.suffix(Path(path)) in kinds]
    among_subjects = any(map(names.split_folder, named)) and any(len(path.parts) > 1 for path in rivals)
    tables = all(map(names.is_table, named))

    believed: Sequence[P] | None
    if among_subjects:  # `training/` beside `sales/`
        believed = None if len({said[path] for path in plain}) > 1 or tables else []
    elif not rivals and (tables or plain or in_step or not others):
        believed = named
    elif in_step:
        believed = named if tables else [*in_step, *plain]
    elif plain:  # only a lone `train.txt` could be one document among others
        lone = any(said[path] == "train" and not names.split_folder(path) for path in plain)
        believed = None if lone and not tables else plain
    else:
        believed = None if tables else []
    if believed is None:
        raise InputError(
            f"Is {console.some(named)} in {where} a split, or data like {console.some(rivals, 3)}? "
            f"Name the training files with --train. `--train {where}` takes them all."
        )
    if not believed and (held := [path for path in named if said[path] != "train"]):
        console.notice(
            f"{console.some(held)} is trained on with the rest. A split is named by --valid or --test."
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
        found["train"] = [path for path in rest if names.is_table(path) == tables] or rest
    return {split: files for split, files in found.items() if files}
