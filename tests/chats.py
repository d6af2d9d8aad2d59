"""Chat templates of each style, and base models to tune with them."""

import zlib
from pathlib import Path

import tiny

_OPEN = "{{ '<|im_start|>assistant\\n' if add_generation_prompt }}"
_TURN = "<|im_start|>{{ m.role }}\n%s<|im_end|>{{ '\\n' }}"
_LOOP = "{%% for m in messages %%}%s{%% endfor %%}"
TEMPLATES = {
    "chatml": _LOOP % (_TURN % "{{ m.content }}") + _OPEN,
    "trims": "{{ bos_token }}" + _LOOP % (_TURN % "{{ m.content | trim }}") + _OPEN,
    # Earlier replies lose their thoughts, and the last gets an empty one if it has none.
    "thinks": _LOOP
    % (
        _TURN % "{% if m.role != 'assistant' %}{{ m.content }}{% elif not loop.last %}"
        "{{ m.content.split('</think>')[-1] }}"
        "{% else %}{{ '<think></think>' if '</think>' not in m.content }}{{ m.content }}{% endif %}"
    )
    + _OPEN,
    "plain": _LOOP % "{{ m.role }}: {{ m.content }}{{ '\\n' }}"
    + "{{ 'assistant:' if add_generation_prompt }}",
    "plain with a space": _LOOP % "{{ m.role }}: {{ m.content }}{{ '\\n' }}"
    + "{{ 'assistant: ' if add_generation_prompt }}",
    "brackets": _LOOP
    % "{% if m.role == 'assistant' %} {{ m.content }}</s>{% else %}[INST] {{ m.content }} [/INST]{% endif %}",
    "numbers its turns": _LOOP % ("{{ loop.index }}" + _TURN % "{{ m.content }}")
    + "{{ messages | length + 1 if add_generation_prompt }}"
    + _OPEN,
    "ends the text too": _LOOP % (_TURN % "{{ m.content }}")
    + _OPEN
    + "{{ eos_token if not add_generation_prompt }}",
}


def template(style):
    path = Path(f"{zlib.crc32(style.encode())}.jinja")
    path.write_text(TEMPLATES.get(style, style))
    return str(path)


def messages(*texts, system=None):
    opening = [{"role": "system", "content": system}] if system else []
    return opening + [{"role": turn.role, "content": turn.content} for turn in tiny.turns(*texts)]


def on(*rows, **options):
    """Options that train and validate on these rows."""
    file = tiny.write_rows("rows.jsonl", rows)
    return {"data": None, "train": file, "valid": file, "max_length": 256} | options


def base_model(name="dialogue", **options):
    """A folder with a model that has learnt nothing."""
    run = tiny.build(name, **{"max_length": 256} | options)
    run.objective.export(Path("base"), run.tokenizer)
    return "base"
