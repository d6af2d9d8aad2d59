"""Lists of messages, as OpenAI's, ShareGPT's and TRL's files have them, to turns."""

import json
from typing import Any

from ignite_lm.data.files.columns import Table
from ignite_lm.data.files.json_records import typed
from ignite_lm.data.files.records import Record
from ignite_lm.data.paired.conversation import Context, Turn
from ignite_lm.errors import InputError

ROLES = {"system": "system", "developer": "developer"}
ROLES |= dict.fromkeys(("user", "human"), "user") | dict.fromkeys(
    ("assistant", "gpt", "bot", "model"), "assistant"
)
ROLES |= dict.fromkeys(("tool", "function", "observation", "ipython"), "tool")
_VARIABLES = ("tools", "functions", "documents", "chat_template_kwargs")
_OURS = ("role", "from", "content", "value", "weight", "loss_weight")


def is_messages(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)


def has_a_role(value: Any) -> bool:
    """Whether it is a list of messages, and not of other objects."""
    speaker = value[0].get("role", value[0].get("from")) if is_messages(value) else None
    return isinstance(speaker, str) and bool(value[0].keys() & {"content", "value", "tool_calls"})


def _parsed(record: Record, value: Any, name: str) -> Any:
    """Tables, and some JSON files, hold structure as a JSON text."""
    if not isinstance(value, str):
        return typed(value)
    try:
        return json.loads(value)
    except (ValueError, RecursionError):
        raise InputError(f"{record.place}: {name} must be a list or an object, or JSON for one.") from None


def history_of(record: Record, name: str) -> Context:
    """Alpaca's earlier turns: pairs of texts, or messages."""
    value = record.get(name)
    items = _parsed(record, value, name) if isinstance(value, str) and value.strip() else value or []
    items = items if isinstance(items, list) else [items]
    flat = [part for item in items for part in (item if isinstance(item, list) else [item])]
    return turns_of(record, flat, name)


def variable_columns(table: Table) -> list[str]:
    """Those that hold a list or an object. A column of that name with plain text is one like any other."""

    def is_structure(value: Any) -> bool:
        return not isinstance(value, str) or value.lstrip().startswith(("[", "{"))

    return [name for name in _VARIABLES if all(map(is_structure, table.values(name)))]


def _as_json(fields: dict[str, Any]) -> str:
    filled = {name: value for name, value in fields.items() if value not in (None, "", [], {})}
    return json.dumps(filled, default=str) if filled else ""


def _content(message: Record, name: str) -> str:
    content = message.get("content") if message.has("content") else message.get("value")
    if not is_messages(content):
        return message.text(content, name)
    texts = []
    for part in content:
        part = part if isinstance(part, dict) else {}
        text = part.get("text", part.get("value") if part.get("type") == "text" else None)
        if text is None:
            kind = part.get("type", "other")
            raise InputError(f"{message.place}: a message has a part of type {kind}. Keep only text parts.")
        texts.append(message.text(text, name))
    return "".join(texts)


def _turn(message: Record, name: str) -> Turn:
    role = message.text(message.get("role") or message.get("from"), "role").strip().lower()
    content = _content(message, name)
    fields = {key: typed(value) for key, value in message.fields.items() if key.lower() not in _OURS}
    # Both are older forms of `tool_calls`.
    if role == "function_call":
        role, content, fields["function_call"] = "assistant", "", content
    if call := fields.pop("function_call", None):
        calls = _parsed(message, call, "function_call")
        fields["tool_calls"] = [
            {"type": "function", "function": c} for c in (calls if isinstance(calls, list) else [calls])
        ]
    if role not in ROLES:
        raise InputError(
            f"{message.place}: the role {role!r} is unknown. Use system, user, assistant or tool."
        )
    weight = typed(message.get("weight" if message.has("weight") else "loss_weight"))
    if weight not in (None, 0, 1):
        raise InputError(f"{message.place}: a message has the weight {weight!r}. Use 0 or 1.")
    return Turn(ROLES[role], content, _as_json(fields), weight != 0 or ROLES[role] != "assistant")


def turns_of(record: Record, messages: Any, name: str) -> Context:
    """Their text is kept to the character, as a chat template would get it."""
    if isinstance(messages, str) and messages.strip():
        messages = _parsed(record, messages, name)
    if messages and not isinstance(messages, list):
        raise InputError(f"{record.place}: {name} must be a list of messages, each with role and content.")
    turns = []
    for at, message in enumerate(messages or []):
        if not isinstance(message, dict):  # bare texts take turns
            message = {"role": ("user", "assistant")[at % 2], "content": message}
        turns.append(_turn(Record(record.path, record.line, message), name))
    return tuple(turn for turn in turns if turn.role != "system" or not turn.is_empty)


def variables_of(record: Record, columns: list[str]) -> str:
    found = {name: _parsed(record, value, name) for name in columns if (value := record.get(name))}
    if functions := found.pop("functions", None):
        found["tools"] = [{"type": "function", "function": function} for function in functions]
    more = found.pop("chat_template_kwargs", {})
    if not isinstance(more, dict):
        raise InputError(f"{record.place}: chat_template_kwargs must be an object.")
    return _as_json(more | found)
