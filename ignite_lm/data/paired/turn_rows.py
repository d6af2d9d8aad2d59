"""A table with one turn a row, to conversations."""

import itertools
from collections.abc import Iterator

from ignite_lm import console
from ignite_lm.config.schema import PairedConfig
from ignite_lm.data.files.columns import Table
from ignite_lm.data.files.records import Record
from ignite_lm.data.paired.conversation import Conversation, Turn, trimmed
from ignite_lm.data.paired.layouts import conversation_of
from ignite_lm.data.paired.messages import ROLES
from ignite_lm.data.rows import Empty, Skipped
from ignite_lm.errors import InputError

_ORDER = ("turn", "turn_id", "turn_index", "turn_number", "utterance_idx")


class TurnRows:
    """Rows go in the file's order, or in that of a column that numbers the turns."""

    def __init__(self, table: Table, config: PairedConfig) -> None:
        source = config.source or table.find("text", "content", "utterance", "message")
        if not source or config.target:
            raise table.doubt(
                "With one turn a row, one holds the text.", "Name it with --source, and give no --target."
            )
        specs = (source, config.conversation_column, config.role_column)
        options = ("--source", "--conversation-column", "--role-column")
        self._fields = [table.field(spec or "", option) for spec, option in zip(specs, options, strict=True)]
        self._table, self._order = table, table.find(*_ORDER)
        self.roles = dict(
            zip(("source", "conversation", "role"), (f.spec for f in self._fields), strict=True)
        )
        self.columns = [name for field in self._fields for name in field.columns] + [self._order or ""]
        self._openers: dict[str, None] = {}
        self._answerers: set[str] = set()

    def conversations(self, labelled: bool) -> Iterator[Conversation | Skipped]:
        groups: dict[str, list[Record]] = {}
        for record in self._table:
            if empty := [field.spec for field in self._fields if not field.text(record).strip()]:
                yield Skipped(record.line, Empty(empty[0]))
            else:
                groups.setdefault(self._fields[1].text(record), []).append(record)
        for records in groups.values():
            numbers = [str(record.get(self._order)) for record in records] if self._order else ["?"]
            if all(map(str.isdecimal, numbers)):
                records.sort(key=lambda record: int(record.get(self._order or "")))
            yield conversation_of(self._turns(records), labelled=labelled)._replace(line=records[0].line)
        # Two names in all, of which each opens some conversations, are roles and not people.
        if len({*self._openers, *self._answerers}) == 2 and not self._answerers.isdisjoint(self._openers):
            raise InputError(
                f"{self._table.path}: {' and '.join(self._openers)} each open some conversations, so it is "
                "not clear who replies. Call them user and assistant, or map them with a template "
                "in --role-column."
            )
        if self._openers:
            console.remark(
                f"{self._table.path}: who speaks first ({console.some(self._openers)}) is read as the user, "
                "and the other as the assistant."
            )

    def _turns(self, records: list[Record]) -> tuple[Turn, ...]:
        text, _, role = self._fields
        speakers = [role.text(record).strip().lower() for record in records]
        names = list(dict.fromkeys(speakers))
        roles = {name: ROLES.get(name, "") for name in names}
        # Some data sets call the assistant `system`. One that only opens the conversation is its prompt.
        later = {roles[name] for name in itertools.dropwhile(lambda name: name == speakers[0], speakers)}
        if not all(roles.values()) or ("system" in later and "assistant" not in roles.values()):
            if len(names) > 2:
                raise InputError(
                    f"{records[0].place}: a conversation has the speakers {console.some(names)}. "
                    "Call them system, user and assistant."
                )
            user = next((name for name in names if roles[name] == "user"), None)
            if user is None:
                user = next((name for name in names if roles[name] != "assistant"), None)
                self._answerers.update(name for name in names if name != user)
                self._openers |= {user: None} if user and "assistant" not in roles.values() else {}
            roles = {name: "user" if name == user else "assistant" for name in names}
        runs = itertools.groupby(zip(speakers, records, strict=True), lambda item: roles[item[0]])
        return tuple(
            Turn(who, "\n".join(trimmed(text.text(record)) for _, record in run)) for who, run in runs
        )
