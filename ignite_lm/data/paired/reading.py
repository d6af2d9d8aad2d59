"""The conversations of each split, with an account of the columns and rows that they came from."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ignite_lm.config.schema import FinetuningConfig
from ignite_lm.data import sampling
from ignite_lm.data.files.columns import Account, Table, report_skipped, summed
from ignite_lm.data.files.fields import Field
from ignite_lm.data.files.records import Reading
from ignite_lm.data.files.splits import Splits
from ignite_lm.data.legacy import pairs as legacy
from ignite_lm.data.paired import layouts
from ignite_lm.data.paired.conversation import Conversation
from ignite_lm.data.paired.turn_rows import TurnRows
from ignite_lm.errors import InputError


@dataclass
class PairedData:
    conversations: dict[str, list[Conversation]] = field(default_factory=dict)
    accounts: dict[str, Account] = field(default_factory=dict)  # of the splits that have files

    def shared_with_train(self) -> dict[str, int]:
        """How many rows of each other split have a source that training has too."""
        seen = {each.context for each in self.conversations.get("train", [])}
        others = {split: rows for split, rows in self.conversations.items() if split != "train"}
        return {split: sum(each.context in seen for each in rows) for split, rows in others.items()}


def _open(path: Path, config: FinetuningConfig) -> Table:
    specs = (config.source, config.target, config.conversation_column, config.role_column)
    named = [name for spec in specs if spec for name in Field(spec, "--source").columns]
    known = (
        layouts.KNOWN_NAMES if config.rules > 1 else {name for pair in legacy.KNOWN_COLUMNS for name in pair}
    )
    return Table(path, Reading.of(config), [*named, *known])


def read_inputs(path: Path, config: FinetuningConfig) -> list[tuple[dict[str, Any], Conversation]]:
    """Each row with what to generate for. Targets are not needed."""
    table = _open(path, config)
    if config.conversation_column and table.find(config.conversation_column):
        return [({}, each) for _, each in TurnRows(table, config).conversations(labelled=False)]
    layout = layouts.choose_layout(table, config, labelled=False)
    return [(record.fields, layout.read(record)) for record in table]


def _read(path: Path, config: FinetuningConfig) -> tuple[list[Conversation], Account]:
    table, kept = _open(path, config), []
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
        if config.rules == 1:
            layout = legacy.choose_layout(path, table.names, config.source, config.target)
        else:
            layout = layouts.choose_layout(table, config)
        roles, columns = layout.roles, list(layout.columns)
        rows = ((record.line, layout.read(record)) for record in table)
    for line, each in rows:
        replies = tuple(reply for reply in each.replies if not reply.is_empty)
        asked = any(turn.role != "system" for turn in each.context) or (config.rules == 1 and each.context)
        if not asked or any(turn.is_empty for turn in each.context):
            skipped.append((line, roles["source"]))
        elif not replies:
            skipped.append((line, roles.get("target", "no reply")))
        else:
            kept.append(each._replace(replies=replies))
    report_skipped(path, skipped, len(kept) + len(skipped))
    left = len(skipped) + (len(turn_rows.skipped) if config.conversation_column else 0)
    return kept, {
        "columns": roles,
        "unused_columns": table.unused(columns),
        "rows": len(kept),
        "skipped": left,
    }


def read_splits(splits: Splits, config: FinetuningConfig) -> PairedData:
    data, first = PairedData(), None
    for split, paths in splits.files.items():
        data.conversations[split] = []
        accounts = []
        for path in paths:
            conversations, account = _read(path, config)
            sides = (account["columns"]["source"], account["columns"].get("target"))
            first = first or sides
            if sides[::-1] == first != sides:
                raise InputError(
                    f"{path} has {first[0]} and {first[1]} the other way round. "
                    "Say which is which with --source and --target."
                )
            data.conversations[split] += conversations
            accounts.append(account)
        data.accounts[split] = summed(accounts)
    if train := data.conversations.get("train"):
        # By source, so that no source is on both sides; sorted, so that the order of the rows has no say.
        sources = sorted({each.context for each in train})
        held = sampling.held_out(len(sources), config, list(data.conversations), "different sources")
        split_of = {sources[number]: split for split, numbers in held.items() for number in numbers}
        for split in ("train", *held):
            data.conversations[split] = [
                each for each in train if split_of.get(each.context, "train") == split
            ]
    return data
