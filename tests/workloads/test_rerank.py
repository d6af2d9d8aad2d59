"""`rerank` and `search --reranker`, against sentence-transformers' CrossEncoder and trec_eval."""

import json
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from tokenizers import Tokenizer

import ignite_lm
import tiny
from ignite_lm import InputError
from ignite_lm.data.search.collection import Collection
from ignite_lm.data.search.layouts import Passages
from ignite_lm.engine import mining
from ignite_lm.engine.metrics.ranking import Retriever
from ignite_lm.engine.objectives.relevance import targets_of

RNG = random.Random(0)
TEXTS = list(dict.fromkeys(tiny.sentence(RNG, 6, 12) for _ in range(64)))
ROWS = [{"query": " ".join(text.split()[:3]), "positive": text} for text in TEXTS]
PAIRS = [("red fox", "old man walks " * 30), ("sun", "tall tree falls"), ("cold rain " * 30, "sun " * 30)]


def on(folder, train=ROWS[:24], valid=ROWS[24:]):
    each = (("train", train), ("valid", valid))
    return {"data": None, "eval_limit": None} | {
        n: tiny.write_rows(folder / f"{n}.jsonl", own) for n, own in each
    }


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rerank")
    retriever = tiny.fit("embed", **on(folder), max_length=64, run_dir=folder / "embed").dir
    options = {"retriever": str(retriever), "run_dir": folder / "rerank", "max_steps": 20, "max_length": 48}
    return retriever, tiny.fit("rerank", **on(folder), **options).dir


def cross_encoder(folder):
    return pytest.importorskip("sentence_transformers").CrossEncoder(str(folder), device="cpu")


def test_predictions_are_those_of_a_cross_encoder_and_of_the_onnx_export(runs, cli):
    expected = cross_encoder(runs[1] / "best").predict(PAIRS)
    model = ignite_lm.load(runs[1], precision="fp32")
    for rows in (PAIRS, list(map("\t".join, PAIRS)), [{"question": q, "passage": p} for q, p in PAIRS]):
        assert [row["prediction"] for row in model.predict(rows)] == pytest.approx(expected, abs=1e-5)
    assert model.predict([{"query": "red", "positive": ""}])[0]["prediction"] is None
    onnxruntime = pytest.importorskip("onnxruntime")
    assert cli("export", runs[1], "out", "--format", "onnx")[0] == 0
    encoded = Tokenizer.from_file("out/tokenizer.json").encode_batch(
        [(q.strip(), p.strip()) for q, p in PAIRS]
    )
    fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
    feed = {name: [getattr(each, field) for each in encoded] for name, field in fields.items()}
    [logits] = onnxruntime.InferenceSession("out/model.onnx").run(None, feed)
    np.testing.assert_allclose(1 / (1 + np.exp(-logits[:, 0])), expected, atol=1e-5)


@pytest.mark.parametrize("has_scores", [False, True])
def test_loss_and_gradients_are_those_of_its_binary_cross_entropy(has_scores, runs):
    rows = [row | ({"similarity": 1.0 + at % 5} if has_scores else {}) for at, row in enumerate(ROWS[-8:])]
    options = {"model": runs[1] / "best", "lr": 0.0, "max_grad_norm": 0.0, "max_steps": 1, "freeze_layers": 0}
    options |= {"freeze_embeddings": False} | (
        {"mine_negatives": None, "score_column": "similarity"} if has_scores else {}
    )
    files = on(Path(), rows) | {"valid": "train.jsonl"}
    run, gradients = tiny.build("rerank", **files, **options), {}
    named = run.model.named_parameters
    tiny.at_step(run, 1, lambda: gradients.update({name: param.grad.clone() for name, param in named()}))
    run.fit()
    mined = run._setup.datasets["train"].examples.rows
    pairs = [(row.query, text) for row in mined for text in row.texts]
    targets = [(row["similarity"] - 1) / 4 for row in rows] if has_scores else [1.0, 0, 0] * 8
    theirs = cross_encoder(runs[1] / "best")
    logits = theirs.model(
        **theirs.tokenizer(pairs, padding=True, truncation=True, return_tensors="pt")
    ).logits
    (loss := torch.nn.BCEWithLogitsLoss()(logits[:, 0], torch.tensor(targets))).backward()
    assert tiny.curve(run.dir, "train/loss") == [pytest.approx(loss.item(), rel=1e-5)]
    expected = {name: param.grad for name, param in theirs.model.named_parameters()}
    torch.testing.assert_close(gradients, expected, atol=1e-6, rtol=1e-4)
    if has_scores:
        pearson = np.corrcoef(logits[:, 0].sigmoid().detach(), targets)[0, 1]
        assert tiny.metrics(run.dir)["valid"]["pearson"] == pytest.approx(pearson, abs=1e-3)


def test_search_reorders_its_first_hits_and_the_scores_are_of_that_search(runs, cli):
    trec, judged = pytest.importorskip("pytrec_eval"), {}
    for row in ROWS[24:]:
        judged.setdefault(row["query"], {})[row["positive"]] = 1
    corpus = Collection(map(Passages.alone, TEXTS[24:])).passages  # in the order that breaks ties
    model, theirs = ignite_lm.load(runs[0], precision="fp32"), cross_encoder(runs[1] / "best")
    plain, reranked = (model.search(list(judged), corpus, 20, reranker=own) for own in (None, runs[1]))
    for before, after in zip(plain, reranked, strict=True):
        expected = theirs.rank(before["text"], [hit["text"] for hit in before["hits"]])
        assert [hit["score"] for hit in after["hits"]] == pytest.approx(
            [e["score"] for e in expected], abs=1e-5
        )
    scores = tiny.metrics(runs[1])["valid"]
    evaluator = trec.RelevanceEvaluator(judged, {"ndcg_cut.10", "recip_rank"})
    for prefix, found in (("retrieved_", plain), ("", reranked)):
        ranked = {
            row["text"]: {hit["text"]: -float(at) for at, hit in enumerate(row["hits"])} for row in found
        }
        expected = evaluator.evaluate(ranked).values()
        for ours, name in (("ndcg_at_10", "ndcg_cut_10"), ("mrr", "recip_rank")):
            assert scores[prefix + ours] == pytest.approx(np.mean([own[name] for own in expected]))
    Path("corpus.txt").write_text("\n".join(corpus))
    options = ("--corpus", "corpus.txt", "--precision", "fp32", "--top-k", 2, "--json")
    output = cli("search", runs[0], reranked[0]["text"], "", "--reranker", runs[1] / "best", *options)[1]
    first, empty = map(json.loads, output.splitlines())
    assert [hit["text"] for hit in first["hits"]] == [hit["text"] for hit in reranked[0]["hits"][:2]]
    assert empty["hits"] == []


def test_texts_with_a_class_are_ranked_among_each_other():
    rows = [
        {"text": f"{word} {text}", "label": word}
        for word, text in zip(tiny.WORDS[:4] * 12, TEXTS, strict=False)
    ]
    run = tiny.fit("rerank", **on(Path(), rows[:32], rows[32:]))
    examples = run._setup.datasets["train"].examples
    for row, example in zip(examples.rows, examples, strict=True):
        assert targets_of(example["about"]) == [1, *(text.split()[0] == row.group for text in row.texts)]
    predicted = tiny.lines(run.dir / "predictions/valid.jsonl")
    assert len(predicted) == 16 and all(row["prediction"] != row["source"] for row in predicted)
    right = np.mean([row["prediction"].split()[0] == row["label"] for row in predicted])
    assert tiny.metrics(run.dir)["valid"]["recall_at_1"] == pytest.approx(right)


def test_what_is_refused(runs):
    with pytest.raises(InputError, match="No query has a wrong passage"):
        tiny.build("rerank", **on(Path()), mine_negatives=0)
    with pytest.raises(InputError, match="needs vectors"):
        tiny.build("rerank", **on(Path()), retriever=str(runs[1]))
    with pytest.raises(InputError, match="Name a `rerank` run"):
        ignite_lm.load(runs[0]).search("red", TEXTS, reranker=runs[0])
    with pytest.raises(InputError, match="Put a tab between them"):
        ignite_lm.load(runs[1]).predict("red fox")


def test_a_model_is_scored_with_no_training_and_from_any_folder(runs, cli, monkeypatch):
    folder = runs[1].parent
    options = {"model": runs[1] / "best", "eval_only": True, "max_steps": None, "mine_negatives": None}
    found = tiny.fit("rerank", **on(Path()), retriever=str(runs[0]), **options)
    assert tiny.metrics(found.dir)["valid"] == pytest.approx(tiny.metrics(runs[1])["valid"])
    shutil.copytree(runs[0], "retriever")
    tiny.fit("rerank", **on(Path()), retriever="retriever", run_dir="run", max_steps=1)
    tiny.write_rows("elsewhere/few.jsonl", tiny.lines(folder / "valid.jsonl")[:9])
    monkeypatch.chdir("elsewhere")
    assert json.loads(cli("evaluate", "../run", "--test", "few.jsonl", "--json")[1])["test"]["examples"] > 7


def test_rows_that_the_retriever_was_trained_on_are_not_scored(runs):
    options = {"data": tiny.write_rows("all.jsonl", ROWS), "valid_size": 0.5, "eval_limit": None}
    run = tiny.fit("rerank", **options, retriever=str(runs[0]), max_steps=1)
    scored = {row["positive"] for row in tiny.lines(run.dir / "predictions/valid.jsonl")}
    assert scored and scored.isdisjoint(TEXTS[:24])


def test_a_passage_of_the_querys_class_is_right_whatever_its_other_classes():
    rows = [{"query": f"{at} red", "positive": TEXTS[at % 5], "kind": "abc"[at % 3]} for at in range(12)]
    run = tiny.build(
        "rerank", **on(Path(), rows, [row | {"kind": "d"} for row in ROWS[24:]]), class_column="kind"
    )
    examples = run._setup.datasets["train"].examples
    for row, example in zip(examples.rows, examples, strict=True):
        right = {own["positive"] for own in rows if own["kind"] == row.group}
        assert targets_of(example["about"]) == [text in right for text in dict.fromkeys(row.texts)]


def test_a_decoder_keeps_its_two_texts_apart_in_other_programs_too():
    start = tiny.fit("dialogue", max_steps=1).dir / "best"
    run = tiny.fit("rerank", **on(Path()), model=start, max_steps=2)
    found = [row["prediction"] for row in ignite_lm.load(run.dir, precision="fp32").predict(PAIRS[1:2])]
    assert found == pytest.approx(cross_encoder(run.dir / "best").predict(PAIRS[1:2]), abs=1e-5)


def test_no_negative_is_nearer_than_the_positive_even_if_its_class_has_a_nearer_one():
    angles = {"q": 0, "kin": 5, "nearer": 20, "own": 40, "further": 60, "other": 90}
    vectors = {text: [np.cos(np.radians(own)), np.sin(np.radians(own))] for text, own in angles.items()}
    rows = [Passages("q", ["own"], [True], "a"), Passages("other", ["kin"], [True], "a")]
    collection = Collection([*rows, *map(Passages.alone, ("nearer", "further"))])
    retriever = Retriever(lambda texts, _: np.array([vectors[text] for text in texts]))
    found = mining.to_tell_apart(collection, retriever, 2)[0]
    assert [collection.passages[at] for at in found if at >= 0] == ["further"]
