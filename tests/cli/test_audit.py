"""`audit` finds the labels that were changed, among the training rows too."""

import copy
import random
import string

import pytest

import tiny
from labelled import ROWS, build

CHANGED = range(5, 200, 25)


@pytest.mark.parametrize("name", ROWS)
def test_changed_labels_come_first(name, cli):
    rows = [row | {"id": n} for n, row in enumerate(copy.deepcopy(ROWS[name]))]
    for row in (rows[n] for n in CHANGED):
        if name == "tag":
            row["tags"][0] = "B-colour" if row["tags"][0] == "O" else "O"
        else:
            row["label"] = "red" if row["label"] == "blue" else "blue"
    run = build(name, rows, max_steps=120, eval_every=120, lr=0.005)
    run.fit()
    status, output, _ = cli("audit", run.dir, "--output", "audit.jsonl")
    found = tiny.lines("audit.jsonl")
    assert status == 0 and sorted(row["id"] for row in found) == list(range(200))
    assert {row["id"] for row in found[: len(CHANGED)]} == set(CHANGED)
    assert [row["doubt"] for row in found] == sorted((row["doubt"] for row in found), reverse=True)
    assert all(
        row["place"] == f"rows.jsonl, line {row['id'] + 1}" and rows[row["id"]].items() <= row.items()
        for row in found
    )
    assert found[0]["place"] in output and {row["split"] for row in found} == {"train", "valid"}
    assert cli("audit", run.dir, "--output", "audit.parquet")[2] == ""  # no fold is trained again


def test_no_row_is_judged_by_a_model_that_saw_its_text(cli):
    """Labels that nothing predicts can only be memorised."""
    rows = [
        {"text": letter, "label": random.Random(letter).choice("ab")} for letter in string.ascii_letters[:48]
    ]
    run = build(
        "classify",
        rows * 2,
        valid="rows.jsonl",
        valid_size=None,
        max_steps=100,
        eval_every=100,
        lr=0.005,
    )
    assert run.fit()["valid"]["accuracy"] > 0.9
    cli("audit", run.dir, "--output", "audit.jsonl", "--folds", 2)
    right = [
        row["prediction"] == row["label"] for row in tiny.lines("audit.jsonl") if row["split"] == "train"
    ]
    assert len(right) == 96 and sum(right) / 96 < 0.75


def test_a_run_without_labels_is_refused(cli):
    status, _, said = cli("audit", tiny.fit("dialogue", max_steps=1).dir)
    assert status == 2 and "Audit a classify or tag run" in said
