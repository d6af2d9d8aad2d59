"""The conversations of each split, with an account of the columns and rows that they came from."""

import itertools
import json
import re
from collections.abc import Collection, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from ignite_lm import console
from ignite_lm.config.option import Trait, values_of
from ignite_lm.config.schema import PairedConfig
from ignite_lm.data import held_out, on_disk
from ignite_lm.data.cache import Cache, digest
from ignite_lm.data.files import records
from ignite_lm.data.files.columns import Account, Columns, Input, Table, report_skipped, summed
from ignite_lm.data.files.fields import Field
from ignite_lm.data.files.json_records import typed
from ignite_lm.data.files.records import Reading, Record
from ignite_lm.data.paired import layouts
from ignite_lm.data.paired.conversation import Conversation, Empty, Layouts, Unusable
from ignite_lm.data.paired.rows import FileRows, Rows, write_rows
from ignite_lm.data.paired.turn_rows import TurnRows
from ignite_lm.data.source import Source
from ignite_lm.errors import InputError

_OPENS_A_TURN = re.compile(r"\s*(?:<s>\s*|<bos>)?(<[|｜][\w▁]+[|｜]>|<start_of_turn>|\[INST\])")
_ENDS_A_TURN = re.compile(r"(<[|｜][\w▁]+[|｜]>|<end_of_turn>|</s>|<eos>)\s*\Z")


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


def _known(config: PairedConfig) -> list[str]:
    specs = (config.source, config.target, config.conversation_column, config.role_column)
    named = [name for spec in specs if spec for name in Field(spec, "--source").columns]
    return [*named, *layouts.KNOWN_NAMES]


def read_inputs(
    given: Input, config: PairedConfig, trained_on: Columns
) -> Iterator[tuple[dict[str, Any], Conversation]]:
    """Each row with what to generate for. Targets are not needed."""
    asked = replace(config, source=given.source or config.source)
    own = [" + ".join(names) for names in trained_on]
    table = given.table([*_known(asked), *own])
    if config.conversation_column and table.find(config.conversation_column):
        return (({}, each) for _, each in TurnRows(table, asked).conversations(labelled=False))
    # A template's text is part of the run's format, so its columns must be there.
    if not (
        given.source
        or (
            config.source
            and (Field(config.source, "--source").is_template or table.find(config.source, "translation"))
        )
    ):
        asked = replace(config, source=table.find(*own))
    layout = layouts.choose_layout(table, asked, labelled=False)
    if not (given.source or layout.roles["source"] == layout.roles.get("target")):  # messages need no name
        table.check_runs_columns(trained_on, layout.roles["source"])
    return ((record.fields, layout.read(record)) for record in table)


def read_file(
    path: Path, config: Any, account: Account, own: Layouts | None = None
) -> Iterator[tuple[Record, Conversation]]:
    """Each with its first record. `account` is filled in at the end."""
    return _in_own_layout(path, config, account, own) if own else _with_targets(path, config, account)


def _in_own_layout(
    path: Path, config: Any, account: Account, own: Layouts
) -> Iterator[tuple[Record, Conversation]]:
    named = [name for name in values_of(config, Trait.READING).values() if isinstance(name, str)]
    table = Table(path, Reading.of(config), [*named, *own.names])
    layout, total, empty = own.choose(table, config), 0, []
    unusable: dict[str, list[int]] = {}
    for record in table:
        total += 1
        try:
            yield record, layout.read(record)
        except Empty as column:
            empty.append((record.line, str(column)))
        except Unusable as reason:
            unusable.setdefault(str(reason), []).append(record.line)
    report_skipped(path, empty, total)
    for why, lines in unusable.items():
        said = f"{len(lines):,} of {total:,} rows {why}: line {console.some(lines)}."
        if len(lines) > total / 2:
            read = ", ".join(f"{name} as the {role}" for role, name in layout.roles.items())
            raise InputError(f"{path} has {said} It is read with {read}. Name the right columns.")
        console.remark(f"{path}: skipped {said}")
    left = {"skipped": len(empty), "unusable": sum(map(len, unusable.values()))}
    account.update(left, columns=layout.roles, rows=total - sum(left.values()))
    account.update(unused_columns=table.unused(layout.columns))


def _with_targets(
    path: Path, config: PairedConfig, account: Account
) -> Iterator[tuple[Record, Conversation]]:
    table, kept = Table(path, Reading.of(config), _known(config)), 0
    skipped: list[tuple[int, str]] = []
    rows: Iterable[tuple[Record, Conversation]]
    if config.conversation_column:
        turn_rows = TurnRows(table, config)
        roles, columns, rows = (
            turn_rows.roles,
            turn_rows.columns,
            list(turn_rows.conversations(labelled=True)),
        )
        report_skipped(path, turn_rows.skipped, turn_rows.rows)
    else:
        layout = layouts.choose_layout(table, config)
        roles, columns = layout.roles, list(layout.columns)
        rows = ((record, layout.read(record)) for record in table)
    for record, each in rows:
        replies = tuple(reply for reply in each.replies if not reply.is_empty)
        asked = any(turn.role != "system" for turn in each.context)
        if not asked or any(turn.is_empty for turn in each.context):
            skipped.append((record.line, roles["source"]))
        elif not replies:
            skipped.append((record.line, roles.get("target", "no reply")))
        else:
            kept += 1
            yield record, Conversation(each.context, replies, each.variables)
    report_skipped(path, skipped, kept + len(skipped))
    left = len(skipped) + (len(turn_rows.skipped) if config.conversation_column else 0)
    account.update(columns=roles, unused_columns=table.unused(columns), rows=kept, skipped=left)


def _reading(config: Any, own: Layouts | None) -> tuple[Any, ...]:
    """All that decides what a file gives."""
    shared = (Reading.of(config), values_of(config, Trait.READING), config.reads_turns)
    return (*shared, own.choose.__module__, config.trains) if own else shared


def _without_markup(path: Path, rows: Iterator[Conversation]) -> Generator[Conversation, None, None]:
    """A marker here and there is text. In most rows it would be learnt in place of the model's own."""
    head = list(itertools.islice(rows, 100))
    marks = [
        _OPENS_A_TURN.match(row.source) or _ENDS_A_TURN.search("".join(row.references)[-40:]) for row in head
    ]
    if len(found := list(filter(None, marks))) > max(1, len(head) / 2):
        raise InputError(
            f"{path} has been through a chat template: most rows have a marker such as {found[0][1]}. "
            "The model's format is added here, so give the plain texts, or lists of messages."
        )
    yield from head
    yield from rows


def _cached(path: Path, config: Any, cache: Cache, own: Layouts | None) -> tuple[FileRows, Account]:
    def build(folder: Path) -> Account:
        account: Account = {}
        rows = _without_markup(path, (each for _, each in read_file(path, config, account, own)))
        with console.progress(f"Reading {path.name}", None, "row", iterable=rows, delay=1) as bar:
            write_rows(folder, bar)
        return account

    contents = [cache.content(side) for side in (path, records.partner(path)) if side]
    key = (contents, path.suffixes, *_reading(config, own))
    folder, account = on_disk.accounted(cache, key, build, path)
    return FileRows(folder), account


def own_fields(
    source: Source, split: str, wanted: Collection[str], own: Layouts | None = None
) -> dict[str, dict[str, Any]]:
    """For each of the `wanted` sources of a split, the fields of the first row that has it."""
    config, origin = source.config, split if split in source.splits.files else "train"

    def build(folder: Path) -> None:
        found: dict[str, Any] = {}
        with console.collected_remarks():  # the first reading has said it all
            for path in source.splits.files[origin]:
                for record, each in read_file(path, config, {}, own):
                    if each.source in wanted and (own or not config.conversation_column):
                        found.setdefault(each.source, typed(record.fields))
        (folder / "fields.json").write_bytes(on_disk.as_bytes(found))

    key = (source.splits.contents(origin, source.cache), _reading(config, own), digest(sorted(wanted)))
    return json.loads((source.cache.entry("rows", key, build) / "fields.json").read_bytes())


def _read_files(source: Source, own: Layouts | None) -> tuple[dict[str, list[FileRows]], dict[str, Account]]:
    config, cache, first, summaries = source.config, source.cache, None, {}
    files: dict[str, list[FileRows]] = {split: [] for split in source.splits.files}
    for split, paths in source.splits.files.items():
        accounts = []
        for path in paths:
            rows, account = _cached(path, config, cache, own)
            sides = (account["columns"]["source"], account["columns"].get("target"))
            first = first or sides
            if sides[::-1] == first != sides:
                raise InputError(
                    f"{path} has {first[0]} and {first[1]} the other way round. "
                    "Say which is which with --source and --target."
                )
            files[split].append(rows)
            accounts.append(account)
        summaries[split] = summed(accounts)
    return files, summaries


def _keys(source: Source, own: Layouts | None) -> dict[str, held_out.Keys]:
    def of(files: list[FileRows]) -> held_out.Keys:
        rows, sources = np.concatenate([file.keys.read() for file in files]).T
        return held_out.Keys(rows, sources, units=lambda: [row.context for row in Rows(files)])

    return {split: of(files) for split, files in source.read(_read_files, own)[0].items()}


def read_splits(source: Source, own: Layouts | None = None) -> PairedData:
    (files, accounts), data = source.read(_read_files, own), PairedData()
    division = held_out.divide(source, "different sources", _keys, own)
    for split, numbers in division.numbers.items():
        if split in files:
            every = np.arange(sum(map(len, files[split])))
            data.conversations[split] = Rows(files[split], np.setdiff1d(every, numbers, assume_unique=True))
            data.accounts[split] = accounts[split] | division.counts[split]
        else:
            data.conversations[split] = list(map(Rows(files["train"]).in_files, numbers.tolist()))
    return data
