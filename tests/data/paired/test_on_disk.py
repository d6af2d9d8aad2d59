"""Paired rows are read once, into the cache, and give what lists in memory would."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import tiny
from ignite_lm import InputError
from ignite_lm.data import sampling, workers
from ignite_lm.data.paired import encoded, reading, rows
from ignite_lm.data.paired.conversation import Conversation, Turn, one_by_one

TEXT = st.text("\0\1\2a é\U0001f600", max_size=3)
TURNS = st.lists(st.builds(Turn, TEXT, TEXT, TEXT, st.booleans()), min_size=1, max_size=2).map(tuple)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], deadline=None)
@given(st.lists(st.builds(Conversation, TURNS, TURNS, TEXT), min_size=2, max_size=12), st.data())
def test_rows_come_back_as_they_were_written(conversations, data):
    conversations, files = conversations + conversations[:2], []
    for name, own in (("a", conversations[:1]), ("b", conversations[1:])):
        shutil.rmtree(name, ignore_errors=True)
        Path(name).mkdir()
        rows.write_rows(Path(name), own)
        files.append(rows.FileRows(Path(name)))
    dropped = sorted(data.draw(st.sets(st.integers(0, len(conversations) - 1), max_size=3)))
    found, kept = rows.Rows(files, dropped), [c for at, c in enumerate(conversations) if at not in dropped]
    assert list(found) == [found[at] for at in range(len(found))] == kept
    assert list(rows.OneByOne(found)) == one_by_one(kept)


@pytest.mark.parametrize("limit", [None, 25])
def test_training_examples_are_those_of_the_rows_that_are_not_held_out(monkeypatch, limit):
    monkeypatch.setattr(encoded, "_CHUNK", 7)
    texts = [(f"{word} {number}", [word] * (1 + number % 2)) for number in range(3) for word in tiny.WORDS]
    texts[5] = ("a target that cannot fit", ["red fox " * 40])
    tiny.pairs("parts/a.jsonl", *texts[:20]), tiny.pairs("parts/b.jsonl", *texts[20:])
    workload = tiny.workload("seq2seq", data="parts", valid_size=6, train_limit=limit)
    held = {example["source"] for example in workload.datasets["valid"].examples}
    assert len(held) == 6
    pairs = [(source, target) for source, targets in texts for target in targets if source not in held]
    found = workload.datasets["train"].examples
    assert [(workload.codec.decode(e["input_ids"]), workload.codec.decode(e["labels"])) for e in found] == [
        pair for pair in sampling.limited(pairs, limit) if len(pair[1]) < 40
    ]


def test_a_second_start_reads_no_file_and_says_the_same(monkeypatch, opening):
    rows_ = [
        {"source": word, "target": "" if word == "fox" else word, "title": f"a {word} b c"}
        for word in tiny.WORDS
    ]
    tiny.workload("seq2seq", data=tiny.write_rows("first.jsonl", rows_))
    said = opening()
    assert "line 2" in said and "title" in said
    for module, name in ((reading, "read_file"), (encoded, "_encode")):
        monkeypatch.delattr(module, name)
    tiny.workload("seq2seq", data=shutil.copy("first.jsonl", "moved.jsonl"))
    assert opening().replace("moved", "first") == said


def test_workers_keep_the_order_and_pass_an_error_on():
    def work(number):
        if number == 30:
            raise InputError("row 30")
        return np.full(2, number)

    assert [int(each[0]) for each in workers.in_order(work, range(30), True)] == list(range(30))
    with pytest.raises(InputError, match="row 30"):
        list(workers.in_order(work, range(40), True))
