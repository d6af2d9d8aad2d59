"""What earlier releases stored, in today's form. No other module reads a record's version."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ignite_lm.store import atomic

RULES = 5  # the version of a record. The first release wrote none
UNKNOWN = "unknown"  # in place of a hash that was not taken
# Tokenizers that were trained under rules 1 to 3 split text so. llama.cpp has no such pattern.
FIRST_WORDS = (
    r" ?<unk>| ?\n| ?'?[\p{L}\p{M}]{1,64}| ?\p{N}{1,64}| ?[^\s\p{L}\p{M}\p{N}]{1,64}|[^\S\n]{1,64}(?!\S)|\s"
)
# Today's reading may ask for these where an earlier one guessed, so a resume may add them.
_ANSWERS = ["encoding", "source", "target", "source_lang", "target_lang", "choices_prompt", "choices_key"]
_FIRST_WORKLOADS = ("wikitext", "electra", "summarize", "seq2seq", "dialogue")
_HELD_OUT_SEED = [3, 1]

Record = dict[str, Any]


def _is_a_path(name: str) -> bool:
    """Nearly every name on the hub has one slash."""
    return name.startswith(("/", ".", "~")) or name.count("/") != 1 or name.endswith("/")


def _training_account(stored: Record) -> Record:
    return stored["data"].get("splits", {}).get("train", {})


def _as_guessed(stored: Record) -> Record:
    """The options that name the columns which the run read, where each was one column of every file."""
    columns = _training_account(stored).get("columns", {})
    found = {role: columns[role] for role in ("source", "target") if role in columns}
    if stored["workload"] == "embed" and "target" in columns and not columns.keys() & {"score", "matches"}:
        found["score_column"] = "none"
    return {role: name for role, name in found.items() if not re.search(r" \+ | or |^the ", name)}


def _has_numbered_tags(stored: Record, rules: int) -> bool:
    """Which were scored as entities."""
    tags = stored.get("label_names", ()) if stored["workload"] == "tag" and rules <= 3 else ()
    return bool(tags) and all(tag.lstrip("-").isdecimal() for tag in tags)


def run(stored: Record) -> Record:
    """A run's config.json. One of an earlier release gets the key `migrated`, which is never written."""
    rules, settings = stored.get("rules", 1), stored["settings"]
    if rules >= RULES:
        return stored
    local = (name for name in ("model", "weights", "generator") if _is_a_path(settings.get(name) or ""))
    unsaid = {
        "built_in": stored["workload"] in _FIRST_WORKLOADS,
        "origins": {name: UNKNOWN for name in local if settings.get(name)},
        "token_rows": [],
        "label_origin": "the run",
        "hold_out": "position",
        "widens_head": True,
        "answers": json.dumps(_as_guessed(stored)),
    }
    if rules <= 3 and settings.get("induction_init"):
        unsaid["architecture"] = json.dumps({"conv_bias": True})
    found: Record = unsaid | stored | {"rules": RULES, "migrated": rules, "may_add": _ANSWERS}
    found.pop("choices", None)  # a hash of the questions as they were read then
    labels = {"label_names": stored["label_names"]} if stored.get("label_names") else {}
    found["settings"] = labels | settings
    if _has_numbered_tags(stored, rules):
        found["settings"]["best_metric"] = "accuracy"
    return found


def export(record: Record, folder: Path) -> Record:
    """An export's ignite_lm.json. The first release wrote none, but its best/ has the run around it."""
    if not record:
        try:
            stored = atomic.read_json(folder.resolve().parent / "config.json")
            data = {"fingerprint": stored["data"]["fingerprint"]}
            record = {"workload": stored["workload"], "settings": stored["settings"], "data": data}
        except (OSError, ValueError, KeyError, TypeError):
            return {}
    return {"hold_out": "position"} | record


def trains_on_other_rows(stored: Record, account: Record, updates_per_epoch: int) -> bool:
    """Whether today's reading, whose account of the training split this is, differs from the run's."""
    before = _training_account(stored)
    if stored["migrated"] == 1:  # it kept no account, and read one column as the source
        columns = account.get("columns", {})
        if " + " in columns.get("source", "") or columns.keys() - {"source", "target"}:
            return True
    if any(before[key] != account.get(key) for key in before.keys() & {"rows", "columns"}):
        return True
    if "labels" in before and before["labels"] != account.get("labels"):
        return True
    return updates_per_epoch != stored["plan"]["updates_per_epoch"]


def scores_otherwise(stored: Record, account: Record) -> bool:
    """Whether the run's validation scores cannot be compared with today's, whose account this is."""
    before = stored["data"].get("splits", {}).get("valid", {})
    if before.get("rows", account.get("rows")) != account.get("rows"):
        return True
    # Plain tags that are named like the last letters of BIOES were scored as entities.
    tags = set(stored.get("label_names", ())) if stored["workload"] == "tag" else set()
    return _has_numbered_tags(stored, stored["migrated"]) or bool(tags & set("EULS") and not tags & set("BI"))


def _in_turn(groups: Mapping[int, set[int]], count: int, left: Counter[int], free: list[int]) -> list[int]:
    """`count` of the `free` groups, or more to have every class. Each class keeps a group for training."""
    fraction, have = count / len(free), Counter[int]()
    taken: list[int] = []
    wanted = {name: fraction * total for name, total in left.items()}
    # First one of each class, then each class up to its fraction, then any.
    needs: list[Callable[[int], bool]] = [
        lambda c: not have[c],
        lambda c: have[c] + 0.5 < wanted[c],
        lambda c: True,
    ]
    for stage, is_needed in enumerate(needs):
        for at in list(free):
            if stage and len(taken) >= count:
                break
            classes = groups[at]
            is_wanted = any(map(is_needed, classes)) or (stage and not classes)
            if is_wanted and all(left[c] > 1 for c in classes):
                taken.append(at)
                have.update(classes)
                left.subtract(classes)
        chosen = set(taken)
        free[:] = [at for at in free if at not in chosen]
    return taken


def held_out_by_position(
    units: Sequence[Any], classes: np.ndarray | None, counts: Callable[[int], dict[str, int]]
) -> dict[str, np.ndarray]:
    """The numbers of the rows that each split took. Rows with equal `units` went together."""
    rank_of = {unit: rank for rank, unit in enumerate(sorted(set(units)))}
    ranks, size = np.array([rank_of[unit] for unit in units]), len(rank_of)
    wanted, generator = counts(size), np.random.default_rng(_HELD_OUT_SEED)
    if classes is None:
        picked = generator.choice(size, sum(wanted.values()), replace=False).tolist()
        first = wanted.get("valid", 0)
        taken = {split: picked[:first] if split == "valid" else picked[first:] for split in wanted}
    else:
        groups = defaultdict(set)
        for row, name in classes.tolist():
            groups[int(ranks[row])].add(name)
        left = Counter(name for group in groups.values() for name in group)
        free = generator.permutation(size).tolist()
        taken = {split: _in_turn(groups, count, left, free) for split, count in wanted.items()}
    return {split: np.flatnonzero(np.isin(ranks, own)) for split, own in taken.items()}
