"""A run whose targets are JSON: what it decides from them, and the schema that its outputs keep to."""

import itertools
import json
from collections.abc import Iterable, Iterator, Sequence

from ignite_lm import console
from ignite_lm.config import json_schema
from ignite_lm.config.option import Values, values_of
from ignite_lm.config.schema import PairedConfig
from ignite_lm.data import sampling
from ignite_lm.data.paired.conversation import Conversation, trimmed
from ignite_lm.data.paired.json_targets import is_an_object, key_orders
from ignite_lm.data.tokenization.codec import Codec
from ignite_lm.engine.metrics.answers import OF_JSON
from ignite_lm.errors import InputError
from ignite_lm.models.decoding.grammar import Grammar, can_be_held

_OR_LIFT = f"If they are not meant to be JSON, give --json-schema {json_schema.FREE}."


def _targets(rows: Iterable[Conversation], config: PairedConfig) -> Iterator[tuple[Conversation, str]]:
    learns_all = values_of(config).get("loss_on", "last") != "last"
    for row in rows:
        turns = (*row.context, *row.replies) if learns_all else row.replies
        yield from (
            (row, trimmed(turn.content)) for turn in turns if turn.role == "assistant" and turn.scored
        )


def _are_objects(targets: Iterable[tuple[Conversation, str]], config: PairedConfig) -> bool:
    """For targets that mostly look so. A broken one would be learnt, and would end the help for JSON."""
    other = None
    for row, text in targets:
        if is_an_object(text):
            continue
        if text.startswith("{") and config.json_schema != json_schema.FREE:
            raise InputError(
                f"{row.file}, line {row.line}: the target {console.excerpt(text, 60)} is not valid JSON. "
                f"Mend it, or write the targets with json.dumps. {_OR_LIFT}"
            )
        other = other or row
    if other and config.json_schema is None:
        console.remark(
            f"Outputs are not held to JSON, since the target in line {other.line} of {other.file} is none."
        )
    return other is None


def _check_fit(targets: Iterable[tuple[Conversation, str]], schema: str, codec: Codec) -> None:
    """A model would learn what it is then not allowed to write."""
    grammar = Grammar(schema, codec, [codec.end_id])
    for row, text in targets:
        if (taken := grammar.accepted(text)) is not None:
            raise InputError(
                f"{row.file}, line {row.line}: after {taken[-40:]!r}, --json-schema does not allow "
                f"the target's {console.excerpt(text[len(taken) :], 40)!r}. Check that value's "
                "type, that no key is missing or unknown, and that all targets have their keys in one order."
            )


def settings(config: PairedConfig, parts: Sequence[Sequence[Conversation]], codec: Codec) -> Values:
    """`parts` has the rows of each source."""
    tried = list(_targets((row for rows in parts for row in sampling.limited(rows, sampling.TRIED)), config))
    look_so = sum(text.startswith("{") for _, text in tried) > len(tried) / 2
    are_objects = look_so and _are_objects(_targets(itertools.chain(*parts), config), config)
    schema = None if config.json_schema == json_schema.FREE else config.json_schema
    if not (are_objects or schema):
        if config.best_metric in OF_JSON:
            raise InputError(
                f"--best-metric {config.best_metric} needs targets that are all JSON objects. Drop it."
            )
        return {}
    keys = key_orders(text for _, text in tried)
    if schema and config.trains:
        _check_fit(tried, json_schema.in_order(schema, keys), codec)
    found: Values = {"remembered": json.dumps({json_schema.KEYS: keys})} if config.trains else {}
    return found | {"generate": True} | ({"best_metric": "field_f1"} if keys else {})


def schema_of(
    given: str | None, keys: Sequence[Sequence[str]] | None, codec: Codec, ends: Sequence[int]
) -> str | None:
    """With no schema given, any object for a run that has `keys`."""
    if given is None:
        return json_schema.ANY_OBJECT if keys is not None and can_be_held(codec, ends) else None
    return None if given == json_schema.FREE else json_schema.in_order(given, keys or ())
