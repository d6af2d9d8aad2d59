"""Records to pairs: what the model reads, and what it should generate."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from ignite_lm import console
from ignite_lm.config.schema import FinetuningConfig
from ignite_lm.data import sampling
from ignite_lm.data.files.records import Field, Record, read_records, report_skipped, with_columns
from ignite_lm.data.files.splits import Splits
from ignite_lm.data.files.tables import normal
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


class Turn(NamedTuple):
    role: str
    content: str


Context = tuple[Turn, ...]


class Pair(NamedTuple):
    context: Context  # outside dialogue, one turn
    references: tuple[str, ...]


def joined(context: Context) -> str:
    return "\n".join(turn.content for turn in context)


@dataclass(frozen=True)
class Columns:
    """How the records of one file become pairs."""

    source: str
    target: str
    context: Callable[[Record], Context]
    references: Callable[[Record], Iterable[str]]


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


def _conversation(name: str, labelled: bool) -> Columns:
    def halves(record: Record) -> tuple[Context, list[str]]:
        turns = _turns(record, record.get(name), name)
        replies = [at for at, turn in enumerate(turns) if turn.role == "assistant"]
        if not replies or not (labelled or replies[-1] == len(turns) - 1):
            return turns, []
        return turns[: replies[-1]], [turns[replies[-1]].content]

    return Columns(name, name, lambda record: halves(record)[0], lambda record: halves(record)[1])


def _entities(record: Record) -> Context:
    try:
        entities = sorted(record.get("entities") or [], key=lambda entity: int(entity["start"]))
        named = [f"{entity['text']} ({entity['type'].replace('_', ' ')})" for entity in entities]
    except (KeyError, TypeError, ValueError, AttributeError):
        raise InputError(f"{record.place}: each of the entities needs text, type and start.") from None
    return (Turn("user", record.text(", ".join(named), "entities")),)


def _fields(source: Field, target: Field | None) -> Columns:
    def context(record: Record) -> Context:
        value = source.value(record)
        if isinstance(value, list) and value and isinstance(value[0], dict):
            return _turns(record, value, source.spec)
        return (Turn("user", record.text(value, source.spec).strip()),)

    def references(record: Record) -> list[str]:
        value = target.value(record) if target else None
        return [record.text(item, "the target") for item in (value if isinstance(value, list) else [value])]

    return Columns(source.spec, target.spec if target else "", context, references)


def _guess(path: Path, found: list[str], source: str | None, target: str | None) -> tuple[str, str]:
    names = {normal(name): name for name in found}
    pairs = [(names[s], names[t]) for s, t in KNOWN_COLUMNS if s in names and t in names]
    if len(found) == 2:
        pairs = pairs or [(found[0], found[1])]
        pairs += [pairs[0][::-1]] if source or target else []
    pairs = [
        p
        for p in pairs
        if all(not g or normal(g) == normal(n) for g, n in zip((source, target), p, strict=True))
    ]
    if len(pairs) != 1:
        raise InputError(
            f"{path} has the columns {console.some(map(console.excerpt, found), 20)}. "
            "Say which to use with --source and --target."
        )
    if not (source or target or tuple(map(normal, pairs[0])) in KNOWN_COLUMNS):
        if any(len(name.split()) > 3 or name.endswith((".", "?", "!")) for name in found):
            raise InputError(
                f"{path} seems to start with data. Put a header above it, such as source,target."
            )
        console.notice(f"{path}: reading {pairs[0][0]} as the source and {pairs[0][1]} as the target.")
    return pairs[0]


def choose_columns(
    path: Path, found: list[str], source: str | None, target: str | None, labelled: bool = True
) -> Columns:
    names = set(map(normal, found))
    if not target:
        talk = [name for name in _CONVERSATIONS if name in names and normal(source or name) == name]
        if talk and (source or names.isdisjoint(dict(KNOWN_COLUMNS).values())):
            return _conversation(talk[0], labelled)
        if not source and "entities" in names and ("sent_tokens" in names or not labelled):
            return Columns(
                "entities", "sent_tokens", _entities, lambda r: [r.text(r.get("sent_tokens"), "sent_tokens")]
            )
    if not labelled and not source:
        likely = found if len(found) == 1 else [n for n in found if normal(n) in dict(KNOWN_COLUMNS)]
        source = likely[0] if len(likely) == 1 else None
    for spec, option in ((source, "--source"), (target, "--target")):
        if spec:
            Field(spec, option).check(path, found)
    if not source or (labelled and not target):
        source, target = _guess(path, found, source, target)
    return _fields(Field(source, "--source"), Field(target, "--target") if target else None)


def open_pairs(
    path: Path, source: str | None, target: str | None, encoding: str | None, labelled: bool = True
) -> tuple[Columns, Iterable[Record]]:
    named = [name for spec in (source, target) if spec for name in Field(spec, "--source").columns]
    known = [*named, *(name for pair in KNOWN_COLUMNS for name in pair)]
    found, records = with_columns(read_records(path, encoding, known))
    return choose_columns(path, found, source, target, labelled), records


@dataclass
class PairedData:
    pairs: dict[str, list[Pair]] = field(default_factory=dict)
    columns: dict[str, dict[str, str]] = field(default_factory=dict)
    skipped: dict[str, int] = field(default_factory=dict)

    def shared_with_train(self) -> dict[str, int]:
        """How many rows of each other split have a source that training has too."""
        seen = {pair.context for pair in self.pairs.get("train", [])}
        others = {split: pairs for split, pairs in self.pairs.items() if split != "train"}
        return {split: sum(pair.context in seen for pair in pairs) for split, pairs in others.items()}


def _read(path: Path, config: FinetuningConfig) -> tuple[Columns, list[Pair], int]:
    columns, records = open_pairs(path, config.source, config.target, config.encoding)
    pairs, skipped = [], []
    for record in records:
        context = columns.context(record)
        references = tuple(filter(None, (text.strip() for text in columns.references(record))))
        if not context or not all(turn.content for turn in context):
            skipped.append((record.line, columns.source))
        elif not references:
            skipped.append((record.line, columns.target))
        else:
            pairs.append(Pair(context, references))
    report_skipped(path, skipped, len(pairs) + len(skipped))
    return columns, pairs, len(skipped)


def load_pairs(splits: Splits, config: FinetuningConfig) -> PairedData:
    data, first = PairedData(), None
    for split, paths in splits.files.items():
        data.pairs[split], data.skipped[split] = [], 0
        for path in paths:
            columns, pairs, skipped = _read(path, config)
            first = first or columns
            if (
                (columns.target, columns.source)
                == (first.source, first.target)
                != (columns.source, columns.target)
            ):
                raise InputError(
                    f"{path} has {first.source} and {first.target} the other way round. "
                    "Say which is which with --source and --target."
                )
            data.pairs[split] += pairs
            data.skipped[split] += skipped
            data.columns[split] = {"source": columns.source, "target": columns.target}
    if train := data.pairs.get("train"):
        # By source, so that no source is on both sides; sorted, so that the order of the rows has no say.
        sources = sorted({pair.context for pair in train})
        held = sampling.held_out(len(sources), config, list(data.pairs), "different sources")
        split_of = {sources[number]: split for split, numbers in held.items() for number in numbers}
        for split in ("train", *held):
            data.pairs[split] = [pair for pair in train if split_of.get(pair.context, "train") == split]
    return data


def one_by_one(pairs: Sequence[Pair]) -> list[Pair]:
    return [Pair(pair.context, (reference,)) for pair in pairs for reference in pair.references]


def by_source(pairs: Sequence[Pair]) -> list[Pair]:
    """One pair for each source, with all its references."""
    references: dict[Context, list[str]] = {}
    for pair in pairs:
        references.setdefault(pair.context, []).extend(pair.references)
    return [Pair(context, tuple(texts)) for context, texts in references.items()]
