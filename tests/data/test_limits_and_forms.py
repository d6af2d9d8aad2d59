"""Input that is large or in a rarer form."""

import json

import pytest

import tiny
from ignite_lm import InputError
from sample_files import table, write

CHOICES = ["red fox", "old man", "blue bird", "tall tree"]
QUESTIONS = [(f"what runs {number}", "ABCD"[number % 4]) for number in range(8)]


def nested(question, key):
    choices = [{"text": text, "label": label} for text, label in zip(CHOICES, "ABCD", strict=True)]
    return json.dumps({"question": {"stem": question, "choices": choices}, "answerKey": key}) + "\n"


ROWS = [(question, *CHOICES, key) for question, key in QUESTIONS]
FORMS = {
    "named.csv": (table(ROWS, ("question", *"ABCD", "answer")), []),
    "correct.csv": (table(ROWS, ("question", *"ABCD", "Correct Answer")), []),
    "bare.csv": (table(ROWS[1:], ROWS[0]), ["--no-header"]),
    "nested.jsonl": ("".join(nested(*own) for own in QUESTIONS), []),
}


def test_questions_score_the_same_in_every_form(cli):
    model, found = tiny.fit(max_steps=1).dir, []
    for name, (content, options) in FORMS.items():
        status, output, errors = cli("evaluate", model, "--choices", write(content, name), "--json", *options)
        assert status == 0, errors
        found.append(json.loads(output)["test"])
    assert found[0]["examples"] == 8 and found == [found[0]] * len(FORMS)


def test_only_the_end_of_a_huge_question_is_tokenized(cli, monkeypatch):
    from ignite_lm.data.tokenization.codec import Codec

    model, encode, sizes = tiny.fit(max_steps=1).dir, Codec.encode, []
    monkeypatch.setattr(Codec, "encode", lambda codec, text: sizes.append(len(text)) or encode(codec, text))
    file = tiny.write_rows("huge.jsonl", [{"question": "red " * 1_000_000, "choices": CHOICES, "label": 0}])
    assert cli("evaluate", model, "--choices", file)[0] == 0 and max(sizes) < 100_000


def side(reply):
    turns = (("user", "red fox", 0.0), ("assistant", reply, 1.0))
    return [
        {"role": r, "content": [{"type": "text", "value": text}], "loss_weight": w} for r, text, w in turns
    ]


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ([{"chosen_messages": side("sun"), "rejected_messages": side("rain")}], [True, False]),
        ([{"prompt": "red fox", "completion": "sun", "label": mark} for mark in "YN"], [True, False]),
        ([{"chosen": "x" * 500_000 + " a sun", "rejected": "x" * 500_000 + " a rain"}], [True, False]),
    ],
)
def test_rarer_forms_of_preferences(rows, expected):
    file = tiny.write_rows("rows.jsonl", rows)
    found = tiny.workload("prefer", data=None, train=file, valid=file)._data.rows["train"]
    assert [reply.scored for row in found for reply in row.replies] == expected


def test_a_cell_that_is_nested_too_deeply_stays_text():
    file = write(table([("a", "[" * 150 + "]" * 150), ("b", "x")], ("text", "label")))
    assert "x" in tiny.workload("classify", data=None, train=file, valid=file).config.label_names


@pytest.mark.parametrize(
    ("name", "header", "options", "question"),
    [
        ("summarize", ("Source", "Article"), {}, "Which is the source, and which the target"),
        ("summarize", ("Head", "Body", "Gist"), {"target": "Gist"}, r"Which is the source\?"),
        ("prefer", ("Question", "A", "B", "Winner"), {"target": "A", "rejected": "B"}, "Does Winner say"),
    ],
)
def test_columns_whose_names_leave_a_doubt_are_asked_about(name, header, options, question):
    rows = [[f"{cell} {number}" for cell in CHOICES[: len(header)]] for number in range(30)]
    with pytest.raises(InputError, match=question):
        tiny.workload(name, data=write(table(rows, header), "a.csv"), **options)


def test_the_column_beside_a_named_text_holds_the_labels():
    file = write(
        table([(f"red fox {number}", "ab"[number % 2]) for number in range(30)], ("x", "y")), "a.csv"
    )
    assert tiny.workload("classify", data=file, source="x").config.label_names == ("a", "b")
