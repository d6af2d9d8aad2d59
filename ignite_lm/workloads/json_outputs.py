"""A run whose targets are JSON: what it decides from them, and the schema that its outputs keep to."""

import json
from collections.abc import Iterator, Sequence

from ignite_lm import console
from ignite_lm.config import json_schema
from ignite_lm.config.option import Values
from ignite_lm.config.schema import PairedConfig
from ignite_lm.data import sampling
from ignite_lm.data.paired.conversation import Conversation, trimmed
from ignite_lm.data.paired.json_targets import is_an_object, key_order
from ignite_lm.data.tokenization.codec import Codec
from ignite_lm.engine.metrics.answers import OF_JSON
from ignite_lm.errors import InputError
from ignite_lm.models.decoding.grammar import Grammar, can_be_held


def _targets(row: Conversation) -> Iterator[str]:
    return (turn.content for turn in row.context + row.replies if turn.role == "assistant" and turn.scored)


def _check_fit(rows: Sequence[Conversation], schema: str, codec: Codec) -> None:
    """A model would learn what it is then not allowed to write."""
    grammar = Grammar(schema, codec, [codec.end_id])
    for row in rows:
        for text in map(trimmed, _targets(row)):
            if (taken := grammar.accepted(text)) is not None:
                raise InputError(
                    f"{row.file}, line {row.line}: the target leaves --json-schema at "
                    f"{console.excerpt(text[len(taken) :], 40)!r}, after {taken[-40:]!r}. "
                    "Make the two agree, and give keys the same order in all targets."
                )


def settings(config: PairedConfig, parts: Sequence[Sequence[Conversation]], codec: Codec) -> Values:
    """`parts` has the rows of each source."""
    tried = [row for rows in parts for row in sampling.limited(rows, sampling.TRIED)]
    are_objects = all(is_an_object(text) for rows in parts for row in rows for text in _targets(row))
    has_schema = config.json_schema not in (None, json_schema.FREE)
    if not (are_objects or has_schema):
        if config.best_metric in OF_JSON:
            raise InputError(
                f"--best-metric {config.best_metric} needs targets that are all JSON objects. Drop it."
            )
        return {}
    keys = key_order(text for row in tried for text in _targets(row))
    if config.json_schema and has_schema and config.trains:
        _check_fit(tried, json_schema.in_order(config.json_schema, keys), codec)
    found: Values = {"remembered": json.dumps({json_schema.KEYS: keys})} if config.trains else {}
    return found | {"generate": True} | ({"best_metric": "field_f1"} if keys else {})


def schema_of(given: str | None, keys: Sequence[str] | None, codec: Codec, ends: Sequence[int]) -> str | None:
    """With no schema given, any object for a run that has `keys`."""
    if given is None:
        return json_schema.ANY_OBJECT if keys is not None and can_be_held(codec, ends) else None
    return None if given == json_schema.FREE else json_schema.in_order(given, keys or ())
