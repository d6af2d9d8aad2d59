"""Each layout of instructions and chats reaches the model whole."""

import json
import re
from pathlib import Path

import pytest

import tiny
from chats import messages, on, template
from ignite_lm import InputError
from ignite_lm.config.schema import DialogueConfig
from ignite_lm.data.files.columns import Input
from ignite_lm.data.files.records import Reading
from ignite_lm.data.paired.reading import read_inputs
from sample_files import write

ALPACA = [
    {"instruction": "Translate.", "input": "Good morning", "output": "Bonjour"},
    {"instruction": "Name a colour.", "input": "", "output": "Green"},
    {"instruction": "Name a river.", "input": None, "output": "The Nile"},
    {"instruction": "Name a metal.", "output": "Tin"},
]
SHARED = [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Yo"}]
PARTS = [{"type": "text", "text": "H"}, {"type": "text", "text": "i"}]


def transcripts(*rows, **options):
    """With `role:` for the template's markers."""
    found = tiny.shown("dialogue", **on(*rows, **{"chat_template": template("chatml")} | options))
    return [
        re.sub(r"<\|im_start\|>(\w+)\n", r"\1:", text)
        .replace("<|im_end|>", ";")
        .replace(";\n", ";")
        .replace("]]\n", "]]")
        for text in found
    ]


@pytest.mark.parametrize("name", ["dialogue", "summarize", "seq2seq"])
def test_alpaca_rows_all_train_with_their_instruction(name):
    found = tiny.shown(name, **on(*ALPACA))
    assert len(found) == 4 and found[0].startswith("Translate.\n\nGood morning")
    for text, row in zip(found, ALPACA, strict=True):
        assert text.startswith(row["instruction"]) and text.endswith(f"{row['output']}</s>]]")


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        (
            {"context": "Ann has 3.", "question": "How many?", "answer": 3},
            "user:Ann has 3.\n\nHow many?;assistant:[[3;]]",
        ),
        (
            {"instruction": "Why?", "context": "Rain.", "response": "Wet"},
            "user:Why?\n\nRain.;assistant:[[Wet;]]",
        ),
        ({"system": "Be kind", "conversations": SHARED}, "system:Be kind;user:Hi;assistant:[[Yo;]]"),
        (
            {"system": "Be kind", "prompt": "Hi", "completion": "Yo"},
            "system:Be kind;user:Hi;assistant:[[Yo;]]",
        ),
        (
            {"messages": [{"role": "developer", "content": "Be kind"}, *messages("Hi", "Yo")]},
            "system:Be kind;user:Hi;assistant:[[Yo;]]",
        ),
        (
            {"prompt": messages("a", "b", "Hi"), "completion": messages("", "Yo")[1:]},
            "user:a;assistant:b;user:Hi;assistant:[[Yo;]]",
        ),
        (
            {"messages": [{"role": "user", "content": PARTS}, *messages("", "Yo")[1:]]},
            "user:Hi;assistant:[[Yo;]]",
        ),
        ({"messages": json.dumps(messages("Hi", "Yo"))}, "user:Hi;assistant:[[Yo;]]"),
        (
            {"instruction": "Hi", "output": "Yo", "history": [["a", "b"]]},
            "user:a;assistant:[[b;]]user:Hi;assistant:[[Yo;]]",
        ),
        (
            {"prompt": "while q:\n", "completion": "  pop()\n  go()"},
            "user:while q:;assistant:[[  pop()\n  go();]]",
        ),
    ],
)
def test_a_layout_reads_as_its_authors_meant(row, expected):
    assert transcripts(row) == [expected]


@pytest.mark.parametrize("chat_template", [None, "chatml"])
def test_a_reply_of_weight_zero_is_not_scored(chat_template):
    turns = messages("Peru?", "Quito.", "No.", "Lima.", "Sure?", "Maybe.")
    turns[1]["weight"], turns[3]["weight"], turns[5]["weight"] = 0, 1, 0
    (text,) = tiny.shown("dialogue", **on({"messages": turns}, chat_template=chat_template))
    assert "Quito." in text and re.findall(r"\[\[(\w+)", text) == ["Lima"]


def test_the_system_option_fills_in_and_does_not_replace():
    rows = ({"messages": messages("Hi", "Yo", system=text)} for text in (None, "Own"))
    assert [text.split(";")[0] for text in transcripts(*rows, system="Given")] == [
        "system:Given",
        "system:Own",
    ]


@pytest.mark.parametrize("history", ['[["a", "b"]]', messages("a", "b")])
def test_a_history_as_json_text_or_as_messages(history):
    rows = [{"instruction": "Hi", "output": "Yo", "history": each} for each in (history, "[]")]
    assert transcripts(*rows) == [
        "user:a;assistant:[[b;]]user:Hi;assistant:[[Yo;]]",
        "user:Hi;assistant:[[Yo;]]",
    ]


def test_columns_that_only_share_a_name_with_a_chats_are_not_used():
    assert tiny.shown("seq2seq", **on({"system": "online", "source": "a", "target": "b"})) == [
        "a</s> => [[b</s>]]"
    ]
    rows = [{"messages": messages("Hi", "Yo"), "documents": "faq.pdf"}] * 2
    rows.append({"messages": [*messages("Hi"), {"role": "assistant", "content": "", "name": "bot"}]})
    assert transcripts(*rows) == ["user:Hi;assistant:[[Yo;]]"] * 2


def test_a_missing_field_is_still_undefined_in_a_template():
    found = tiny.shown(
        "seq2seq", **on(*ALPACA, source="{{ instruction }} {{ input | default('-') }}", target="output")
    )
    assert found[3].startswith("Name a metal. -</s>")


def test_an_unused_column_of_text_is_named(opening):
    tiny.shown("seq2seq", **on({"id": 1, "source": "a", "target": "b", "background": "It was a dark night."}))
    assert re.search("unused: id, background", opening())


def test_a_template_takes_an_empty_field_as_empty_and_a_typed_line_break():
    found = tiny.shown(
        "seq2seq", **on(*ALPACA, source=r"{{ instruction }}\n{{ input }}|\\n", target="output")
    )
    assert [text.split("</s>")[0] for text in found[:2]] == [
        "Translate.\nGood morning|\\n",
        "Name a colour.\n|\\n",
    ]
    assert len(found) == 4


TOOLS = [{"type": "function", "function": {"name": "tide", "parameters": {"maxItems": 3}}}]
CALL = {"type": "function", "function": {"name": "tide", "arguments": '{"port": "Brest", "days": 2}'}}
TOOL_USE = [
    {"role": "user", "content": "When?"},
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "content": "14:05"},
    {"role": "assistant", "content": "At two."},
]
QUOTING = (
    "{{ tools | tojson if tools }}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{% for c in m.tool_calls or [] %}{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}"
    "<|im_end|>{% endfor %}{{ '<|im_start|>assistant\\n' if add_generation_prompt }}"
)


@pytest.mark.parametrize("style", ["chatml", QUOTING])
def test_tools_reach_the_template_and_the_call_is_scored_but_not_its_answer(style):
    name = "chatml" if style == "chatml" else template(style)
    (text,) = transcripts({"tools": TOOLS, "messages": TOOL_USE}, chat_template=name, max_length=512)
    call, reply = re.findall(r"\[\[(.*?);\]\]", text)
    assert json.dumps(TOOLS) in text and "tool:14:05;" in text
    assert "tide" in call and '{"port": "Brest", "days": 2}' in call and reply == "At two."


@pytest.mark.parametrize(
    ("row", "style", "said"),
    [
        ({"messages": TOOL_USE}, "chatml", "tool_calls, which the chat template ignores"),
        ({"messages": TOOL_USE}, None, "no chat template.*--chat-template"),
        (
            {"messages": messages("a", "b", system="c")},
            "{% for m in messages if m.role != 'system' %}{{ m.content }}</s>{% endfor %}",
            "system prompts",
        ),
        (
            {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]},
            None,
            "part of type image_url",
        ),
        ({"messages": [{"role": "assistant", "content": "a", "weight": 0.5}]}, None, "weight 0.5"),
    ],
)
def test_what_would_be_lost_is_refused(row, style, said):
    with pytest.raises(InputError, match=said):
        transcripts(row, chat_template=style and template(style))


def test_one_turn_a_row():
    rows = ["text,TARGET,chat,turn,speaker,source", "Until nine.,sport,0,1,host,a", "Open?,sport,0,0,guest,a"]
    rows += ["Soup?,food,1,0,guest,b", "Today?,food,1,1,guest,b", "Leek.,food,1,2,host,b"]
    options = {"data": None, "train": (file := write("\n".join(rows))), "valid": file}
    with pytest.raises(InputError, match="(?s)Which is the source.*A row: text='Until nine.'"):
        tiny.shown("dialogue", **options)
    found = tiny.shown(
        "dialogue", conversation_column="chat", role_column="speaker", source="text", **options
    )
    assert found == ["Open?</s>[[Until nine.</s>]]", "Soup?\nToday?</s>[[Leek.</s>]]"]
    write("\n".join([*rows, "Welcome.,x,2,0,host,b", "Thanks.,x,2,1,guest,b"]))
    with pytest.raises(InputError, match="guest and host each open some conversations"):
        tiny.shown("dialogue", conversation_column="chat", role_column="speaker", source="text", **options)


@pytest.mark.parametrize(
    ("speakers", "roles"),
    [
        ("system user", "system user"),
        ("user system user", "user assistant user"),
        ("system user system user", "assistant user assistant user"),
    ],
)
def test_system_is_the_assistant_only_where_it_replies(speakers, roles):
    rows = [{"chat": 0, "speaker": name, "text": "Hi."} for name in speakers.split()]
    config = DialogueConfig(conversation_column="chat", role_column="speaker")
    [found] = read_inputs(Input(Path("rows"), Reading(), rows), config, [])
    assert [turn.role for turn in found.context] == roles.split()


@pytest.mark.parametrize(
    "options",
    [
        {"source_lang": "de", "target_lang": "en"},
        {"source_lang": "deu_Latn", "target_lang": "eng_Latn"},
        {"source": "de", "target": "en"},
    ],
)
def test_the_hubs_translation_rows(options):
    row = {"id": 1, "translation": {"en": "red", "de": "rot"}}
    assert tiny.shown("seq2seq", **on(row, **options)) == ["rot</s> => [[red</s>]]"]
    with pytest.raises(InputError, match="--source-lang and --target-lang"):
        tiny.shown("seq2seq", **on(row))
    with pytest.raises(InputError, match="Its languages are en, de"):
        tiny.shown("seq2seq", **on(row, source_lang="en_XX", target_lang="fr_XX"))
