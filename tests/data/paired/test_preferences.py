"""Files of preferences, in the layouts that people have."""

import json

import pytest

import tiny
from chats import messages
from ignite_lm import InputError
from sample_files import table, write

TEXTS = {"prompt": "red fox", "chosen": "old man", "rejected": "tall tree"}
ASKED = messages("red fox")
GOOD, BAD = (messages("red fox", TEXTS[side]) for side in ("chosen", "rejected"))


def shown(*rows, **options):
    file = rows[0] if isinstance(rows[0], str) else tiny.write_rows("rows.jsonl", rows)
    return tiny.shown("prefer", data=None, train=file, valid=file, **options)


def as_dialogue(*texts, **options):
    file = tiny.write_rows("chat.jsonl", [{"messages": messages(*texts)}])
    return tiny.shown("dialogue", data=None, train=file, valid=file, loss_on="last", **options)[0]


@pytest.fixture
def tokenizer():
    tiny.workload("dialogue").tokenizer.save_pretrained("tokenizer")
    return "tokenizer"


@pytest.mark.parametrize("template", [None, "chatml"])
def test_every_layout_gives_the_tokens_that_dialogue_scores(template, tokenizer):
    options = {"tokenizer": tokenizer, "chat_template": template, "system": "sun", "max_length": 64}
    good, bad = (as_dialogue("red fox", TEXTS[side], **options) for side in ("chosen", "rejected"))
    write(table([("red fox", json.dumps(GOOD[1:]), json.dumps(BAD[1:]))], tuple(TEXTS)), "cells.csv")
    write(table([(ASKED, GOOD, repr(BAD).replace("}, {", "}\n {"))], tuple(TEXTS)), "pandas.csv")
    assert shown({"messages": BAD, "label": False}, **options) == [f"rejected: {bad}"]
    for row, named in (
        (TEXTS, {}),
        ("cells.csv", {}),
        ("pandas.csv", {}),
        ({"source": "GOAT", "chosen": GOOD, "rejected": BAD}, {}),
        ({"prompt": "red fox?", "chosen": GOOD, "rejected": BAD}, {}),
        ({"input": {"messages": ASKED}, "preferred_output": GOOD[1:], "non_preferred_output": BAD[1:]}, {}),
        (TEXTS | {"prompt": "\n\nHuman: red fox\n\nAssistant:"}, {}),
        ({"prompt": "red fox", "chosen": "red fox old man", "rejected": "red fox tall tree"}, {}),
        ({"prompt": ASKED, "chosen": GOOD[1:], "rejected": BAD[1:]}, {}),
        ({"chosen": GOOD, "rejected": BAD}, {}),
        ({"prompt": "red fox", "chosen": GOOD, "rejected": BAD, "messages": GOOD}, {}),
        ({"chosen": "red fox old man", "rejected": "red fox tall tree"}, {}),
        ({side: f"\n\nHuman: red fox\n\nAssistant: {TEXTS[side]}" for side in ("chosen", "rejected")}, {}),
        (
            {"conversations": [{"from": "human", "value": "red fox"}], "chosen": GOOD[1], "rejected": BAD[1]},
            {},
        ),
        ({"system": "sun", "question": "red fox", "chosen": "old man", "rejected": "tall tree"}, {}),
        ({"q": "red fox", "b": "tall tree", "a": "old man"}, {"source": "q", "target": "a", "rejected": "b"}),
    ):
        assert shown(row, **options | named) == [f"chosen: {good}\nrejected: {bad}"], row
    for yes, no in ((True, False), (1, 0), ("👍", "👎"), ("up", "down")):
        rows = (
            {"prompt": "red fox", "completion": TEXTS[side], "label": label}
            for side, label in zip(list(TEXTS)[1:], (yes, no), strict=True)
        )
        assert shown(*rows, **options) == [f"chosen: {good}", f"rejected: {bad}"]


def test_a_common_start_ends_between_words(tokenizer):
    [found] = shown(
        {"chosen": "red fox runs", "rejected": "red fox rain"}, tokenizer=tokenizer, separator=":"
    )
    assert found == "chosen: red fox:[[ runs</s>]]\nrejected: red fox:[[ rain</s>]]"


@pytest.mark.parametrize("options", [{}, {"chat_template": "chatml"}, {"separator": ":"}, {"arch": "t5"}])
def test_a_pair_is_cut_in_its_prompt_and_alike(options, tokenizer, opening):
    long = " ".join(tiny.WORDS * 4)
    rows = [{"prompt": long, "chosen": "old", "rejected": "tall tree " * 3}, TEXTS | {"rejected": long}]
    [found] = shown(*rows, tokenizer=tokenizer, max_length=40, **options)
    (first, good), (second, bad) = (
        side.split("[[") for side in found.removeprefix("chosen: ").split("\nrejected: ")
    )
    assert first == second and len(first) < len(long) and "old" in good and bad.count("tall tree") == 3
    assert "4 kept, 2 of them cut, 2 too long to score" in opening()


def test_what_teaches_nothing_is_skipped_and_counted(cli):
    odd = [TEXTS | {"rejected": " old man "}, TEXTS | {"chosen": ""}, TEXTS | {"prompt": None}]
    odd.append({"prompt": ASKED, "chosen": messages("a", "b", "c", "d")[1:], "rejected": BAD[1:]})
    file = tiny.write_rows("rows.jsonl", [TEXTS] * 5 + odd)
    status, output, errors = cli(
        *tiny.flags("prefer", data=None, train=file, valid=file), "--dry-run", "--json"
    )
    found = json.loads(output)["splits"]["train"]
    assert (status, found["rows"], found["skipped"], found["unusable"]) == (0, 5, 2, 2)
    notes = json.loads(output)["plan"]["Notes"]
    assert "two replies are equal: line 6" in notes and "line 7 (chosen), line 8 (prompt)" in notes
    assert "differ before their last turn: line 9" in notes


@pytest.mark.parametrize(
    ("row", "options", "said"),
    [
        ({"source": "a", "target": "b"}, {}, "Which reply is preferred"),
        (
            {"prompt": "a", "completion": "b", "label": 4},
            {},
            "line 1: label is '4', and neither good nor bad",
        ),
        ({"prompt": "a", "completion": "b", "label": True}, {"loss": "dpo"}, "Use --loss kto"),
        ({"chosen": "b", "rejected": "c"}, {}, "no common start"),
        ({"post": "a b c", "chosen": "b", "rejected": "c"}, {}, "Which is the prompt"),
        (TEXTS | {"rejected": ["a", "b"]}, {}, "lists several texts"),
        (
            TEXTS | {"chosen": {"role": "assistant", "tool_calls": [{"name": "f"}]}},
            {"separator": ":"},
            "tool calls",
        ),
        (TEXTS, {"prefix": "x"}, "--prefix is for an encoder-decoder"),
        (TEXTS, {"arch": "t5", "system": "x"}, "--system is for a decoder-only"),
        (TEXTS, {"rejected": "worse"}, "no column 'worse'"),
    ],
)
def test_refusals(row, options, said):
    with pytest.raises(InputError, match=said):
        shown(row, **options)


def test_a_rule_turns_stars_into_ratings_and_a_mixture_is_balanced_as_a_whole(cli):
    rows = [{"prompt": "a", "answer": "b", "stars": stars} for stars in (5, 10, 4, 2)]
    assert [text[0] for text in shown(*rows, rating="{{ stars > 3 }}")] == list("cccr")
    data = [tiny.write_rows(f"{name}.jsonl", own) for name, own in (("good", rows[:3]), ("bad", rows[3:]))]
    valid = tiny.write_rows("valid.jsonl", (row | {"prompt": "c"} for row in rows))
    options = tiny.flags("prefer", data=data, valid=valid, rating="{{ stars > 3 }}")
    assert "3 good and 1 bad; --rejected-weight 3 would" in cli(*options, "--dry-run")[1]


def test_a_template_picks_the_winner_by_numbers(tokenizer):
    expected, picked = shown(TEXTS, tokenizer=tokenizer), {"source": "prompt", "tokenizer": tokenizer}
    write(
        table(
            [("red fox", "old man", "tall tree", 10, 9, 0, "False")],
            ["prompt", "a", "b", "sa", "sb", "best", "b_wins"],
        ),
        "rows.csv",
    )
    talks = {"prompt": "red fox", "a": GOOD, "b": BAD, "sa": 10, "sb": 9, "best": 0, "b_wins": False}
    for row in ("rows.csv", talks):
        for won in ("sa > sb", "best == 0", "not best", "not b_wins"):
            sides = {"target": f"{{{{ a if {won} else b }}}}", "rejected": f"{{{{ b if {won} else a }}}}"}
            assert shown(row, **picked | sides) == expected, won
    tie = {
        "target": "{{ a if sa > sb else b if sb > sa }}",
        "rejected": "{{ b if sa > sb else a if sb > sa }}",
    }
    assert shown(talks, talks, talks | {"sb": 10}, **picked | tie) == expected * 2


@pytest.mark.parametrize("name", ["dialogue", "summarize", "seq2seq", "classify", "wikitext"])
def test_other_workloads_name_prefer(name):
    rated = [{"prompt": "a b", "completion": "c d", "label": label} for label in ("👍", "👎")]
    for rows in ([TEXTS], rated)[: 1 if name in ("classify", "wikitext") else 2]:
        with pytest.raises(InputError, match="`prefer`"):
            tiny.workload(name, data=tiny.write_rows("rows.jsonl", rows * 9))


def test_turns_that_only_the_prompt_has_are_kept(tokenizer):
    row = {"prompt": messages("sun", "rain", "red fox"), "chosen": GOOD, "rejected": BAD}
    good = as_dialogue("sun", "rain", "red fox", "old man", tokenizer=tokenizer)
    assert shown(row, tokenizer=tokenizer)[0].startswith(f"chosen: {good}")


def test_the_chosen_replies_can_be_learnt_but_never_from_the_rejected_ones():
    file = tiny.write_rows("rows.jsonl", [TEXTS])
    options = {"data": None, "train": file, "valid": file, "target": "chosen"}
    assert tiny.shown("dialogue", **options, source="prompt") == ["red fox</s>[[old man</s>]]"]
    tiny.write_rows(file, [{"chosen": "red fox runs", "rejected": "red fox sings"}])
    with pytest.raises(InputError, match="`prefer`"):
        tiny.shown("dialogue", **options)
