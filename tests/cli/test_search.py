"""`search`, against a plain calculation with sentence-transformers and bm25s."""

import json
import random
import shutil
from pathlib import Path

import numpy as np
import pytest

import ignite_lm
import tiny
from ignite_lm import InputError
from ignite_lm.data.search import corpus
from ignite_lm.running.using.trained import Trained
from sample_files import table, write

RNG = random.Random(0)
PASSAGES = list(dict.fromkeys(tiny.sentence(RNG, 3, 7) for _ in range(150)))
QUERIES = ["red fox", "cold rain comes", "zebra"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    run = tmp_path_factory.mktemp("search") / "run"
    return tiny.fit("embed", run_dir=run, max_length=64, query_prompt="old ", passage_prompt="sun ").dir


@pytest.fixture
def model(folder):
    return ignite_lm.load(folder, precision="fp32", cache_dir="cache")


@pytest.fixture
def embedded(monkeypatch):
    seen, own = [], Trained._embedded

    def noting(self, texts, prompt):
        seen.extend(text for text in texts if prompt == "passage" and text != ".")
        return own(self, texts, prompt)

    monkeypatch.setattr(Trained, "_embedded", noting)
    return seen


@pytest.mark.parametrize("by", ["vectors", "words", "both"])
def test_hits_are_those_of_a_plain_calculation(by, model, folder):
    library, bm25s = pytest.importorskip("sentence_transformers"), pytest.importorskip("bm25s")
    plain, index = library.SentenceTransformer(str(folder / "best")), bm25s.BM25()
    cosines = plain.similarity(plain.encode_query(QUERIES), plain.encode_document(PASSAGES)).numpy()
    index.index([text.split() for text in PASSAGES], show_progress=False)
    for row, query, own in zip(model.search(QUERIES, PASSAGES, 7, by), QUERIES, cosines, strict=True):
        scores = {"vectors": own, "words": index.get_scores(query.split()), "both": np.zeros(len(own))}
        for name in ("vectors", "words"):
            for rank, at in enumerate(np.argsort(-scores[name], kind="stable")[:100], 1):
                scores["both"][at] += 30.5 / (60 + rank) * (name == "vectors" or scores[name][at] > 0)
        expected = sorted((score for score in scores[by] if score or by != "words"), reverse=True)[:7]
        assert [hit["score"] for hit in row["hits"]] == pytest.approx(expected, abs=1e-5)
        assert [scores[by][PASSAGES.index(hit["text"])] for hit in row["hits"]] == pytest.approx(
            expected, abs=1e-5
        )


def test_a_table_a_text_file_and_a_folder_give_the_same_hits(model):
    texts = PASSAGES[:20]
    write(table([(at, text) for at, text in enumerate([*texts, ""])], ("id", "Body")), "rows.csv")
    write("\n\n".join(texts), "lines.txt")
    for at, text in enumerate(texts):
        write(text, f"documents/{at % 2}/{at}.md")
    write("red fox", "documents/.git/note.txt")
    rows, lines, documents = (
        model.search("red fox", name, 50, "vectors")[0]["hits"]
        for name in ("rows.csv", "lines.txt", "documents")
    )
    order = [int(hit["id"]) for hit in rows]
    assert sorted(order) == list(range(20)) and rows[0].keys() == {"id", "Body", "score"}
    assert [hit["line"] for hit in lines] == [2 * at + 1 for at in order]
    assert [(hit["file"], hit["part"]) for hit in documents] == [
        (f"{at % 2}/{at}.md", texts[at]) for at in order
    ]


@pytest.mark.parametrize("by", ["vectors", "words", "both"])
def test_a_long_passage_is_found_by_its_best_part(by, folder):
    model = ignite_lm.load(folder, precision="fp32", query_prompt="sun ")
    long = ". ".join([*PASSAGES[:60], "zebra yak", *PASSAGES[60:70]])
    [part] = [own for own in corpus.parts(long, model.workload.searcher().fits) if "zebra" in own]
    [hit] = model.search(part, [*PASSAGES[70:], long], 1, by)[0]["hits"]
    assert (hit["text"], hit["part"]) == (long, part) and len(part) < len(long) / 4


@pytest.mark.parametrize(
    "text", ["a b. " * 900, "x" * 5000, "語。" * 999, "a\n\n" * 700 + "b" * 300], ids=range(4)
)
def test_parts_fit_and_lose_nothing(text):
    found = list(corpus.parts(text.strip(), lambda own: len(own) <= 100))
    assert max(map(len, found)) <= 100 and "".join("".join(found).split()) == "".join(text.split())
    assert len(found) < len(text) / 25


def test_only_what_has_changed_is_embedded(model, folder, embedded):
    write("\n".join(PASSAGES[:30]), "lines.txt")
    first = model.search("red fox", "lines.txt")
    assert ignite_lm.load(folder, precision="fp32", cache_dir="cache").search("red fox", "lines.txt") == first
    assert embedded == PASSAGES[:30]
    write("\n".join(changed := [PASSAGES[40], *PASSAGES[:29][::-1]]), "lines.txt")
    found = model.search("red fox", "lines.txt", 30, "vectors")[0]["hits"]
    assert embedded[30:] == [PASSAGES[40]] and len(list(Path("cache").rglob("vectors.npy"))) == 1
    fresh = ignite_lm.load(folder, precision="fp32").search("red fox", changed, 30, "vectors")[0]["hits"]
    assert [hit["text"] for hit in found] == [hit["text"] for hit in fresh]


def test_another_model_does_not_get_those_vectors(model, folder, embedded):
    model.search("red", PASSAGES[:5])
    other = ignite_lm.load(folder, precision="fp32", cache_dir="cache")
    other.model.get_input_embeddings().weight.data[-1, -1] += 1e-6
    other.search("red", PASSAGES[:5])
    ignite_lm.load(folder, precision="fp32", cache_dir="cache", passage_prompt="a ").search(
        "red", PASSAGES[:5]
    )
    assert len(embedded) == 15


def test_the_command_prints_or_writes_a_row_for_each_query(folder, model, cli):
    write(table([("Sun", text, 0.5) for text in PASSAGES[:9]], ("title", "text", "score")), "rows.csv")
    write(table([(1, "red fox"), (2, "")], ("id", "query")), "asked.csv")
    command = ["search", folder, "--corpus", "rows.csv", "--precision", "fp32", "--top-k", 2]
    [expected] = model.search("red fox", "rows.csv", 2)
    assert expected["hits"][0].keys() == {"title", "text", "input_score", "part", "score"}
    assert json.loads(cli(*command, "red fox", "--json")[1]) == expected
    lines = cli(*command, "red fox")[1].splitlines()
    assert len(lines) == 2 and expected["hits"][0]["text"] in lines[0]
    for name in ("out.jsonl", "out.parquet", "out.csv"):
        assert cli(*command, "--input", "asked.csv", "--output", name)[0] == 0
    assert [(row["id"], row["hits"]) for row in tiny.lines("out.jsonl")] == [
        ("1", expected["hits"]),
        ("2", []),
    ]


@pytest.mark.parametrize(
    ("more", "said"),
    [
        (["--corpus", "lost.csv"], "no file or folder"),
        (["--corpus", "rows.csv"], "--corpus-column"),
        (["--corpus", "rows.csv", "empty.txt"], "taken as a query"),
        (["--corpus", "latin.txt"], "--corpus-encoding"),
        (["--corpus", "empty.txt"], "has no text"),
        (["--corpus", "pictures"], "has no .txt"),
        (["--corpus", "rows.csv", "--output", "rows.csv"], "the input"),
        (["--corpus", "rows.csv", "--output", "hits.npy"], "no table"),
    ],
)
def test_what_cannot_be_searched_is_refused(more, said, folder, cli):
    write(table([("red", "fox")], ("left", "right")), "rows.csv")
    write("\n \n", "empty.txt"), write("x", "pictures/a.png")
    Path("latin.txt").write_bytes("café".encode("cp1252"))
    status, _, errors = cli("search", folder, "red", *more)
    assert status == 2 and said in errors


def test_a_table_of_questions_and_answers_is_searched_by_both(model):
    rows = [
        {"Q": "red fox", "A": "Yes."},
        {"Q": "cold rain", "A": "Yes."},
        {"Q": "old man", "A": "It rains."},
    ]
    assert {hit["Q"] for hit in model.search("rain", rows, by="words")[0]["hits"]} == {"cold rain", "old man"}


def test_a_model_without_vectors_is_refused():
    with pytest.raises(InputError, match="needs vectors"):
        ignite_lm.load(tiny.fit("summarize", max_steps=1).dir).search("red", ["fox"])


def test_embed_refuses_texts_alone_and_a_single_class():
    write('He said "hello\nRed, he said.\n' * 20, "passages.txt")
    with pytest.raises(InputError, match="use `search"):
        tiny.build("embed", data="passages.txt")
    file = tiny.write_rows("rows.jsonl", [{"text": text, "label": "a"} for text in PASSAGES])
    with pytest.raises(InputError, match="one class"):
        tiny.build("embed", data=file)


def test_a_person_is_shown_the_text_that_was_found(folder, cli):
    write(table([("red fox", "https://example.com/a/longer/field")], ("text", "url")), "rows.csv")
    assert cli("search", folder, "fox", "--corpus", "rows.csv")[1].split()[1:] == ["red", "fox"]


@pytest.mark.parametrize(("fused", "by"), [(0.4, "vectors"), (0.5, "both")])
def test_a_run_searches_in_the_way_that_its_validation_found_better(fused, by, folder):
    scores = tiny.metrics(shutil.copytree(folder, "run"))
    scores["valid"] |= {"ndcg_at_10": 0.5, "fused_ndcg_at_10": fused}
    Path("run/metrics.json").write_text(json.dumps(scores))
    model = ignite_lm.load("run")
    assert model.search(QUERIES, PASSAGES) == model.search(QUERIES, PASSAGES, by=by)
