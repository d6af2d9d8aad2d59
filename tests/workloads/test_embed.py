import json
import random
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pyarrow.parquet
import pytest
import torch
import transformers
from tokenizers import Tokenizer
from torch.nn import functional

import ignite_lm
import tiny
from families import stock
from ignite_lm import InputError
from ignite_lm.data.batches import collate
from ignite_lm.engine.objectives.pooling import Pooling, pooled
from ignite_lm.models import sentence_modules

TEXTS = ["red fox", "old man walks " * 30, "sun", "tall tree falls"]


@pytest.fixture
def st():
    pytest.importorskip("sentence_transformers.sentence_transformer.evaluation")
    return sys.modules["sentence_transformers"]


def pairs(count, seed=0):
    rng = random.Random(seed)
    texts = (tiny.sentence(rng, 6, 12) for _ in range(count))
    return [{"query": " ".join(text.split()[:4]), "positive": text} for text in texts]


def on(rows, **options):
    file = tiny.write_rows("rows.jsonl", rows)
    return {"data": None, "train": file, "valid": file, "eval_limit": None} | options


def first_update(**options):
    """The run, with the gradients of an update that changes nothing."""
    run, gradients = tiny.build("embed", lr=0.0, max_grad_norm=0.0, max_steps=1, batch_size=64, **options), {}
    named = run.model.named_parameters
    tiny.at_step(
        run, 1, lambda: gradients.update({n: p.grad.clone() for n, p in named() if p.grad is not None})
    )
    return run, gradients


@pytest.mark.parametrize("kind", ["pairs", "negatives", "scores", "matryoshka"])
def test_loss_and_gradients_are_those_of_sentence_transformers(kind, st):
    losses, rng = st.sentence_transformer.losses, random.Random(1)
    more = {
        "negatives": lambda: {"negative": tiny.sentence(rng)},
        "scores": lambda: {"label": rng.randrange(4) / 3},
    }
    rows = [row | more.get(kind, dict)() for row in pairs(10)]
    run, gradients = first_update(
        **on(rows), micro_batch_size=3, matryoshka_dims="8,4" if kind == "matryoshka" else None
    )
    run.fit()
    model = st.SentenceTransformer(str(run.dir / "best"), device="cpu")
    loss = (losses.CoSENTLoss if kind == "scores" else losses.MultipleNegativesRankingLoss)(model)
    loss = losses.MatryoshkaLoss(model, loss, [16, 8, 4]) if kind == "matryoshka" else loss
    columns = [model.preprocess([row[name] for row in rows]) for name in rows[0] if name != "label"]
    expected = loss(columns, torch.tensor([row.get("label", 0) for row in rows]))
    expected.backward()
    assert tiny.curve(run.dir, "train/loss") == pytest.approx([expected.item()], rel=1e-5)
    theirs = {n: p.grad for n, p in model[0].auto_model.named_parameters() if p.grad is not None}
    torch.testing.assert_close(gradients, theirs, atol=2e-5, rtol=1e-3)


def test_known_answers_are_no_negatives():
    rows = [
        ("red", "fox", "", "sun"),
        ("red", "bird", "", "fox"),  # the same query, whose other answer is listed as wrong
        ("old", "fox", "", ""),  # the same passage
        ("tall", "tree", "plants", ""),
        ("warm", "rain", "plants", "tall"),  # the same class, and another row's query
        ("old", "tree", "", ""),
    ]
    named = [dict(zip(("query", "positive", "kind", "negative"), row, strict=True)) for row in rows]
    run = tiny.build("embed", **on(named, class_column="kind"))
    # The last row is not in the batch, and still makes `tree` an answer to `old`.
    batch = collate([run._setup.datasets["train"].trained(at, 0, 1) for at in range(5)], 0)
    vectors = functional.normalize(torch.randn(13, 16))
    found = run.objective.compare(vectors, run.objective.describe(batch))
    queries, passages = [0, 3, 6, 8, 10], [1, 2, 4, 5, 7, 9, 11, 12]
    texts = ["fox", "sun", "bird", "fox", "fox", "tree", "rain", "tall"]
    related = [("fox", "bird"), ("fox", "bird"), ("fox", "tree"), ("tree", "rain", "tall"), ("tree", "rain")]
    expected = candidates = 0
    for query, own, known in zip(queries, (0, 2, 4, 5, 6), related, strict=True):
        kept = [passages[own]] + [row for row, text in zip(passages, texts, strict=True) if text not in known]
        expected -= (20 * vectors[kept] @ vectors[query]).log_softmax(0)[0]
        candidates += len(kept)
    assert (found["loss"], found["candidates"]) == (pytest.approx(expected.item(), rel=1e-5), candidates)


def test_micro_batches_give_the_whole_batchs_gradient_with_dropout_too():
    run, gradients = first_update(**on(pairs(10)), micro_batch_size=3, dropout=0.3)
    passes = []
    with run.objective.register_forward_pre_hook(
        lambda own, given: passes.append((given[0], torch.get_rng_state())) if own.training else None
    ):
        run.fit()
    assert len(passes) == 4 + 3  # the last is not made again
    run.objective.train().zero_grad()
    encoded = [torch.set_rng_state(state) or run.objective(inputs)["encoded"] for inputs, state in passes[:4]]
    queries, passages = functional.normalize(torch.cat(encoded)).view(10, 2, -1).unbind(1)
    functional.cross_entropy(20 * queries @ passages.T, torch.arange(10)).backward()
    theirs = {n: p.grad for n, p in run.model.named_parameters() if p.grad is not None}
    torch.testing.assert_close(gradients, theirs, atol=2e-5, rtol=1e-3)


def test_running_out_of_memory_changes_nothing(capsys):
    def scarce(objective, given):
        if objective.training and len(given[0]["sizes"]) > 6:
            raise torch.OutOfMemoryError("CUDA out of memory")

    run = tiny.build("embed", **on(pairs(16)), run_dir="scarce", adam_eps=1e-3)
    run.objective.register_forward_pre_hook(scarce)
    run.fit()
    tiny.fit("embed", **on(pairs(16)), run_dir="ample", adam_eps=1e-3)
    assert "Going on with --micro-batch-size 2" in capsys.readouterr().err
    assert tiny.curve("scarce", "train/candidates") == [8] * 6
    torch.testing.assert_close(tiny.last_weights("scarce"), tiny.last_weights("ample"), atol=2e-5, rtol=0)


def test_retrieval_scores_are_those_of_its_evaluator_and_of_bm25s(st, monkeypatch):
    import bm25s

    from ignite_lm.engine.metrics import overlap, ranking

    monkeypatch.setattr(ranking, "_AT_ONCE", 200)
    rows = pairs(30)
    rows += [
        rows[0] | {"positive": rows[1]["positive"]},
        {"query": "cold sun", "positive": rows[2]["positive"], "negative": "rain"},
    ]
    tiny.fit("embed", **on(rows), matryoshka_dims="4", query_prompt="old ", run_dir="run")
    found, model = tiny.metrics("run")["valid"], st.SentenceTransformer("run/best", device="cpu")
    corpus = {text: text for text in ["rain", *(row["positive"] for row in rows)]}
    relevant = {row["query"]: {r["positive"] for r in rows if r["query"] == row["query"]} for row in rows}
    for size, suffix in ((4, "_dim_4"), (None, "")):
        expected = st.sentence_transformer.evaluation.InformationRetrievalEvaluator(
            {text: text for text in relevant},
            corpus,
            relevant,
            mrr_at_k=[31],
            truncate_dim=size,
            write_csv=False,
        )(model)
        assert found["ndcg_at_10" + suffix] == pytest.approx(expected["cosine_ndcg@10"])
    theirs = [expected[f"cosine_{name}"] for name in ("recall@1", "recall@10", "mrr@31")]
    assert [found[name] for name in ("recall_at_1", "recall_at_10", "mrr")] == pytest.approx(theirs)
    assert (found["queries"], found["passages"], found["examples"]) == (31, 31, 32)

    index, texts = bm25s.BM25(), list(corpus)
    index.index(list(map(overlap.words, texts)), show_progress=False)
    bounds = []
    for query, own in relevant.items():
        scores = index.get_scores(overlap.words(query))
        best = max(scores[texts.index(text)] for text in own)
        bounds.append(
            [1 / (scores >= best).sum(), 1 / (1 + (scores > best).sum())]
        )  # with ties lost, and won
    assert 0.5 < np.mean(bounds, 0)[0] <= found["bm25_mrr"] <= np.mean(bounds, 0)[1] + 1e-9


def test_scored_pairs_and_classes(st, cli):
    rng = random.Random(0)
    classed = [{"text": f"{word} {tiny.sentence(rng)}", "label": word} for word in tiny.WORDS[:4] * 6]
    tiny.fit("embed", **on(classed), run_dir="run")
    model = st.SentenceTransformer("run/best", device="cpu")
    vectors = model.encode([row["text"] for row in classed])
    nearest = (vectors @ vectors.T - 9 * np.eye(24)).argmax(1)
    assert tiny.metrics("run")["valid"]["recall_at_1"] == pytest.approx(
        np.mean(nearest % 4 == np.arange(24) % 4)
    )

    rows = [
        {"sentence1": row["query"], "sentence2": row["positive"], "score": rng.randrange(9) / 2}
        for row in pairs(20)
    ]
    output = cli("evaluate", "run", "--test", tiny.write_rows("sts.jsonl", rows), "--json")[1]
    columns = zip(*(row.values() for row in rows), strict=True)
    expected = st.sentence_transformer.evaluation.EmbeddingSimilarityEvaluator(
        *map(list, columns), write_csv=False
    )(model)
    for name in ("spearman", "pearson"):
        assert json.loads(output)["test"][name] == pytest.approx(expected[f"{name}_cosine"], abs=1e-4)


@pytest.mark.parametrize(
    ("options", "packs"),
    [
        ({"pooling": "cls", "query_prompt": "old ", "passage_prompt": "sun "}, True),
        ({"arch": "modernbert", "local_window": 4, "num_layers": 2}, True),
        ({"arch": "gpt2"}, True),
        ({"arch": "lfm2", "num_layers": 2, "pooling": "mean"}, False),
        ({"arch": "t5"}, True),
    ],
)
def test_sentence_transformers_gives_our_vectors(options, packs, st):
    run = tiny.fit("embed", **on(pairs(8)), max_steps=2, **options)
    ours, theirs = ignite_lm.load(run.dir), st.SentenceTransformer(str(run.dir / "best"), device="cpu")
    assert run.objective.packs == packs
    for name, encode in (
        ("none", theirs.encode),
        ("query", theirs.encode_query),
        ("passage", theirs.encode_document),
    ):
        found = [row["prediction"] for row in ours.predict(TEXTS, prompt_name=name)]
        np.testing.assert_allclose(found, encode(TEXTS), atol=1e-5)


@pytest.mark.parametrize("family", ["roberta", "llama", "bert"])
@pytest.mark.parametrize("pooling", ["mean", "cls", "last"])
def test_packed_texts_get_the_vectors_that_they_get_alone(family, pooling):
    model, texts = stock(family)[1].base_model.eval(), [[5, 6, 7, 8, 9], [4], [7, 7, 3]]
    objective = Pooling(model, sentence_modules.Modules(pooling, normalizes=False), 16)
    states = [model(torch.tensor([ids]))[0][0] for ids in texts]
    expected = torch.stack([{"mean": own.mean(0), "cls": own[0], "last": own[-1]}[pooling] for own in states])
    assert objective.packs
    torch.testing.assert_close(objective.vectors(objective.rows(texts)), expected)
    batch = collate([{"input_ids": ids} for ids in texts], 0)
    torch.testing.assert_close(pooled(model(**batch)[0], batch["attention_mask"], pooling), expected)


def test_a_sentence_transformers_folder_keeps_its_settings(st):
    parts, base = st.sentence_transformer.modules, str(tiny.fit("mlm", run_dir="mlm").dir / "best")

    def saved(name, *more, pooling="cls"):
        modules = [parts.Transformer(base, max_seq_length=12), parts.Pooling(16, pooling), *more]
        prompts = {"query": "old ", "document": "sun ", "other": "red "}
        model = st.SentenceTransformer(
            modules=modules, prompts=prompts, default_prompt_name="other", device="cpu"
        )
        model.save(name, create_model_card=False)
        return model

    model = saved("start")
    options = on(pairs(16), model="start", lr=0.0, run_dir="run")
    tiny.interrupted(2, name="embed", **options)
    for path in (
        shutil.move("start", "moved"),
        tiny.fit("embed", **options).dir,
        shutil.copytree("run/best", "copy"),
    ):
        for name, theirs in ((None, model.encode), ("passage", model.encode_document)):
            rows = ignite_lm.load(path, precision="fp32").predict(TEXTS, prompt_name=name)
            found = [row["prediction"] for row in rows]
            np.testing.assert_allclose(found, theirs(TEXTS), atol=1e-5)
    np.testing.assert_allclose(st.SentenceTransformer("copy").encode(TEXTS), model.encode(TEXTS), atol=1e-5)
    saved("normed", parts.LayerNorm(16)), saved("max", pooling="max")
    saved("residual", parts.Dense(16, 8, use_residual=True))
    refused = {"normed": "the module .*LayerNorm", "max": "the pooling max", "residual": "use_residual"}
    for name, said in refused.items():
        with pytest.raises(InputError, match=said):
            tiny.build("embed", model=name)


@pytest.mark.parametrize("more", [{}, {"lora_rank": 2}])
def test_dense_layers_lower_case_and_unpooled_prompts_train_and_are_kept(more, st, cli):
    onnxruntime, parts = pytest.importorskip("onnxruntime"), st.sentence_transformer.modules
    body = parts.Transformer(str(tiny.fit("mlm", run_dir="mlm").dir / "best"), max_seq_length=24)
    after = [parts.Dense(16, 12), parts.Dense(12, 8, bias=False, activation_function=None), parts.Normalize()]
    modules = [body, parts.Pooling(16, include_prompt=False), *after]
    st.SentenceTransformer(modules=modules, prompts={"query": "Old Man: "}).save(
        "start", create_model_card=False
    )
    settings = Path("start/sentence_bert_config.json")
    settings.write_text(json.dumps(json.loads(settings.read_text()) | {"do_lower_case": True}))
    texts = ["Red FOX", "old man walks " * 30, "sun"]

    def agreed(folder):
        ours, theirs = ignite_lm.load(folder, precision="fp32"), st.SentenceTransformer(folder, device="cpu")
        for name, encode in (("passage", theirs.encode_document), ("query", theirs.encode_query)):
            found = [row["prediction"] for row in ours.predict(texts, prompt_name=name)]
            np.testing.assert_allclose(found, encode(texts), atol=1e-5)
        return np.array(found), theirs

    before, start = agreed("start")
    options = on(pairs(16), model="start", run_dir="run", **more)
    tiny.interrupted(2, name="embed", **options)
    tiny.fit("embed", **options), tiny.fit("embed", **options | {"run_dir": "whole"})
    torch.testing.assert_close(tiny.last_weights("run"), tiny.last_weights("whole"), atol=0, rtol=0)
    trained, end = agreed("run/best")
    assert not np.allclose(trained, before, atol=1e-3) and not torch.equal(
        end[2].linear.weight, start[2].linear.weight
    )
    rows = tiny.lines("rows.jsonl")
    cosines = (
        end.encode_query([r["query"] for r in rows]) @ end.encode_document([r["positive"] for r in rows]).T
    )
    loss = functional.cross_entropy(20 * torch.tensor(cosines), torch.arange(16))
    assert tiny.metrics("run")["valid"]["loss"] == pytest.approx(float(loss), rel=1e-4)
    assert "Use --format onnx" in cli("export", "run", "gguf", "--format", "gguf")[2]
    if more:
        return
    assert cli("export", "run", "out", "--format", "onnx")[0] == 0
    config = json.loads(Path("out/config.json").read_text())
    encoded = Tokenizer.from_file("out/tokenizer.json").encode_batch(
        [config["prompts"]["query"] + t for t in texts]
    )
    feed = {"input_ids": [e.ids for e in encoded], "attention_mask": [e.attention_mask for e in encoded]}
    feed |= {
        "token_type_ids": [e.type_ids for e in encoded],
        "prompt_length": [config["prompt_lengths"]["query"]] * 3,
    }
    np.testing.assert_allclose(
        onnxruntime.InferenceSession("out/model.onnx").run(None, feed)[0], trained, atol=1e-5
    )


def test_predict_writes_vectors(cli):
    tiny.fit("embed", **on(pairs(8)), run_dir="run", matryoshka_dims="4")
    file = tiny.write_rows("texts.jsonl", [{"id": at, "text": text} for at, text in enumerate([*TEXTS, ""])])
    expected = np.array([row["prediction"] for row in ignite_lm.load("run").predict(TEXTS)])
    for name, more in (("all.npy", ()), ("all.parquet", ()), ("four.npy", ("--dims", 4))):
        status, _, errors = cli(
            "predict", "run", "--input", file, "--source", "text", "--output", name, *more
        )
        assert status == 0 and "1 of 5 texts were cut" in errors and "1 of 5 rows lack a text" in errors
    np.testing.assert_allclose(np.load("all.npy"), [*expected, np.zeros(16)], atol=1e-6)
    np.testing.assert_allclose(
        np.load("four.npy")[:4], functional.normalize(torch.tensor(expected[:, :4])), atol=1e-6
    )
    table = pyarrow.parquet.read_table("all.parquet")
    assert table["prediction"].type.value_type == pyarrow.float32() and table["id"].to_pylist() == [
        0,
        1,
        2,
        3,
        4,
    ]
    np.testing.assert_allclose(table["prediction"].to_pylist()[:4], expected, atol=1e-6)
    assert len(cli("predict", "run", "red")[1].split()) == 16
    tiny.fit("classify", run_dir="labels")
    for arguments, said in (
        (("run", "a", "--threshold", 0.5), "--threshold is for probabilities"),
        (("run", "a", "--dims", 17), "from 1 to 16"),
        (("run", "a", "--prompt-name", "x"), "Choose from query"),
        (("labels", "a", "--dims", 4), "--dims is for vectors"),
        (("labels", "a", "--output", "a.npy"), "this model gives none"),
    ):
        assert said in cli("predict", *arguments)[2]


def test_the_report_shows_the_queries_that_moved():
    rows = [row | {"query": row["query"] + " <b>"} for row in pairs(30)]
    run = tiny.fit("embed", **on(rows), eval_first=True, max_steps=20)
    before, after = (
        [row["rank"] for row in tiny.lines(run.dir / f"predictions/{s}.jsonl")] for s in ("baseline", "valid")
    )
    page = Path(run.dir / "report.html").read_text()
    counts = dict(re.findall(r"queries that got (\w+) in .*: (\d+) of 30", page))
    assert int(counts["better"]) == np.less(after, before).sum() > int(counts.get("worse", 0))
    assert "BM25" in page and "ROUGE" not in page and "&lt;b&gt;" in page
    assert np.mean(np.reciprocal(np.array(after, float))) == pytest.approx(
        tiny.metrics(run.dir)["valid"]["mrr"]
    )


def test_a_workload_of_ones_own_may_compare_the_global_batch():
    class Spread(ignite_lm.GlobalObjective):
        def forward(self, inputs):
            return {"encoded": self.model(inputs["input_ids"], inputs["attention_mask"])[0][:, 0]}

        def compare(self, encoded, described):
            return {"loss": -(encoded - encoded.mean(0)).square().sum()}

    class Spreading(ignite_lm.Workload):
        schema = ignite_lm.ModelConfig

        def build_objective(self):
            return Spread(self.load_model(transformers.AutoModel))

        def build_datasets(self):
            return {
                split: [{"input_ids": self.encode(row["query"])} for row in own]
                for split, own in self.rows.items()
            }

    options = tiny.options("embed", **on(pairs(16), adam_eps=1e-3))
    whole, parts = (
        ignite_lm.build(Spreading, **options, micro_batch_size=n, eval_batch_size=n).fit() for n in (8, 3)
    )
    assert (
        whole["valid"]["loss"] == pytest.approx(parts["valid"]["loss"], rel=1e-3)
        and whole["valid"]["loss"] < 0
    )


def test_a_query_does_not_find_itself_and_other_data_needs_no_negatives(cli):
    twins = [(f"{word} fox", f"fox {word}") for word in tiny.WORDS[2:8]]
    rows = [{"query": a, "positive": b, "hard": "rain"} for pair in twins for a, b in (pair, pair[::-1])]
    tiny.fit("embed", **on(rows), negative="hard", target="positive", max_steps=20, run_dir="run")
    assert tiny.metrics("run")["valid"]["recall_at_1"] == 1
    status, _, errors = cli(
        "evaluate", "run", "--test", tiny.write_rows("plain.jsonl", [{"question": "a b", "answer": "c d"}])
    )
    assert status == 0 and "has no hard, and is scored without it" in errors


def test_an_adapter_brings_its_pooling_and_prompts():
    pytest.importorskip("peft")
    base, own = tiny.fit("embed", run_dir="base").dir / "best", {"pooling": "cls", "query_prompt": "old "}
    tiny.fit("embed", model=base, lora_rank=2, run_dir="lora", **own)
    config = tiny.build("embed", model="lora/best/adapter").config
    assert {name: getattr(config, name) for name in own} == own
