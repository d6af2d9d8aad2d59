"""A run that starts from another run's model, and the templates and paths that both rely on."""

import json
import random
from pathlib import Path

import pytest
import torch
import transformers

import ignite_lm
import tiny

TEXTS = list(dict.fromkeys(tiny.sentence(random.Random(seed), 5, 9) for seed in range(60)))
ROWS = [{"text": text, "label": "match" if "red" in text else "no_match"} for text in TEXTS]


def prompts(rows, template):
    path = tiny.write_rows("rows.jsonl", rows) if isinstance(rows, list) else rows
    found = tiny.workload("summarize", data=None, train=path, valid=path, source=template, target="t")
    return [row.source for row in found._data.rows["train"]]


def test_each_cell_of_a_table_is_a_number_or_a_text_on_its_own():
    Path("rows.csv").write_text("n,t\n1,a\n0,b\nn/a,c\n2.50,d\n")
    assert prompts("rows.csv", "{{ n }} {{ n == 1 }} {{ n[:1] }}") == [
        "1 True 1",
        "0 False 0",
        "n/a False n",
        "2.50 False 2",
    ]


@pytest.mark.parametrize("table", ["{0: 'no', 1: 'yes'}", "{'0': 'no', '1': 'yes'}"])
def test_a_number_finds_its_key_however_that_is_written(table):
    rows = [{"n": 0, "t": "a"}, {"n": 1, "t": "b"}]
    template = f"{{{{ {table}[n] }}}} {{{{ {table}.get(n, 'other') }}}} {{{{ n * 2 + 0.5 }}}}"
    assert prompts(rows, template) == ["no no 0.5", "yes yes 2.5"]


def test_a_rating_reads_a_json_string_as_its_value(opening):
    rows = [{"prompt": text, "completion": "sun", "ok": str("red" in text).lower()} for text in TEXTS]
    found = tiny.workload(
        "prefer", data=tiny.write_rows("rows.jsonl", rows), rating="{{ 1 if ok else 0 }}", loss="kto"
    )
    assert all(row.replies[0].scored == ("red" in row.source) for row in found._data.rows["train"])


def test_an_absolute_run_folder_still_knows_its_training_file(cli, monkeypatch, tmp_path):
    before = tiny.write_rows("rows.jsonl", ROWS).read_bytes()
    tiny.fit("classify", data="rows.jsonl", run_dir=tmp_path / "run", max_steps=1)
    monkeypatch.chdir(tiny.write_rows("inner/rows.jsonl", ROWS[:1]).parent)
    assert cli("predict", tmp_path / "run", "--input", "rows.jsonl", "--output", "../rows.jsonl")[0] == 2
    assert (tmp_path / "rows.jsonl").read_bytes() == before and cli("evaluate", tmp_path / "run")[0] == 0


def test_texts_that_a_model_was_pretrained_on_are_new_rows_with_their_labels():
    path = tiny.write_rows("rows.jsonl", ROWS)
    tiny.fit("mlm", data=path, source="text", run_dir="pretrained", max_steps=1)
    found = tiny.workload("classify", model="pretrained/best", data=path, valid_size=20)
    assert len(found.datasets["valid"].examples) == 20


def test_a_line_that_is_put_first_moves_no_other_line_into_validation():
    lines = [f"{tiny.sentence(random.Random(seed), 8, 14)} {seed}\n" for seed in range(2000)]

    def held_out(found):
        return set(
            "".join(found.codec.decode(own["input_ids"]) for own in found.datasets["valid"].examples).split(
                "\n"
            )
        )

    Path("text.txt").write_text("".join(lines))
    before = held_out(tiny.workload(data="text.txt", valid_size=0.2))
    tiny.fit(data="text.txt", valid_size=0.2, run_dir="first", max_steps=1)
    Path("text.txt").write_text("".join(["warm sun " * 100 + "\n", *lines]))
    after = held_out(tiny.workload(data="text.txt", valid_size=0.2, model="first/best"))
    assert len(after) > 200 and len(after - before) < 0.1 * len(after)


@pytest.fixture
def reranker():
    run = tiny.fit("classify", data=tiny.write_rows("rows.jsonl", ROWS), max_steps=1)
    architecture = transformers.AutoConfig.from_pretrained(
        run.dir / "best", id2label={0: "match"}, problem_type=None
    )
    transformers.AutoModelForSequenceClassification.from_config(architecture).save_pretrained("reranker")
    run.tokenizer.save_pretrained("reranker")
    return {"data": "rows.jsonl", "model": "reranker", "max_steps": 1}


def test_a_named_output_goes_on_rising_for_its_class(reranker):
    assert tiny.build("classify", **reranker).config.label_names == ("no_match", "match")
    with pytest.raises(ignite_lm.InputError, match="rises for match"):
        tiny.build("classify", label_names="match,no_match", **reranker)


def test_a_classifier_with_one_output_teaches(reranker):
    teacher = tiny.fit("classify", **reranker).dir / "best"
    assert len(json.loads((teacher / "config.json").read_text())["id2label"]) == 1
    assert (
        "train/kl"
        in tiny.history(tiny.fit("classify", data="rows.jsonl", teacher=teacher, tokenizer=teacher).dir)[0]
    )


def test_an_export_knows_the_files_of_the_runs_before_its_own(cli):
    first = tiny.fit("classify", data=tiny.write_rows("first.jsonl", ROWS[:40]), max_steps=1)
    second = tiny.fit("classify", data=tiny.write_rows("second.jsonl", ROWS[40:]), model=first.dir / "best")
    assert cli("export", second.dir, "exported")[0] == 0
    assert "was trained on first.jsonl" in cli("evaluate", "exported", "--test", "first.jsonl")[2]


def test_an_audit_does_not_start_from_a_model_that_has_learnt_its_rows(reranker, cli):
    first = tiny.fit("classify", **reranker)
    second = tiny.fit("classify", **reranker | {"model": first.dir / "best"})
    outputs = [
        cli("audit", run.dir, "--folds", 2, "--output", f"{at}.jsonl")[0]
        for at, run in enumerate((first, second))
    ]
    doubts = [{row["text"]: row["doubt"] for row in tiny.lines(f"{at}.jsonl")} for at in range(2)]
    scored = {row["text"] for row in tiny.lines(first.dir / "predictions/valid.jsonl")}
    assert outputs == [0, 0] and all(doubts[0][text] == doubts[1][text] for text in doubts[0].keys() - scored)


def test_added_tokens_start_apart_from_each_other_and_stay_once_they_are_learnt():
    base = tiny.fit("seq2seq", max_steps=1).dir / "best"
    first = tiny.fit("seq2seq", model=base, add_token=["<a>", "<b>"], max_steps=1)
    rows = first.model.get_input_embeddings().weight[-2:]
    assert torch.cosine_similarity(*rows, dim=0) < 0.9
    second = tiny.build("seq2seq", model=first.dir / "best", add_token=["<a>", "<b>"])
    assert torch.equal(second.model.get_input_embeddings().weight[-2:], rows)
