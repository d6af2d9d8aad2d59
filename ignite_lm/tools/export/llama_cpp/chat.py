"""A run's format as a chat template for llama.cpp, and as a Modelfile for Ollama."""

import json
from typing import Any

from transformers.utils.chat_template_utils import render_jinja_template

_MARKS = {"system": "zqxjsystem", "user": "zqxjuser", "assistant": "zqxjreply"}


def literal(text: str) -> str:
    """As llama.cpp's Jinja reads it too, which has no escapes by number."""
    return (
        '"' + text.translate({ord("\\"): "\\\\", ord('"'): '\\"', ord("\n"): "\\n", ord("\r"): "\\r"}) + '"'
    )


def with_system(template: str, system: str | None) -> str:
    """So that a client that sends no system prompt gets the run's."""
    if not system:
        return template
    return (
        "{%- if not messages or messages[0]['role'] not in ['system', 'developer'] -%}"
        f"{{%- set messages = [{{'role': 'system', 'content': {literal(system)}}}] + messages -%}}"
        f"{{%- endif -%}}{template}"
    )


def rendered(template: str, tokenizer: Any, messages: list[dict[str, str]], opens_reply: bool = True) -> str:
    return render_jinja_template(
        [messages], chat_template=template, add_generation_prompt=opens_reply, **tokenizer.special_tokens_map
    )[0][0]


def _go(text: str) -> str:
    """Text for a Go template, inside a Modelfile's quotes."""
    if '"' not in text and "{" not in text and _survives(text):
        return text
    escaped = json.dumps(text, ensure_ascii=False).replace('\\"', "\\x22")
    return "{{ " + "".join(each if each.isprintable() else _code_point(each) for each in escaped) + " }}"


def _survives(text: str) -> bool:
    """Ollama drops a Modelfile's unprintable characters, such as a no-break space."""
    return text.replace("\n", "").isprintable()


def _code_point(character: str) -> str:
    return f"\\u{ord(character):04x}" if character <= "\uffff" else f"\\U{ord(character):08x}"


def _go_template(template: str, tokenizer: Any) -> str | None:
    """From what the template makes of made-up turns. None unless each is its text between two marks."""
    turns = [{"role": role, "content": mark} for role, mark in _MARKS.items()]
    try:
        steps = [rendered(template, tokenizer, [*turns, turns[1]][:count], False) for count in (1, 2, 3, 4)]
        whole = rendered(template, tokenizer, [*turns, turns[1]])
        alone = rendered(template, tokenizer, turns[1:2])
    except Exception:  # a template can raise anything
        return None
    if whole == alone:  # it has the last question and nothing else
        last = "{{ $turn.Content }}".join(map(_go, alone.split(_MARKS["user"])))
        return (
            "{{ range $at, $turn := .Messages }}{{ if eq (len (slice $.Messages $at)) 1 }}"
            + last
            + "{{ end }}{{ end }}"
        )
    first, user, reply, again, opening = (
        after.removeprefix(before) for before, after in zip(["", *steps], [*steps, whole], strict=True)
    )
    if first + user + reply + again + opening != whole or again != user or not alone.endswith(user + opening):
        return None
    parts = [
        "{{ if not .System }}",
        _go(alone.removesuffix(user + opening)),
        "{{ end }}{{ range .Messages }}",
    ]
    for (role, mark), block in zip(_MARKS.items(), (first, user, reply), strict=True):
        before, found, after = block.partition(mark)
        parts += [
            f'{{{{ if eq .Role "{role}" }}}}',
            _go(before),
            "{{ .Content }}" * bool(found),
            _go(after),
            "{{ end }}",
        ]
    return "".join([*parts, "{{ end }}", _go(opening)])


def modelfile(
    template: str | None, tokenizer: Any, system: str | None, parameters: list[tuple[str, Any]]
) -> str | None:
    """None if Ollama cannot be told the template, and so would prompt the model wrongly."""
    lines = ["FROM ./model.gguf"]
    own = _go_template(template, tokenizer) if template else "{{ .Prompt }}"
    if not own:
        return None
    lines.append(f'TEMPLATE """{own}"""')
    # A Modelfile cannot quote these. The template has the system prompt too.
    if system and '"""' not in system and not system.endswith('"') and _survives(system):
        lines.append(f'SYSTEM """{system}"""')
    lines += [f"PARAMETER {name} {json.dumps(value, ensure_ascii=False)}" for name, value in parameters]
    return "\n".join(lines) + "\n"
