"""The value of --json-schema. A run keeps the schema's text, and so needs its file only once."""

import functools
import json
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ignite_lm.errors import InputError, first_line

FREE = "none"  # as a --json-schema, it lifts the one that a run has
KEYS = "json_keys"  # a run remembers their orders, if all its targets are objects
ANY_OBJECT = '{"type": "object"}'
_DEFINING = {"type", "properties", "items", "enum", "const", "$ref", "anyOf", "oneOf", "allOf"}
# A gap is a space, or a line break and an indent. With any number of spaces, a model may never end.
_STYLE = {"whitespace_pattern": r"[ ]|\r?\n[ \t]{0,40}", "json_allow_general_unicode_escapes": True}


def text_of(value: Any) -> str:
    """From a file's path, a schema's text, or a dict."""
    if value == FREE:
        return FREE
    try:
        if isinstance(value, os.PathLike) or (isinstance(value, str) and not value.lstrip().startswith("{")):
            value = Path(value).expanduser().read_bytes()
        schema = value if isinstance(value, Mapping) else json.loads(value)
        text = json.dumps(schema, allow_nan=False)
    except (OSError, ValueError, TypeError, RecursionError) as error:
        raise InputError(f"Cannot read --json-schema: {first_line(error)}. Name a JSON file.") from None
    if not (isinstance(schema, Mapping) and schema.keys() & _DEFINING):
        raise InputError('--json-schema holds JSON, but no schema. Give one, such as {"type": "object"}.')
    return text


@functools.lru_cache(16)
def grammar_of(schema: str) -> str:
    """For llguidance, which would let an unsupported schema give empty outputs."""
    from llguidance import LLMatcher

    # Some formats and tokenizers put a space before a reply.
    grammar = f'start: " "? value\nvalue: %json {json.dumps(json.loads(schema) | {"x-guidance": _STYLE})}'
    if fault := LLMatcher.validate_grammar(grammar):
        cause = re.sub(r"^at \d+\(\d+\): (failed to compile JSON schema: )?", "", fault.splitlines()[0])
        raise InputError(
            f"Outputs cannot be held to this --json-schema. {cause[:300]}. Mend or remove that part."
        )
    return grammar


def checked(value: Any) -> str:
    """As `text_of`, for a schema that outputs can be held to."""
    if (text := text_of(value)) != FREE:
        grammar_of(text)
    return text


def in_order(schema: str, orders: Sequence[Sequence[str]]) -> str:
    """With each object's properties in the order that a model has learnt for the object most like it."""

    def ordered(part: dict[str, Any]) -> dict[str, Any]:
        if isinstance(own := part.get("properties"), dict) and own and orders:
            nearest = max(orders, key=lambda keys: len(own.keys() & keys) / len(own.keys() | keys))
            part["properties"] = {key: own[key] for key in nearest if key in own} | own
        return part

    return json.dumps(json.loads(schema, object_hook=ordered))
