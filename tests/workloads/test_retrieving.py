"""Mined negatives, and rows that are joined by id with a corpus beside them."""

import json
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import ignite_lm
import tiny
from ignite_lm import InputError
from ignite_lm.data.search.collection import Collection
from ignite_lm.data.search.layouts import Passages
from ignite_lm.engine import mining
from ignite_lm.engine.metrics.ranking import Retriever
from ignite_lm.workloads import retrieving
from sample_files import write

RNG = random.Random(0)
PASSAGES = list(dict.fromkeys(tiny.sentence(RNG, 6, 9) for _ in range(60)))
QUERIES = [" ".join(text.split()[:4]) for text in PASSAGES[:40]]
ROWS = [{"query": query, "positive": text} for query, text in zip(QUERIES, PASSAGES, strict=False)]


def on(train=ROWS[:30], valid=ROWS[30:], **options):
    files = {
        name: tiny.write_rows(f"{name}.jsonl", rows) for name, rows in (("train", train), ("valid", valid))
    }
    return {"data": None, "eval_limit": None, "max_length": 64} | files | options


def negatives(run):
    rows = run._setup.datasets["train"].examples.rows
    return {
        row.query: [t for t, right in zip(row.texts, row.are_right, strict=True) if not right] for row in rows
    }


def beir(folder="beir"):
    tiny.write_rows(f"{folder}/queries.jsonl", ({"_id": at, "text": text} for at, text in enumerate(QUERIES)))
    corpus = (
        {"_id": f"p{at}", "title": t.split()[0], "text": t.split(" ", 1)[1]} for at, t in enumerate(PASSAGES)
    )
    tiny.write_rows(f"{folder}/corpus.jsonl", corpus)
    for split, own in (("train", range(24)), ("dev", range(24, 30)), ("test", range(30, 40))):
        lines = [f"{at}\tp{at}\t1\n{at}\tp59\t0\n" for at in own] + [f"{own[0]}\tp58\t1\n"] * (
            split == "test"
        )
        write("query-id\tcorpus-id\tscore\n" + "".join(lines), f"{folder}/qrels/{split}.tsv")
    return folder


def test_negatives_are_the_nearest_that_are_no_likely_answer():
    angles = {"q": 0, "closer": 5, "right": 30, "nearly": 33, "hard": 40, "next": 50, "far": 90, "kin": 60}
    vectors = {text: [np.cos(np.radians(own)), np.sin(np.radians(own))] for text, own in angles.items()}
    rows = [Passages("q", ["right"], [True], "a"), Passages("far", ["kin"], [True], "a")]
    collection = Collection([*rows, *map(Passages.alone, angles)])
    found = mining.negatives(
        collection, Retriever(lambda texts, _: np.array([vectors[text] for text in texts])), 4
    )[0]
    assert [collection.passages[at] if at >= 0 else None for at in found] == ["hard", "next", "far", None]


@pytest.mark.parametrize("together", [1000, 12])
def test_negatives_are_training_passages_that_no_row_calls_right(together, monkeypatch):
    monkeypatch.setattr(retrieving, "_MINED_TOGETHER", together)
    train = [*ROWS[:30], ROWS[0] | {"positive": PASSAGES[0] + " red"}]
    found = negatives(tiny.build("embed", **on(train), mine_negatives=3))
    assert set().union(*found.values()) <= {row["positive"] for row in train}
    assert all(row["positive"] not in found[row["query"]] for row in train)
    assert {len(set(own)) for own in found.values()} == {3}


def test_a_resume_keeps_its_negatives_with_no_retriever_and_no_cache():
    tiny.fit("embed", **on(), run_dir="retriever")
    options = on(mine_negatives=2, retriever="retriever", cache_dir="cache")
    whole = tiny.fit("embed", **options, run_dir="whole")
    assert negatives(whole) != negatives(tiny.build("embed", **options | {"retriever": "none"}))
    tiny.interrupted(3, name="embed", **options, run_dir="cut")
    shutil.rmtree("retriever"), shutil.rmtree("cache")
    assert negatives(tiny.fit("embed", **options, run_dir="cut")) == negatives(whole)
    torch.testing.assert_close(tiny.last_weights("cut"), tiny.last_weights("whole"), atol=0, rtol=0)


def test_another_querys_negative_is_none_for_a_query_of_its_class():
    rows = [row | {"kind": "abc"[at % 3]} for at, row in enumerate(ROWS[:12])]
    options = {"class_column": "kind", "mine_negatives": 2, "batch_size": 12, "max_steps": 1}
    run = tiny.fit("embed", **on(rows, rows[:0] + [r | {"kind": "d"} for r in ROWS[30:]]), **options)
    kinds = {row["positive"]: row["kind"] for row in rows}
    every = [*kinds, *(text for own in negatives(run).values() for text in own)]
    expected = np.mean([1 + sum(kinds[text] != row["kind"] for text in every) for row in rows])
    assert tiny.curve(run.dir, "train/candidates") == [pytest.approx(expected)]


def test_judgments_are_joined_by_id_and_the_whole_corpus_is_searched(cli):
    trec = pytest.importorskip("pytrec_eval")
    run = tiny.fit("embed", data=beir(), eval_limit=None, max_length=64, mine_negatives=40, run_dir="run")
    assert set().union(*negatives(run).values()) == {*PASSAGES[:24], *PASSAGES[40:]} - {PASSAGES[58]}
    scores, model = tiny.metrics("run")["test"], ignite_lm.load("run", precision="fp32")
    assert (scores["queries"], scores["passages"]) == (10, len(PASSAGES))
    judged = {
        QUERIES[at]: {PASSAGES[at]: 1} | ({PASSAGES[58]: 1} if at == 30 else {}) for at in range(30, 40)
    }
    names = {
        "ndcg_at_10": "ndcg_cut_10",
        "recall_at_1": "recall_1",
        "recall_at_10": "recall_10",
        "mrr": "recip_rank",
    }
    evaluator = trec.RelevanceEvaluator(judged, {"ndcg_cut.10", "recall.1,10", "recip_rank"})
    corpus = Collection(map(Passages.alone, PASSAGES)).passages  # in the order that breaks ties
    for prefix, by in (("", "vectors"), ("fused_", "both"), ("bm25_", "words")):
        found = model.search(list(judged), corpus, 60, by)
        ranked = {
            row["text"]: {hit["text"]: -float(at) for at, hit in enumerate(row["hits"])} for row in found
        }
        expected = evaluator.evaluate(ranked).values()
        for ours, theirs in names.items():
            assert scores[prefix + ours] == pytest.approx(np.mean([own[theirs] for own in expected]))

    whole = {"queries": {text: text for text in judged}, "corpus": {text: text for text in PASSAGES}}
    whole |= {"relevant_docs": {query: list(own) for query, own in judged.items()}, "mode": "text"}
    write(json.dumps(whole, indent=1), "llama.json")
    for name in ("llama.json", "beir/qrels/test.tsv"):
        again = cli("evaluate", "run", "--test", name, "--precision", "fp32", "--json")[1]
        assert json.loads(again)["test"] == pytest.approx(scores, rel=1e-4)


@pytest.mark.parametrize(
    ("file", "text", "said"),
    [
        ("qrels/train.tsv", "query-id\tcorpus-id\tscore\n0\tgone\t1\n", "judges the passage gone"),
        ("qrels/train.tsv", "query-id\tcorpus-id\tscore\n0\tp0\tyes\n", "the score is 'yes'"),
        ("qrels/train.tsv", "q0\tp0\t1\nq1\tp1\t1\n", "header"),
        ("queries.jsonl", '{"question": "red"}\n', "needs the fields _id and text"),
        ("corpus.jsonl", None, "needs .*corpus.jsonl"),
    ],
)
def test_judgments_that_cannot_be_joined(file, text, said):
    path = Path(beir(), file)
    path.write_text(text) if text else path.unlink()
    with pytest.raises(InputError, match=said):
        tiny.build("embed", data="beir")


def test_a_changed_corpus_is_other_data():
    tiny.interrupted(3, name="embed", data=beir(), run_dir="run")
    with Path("beir/corpus.jsonl").open("a") as file:
        file.write('{"_id": "new", "text": "red"}\n')
    with pytest.raises(InputError, match="other data|differ|not what"):
        tiny.fit("embed", data="beir", run_dir="run")


def test_an_export_is_scored_on_other_judgments_and_a_corpus_is_no_validation_rows(cli):
    run = tiny.fit("embed", data=beir(), eval_limit=None, run_dir="run")
    assert "6 valid" in run._setup.describe()["Data"]
    shutil.copytree("run/best", "copy")
    assert cli("evaluate", "copy", "--test", "beir/qrels/test.tsv")[0] == 0
    assert "was trained on" in cli("evaluate", "copy", "--test", "beir/qrels/train.tsv")[2]
    assert "Name one file in its qrels/" in cli("evaluate", "copy", "--test", "beir")[2]


def test_a_model_that_has_diverged_is_called_so(cli):
    run = tiny.build("embed", **on())
    run.model.get_input_embeddings().weight.data.fill_(torch.nan)
    run.objective.export(Path("model"), run.tokenizer)
    assert "not finite" in cli("evaluate", "model", "--test", "valid.jsonl")[2]
