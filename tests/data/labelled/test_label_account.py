"""The kind of problem, the labels' names, and the rows that have none."""

import json
import tracemalloc
import unicodedata

import pytest

import tiny
from ignite_lm import InputError
from labelled import ROWS, build, read, set_up
from sample_files import write

FLAGS = ["--arch", "bert", "--embed-dim", 16, "--tokenizer", "train"]


def labelled(*labels):
    return [{"text": f"red fox {n}", "label": label} for n, label in enumerate(labels)]


@pytest.mark.parametrize(
    ("labels", "said"),
    [
        (
            ["4", "7", "4,7", "12"],
            "line 3: the label is '4,7'. If that is several labels, add --label-separator ','",
        ),
        (["a;b", "b;a", "c"], "--label-separator ';'"),
        (["3,5", "2,0", "1,25"], "line 1: the label is '3,5'.*add --problem regression"),
        (["0.5", "1.5", "N/A", "2.0"], "line 3: the label is 'N/A', and most are numbers"),
        (["1", "2", "3", "NA"], "line 4: the label is 'NA'"),
    ],
)
def test_real_doubt_stops_the_run_and_names_the_option(labels, said):
    with pytest.raises(InputError, match=said):
        set_up("classify", labelled(*labels))
    assert set(set_up("classify", labelled(*labels), problem="single").config.label_names) == set(labels)


def test_a_decimal_comma_is_read_where_a_number_is_asked_for():
    examples = set_up("classify", labelled("3,5", "-2,25"), problem="regression").datasets["train"].examples
    assert [example["target"] for example in examples] == [3.5, -2.25]
    with pytest.raises(InputError, match="line 2: '1,234' is not a number"):
        set_up("classify", labelled("3,5", "1,234"), problem="regression")


@pytest.mark.parametrize(
    "alike",
    [("positive", "Positive"), ("1", "1.0"), ("TRUE", "True"), ("é", unicodedata.normalize("NFD", "é"))],
)
def test_labels_that_look_alike_are_one_class_under_the_name_that_is_given(alike):
    assert len(set_up("classify", labelled(*alike, "other")).config.label_names) == 2
    joined = read("classify", labelled(*alike, "other"), label_names=[alike[0], "other"])
    assert [label for _, label in joined] == [alike[0], alike[0], "other"]


def test_a_separator_that_separates_nothing_is_refused():
    with pytest.raises(InputError, match=r"--label-separator '\|' is in no training row"):
        set_up("classify", labelled("a;b", "c"), label_separator="|")


@pytest.mark.parametrize(
    ("labels", "options", "names"),
    [
        ([0, 1, 2, -1], {}, "0 1 2"),
        ([-1, 1], {}, "-1 1"),
        ([-1, 0, 1], {"label_names": "-1,0,1"}, "-1 0 1"),
        ([-1, 0, 1], {"label_names": "0,1"}, "0 1"),
        (["a", "b", -1], {}, "a b"),
    ],
)
def test_minus_one_is_a_class_only_on_a_scale_with_both_signs(labels, options, names):
    setup = set_up("classify", labelled(*labels), **options)
    assert setup.config.label_names == tuple(names.split()) and len(setup.datasets["train"].examples) == len(
        names.split()
    )


@pytest.mark.parametrize("labels", [("a", "b"), (["a"], ["a", "b"]), (0.5, 1.5)])
def test_rows_without_a_label_are_predicted_and_not_scored(labels):
    rows, blank = labelled(*labels * 4), {"text": "old man", "label": None}
    valid = tiny.write_rows("valid.jsonl", rows)
    options = {"valid": valid, "valid_size": None, "max_steps": 2}
    trained = [row | {"text": f"old {row['text']}"} for row in rows]
    result = build(
        "classify", trained, test=tiny.write_rows("test.jsonl", [blank, *rows]), run_dir="a", **options
    ).fit()
    valid_scores = {name: value for name, value in result["valid"].items() if name != "temperature"}
    assert result["test"] == pytest.approx(valid_scores, abs=1e-5) and result["test"]["examples"] == 8
    assert [row["references"] == [] for row in tiny.lines("a/predictions/test.jsonl")] == [True] + [False] * 8
    result = build(
        "classify", trained, test=write("id,text\n7,old man\n", "test.csv"), run_dir="b", **options
    ).fit()
    assert result["test"] == {"examples": 0} and tiny.lines("b/predictions/test.jsonl")[0]["id"] == "7"


def test_the_opening_lines_and_a_dry_run_give_the_account(cli):
    file = tiny.write_rows("rows.jsonl", labelled(0, 0, 1, -1))
    command = [
        "classify",
        "--train",
        file,
        "--valid",
        file,
        "--label-names",
        "no,yes,maybe",
        *FLAGS,
        "--dry-run",
    ]
    assert (
        "3, one for each text, named by --label-names: no 2, yes 1, maybe 0\nUnlabelled  1 train, 1 valid"
        in cli(*command)[1]
    )
    found = json.loads(cli(*command, "--json")[1])
    assert found["labels"] == {
        "problem": "single",
        "names": ["no", "yes", "maybe"],
        "origin": "--label-names",
    }
    assert found["splits"]["train"]["labels"] == {"no": 2, "yes": 1}


def test_a_runs_labels_do_not_follow_its_config_to_other_data():
    run = build("classify", labelled(*"ab" * 20), max_steps=1)
    assert set_up("classify", labelled(*"xy"), config=run.dir / "config.json").config.label_names == (
        "x",
        "y",
    )


def test_a_training_label_that_label_names_lacks_is_refused():
    with pytest.raises(InputError, match="line 3: the model has no label 'c'.*Add it to --label-names"):
        set_up("classify", labelled(*"abc"), label_names="a,b")


def test_numbered_tags_claim_no_f1(opening):
    rows = [{"tokens": ["a", str(n)], "ner_tags": [0, n % 2]} for n in range(30)]
    enough = [{"tokens": ["b", str(n)], "ner_tags": [0, n % 2]} for n in range(100)]
    run = build("tag", rows, max_steps=1, valid=tiny.write_rows("valid.jsonl", enough), valid_size=None)
    assert "f1" not in run.fit()["valid"] and run.config.best_metric == "accuracy"
    assert "--label-names" in opening()
    assert "f1" in build("tag", rows, max_steps=1, label_names="O,B-x").fit()["valid"]


@pytest.mark.parametrize(
    ("name", "rows"),
    [
        ("tag", [{"tokens": ["red", "fox"] * 10_000, "tags": ["B-x", "O"] * 10_000}]),
        ("classify", [{"text": f"red {n}", "labels": [str(n), "x"]} for n in range(2000)]),
    ],
)
def test_memory_grows_with_the_input_alone(name, rows):
    set_up(
        name, rows[:1] if name == "classify" else [{"tokens": ["a", "b"], "tags": ["B-x", "O"]}]
    )  # for the imports
    file = tiny.write_rows("rows.jsonl", rows)
    tracemalloc.start()
    examples = set_up(name, file, max_length=16).datasets["valid"].examples
    size = sum(1 for _ in examples)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    # A copy of the sentence in each part, or a place for each label in each row, would be over 100 MB.
    assert size > 1000 and peak < 30e6


@pytest.mark.parametrize("labels", [(1, 2), (-1, 1)])
def test_numbers_that_do_not_count_from_zero_cannot_stand_for_names(labels):
    with pytest.raises(InputError, match="stand for 0 to 1: no, yes. Number the labels from 0"):
        set_up("classify", labelled(*labels), label_names="no,yes")


def test_a_name_may_be_made_of_two_others():
    assert len(set_up("classify", labelled("Science", "Fiction", "Science Fiction")).config.label_names) == 3


def test_a_test_split_of_minus_one_has_no_numbers_to_score():
    test = tiny.write_rows("test.jsonl", labelled(-1.0, -1.0))
    assert (
        set_up("classify", labelled(0.5, -1.0), test=test).record["data"]["splits"]["test"]["unlabelled"] == 2
    )


def test_numbers_stand_for_a_runs_labels_only_in_an_order_that_was_given(cli):
    (run := build("classify", ROWS["classify"])).fit()
    file = tiny.write_rows(
        "test.jsonl", [{"text": "red bird", "label": 0}, {"text": "blue bird", "label": 1}]
    )
    assert cli("export", run.dir, "moved")[0] == 0
    for model in (run.dir, "moved"):
        assert "--label-names" in cli("evaluate", model, "--test", file)[2]
        assert "accuracy 1.000" in cli("evaluate", model, "--test", file, "--label-names", "red,blue")[1]
