"""Paired rows are read once, into the cache, and give what lists in memory would."""

import shutil

import numpy as np
import pytest

import tiny
from ignite_lm import InputError
from ignite_lm.data import rows, sampling, stored, workers
from ignite_lm.data.paired import encoded


def test_rows_come_back_as_they_were_written():
    turns = [
        {"role": role, "content": "a \u2028\U0001f600\x01 é", "name": "x"} for role in ("user", "assistant")
    ]
    file = tiny.write_rows("rows.jsonl", [{"messages": turns, "id": 7}])
    [row] = tiny.workload("dialogue", data=None, train=file, valid=file, chat_template="chatml")._data.rows[
        "train"
    ]
    assert [turn.content for turn in row.context + row.replies] == [turn["content"] for turn in turns]
    assert (row.line, row.fields, row.file) == (1, {"messages": turns, "id": 7}, "rows.jsonl")


@pytest.mark.parametrize("limit", [None, 25])
def test_training_examples_are_those_of_the_rows_that_are_not_held_out(monkeypatch, limit):
    monkeypatch.setattr(stored, "_CHUNK", 7)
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
    for module, name in ((rows, "_usable"), (encoded, "examples_of")):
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
