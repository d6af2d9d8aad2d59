"""Every file, column and row is used, named or refused."""

import io
import json
import random
import re
import zipfile
from pathlib import Path

import openpyxl
import pytest

import tiny
from ignite_lm import InputError
from ignite_lm.config.schema import DialogueConfig, WikitextConfig
from ignite_lm.data.files.splits import Splits, find_splits
from ignite_lm.data.source import Source
from ignite_lm.data.text.passages import read_passages
from sample_files import read_splits, table, write


def split_files(*names, folder="data"):
    for name in names:
        write("x", f"{folder}/{name}")
    files = find_splits(WikitextConfig(data=folder), dict).files
    return {split: {path.relative_to(folder).as_posix() for path in paths} for split, paths in files.items()}


def pairs(content, name="data.csv", **options):
    data = read_splits(Source.of(DialogueConfig(**options), Splits("", {"valid": [write(content, name)]})))
    return [(each.source, *each.references) for each in data.rows["valid"]]


def text(content, name, **options):
    return "".join(passage.text for passage in read_passages(write(content, name), WikitextConfig(**options)))


@pytest.mark.parametrize(
    "names",
    [
        ["The Girl on the Train.txt", "Emma.txt", "Dracula.txt"],
        ["training/a.txt", "hr/a.txt", "sales/a.txt"],
        ["2021-03-04-training.txt", "post-a.txt"],
        ["a.md", "b.md", "requirements.txt"],
        ["Dog.txt", "Dog Training.txt", "Cats.txt"],
        ["2024-01-01.txt", "2024-01-06 training.txt"],
        ["Notice of annual meeting.txt", "License to Kill.txt", "Copying DNA.txt", "other.txt"],
        ["The Girl on the Train.txt", "Emma.md"],
    ],
)
def test_a_collection_trains_on_all_its_documents(names):
    assert split_files("README.md", "LICENSE", "NOTICE", "COPYING", *names) == {"train": set(names)}


@pytest.mark.parametrize(
    "names",
    [
        ["bus.txt", "car.txt", "train.txt"],
        ["training/a.txt", "testing/a.txt", "sales/a.txt"],
        ["training_videos.csv", "sales.csv"],
    ],
)
def test_real_doubt_about_a_folder_names_the_option(names):
    with pytest.raises(InputError, match="a split, or data like.*--train"):
        split_files(*names)


@pytest.mark.parametrize(
    ("used", "beside"),
    [
        (["a.parquet", "b.parquet"], ["CHANGELOG.md", "notes.md"]),
        (["corpus.txt"], ["LICENSE-DATA", "README.en.md"]),
        (["news_train.csv"], ["sample_submission.csv"]),
        (["train/a.txt", "test/b.txt"], ["docs/about.txt"]),
    ],
)
def test_notes_beside_the_data_are_named_and_not_trained_on(used, beside):
    assert set().union(*split_files(*used, *beside).values()) == set(used)
    assert find_splits(WikitextConfig(data="data"), dict).left_out == [f"data/{name}" for name in beside]


def test_a_file_beside_its_own_test_part_is_the_training_split():
    assert split_files("corpus.txt", "corpus_test.txt") == {
        "train": {"corpus.txt"},
        "test": {"corpus_test.txt"},
    }


def test_each_file_of_a_random_folder_is_used_once_or_named(capsys):
    rng, used = random.Random(0), 0
    stems = [
        "train",
        "dev",
        "test",
        "Test of Time",
        "wiki.train",
        "wiki.valid",
        "a",
        "b",
        "notice 1",
        "vocab",
        "__x",
    ]
    folders = ["", "", "", "train/", "test/", "hr/", "training/"]
    for number in range(300):
        endings = rng.sample([".txt", ".txt", ".md", ".csv", ".jsonl", ".pdf", "", ".txt.gz", ".tgt"], 2)
        inner = rng.sample(folders, rng.randint(1, 2))
        names = {
            rng.choice(inner) + rng.choice(stems) + rng.choice(endings) for _ in range(rng.randint(1, 6))
        }
        names -= {name.split("/")[0] for name in names if "/" in name}
        try:
            found = split_files(*names, folder=f"d{number}")
        except InputError as error:
            assert re.search("--(train|valid|test)", str(error))
            continue
        every = [name for files in found.values() for name in files]
        left_out = find_splits(WikitextConfig(data=f"d{number}"), dict).left_out
        assert sorted(every + [name.split("/", 1)[1] for name in left_out]) == sorted(names)
        used += 1
    assert used > 150


def test_each_row_and_column_of_a_random_table_is_used_or_reported(capsys):
    rng, read = random.Random(0), 0
    headers = [
        ("source", "target"),
        ("summary", "article"),
        ("body", "summary"),
        ("Q", "id", "A", "note"),
        None,
    ]
    for number in range(200):
        header = rng.choice(headers)
        rows = [
            [
                f"{tiny.sentence(rng, 1, 5)} r{n}c{c}" * (rng.random() > 0.1)
                for c in range(len(header or "ab"))
            ]
            for n in range(rng.randint(1, 8))
        ]
        rows = [row for row in rows if any(row)] or [["a b c"] * len(header or "ab")]
        as_json = header and rng.random() < 0.5
        content = (
            "".join(json.dumps(dict(zip(header, row, strict=True))) + "\n" for row in rows)
            if as_json
            else table(rows[not header :], header or rows[0])
        )
        path = write(content, f"{number}.{'jsonl' if as_json else 'csv'}")
        try:
            data = read_splits(Source.of(DialogueConfig(), Splits("", {"valid": [path]})))
        except InputError as error:
            assert re.search("--source|--no-header|header", str(error))
            continue
        account, said = data.accounts["valid"], capsys.readouterr().err
        assert header and account["rows"] == len(data.rows["valid"]) == len(rows) - account["skipped"]
        assert sorted([*account["columns"].values(), *account["unused_columns"]]) == sorted(header)
        assert (f"skipped {account['skipped']} rows" in said) == bool(account["skipped"])
        read += 1
    assert read > 120


def test_the_opening_lines_and_config_json_account_for_the_input(cli):
    rows = [
        ("1", "red fox " * 30, "old", "sun"),
        ("2", "blue", "", "sun"),
        *[(n, f"tall {n}", "tree", "sun") for n in range(3, 9)],
    ]
    write(table(rows, ("id", "source", "target", "note")), "data/train.csv")
    write("x", "data/cover.png")
    status, output, _ = cli(*tiny.flags("seq2seq", data="data", run_dir="run"))
    assert status == 0 and re.search(r"Files +train: train.csv\nLeft out +data/cover.png\n", output)
    assert re.search(
        r"source: source, target: target; unused: id, note\nRows +7 kept, 1 of them cut, 1 skipped", output
    )
    stored = json.loads(Path("run/config.json").read_text())["data"]
    assert (stored["files"], stored["left_out"]) == ({"train": ["data/train.csv"]}, ["data/cover.png"])
    assert stored["splits"]["train"]["unused_columns"] == ["id", "note"]


def test_known_names_decide_in_any_order():
    for header in ("summary,article", "answer,question"):
        assert pairs(f"{header}\nShort.,A long article.\n") == [("A long article.", "Short.")]
    assert pairs("id,question,reply\n1,Why?,So.\n") == [("Why?", "So.")]


@pytest.mark.parametrize("header", ["id,text", "label,text", "number,review", "summary,title", "en,de"])
def test_columns_that_their_names_do_not_settle_are_asked_about(header):
    with pytest.raises(InputError, match="(?s)Which is the source.*A row: .*A fine film.*--source"):
        pairs(f"{header}\n1,A fine film.\n{'0' if 'label' in header else '2'},A dull film.\n")


@pytest.mark.parametrize(
    "rows",
    [
        [("good morning", "bonjour"), ("thank you very much", "merci beaucoup")],
        [("你好吗？", "很好。"), ("谢谢。", "不客气。")],
        [("hot", "cold"), ("up", "down")],
    ],
)
def test_a_first_row_is_never_lost_as_a_header(rows):
    content = "".join(f"{source}\t{target}\n" for source, target in rows)
    with pytest.raises(InputError, match="--no-header"):
        pairs(content, "data.tsv")
    assert pairs(content, "data.tsv", no_header=True) == rows
    one_column = "".join(f"{source}\n" for source, _ in rows)
    with pytest.raises(InputError, match="--no-header"):
        text(one_column, "one.csv")
    assert text(one_column, "one.csv", no_header=True) == one_column


def test_naming_one_of_two_columns_settles_the_other():
    assert pairs("before,after\nhe go home,he goes home\n", target="after") == [
        ("he go home", "he goes home")
    ]


@pytest.mark.parametrize("field", ["data", "rows", "records"])
@pytest.mark.parametrize("count", [1, 2])
def test_rows_stay_rows(field, count):
    row = json.dumps({"source": "a", "target": "b", field: [{"source": "x", "target": "y"}]}) + "\n"
    assert pairs(row * count, "data.jsonl") == [("a", "b")] * count


def workbook(**sheets):
    book = openpyxl.Workbook(write_only=True)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(content := io.BytesIO())
    return content.getvalue()


TWO = [("a", "c"), ("b", "d")]


@pytest.mark.parametrize(
    "whole",
    [
        {"source": ["a", "b"], "target": ["c", "d"]},
        {"source": {"0": "a", "1": "b"}, "target": {"0": "c", "1": "d"}},
        {"0": {"source": "a", "target": "c"}, "1": {"source": "b", "target": "d"}},
        {"columns": ["source", "target"], "index": [0, 1], "data": TWO},
        {"version": 1, "data": [{"source": a, "target": b} for a, b in TWO]},
    ],
)
@pytest.mark.parametrize("indent", [None, 2])
def test_json_by_columns_and_as_pandas_writes_it(whole, indent):
    assert pairs(json.dumps(whole, indent=indent), "data.json") == TWO


def test_an_index_a_list_of_texts_and_a_read_me_sheet():
    assert text(",text\n0,one\n1,two\n", "a.csv") == text('["one", "two"]', "a.json") == "one\ntwo\n"
    assert pairs(workbook(Start=[["Read me first."]], Rows=[("source", "target"), *TWO]), "a.xlsx") == TWO
    both = workbook(One=[("source", "target"), *TWO[:1]], Two=[("source", "target"), *TWO[1:]])
    with pytest.raises(InputError, match="One, Two.*--sheet"):
        pairs(both, "b.xlsx")
    assert pairs(both, "b.xlsx", sheet="Two") == TWO[1:]


def test_failed_downloads_and_word_files_are_called_what_they_are(capsys):
    with pytest.raises(InputError, match="Git LFS pointer.*git lfs pull"):
        tiny.build(data=write("version https://git-lfs.github.com/spec/v1\noid sha256:01\nsize 9\n", "a.txt"))
    with pytest.raises(InputError, match="b.txt is an HTML page, as a failed download is"):
        find_splits(WikitextConfig(data=str(write("\n<!DOCTYPE html>\n<html>", "b.txt"))), dict)
    with zipfile.ZipFile("c.docx", "w") as file:
        file.writestr("word/document.xml", "<a/>")
    for name in ("wikitext", "seq2seq"):
        with pytest.raises(InputError, match="a Word document. Save it as plain text"):
            tiny.build(name, data="c.docx")


def test_eval_only_scores_the_whole_file():
    model, file = tiny.fit().dir / "best", tiny.DATA["text"] / "test.txt"
    scores = tiny.build(model=model, eval_only=True, data=file).fit()["valid"]
    assert scores["bytes"] == file.stat().st_size


def test_many_small_files_share_the_cache_and_give_the_same_stream(cli, monkeypatch):
    from ignite_lm.data.text import corpus

    rng = random.Random(0)
    for number in range(300):
        write(tiny.sentence(rng), f"many/{number}.txt")

    def streams(cache):
        found = tiny.workload(data="many", cache_dir=cache)._streams
        return {
            split: (stream.read(0, len(stream)).tolist(), stream.words) for split, stream in found.items()
        }

    together = streams("cache")
    assert len(list(Path("cache/tokens").iterdir())) == 1
    monkeypatch.setattr(corpus, "_GROUP_FILES", 1)
    assert streams("apart") == together
    write("mine", "cache/tokens/notes.txt")
    assert (
        "tokenizers" in cli("cache", "--cache-dir", "cache")[1]
        and cli("cache", "--cache-dir", "cache", "--clear")[0] == 0
    )
    assert [path.name for path in Path("cache").rglob("*") if path.is_file()] == ["notes.txt"]


@pytest.mark.parametrize("limit", [None, 3])
def test_the_workloads_hold_out_the_same_rows(limit):
    file = tiny.pairs("all.jsonl", *((f"red {n % 30}", f"fox {n}") for n in range(50)))
    options = {"data": file, "test_size": 6, "eval_limit": limit}
    found = (tiny.workload("dialogue", generate=True, **options), tiny.workload("seq2seq", **options))
    first, second = ({example["source"] for example in each.datasets["test"].examples} for each in found)
    assert first == second and len(first) == (limit or 6)
