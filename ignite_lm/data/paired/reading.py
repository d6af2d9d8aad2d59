"""The conversations of each split, with an account of the columns and rows that they came from."""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from ignite_lm import console
from ignite_lm.config.option import Trait, values_of
from ignite_lm.config.schema import FinetuningConfig
from ignite_lm.data import sampling
from ignite_lm.data.cache import Cache
from ignite_lm.data.files import records
from ignite_lm.data.files.columns import Account, Table, report_skipped, summed
from ignite_lm.data.files.fields import Field
from ignite_lm.data.files.records import Reading
from ignite_lm.data.paired import layouts
from ignite_lm.data.paired.conversation import Conversation
from ignite_lm.data.paired.rows import FileRows, Rows, context_ranks, write_rows
from ignite_lm.data.paired.turn_rows import TurnRows
from ignite_lm.data.source import Source
from ignite_lm.errors import InputError
from ignite_lm.legacy import pairs as legacy
from ignite_lm.legacy import rules


@dataclass
class PairedData:
    conversations: dict[str, Sequence[Conversation]] = field(default_factory=dict)
    accounts: dict[str, Account] = field(default_factory=dict)  # of the splits that have files

    def shared_with_train(self) -> dict[str, int]:
        """How many rows of each other split have a source that training has too."""
        others = {split: rows for split, rows in self.conversations.items() if split != "train"}
        scored = {each.context for rows in others.values() for each in rows}
        seen = scored.intersection(each.context for each in self.conversations.get("train", []))
        return {split: sum(each.context in seen for each in rows) for split, rows in others.items()}


def _open(path: Path, config: FinetuningConfig) -> Table:
    specs = (config.source, config.target, config.conversation_column, config.role_column)
    named = [name for spec in specs if spec for name in Field(spec, "--source").columns]
    first = {name for pair in legacy.KNOWN_COLUMNS for name in pair}
    known = first if rules.FIRST_LAYOUTS(config) else layouts.KNOWN_NAMES
    return Table(path, Reading.of(config), [*named, *known])


def read_inputs(path: Path, config: FinetuningConfig) -> list[tuple[dict[str, Any], Conversation]]:
    """Each row with what to generate for. Targets are not needed."""
    table = _open(path, config)
    if config.conversation_column and table.find(config.conversation_column):
        return [({}, each) for _, each in TurnRows(table, config).conversations(labelled=False)]
    layout = layouts.choose_layout(table, config, labelled=False)
    return [(record.fields, layout.read(record)) for record in table]


def read_file(path: Path, config: FinetuningConfig, account: Account) -> Iterator[tuple[int, Conversation]]:
    """Each with its line. `account` is filled in at the end."""
    table, kept = _open(path, config), 0
    skipped: list[tuple[int, str]] = []
    rows: Iterable[tuple[int, Conversation]]
    if config.conversation_column:
        turn_rows = TurnRows(table, config)
        roles, columns, rows = (
            turn_rows.roles,
            turn_rows.columns,
            list(turn_rows.conversations(labelled=True)),
        )
        report_skipped(path, turn_rows.skipped, turn_rows.rows)
    else:
        if rules.FIRST_LAYOUTS(config):
            layout = legacy.choose_layout(path, table.names, config.source, config.target)
        else:
            layout = layouts.choose_layout(table, config)
        roles, columns = layout.roles, list(layout.columns)
        rows = ((record.line, layout.read(record)) for record in table)
    for line, each in rows:
        replies = tuple(reply for reply in each.replies if not reply.is_empty)
        asked = any(turn.role != "system" for turn in each.context) or (
            rules.FIRST_LAYOUTS(config) and each.context
        )
        if not asked or any(turn.is_empty for turn in each.context):
            skipped.append((line, roles["source"]))
        elif not replies:
            skipped.append((line, roles.get("target", "no reply")))
        else:
            kept += 1
            yield line, Conversation(each.context, replies, each.variables)
    report_skipped(path, skipped, kept + len(skipped))
    left = len(skipped) + (len(turn_rows.skipped) if config.conversation_column else 0)
    account.update(columns=roles, unused_columns=table.unused(columns), rows=kept, skipped=left)


def _cached(path: Path, config: FinetuningConfig, cache: Cache) -> tuple[FileRows, Account]:
    """A later start does not read the file, and gives the same notices."""
    built = False

    def build(folder: Path) -> None:
        nonlocal built
        account: Account = {}
        with console.recorded_notices() as notices:
            rows = (each for _, each in read_file(path, config, account))
            with console.progress(f"Reading {path.name}", None, "row", iterable=rows, delay=1) as bar:
                write_rows(folder, bar)
        (folder / "account.json").write_text(json.dumps([account, str(path), notices]))
        built = True

    contents = [cache.content(side) for side in (path, records.partner(path)) if side]
    key = (contents, path.suffixes, Reading.of(config), values_of(config, Trait.READING), config.reads_turns)
    folder = cache.entry("rows", key, build)
    account, earlier_path, notices = json.loads((folder / "account.json").read_text())
    for text in () if built else notices:
        console.notice(text.replace(earlier_path, str(path), 1))
    return FileRows(folder), account


def _held_out(
    files: list[FileRows], config: FinetuningConfig, present: list[str], cache: Cache
) -> dict[str, np.ndarray]:
    """The numbers of the rows for each split that is not `present`."""

    def build(folder: Path) -> None:
        # By source, so that no source is on both sides; sorted, so that the order of the rows has no say.
        ranks = context_ranks(files, folder)
        for split, held in sampling.held_out(
            int(ranks.max()) + 1, config, present, "different sources"
        ).items():
            np.save(folder / split, np.flatnonzero(np.isin(ranks, held, kind="table")))

    if not (wanted := sampling.missing_splits(config, present)):
        return {}
    key = ([file.identity for file in files], wanted, config.valid_size, config.test_size)
    folder = cache.entry("rows", key, build)
    return {split: np.load(folder / f"{split}.npy") for split in wanted}


def read_splits(source: Source) -> PairedData:
    splits, config, cache, data, first = source.splits, source.config, source.cache, PairedData(), None
    files: dict[str, list[FileRows]] = {split: [] for split in splits.files}
    for split, paths in splits.files.items():
        accounts = []
        for path in paths:
            rows, account = _cached(path, config, cache)
            sides = (account["columns"]["source"], account["columns"].get("target"))
            first = first or sides
            if sides[::-1] == first != sides:
                raise InputError(
                    f"{path} has {first[0]} and {first[1]} the other way round. "
                    "Say which is which with --source and --target."
                )
            files[split].append(rows)
            accounts.append(account)
        data.conversations[split], data.accounts[split] = Rows(files[split]), summed(accounts)
    if data.conversations.get("train") and (held := _held_out(files["train"], config, list(files), cache)):
        data.conversations["train"] = train = Rows(
            files["train"], np.sort(np.concatenate(list(held.values())))
        )
        data.conversations |= {split: list(map(train.in_files, held[split].tolist())) for split in held}
    return data
