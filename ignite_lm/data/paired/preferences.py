"""Rows of preferences as conversations: a chosen reply is `scored`, and a rejected one is not."""

import os
import re
from collections.abc import Callable
from typing import Any

from ignite_lm import console
from ignite_lm.config.schema import PreferConfig
from ignite_lm.data.files.columns import CHOSEN, IS_GOOD, RATINGS, REJECTED, Columns, Input, Table
from ignite_lm.data.files.fields import Field, spelt
from ignite_lm.data.files.records import Record
from ignite_lm.data.files.tables import normal
from ignite_lm.data.paired import layouts, messages
from ignite_lm.data.paired.conversation import Context, Conversation, Parser, Turn, trimmed
from ignite_lm.data.paired.reading import without_markup
from ignite_lm.data.rows import Empty, Layout, Reader, Unusable, layout_of
from ignite_lm.errors import InputError

_PROMPTS = (("instruction", "input"), ("instruction", "context"), ("context", "question"))
_PROMPT = ("prompt", "messages", "conversations", "question", "instruction", "query", "input")
_RATED = ("completion", "response", "reply", "answer", "output", "target", "messages", "conversations")
_WINNER = ("winner", "preference", "better", "choice")
NAMES = (*_PROMPT, *CHOSEN, *REJECTED, *_RATED, *RATINGS)
_OPENS_MESSAGES = re.compile(r"""\[\s*\{\s*(["'])(role|content|from)\1""")
_SPEAKER = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant): ?")  # as in Anthropic's transcripts
_NAME_THEM = (
    "Name a pair's columns with --target and --rejected, or a rated reply's with --target and --rating."
)


class _Talk(Field):
    """A text or messages, which a table's cell has as JSON or as Python prints them."""

    def value(self, record: Record) -> Any:
        value = super().value(record)
        is_spelt = record.all_text or normal(self.spec) in ("messages", "conversations")
        if is_spelt and isinstance(value, str) and _OPENS_MESSAGES.match(value):
            value = spelt(value)
            if isinstance(value, str):
                raise InputError(f"{record.place}: the messages in {self.spec} are malformed. Mend them.")
        return value.get("messages", [value]) if isinstance(value, dict) else value


def _field(table: Table, given: str | None, option: str, *names: str) -> Field | None:
    if not (spec := given or table.find(*names)):
        return None
    table.field(spec, option)
    return _Talk(spec, option, structured=True)


def _transcript(text: str) -> Context:
    parts = _SPEAKER.split(text)[1:]
    turns = (
        Turn(messages.ROLES[who.lower()], trimmed(said))
        for who, said in zip(parts[::2], parts[1::2], strict=True)
    )
    return tuple(turns)


def _side(record: Record, field: Field) -> Context | str:
    if messages.is_messages(value := field.value(record)):
        return messages.turns_of(record, value, field.spec)
    if isinstance(value, list) and len(value) > 1:
        raise InputError(
            f"{record.place}: {field.spec} lists several texts. Give each reply a row of its own."
        )
    return _transcript(text) if _opens_a_transcript(text := field.text(record)) else text


def _opens_a_transcript(text: str) -> bool:
    return text.lstrip().startswith("Human:") and "\n\nAssistant:" in text


def _apart(sides: list[Context | str]) -> list[Context]:
    """Whole texts or conversations, each as turns that end in its reply."""
    common = os.path.commonprefix(texts := [side for side in sides if isinstance(side, str)])
    # The prompt ends at a word's end, unless the script has no spaces.
    is_inside = not all(text[len(common) :][:1].isspace() for text in texts)
    word = "" if not common or common[-1].isspace() else common.rsplit(None, 1)[-1]
    if is_inside and word and (word != common or word.isascii()):
        common = common[: -len(word)]
    return [
        (Turn("user", trimmed(common)), Turn("assistant", trimmed(side[len(common) :])))
        if isinstance(side, str)
        else side
        for side in sides
    ]


def _repeat(prompt: Context, sides: list[Context | str]) -> bool:
    """Whether both texts start with the whole prompt."""
    last = _as_turns(prompt)[-1].content if prompt else ""
    texts = [side.lstrip() for side in sides if isinstance(side, str)]
    return len(texts) > 1 and all(text.startswith(last) for text in texts)


def _as_turns(prompt: Context) -> Context:
    if prompt and _opens_a_transcript(prompt[-1].content):
        return (*prompt[:-1], *(turn for turn in _transcript(prompt[-1].content) if not turn.is_empty))
    return prompt


def _after(
    prompt: Context, sides: list[Context | str], is_named: bool, may_repeat: bool
) -> list[Context] | None:
    """Each side after the prompt, or None if the sides have a prompt of their own and not this one.

    Many data sets have the prompt twice: in its column, and at the start of each side.
    """
    prompt, repeats = _as_turns(prompt), may_repeat and _repeat(prompt, sides)
    last, found = prompt[-1].content if prompt else "", []
    for side in sides:
        if isinstance(side, str):
            found.append(
                (*prompt, Turn("assistant", trimmed(side.lstrip()[len(last) :] if repeats else side)))
            )
            continue
        said = {(turn.role, trimmed(turn.content)) for turn in side[:-1]}
        if prompt and (prompt[-1].role, trimmed(last)) in said:
            turns = (*(turn for turn in prompt if (turn.role, trimmed(turn.content)) not in said), *side)
            found.append(tuple(sorted(turns, key=lambda turn: turn.role != "system")))
        elif (
            is_named
            or not side
            or side[0].role in ("assistant", "tool")
            or (prompt and prompt[-1].role == "assistant")
        ):
            found.append((*prompt, *side))
        else:
            return None
    return found


def _is_good(record: Record, rating: Field) -> bool:
    if not (text := rating.text(record).strip().lower()):
        raise Empty(rating.spec)
    if text not in IS_GOOD:
        raise InputError(
            f"{record.place}: {rating.spec} is {text!r}, and neither good nor bad. Write true or false, or "
            f"give --rating a rule such as '{{{{ {rating.columns[0]} > 3 }}}}'."
        )
    return IS_GOOD[text]


def _prompt(table: Table, config: PreferConfig, sides: list[Field]) -> Parser | None:
    joined = next((names for names in _PROMPTS if all(map(table.find, names))), None)
    if joined and not (config.source or table.find("prompt")):
        return layouts.of_fields(table, [Field(table.find(n) or n, "--source") for n in joined], None, True)
    taken = {table.find(side.spec) for side in sides}
    names = (name for name in _PROMPT if table.find(name) not in taken)
    field = _field(table, config.source, "--source", *names)
    return layouts.of_fields(table, [field], None, True) if field else None


def _reader(
    table: Table, config: PreferConfig, prompt: Parser | None, sides: list[Field]
) -> Callable[[Record], list[Conversation]]:
    """For each side, its last turn and what comes before it."""
    system, columns, has_said = table.find(*layouts.SYSTEM), messages.variable_columns(table), False

    def asked(record: Record) -> Context:
        return tuple(turn for turn in prompt.read(record).context if not turn.is_empty) if prompt else ()

    # A reply may start as its prompt does by chance, so only a file in which nearly all do has it twice.
    head = table.head[:50] if prompt else []
    twice = sum(_repeat(asked(record), [_side(record, side) for side in sides]) for record in head)
    may_repeat = twice > 0.9 * len(head)

    def read(record: Record) -> list[Conversation]:
        nonlocal has_said
        own, variables = [_side(record, side) for side in sides], messages.variables_of(record, columns)
        if isinstance(request := record.get("input"), dict):  # OpenAI's
            variables = messages.variables_of(Record(record.path, record.line, request), ["tools"])
        if not (whole := prompt and _after(asked(record), own, bool(config.source), may_repeat)):
            whole = [layouts.with_system(record, system, turns) for turns in _apart(own)]
            if prompt and not has_said:
                has_said, name = True, prompt.roles["source"]
                console.remark(
                    f"{record.place}: where the replies have a prompt of their own, {name} is not used."
                )
        return [Conversation(turns[:-1], turns[-1:], variables) for turns in whole]

    return read


def _pair(table: Table, config: PreferConfig) -> list[Field]:
    """The chosen and the rejected reply's, or none."""
    names = ((config.target, CHOSEN, "--target"), (config.rejected, REJECTED, "--rejected"))
    if config.rating or not all(given or table.find(*known) for given, known, _ in names):
        return []
    return [field for given, known, option in names if (field := _field(table, given, option, *known))]


def prompts(table: Table, config: PreferConfig) -> Callable[[Record], Conversation] | None:
    """For `generate`, if the table has the columns of the run's pairs."""
    try:
        prompt = _prompt(table, config, sides := _pair(table, config))
    except InputError:
        return None
    read = _reader(table, config, prompt, sides)
    return (lambda record: read(record)[0]._replace(replies=())) if sides else None


def _layout(given: Input, config: PreferConfig, trained_on: Columns) -> Layout:
    table = given.table(
        [*NAMES, *filter(None, (config.source, config.target, config.rejected, config.rating))]
    )
    sides, rating = _pair(table, config), None
    if not sides:
        reply = _field(table, config.target, "--target", *_RATED)
        rating = None if config.rejected else _field(table, config.rating, "--rating", *RATINGS)
        if not (reply and rating):
            raise table.doubt("Which reply is preferred?", _NAME_THEM)
        sides = [reply]
    elif (winner := table.find(*_WINNER)) and not (sides[0].is_template or normal(sides[0].spec) in CHOSEN):
        raise table.doubt(
            f"Does {winner} say which reply is preferred?",
            "If so, pick each side with a template, as docs/preferences.md shows. If not, remove it.",
        )
    prompt = _prompt(table, config, sides)
    used = [n for field in (*sides, rating) if field for n in field.columns]
    may_lack_it = not prompt and (rating or table.others(*used, *layouts.SYSTEM))
    if may_lack_it and all(isinstance(_side(record, sides[0]), str) for record in table.head[:20]):
        raise table.doubt("Which is the prompt?", "Name it with --source, or remove the other columns.")
    each_side = _reader(table, config, prompt, sides)

    def read(record: Record) -> Conversation:
        own = each_side(record)
        for side, each in zip(sides, own, strict=True):
            if not (each.replies and each.replies[0].role == "assistant") or each.replies[0].is_empty:
                raise Empty(side.spec)
        context, replies = own[0].context, [each.replies[0] for each in own]
        if context != own[-1].context:
            raise Unusable("whose sides differ before their last turn")
        if all(turn.role == "system" or turn.is_empty for turn in context):
            raise Empty(roles["source"]) if prompt else Unusable("whose sides have no common start")
        if len(replies) == 2 and replies[0] == replies[1]:
            raise Unusable("whose two replies are equal")
        good = [_is_good(record, rating)] if rating else [True, False]
        rated = (reply._replace(scored=is_good) for reply, is_good in zip(replies, good, strict=True))
        return own[0]._replace(replies=tuple(rated))

    roles = (prompt.roles if prompt else {"source": "the replies' common start"}) | {"target": sides[0].spec}
    roles |= {"rating": rating.spec} if rating else {"rejected": sides[1].spec}
    used += [*(prompt.columns if prompt else layouts.SYSTEM), *messages.variable_columns(table)]
    layout = layout_of(table, roles, used, read)
    return layout._replace(rows=without_markup(given.path, layout.rows))


PREFERENCES = Reader(Conversation, _layout, "preferences")
