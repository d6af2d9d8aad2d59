"""`predict`: one row out for each row in, with the probabilities and entities that `pipeline` gives."""

import csv
import io
import json
import random
import sys
import tracemalloc
from contextlib import chdir
from pathlib import Path
from unittest.mock import ANY

import openpyxl
import pyarrow.parquet
import pytest
import transformers

import ignite_lm
import tiny
from ignite_lm import InputError
from ignite_lm.data.files import writing
from ignite_lm.workloads.classify import Classify
from labelled import ROWS, build, read, texts
from sample_files import table, write

TEXTS = ["red old fox", "blue sun", "old man"]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    with chdir(folder := tmp_path_factory.mktemp("runs")):
        Path("words").mkdir()
        vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *tiny.WORDS, "##s", *"(),"]
        transformers.BertTokenizer(vocab={word: at for at, word in enumerate(vocabulary)}).save_pretrained(
            "words"
        )
        rng = random.Random(0)
        noisy = [
            {"message": row["text"], "score": row["label"] if rng.random() < 0.9 else "green"}
            for row in ROWS["classify"]
        ]
        pairs = [
            {"premise": row["text"], "hypothesis": "old", "label": row["label"]} for row in ROWS["classify"]
        ]
        for name, rows, options in (
            ("single", noisy, {"valid_size": 60, "max_length": 16}),
            ("pair", pairs, {"max_steps": 1}),
            ("multi", texts(lambda words: sorted({"fox", "red"} & {*words})), {"valid_size": 60}),
            ("number", texts(lambda words: len(words) / 2), {"max_steps": 1}),
        ):
            build("classify", tiny.write_rows(f"{name}.jsonl", rows), run_dir=name, **options).fit()
        build("tag", ROWS["tag"], tokenizer="words", vocab_size=None, run_dir="tag").fit()
    return folder


def printed(result):
    assert result[0] == 0, result[2]
    return [json.loads(line) for line in result[1].splitlines()]


@pytest.mark.parametrize("name", ["single", "multi"])
def test_probabilities_are_the_pipelines(runs, name, cli):
    expected = transformers.pipeline("text-classification", str(runs / name / "best"), top_k=2)(TEXTS)
    found = printed(cli("predict", runs / name, *TEXTS, "--top-k", 2, "--json"))
    assert found == ignite_lm.load(runs / name).predict(TEXTS, top_k=2)
    for text, row, top in zip(TEXTS, found, expected, strict=True):
        assert row["text"] == text and row["top"] == [pytest.approx(each, abs=1e-5) for each in top]
        chosen = (
            top[0]["label"]
            if name == "single"
            else sorted(each["label"] for each in top if each["score"] > 0.5)
        )
        assert row["prediction"] == chosen


def test_the_table_of_thresholds_is_what_predict_gives_on_the_validation_rows(runs):
    sklearn = pytest.importorskip("sklearn.metrics")
    model, rows = ignite_lm.load(runs / "single"), tiny.lines(runs / "single/predictions/valid.jsonl")
    assert list(rows[0]) == ["message", "input_score", "source", "prediction", "references", "score"]
    for line in model.metrics["thresholds"]:
        found = model.predict([row["message"] for row in rows], threshold=line["threshold"])
        right = [
            own["prediction"] == row["input_score"]
            for own, row in zip(found, rows, strict=True)
            if own["prediction"]
        ]
        assert (line["coverage"], line["accuracy"]) == pytest.approx(
            (len(right) / len(rows), sum(right) / len(right))
        )
    assert model.predict("red fox", threshold=1)[0]["prediction"] is None
    model, rows = ignite_lm.load(runs / "multi"), tiny.lines(runs / "multi/predictions/valid.jsonl")
    scores = {}
    for line in model.metrics["thresholds"]:
        found = model.predict([row["text"] for row in rows], threshold=line["threshold"])
        sides = (
            [[name in row[key] for name in ("fox", "red")] for row in own]
            for own, key in ((rows, "label"), (found, "prediction"))
        )
        scores[line["threshold"]] = sklearn.f1_score(*sides, average="micro")
        assert line["f1"] == pytest.approx(scores[line["threshold"]])
    assert scores[model.metrics["best_threshold"]] == max(scores.values())


def entities_of(model, text):
    found = transformers.pipeline("token-classification", str(model), aggregation_strategy="first")(text)
    keys = ("start", "end", "score")
    return [
        pytest.approx(
            {"type": e["entity_group"], "text": text[e["start"] : e["end"]]} | {k: e[k] for k in keys},
            abs=1e-4,
        )
        for e in found
    ]


def test_entities_are_the_pipelines(runs, cli):
    text = "  fox (red),  old blue,man"
    (found,) = printed(cli("predict", runs / "tag", text, "--json"))
    assert found["entities"] == entities_of(runs / "tag/best", text)
    assert {"red", "blue"} <= {entity["text"] for entity in found["entities"]}
    assert (
        found["prediction"]
        == cli("generate", runs / "tag", text)[1].split()
        == ["O", "B-colour", "O", "B-colour"]
    )
    assert ignite_lm.load(runs / "tag").predict(text, threshold=1)[0]["entities"] == []


@pytest.mark.hub
def test_a_hub_tagger_finds_names_beside_punctuation():
    text = 'Ada Quill moved to Oslo, then (Rome) and "Lima".'
    found = ignite_lm.load("dslim/bert-base-NER", precision="fp32").predict(text)[0]["entities"]
    assert found == entities_of("dslim/bert-base-NER", text) and len(found) == 4


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.conll", "red\nfox\n\nold\n", [["B-colour", "O"], ["O"]]),
        ("a.txt", "red\nfox\n\nold\n", [["B-colour", "O"], ["O"]]),
        ("a.txt", "red O\nfox O\n\nold B-colour\n", [["B-colour", "O"], ["O"]]),
        ("a.txt", "red fox\n\nold man\n", [["B-colour", "O"], None, ["O", "O"]]),
        ("a.csv", "sentence_id,word\n1,red\n1,fox\n2,blue\n", ["B-colour", "O", "B-colour"]),
        ("a.csv", "text,label\n(red),news\nold blue,news\n", [["B-colour"], ["O", "B-colour"]]),
        ("a.tsv", "id\ttext\n1\tred, fox\n2\told man\n", [["B-colour", "O"], ["O", "O"]]),
    ],
)
def test_a_tagger_reads_what_training_reads(runs, name, content, expected, cli):
    found = printed(
        cli("predict", runs / "tag", "--input", write(content, name), "--json", "--output", "a.parquet")
    )
    assert [row["prediction"] for row in found] == expected and pyarrow.parquet.read_table(
        "a.parquet"
    ).to_pylist() == found


def test_the_runs_own_columns_are_read_or_the_input_is_refused(runs, cli):
    file = write("review,message\nblue sun and old man,red fox and old man\n")
    assert cli("generate", runs / "single", "--input", file)[1] == "red\n"
    assert cli("generate", runs / "single/best", "--input", file, "--source", "review")[1] == "blue\n"
    assert (
        cli("export", runs / "single", "moved")[0] == 0
        and cli("generate", "moved", "--input", file)[1] == "red\n"
    )
    status, output, said = cli("generate", runs / "single", "--input", write("id,review\n1,blue sun\n"))
    assert (status, output) == (2, "") and "The run was trained on message" in said
    for arguments in (["--input", file], ["red fox"]):
        status, _, said = cli("predict", runs / "pair", *arguments)
        assert status == 2 and ("premise + hypothesis" in said or "a pair of texts" in said)
    pair, single = ignite_lm.load(runs / "pair"), ignite_lm.load(runs / "single")
    scores = [
        row["score"]
        for row in pair.predict(["red\told", ("red", "old"), {"hypothesis": "old", "premise": "red"}])
    ]
    assert scores == pytest.approx([scores[0]] * 3)
    expected = transformers.pipeline("text-classification", str(runs / "single/best"))("red\tfox")[0]["score"]
    assert [row["score"] for row in single.predict(["red\tfox", {"message": "red\tfox"}])] == pytest.approx(
        [expected] * 2
    )


def test_python_takes_what_build_takes(runs):
    datasets, pandas = pytest.importorskip("datasets"), pytest.importorskip("pandas")
    model, rows = (
        ignite_lm.load(runs / "single"),
        [{"id": n, "message": text} for n, text in enumerate(TEXTS[:2])],
    )
    for given in (
        rows,
        pandas.DataFrame(rows),
        datasets.Dataset.from_list(rows),
        tiny.write_rows("a.jsonl", rows),
    ):
        assert model.generate(given) == ["red", "blue"]
        assert [row | {"score": 0} for row in model.predict(given)] == [
            row | {"prediction": row["message"].split()[0], "score": 0} for row in rows
        ]
    assert model.generate(datasets.Dataset.from_list(rows)["message"]) == ["red", "blue"]
    with pytest.raises(InputError, match="one row or several"):
        model.predict({"message": TEXTS})
    assert model.generate(pandas.Series(["red fox", None])) == ["red", ""] and model.predict([]) == []
    chat, messages = ignite_lm.load(tiny.fit("dialogue").dir), [{"role": "user", "content": "red fox"}]
    assert (
        chat.generate(messages)
        == chat.generate([messages])
        == chat.generate([{"messages": messages}])
        == chat.generate("red fox")
    )
    assert chat.predict(messages) == [
        {"messages": messages, "prediction": chat.generate("red fox")[0], "cut": ANY}
    ]
    assert list(tiny.lines(tiny.fit("seq2seq").dir / "predictions/test.jsonl")[0]) == [
        "target",
        "source",
        "prediction",
        "references",
        "cut",
    ]


@pytest.mark.parametrize(
    ("content", "flags"),
    [
        ('message\nred fox\n\n""\nblue sun\n\n', []),
        ("red fox\n\n\nblue sun\n", ["--no-header"]),
        ("id,message\n1,red fox\n2,\n\n,\n4,blue sun\n", []),
    ],
)
def test_an_empty_cell_keeps_its_row(runs, content, flags, cli):
    result = cli("predict", runs / "single", "--input", write(content), "--json", *flags)
    assert [row["prediction"] for row in printed(result)] == [
        "red",
        None,
        None,
        "blue",
    ] and "2 of 4 rows lack" in result[2]


@pytest.mark.parametrize("command", ["generate", "predict"])
@pytest.mark.parametrize("ending", ["csv", "xlsx", "json", "jsonl", "parquet"])
def test_any_field_is_written(runs, command, ending, cli):
    row = {
        "message": "red fox",
        "source": {"site": 1},
        "prediction": "old",
        "big": 1 << 65,
        "none": {},
        "odd": "\uffff\ud800",
    }
    assert (
        cli(
            command,
            runs / "single",
            "--input",
            tiny.write_rows("a.jsonl", [row]),
            "--output",
            f"out.{ending}",
        )[0]
        == 0
    )
    if ending.startswith("json"):
        found = json.loads(Path(f"out.{ending}").read_text().strip("[]\n"))
        assert found | {"score": 0} == row | {"input_prediction": "old", "prediction": "red", "score": 0}
        return
    found = {
        "csv": lambda: next(csv.DictReader(io.StringIO(Path("out.csv").read_text()))),
        "xlsx": lambda: dict(zip(*openpyxl.load_workbook("out.xlsx").active.values, strict=True)),
        "parquet": lambda: pyarrow.parquet.read_table("out.parquet").to_pylist()[0],
    }[ending]()
    assert (found["big"], found["none"], found["prediction"]) == (
        str(1 << 65),
        "{}",
        "red",
    ) and "d800" in found["odd"].lower()


def test_what_cannot_be_written_is_refused_before_the_work(runs, cli, monkeypatch):
    monkeypatch.setattr(Classify, "guess", None)
    monkeypatch.setattr(writing, "_MOST_ROWS", 2)
    short, long = write("message\n" + "red fox\n" * 3, "a.csv"), write("message\n" + "a" * 32_768, "b.csv")
    before = tiny.contents(runs / "single")
    own = [runs / "single" / name for name in ("metrics.json", "best/config.json", "predictions/valid.jsonl")]
    for file, output, said in [
        (short, "out.xlsx", "A workbook holds 2 rows"),
        (long, "out.xlsx", "32,768 characters"),
        (short, "b.csv/x", "Cannot write b.csv/x"),
        (write('{"message": "a"}\n' * 2000 + "{", "c.jsonl"), "out.csv", "line 2001"),
        *((short, path, "belongs to a run") for path in own),
    ]:
        status, _, errors = cli("predict", runs / "single", "--input", file, "--output", output)
        assert status == 2 and said in errors
    monkeypatch.setattr("shutil.disk_usage", lambda _: type("Usage", (), {"free": 1000}))
    assert "are free" in cli("predict", runs / "single", "--input", long, "--output", "out.csv")[2]
    assert tiny.contents(runs / "single") == before and not list(Path().glob("*out*"))


def test_it_says_how_many_texts_it_cut_and_reads_standard_input(runs, cli, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO("red fox\n" + "blue sun " * 20))
    assert "1 of 2 texts were cut" in cli("predict", runs / "single", "--output", "out.txt")[2]
    assert Path("out.txt").read_text() == "red\nblue\n"
    for name in ("seq2seq", "summarize", "dialogue", "wikitext"):
        assert (
            "1 of 2 texts were cut"
            in cli("predict", tiny.fit(name, max_steps=1).dir, "red", "blue sun " * 40)[2]
        )


@pytest.mark.parametrize("ending", ["jsonl", "parquet"])
def test_more_rows_need_no_more_memory(runs, ending, cli, monkeypatch):
    monkeypatch.setattr(
        Classify, "predict_queries", lambda self, rows, *_: [{"prediction": "a", "score": 1.0}] * len(rows)
    )
    monkeypatch.setattr(Classify, "cuts", lambda *_: False)
    monkeypatch.setattr(writing, "_CHUNK", 64)
    monkeypatch.setattr("ignite_lm.running.using.trained.MANY", 64)
    peaks = []
    for count in (1000, 3000):
        write(table([("red fox " * 250,)] * count, ("message",)))
        tracemalloc.start()
        assert cli("predict", runs / "single", "--input", "data.csv", "--output", f"out.{ending}")[0] == 0
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] - peaks[0] < 1e6  # the rows that were added have 4 MB


def test_options_that_do_not_apply_are_refused(runs):
    assert isinstance(ignite_lm.load(runs / "number").predict("red")[0]["prediction"], float)
    for name, options in (
        ("number", {"threshold": 0.5}),
        ("tag", {"top_k": 2}),
        ("single", {"threshold": 80}),
    ):
        with pytest.raises(InputError, match="--t"):
            ignite_lm.load(runs / name).predict("red", **options)


def test_offsets_count_a_cells_own_line_ends(runs):
    (found,) = ignite_lm.load(runs / "tag").predict(write('text\r\n"fox\r\nred"\r\n'))
    assert found["text"] == "fox\r\nred" and found["entities"][0]["start"] == 5


def test_predictions_are_not_taken_for_labels(runs, cli):
    rows = [{"text": "fox red", "label": [[0, 3, "colour"]]}]
    cli("predict", runs / "tag", "--input", tiny.write_rows("in.jsonl", rows), "--output", "out.jsonl")
    assert read("tag", Path("out.jsonl")) == [("fox red", "B-colour O")]
    rows = [{"text": text, "label": "ab"[n % 2]} for n, text in enumerate(TEXTS)]
    cli(
        "predict",
        runs / "single",
        "--input",
        tiny.write_rows("in.jsonl", rows),
        "--source",
        "text",
        "--output",
        "out.csv",
    )
    assert [label for _, label in read("classify", Path("out.csv"))] == list("aba")


def test_parts_of_speech_are_for_the_words_as_they_were_split():
    rows = [{"tokens": [word, "'s", "red"], "tags": ["NN", "POS", "JJ"]} for word in tiny.WORDS * 2]
    run = build("tag", rows, valid_size=2, max_steps=1)
    assert [
        entity["text"]
        for entity in (run.fit() and ignite_lm.load(run.dir).predict("fox 's U.S.")[0]["entities"])
    ] == ["fox", "'s", "U.S."]


def test_a_runs_sheet_and_oddly_named_column_are_kept(cli):
    book = openpyxl.Workbook()
    for sheet in (book.active, book.create_sheet("new")):
        for row in [("title + body", "label"), *((row["text"], row["label"]) for row in ROWS["classify"])]:
            sheet.append(row)
    book.save("book.xlsx")
    (run := build("classify", Path("book.xlsx"), sheet="new", max_steps=1)).fit()
    assert len(cli("generate", run.dir, "--input", "book.xlsx")[1].split()) == 200
    assert (
        len(cli("generate", run.dir, "--input", write("id\ttitle + body\n1\tred fox\n", "a.txt"))[1].split())
        == 1
    )
