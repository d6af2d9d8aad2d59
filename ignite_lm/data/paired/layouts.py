"""Which columns are the source and the target."""

import json
import re
from collections.abc import Sequence

from ignite_lm import console
from ignite_lm.config.schema import PairedConfig
from ignite_lm.data.files.columns import IS_GOOD, RATINGS, Table
from ignite_lm.data.files.fields import Field
from ignite_lm.data.files.json_records import typed
from ignite_lm.data.files.records import Record
from ignite_lm.data.files.tables import normal
from ignite_lm.data.paired import messages
from ignite_lm.data.paired.conversation import Context, Conversation, Parser, Turn, trimmed
from ignite_lm.errors import InputError

# The columns that make the source, in the order in which they are joined, and the target.
_KNOWN: tuple[tuple[tuple[str, ...], str], ...] = (
    (("instruction", "input"), "output"),
    (("instruction", "input"), "response"),
    (("instruction", "context"), "response"),
    (("context", "question"), "answer"),
    (("instruction",), "output"),
    (("instruction",), "response"),
    (("source",), "target"),
    (("initiator_message",), "reply_message"),
    (("mr",), "ref"),
    (("q",), "a"),
    (("question",), "answer"),
    (("article",), "highlights"),
    (("article",), "summary"),
    (("document",), "summary"),
    (("dialogue",), "summary"),
    (("text",), "summary"),
    (("text",), "target"),
    (("prompt",), "completion"),
    (("prompt",), "response"),
    (("context",), "response"),
    (("input",), "output"),
    (("src",), "tgt"),
)
_SOURCES, TARGETS = {name for names, _ in _KNOWN for name in names}, {name for _, name in _KNOWN}
_CONVERSATIONS, SYSTEM = ("messages", "conversations", "conversation"), ("system", "system_prompt")
KNOWN_NAMES = _SOURCES | TARGETS
_NAME_THEM = "Say which to use with --source and --target."


def with_system(record: Record, column: str | None, turns: Context) -> Context:
    text = trimmed(record.text(record.get(column), column)) if column else ""
    if text and turns and turns[0].role in ("system", "developer"):
        if trimmed(turns[0].content) != text:
            raise InputError(
                f"{record.place}: {column} and the first message differ. Keep one system prompt."
            )
        return turns
    return (Turn("system", text), *turns) if text and turns else turns


def conversation_of(turns: Context, variables: str = "", labelled: bool = True) -> Conversation:
    """Up to the last reply that counts. For `generate`, one that ends unanswered is all context."""
    last = max(
        (at for at, turn in enumerate(turns) if turn.role == "assistant" and turn.scored), default=None
    )
    if last is None or not (labelled or last == len(turns) - 1):
        return Conversation(turns, (), variables)
    return Conversation(turns[:last], turns[last : last + 1], variables)


def _messages(table: Table, name: str, labelled: bool) -> Parser:
    system, variables = table.find(*SYSTEM), messages.variable_columns(table)

    rating = table.find(*RATINGS) if labelled else None
    if rating and not all(str(value).lower() in IS_GOOD for value in table.values(rating)):
        rating = None

    def read(record: Record) -> Conversation:
        if rating and IS_GOOD.get(str(record.get(rating)).lower()) is False:
            raise InputError(
                f"{record.place}: {rating} calls this conversation bad, and this workload would learn it. "
                f"Train on the file with `prefer`, or remove such rows or the column {rating}."
            )
        turns = with_system(record, system, messages.turns_of(record, record.get(name), name))
        return conversation_of(turns, messages.variables_of(record, variables), labelled)

    roles = {"source": name, "target": name} | ({"system": system} if system else {})
    return Parser(roles, [*roles.values(), *variables], read)


def entity_rows() -> Parser:
    def read(record: Record) -> Conversation:
        try:
            entities = sorted(record.get("entities") or [], key=lambda entity: int(entity["start"]))
            named = [f"{entity['text']} ({entity['type'].replace('_', ' ')})" for entity in entities]
        except (KeyError, TypeError, ValueError, AttributeError):
            raise InputError(f"{record.place}: each of the entities needs text, type and start.") from None
        sentence = record.text(record.get("sent_tokens"), "sent_tokens").strip()
        return Conversation(
            (Turn("user", record.text(", ".join(named), "entities")),), (Turn("assistant", sentence),)
        )

    return Parser({"source": "entities", "target": "sent_tokens"}, ("entities", "sent_tokens"), read)


def of_fields(table: Table, sources: Sequence[Field], target: Field | None, chats: bool) -> Parser:
    used = [name for field in (*sources, target) if field for name in field.columns]
    system = table.find(*(name for name in SYSTEM if name not in map(normal, used)))
    # Elsewhere `system` may well name what made a translation.
    system = system if chats or normal(sources[0].spec) in ("instruction", "prompt") else None
    history = table.find("history") if normal(sources[0].spec) == "instruction" else None
    is_talk = any(messages.is_messages(sources[0].value(record)) for record in table.head[:20])
    columns = messages.variable_columns(table) if is_talk else []

    def read(record: Record) -> Conversation:
        if messages.is_messages(value := sources[0].value(record)):
            context = messages.turns_of(record, value, sources[0].spec)
        else:
            parts = (trimmed(field.text(record)) for field in sources)
            earlier = messages.history_of(record, history) if history else ()
            context = (*earlier, Turn("user", "\n\n".join(filter(None, parts))))
        context, variables = with_system(record, system, context), messages.variables_of(record, columns)
        wanted = target.value(record) if target else None
        if isinstance(wanted, dict) or (messages.is_messages(wanted) and not messages.has_a_role(wanted)):
            wanted = json.dumps(typed(wanted), ensure_ascii=False, default=str)
        if target and messages.is_messages(wanted):  # the prompt's own replies are context only
            prompt = tuple(turn._replace(scored=turn.role != "assistant") for turn in context)
            return conversation_of(prompt + messages.turns_of(record, wanted, target.spec), variables)
        texts = (
            record.text(item, "the target") for item in (wanted if isinstance(wanted, list) else [wanted])
        )
        return Conversation(context, tuple(Turn("assistant", trimmed(text)) for text in texts), variables)

    roles = {"source": " + ".join(field.spec for field in sources), "target": target.spec if target else ""}
    roles |= {role: name for role, name in (("system", system), ("history", history)) if name}
    return Parser(roles, [*used, *roles.values(), *columns], read)


def _by_language(table: Table, keys: list[str], config: PairedConfig, labelled: bool) -> list[str]:
    """The two of `keys` that --source-lang and --target-lang mean, or that --source and --target name."""

    def meant(named: str | None, code: str | None) -> str | None:
        asked = (named or code or "").lower().removeprefix("translation.")
        exact = [key for key in keys if key.lower() in (asked, asked.split("_")[0])]
        return exact[0] if exact else None

    found = [meant(config.source, config.source_lang), meant(config.target, config.target_lang)]
    codes = [(code or "").lower() for code in (config.source_lang, config.target_lang)]
    if len(keys) == 2 and not any(found) and not (config.source or config.target):
        # eng_Latn starts as `en` does. One such likeness is enough where the other order has none.
        orders = [o for o in (keys, keys[::-1]) if any(map(str.startswith, codes, map(str.lower, o)))]
        found = list(orders[0]) if len(orders) == 1 else found
    elif len(keys) == 2 and found.count(None) == 1:
        other = next(key for key in keys if key not in found)
        asked = [config.source or config.source_lang, config.target or config.target_lang][found.index(None)]
        # NLLB's three letters may stand for it. Any other code is a language that the file does not have.
        if not asked or re.fullmatch(r"[a-z]{3}_[A-Z][a-z]{3}", asked):
            found = [key or other for key in found]
    if not found[0] or (labelled and (not found[1] or found[0] == found[1])):
        raise table.doubt(
            f"Its languages are {console.some(keys, 20)}. Which is translated into which?",
            f"Say so with --source-lang and --target-lang, or as --source {keys[0]} --target {keys[-1]}.",
        )
    return [key or "" for key in found]


def _translation(table: Table, name: str, config: PairedConfig, labelled: bool) -> Parser:
    keys = list(dict.fromkeys(key for value in table.values(name) for key in value))
    source, target = _by_language(table, keys, config, labelled)

    def read(record: Record) -> Conversation:
        sides = value if isinstance(value := record.get(name), dict) else {}
        texts = [trimmed(record.text(sides.get(key), key)) for key in (source, target)]
        return Conversation((Turn("user", texts[0]),), (Turn("assistant", texts[1]),))

    return Parser({"source": f"{name}.{source}", "target": f"{name}.{target}"}, [name], read)


def _by_names(table: Table, source: str | None, target: str | None) -> tuple[list[str], str]:
    """The sources and the target, of which an option may have named one."""
    present = [(names, last) for names, last in _KNOWN if all(map(table.find, (*names, last)))]
    fitting = [
        (names, last)
        for names, last in present
        if (not source or names == (normal(source),)) and normal(target or last) == last
    ]
    # `instruction, input, output` holds `input, output`, and is the whole task.
    whole = [(n, t) for n, t in fitting if not any(t == u and set(n) < set(m) for m, u in fitting)]
    if len(whole) == 1:
        return [table.find(name) or name for name in whole[0][0]], table.find(whole[0][1]) or ""
    free, named = table.others(source, target), table.find(source or target or "")
    if named and len(free) == 1:
        return ([named], free[0]) if source else (free, named)
    if source or target:
        lacking = "target" if source else "source"
        raise table.doubt(f"Which is the {lacking}?", f"Name it with --{lacking}.")
    if len(free) == 2:
        first, second = map(normal, free)
        is_contrary = first in TARGETS or second in _SOURCES
        if (first in (*_SOURCES, "column1") or second in TARGETS) and not is_contrary:
            return free[:1], free[1]
    raise table.doubt("Which is the source, and which the target?", _NAME_THEM)


def _unlabelled_sources(table: Table) -> list[str]:
    whole = [names for names, _ in _KNOWN if len(names) > 1 and all(map(table.find, names))]
    likely = [name for name in table.names if normal(name) in _SOURCES]
    if whole or len(likely) == 1:
        return list(whole[0]) if whole else likely
    return (
        [table.column((), "the text", "--source")]
        if len(table.others()) == 1
        else _by_names(table, None, None)[0]
    )


def choose(table: Table, config: PairedConfig, labelled: bool = True) -> Parser:
    """Without `labelled`, no target is looked for."""
    source, target = config.source, config.target if labelled else None
    is_named = target and (source or len(table.names) > 2)  # or the rejected reply would be the source
    if labelled and not is_named and (found := table.preferences()):
        raise InputError(
            f"{table.path} holds {found}, and this workload would learn the bad replies or leave them out. "
            "Train on it with `prefer`, or name a prompt and a reply with --source and --target."
        )
    nested = table.find("translation")
    are_columns = any(spec and (table.find(spec) or Field(spec, "").is_template) for spec in (source, target))
    if nested and not are_columns and {type(value) for value in table.values(nested)} == {dict}:
        return _translation(table, nested, config, labelled)
    if not target:
        talk = table.find(*(name for name in _CONVERSATIONS if normal(source or name) == name))
        if talk and (source or not table.find(*TARGETS)):
            return _messages(table, talk, labelled)
        if not source and table.find("entities") and (table.find("sent_tokens") or not labelled):
            return entity_rows()
    if not (source or target) and config.source_lang and table.find(config.source_lang.split("_")[0]):
        source, target = _by_language(table, table.names, config, labelled)
    sources = [table.field(source, "--source")] if source else []
    answer = table.field(target, "--target") if target else None
    if not labelled:
        sources = sources or [Field(name, "--source") for name in _unlabelled_sources(table)]
    elif not (sources and answer):
        names, last = _by_names(table, source, target)
        sources, answer = [Field(name, "--source") for name in names], Field(last, "--target")
    return of_fields(table, sources, answer, config.reads_turns)
