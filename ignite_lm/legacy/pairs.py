"""Which columns were read, and how."""

from pathlib import Path
from typing import Any

from ignite_lm.data.files.fields import Field
from ignite_lm.data.files.records import Record
from ignite_lm.data.files.tables import normal
from ignite_lm.data.paired.conversation import Context, Conversation, Layout, Turn
from ignite_lm.data.paired.layouts import entity_rows
from ignite_lm.errors import InputError

KNOWN_COLUMNS = (
    ("source", "target"),
    ("initiator_message", "reply_message"),
    ("mr", "ref"),
    ("q", "a"),
    ("question", "answer"),
    ("article", "highlights"),
    ("document", "summary"),
    ("dialogue", "summary"),
    ("text", "summary"),
    ("prompt", "completion"),
    ("prompt", "response"),
    ("context", "response"),
    ("input", "output"),
    ("src", "tgt"),
)
_CONVERSATIONS = ("messages", "conversations", "conversation")
_ROLES = {"user": "user", "human": "user", "system": "system", "tool": "tool"} | dict.fromkeys(
    ("assistant", "gpt", "bot", "model"), "assistant"
)


def _turns(record: Record, messages: Any, name: str) -> Context:
    if not isinstance(messages, list | None):
        raise InputError(f"{record.place}: {name} must be a list of messages, each with role and content.")
    turns = []
    for at, message in enumerate(messages or []):
        if not isinstance(message, dict):  # bare texts take turns
            message = {"role": ("user", "assistant")[at % 2], "content": message}
        inner = Record(record.path, record.line, message)
        role = inner.text(inner.get("role") or inner.get("from"), "role").strip().lower()
        if role not in _ROLES:
            raise InputError(f"{record.place}: the role {role!r} is unknown. Use system, user or assistant.")
        content = inner.get("content") if inner.has("content") else inner.get("value")
        if isinstance(content, list):
            content = [part.get("text", part) if isinstance(part, dict) else part for part in content]
        turns.append(Turn(_ROLES[role], inner.text(content, name).strip()))
    return tuple(turn for turn in turns if turn.content or turn.role != "system")


def _messages(name: str) -> Layout:
    def read(record: Record) -> Conversation:
        turns = _turns(record, record.get(name), name)
        last = max((at for at, turn in enumerate(turns) if turn.role == "assistant"), default=len(turns))
        return Conversation(turns[:last], turns[last : last + 1])

    return Layout({"source": name, "target": name}, (name,), read)


def _fields(source: Field, target: Field) -> Layout:
    def read(record: Record) -> Conversation:
        value, wanted = source.value(record), target.value(record)
        is_talk = isinstance(value, list) and value and isinstance(value[0], dict)
        context = (
            _turns(record, value, source.spec) if is_talk else (Turn("user", source.text(record).strip()),)
        )
        texts = (
            record.text(item, "the target") for item in (wanted if isinstance(wanted, list) else [wanted])
        )
        return Conversation(context, tuple(Turn("assistant", text.strip()) for text in texts))

    return Layout({"source": source.spec, "target": target.spec}, (*source.columns, *target.columns), read)


def _guess(path: Path, found: list[str], source: str | None, target: str | None) -> tuple[str, str]:
    names = {normal(name): name for name in found}
    pairs = [(names[s], names[t]) for s, t in KNOWN_COLUMNS if s in names and t in names]
    if len(found) == 2:
        pairs = pairs or [(found[0], found[1])]
        pairs += [pairs[0][::-1]] if source or target else []
    for pair in pairs:
        if all(
            not given or normal(given) == normal(name)
            for given, name in zip((source, target), pair, strict=True)
        ):
            return pair
    raise InputError(f"{path} is not what this run started on. Restore it, or choose another --run-dir.")


def choose_layout(path: Path, found: list[str], source: str | None, target: str | None) -> Layout:
    names = set(map(normal, found))
    if not target:
        talk = [name for name in _CONVERSATIONS if name in names and normal(source or name) == name]
        if talk and (source or names.isdisjoint(dict(KNOWN_COLUMNS).values())):
            return _messages(talk[0])
        if not source and {"entities", "sent_tokens"} <= names:
            return entity_rows()
    if not (source and target):
        source, target = _guess(path, found, source, target)
    return _fields(Field(source, "--source", first_rules=True), Field(target, "--target", first_rules=True))
