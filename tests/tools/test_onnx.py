"""ONNX exports, used with onnxruntime and tokenizers alone."""

import json
import os
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from tokenizers import Tokenizer

import ignite_lm
import tiny
from labelled import ROWS, build

onnxruntime = pytest.importorskip("onnxruntime")
pytest.importorskip("onnxscript")
TEXTS = ["red fox", "blue old man sun " * 30, "red"]


def exported(cli, source, *flags):
    status, output, errors = cli("export", source, "out", "--format", "onnx", *flags)
    assert status == 0, errors
    return json.loads(Path("out/check.json").read_text()), output


def outputs(texts):
    session, encoded = (
        onnxruntime.InferenceSession("out/model.onnx"),
        Tokenizer.from_file("out/tokenizer.json").encode_batch(texts),
    )
    names = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
    feed = {
        each.name: np.array([getattr(row, names[each.name]) for row in encoded])
        for each in session.get_inputs()
    }
    return torch.from_numpy(session.run(None, feed)[0]), {
        name: torch.from_numpy(ids) for name, ids in feed.items()
    }


def test_a_decoder_that_classifies_pairs_gives_the_runs_probabilities_at_any_batch_and_length(cli):
    rows = [{"premise": row["text"], "hypothesis": "old", "label": row["label"]} for row in ROWS["classify"]]
    result = (run := build("classify", rows, arch="gpt2", max_length=16)).fit()
    found, said = exported(cli, run.dir)
    assert found["equal_tokenizations"] == found["equal_labels"] == 1 and found["largest_difference"] < 1e-4
    assert found["score"] == {
        "name": "accuracy",
        "before": result["valid"]["accuracy"],
        "after": result["valid"]["accuracy"],
    }
    labels = json.loads(Path("out/config.json").read_text())["id2label"]
    for pairs in ([(text, "old") for text in TEXTS], [("blue", "red")]):
        best, expected = outputs(pairs)[0].softmax(-1).max(-1), ignite_lm.load(run.dir).predict(pairs)
        assert [labels[str(at)] for at in best.indices.tolist()] == [row["prediction"] for row in expected]
        assert best.values.tolist() == pytest.approx([row["score"] for row in expected], abs=1e-5)
    assert str(tiny.ROOT).encode() not in Path("out/model.onnx").read_bytes() and "onnxruntime" in said


def test_a_tagger_in_int8_has_its_score_before_and_after(cli):
    result = (run := build("tag", ROWS["tag"], embed_dim=64)).fit()
    found = exported(cli, run.dir, "--quantize", "int8")[0]
    assert (
        found["score"]["name"] == "f1"
        and found["score"]["before"] == result["valid"]["f1"] > 0.9 < found["score"]["after"]
    )
    assert found["equal_tokenizations"] == 1 and 1e-4 < found["largest_difference"] < 0.5
    assert found["bytes"] < 0.6 * (run.dir / "best/model.safetensors").stat().st_size
    model = runpy.run_path(str(tiny.ROOT / "examples/with_onnx.py"))["Model"]("out")
    assert model.tag("fox red old blue") == [
        ("fox", "O"),
        ("red", "B-colour"),
        ("old", "O"),
        ("blue", "B-colour"),
    ]
    assert sorted(os.listdir("out")) == [
        "check.json",
        "config.json",
        "model.onnx",
        "tokenizer.json",
        "tokenizer_config.json",
    ]


def test_an_encoder_gives_its_hidden_states(cli):
    run = tiny.fit("mlm", arch="modernbert", local_window=4)
    assert exported(cli, run.dir)[0]["least_cosine"] > 0.9999
    found, feed = outputs(TEXTS)
    expected, real = (
        transformers.AutoModel.from_pretrained(run.dir / "best")(**feed).last_hidden_state,
        feed["attention_mask"].bool(),
    )
    torch.testing.assert_close(found[real], expected[real], atol=1e-4, rtol=0)


def test_a_model_that_generates_is_refused(cli):
    status, _, said = cli("export", tiny.fit("dialogue", max_steps=1).dir, "out", "--format", "onnx")
    assert status == 2 and "--format gguf" in said and os.listdir() == ["runs"]


@pytest.mark.parametrize(
    ("options", "quantize"), [({"query_prompt": "old "}, ()), ({"arch": "gpt2"}, ("--quantize", "int8"))]
)
def test_an_embedding_model_brings_its_pooling(options, quantize, cli):
    run = tiny.fit("embed", run_dir="run", **options)
    status, output, errors = cli("export", "run", "out", "--format", "onnx", *quantize)
    assert status == 0, errors
    texts, found = ["red fox", "old man walks in the rain"], json.loads(Path("out/check.json").read_text())
    encoded = Tokenizer.from_file("out/tokenizer.json").encode_batch(texts)
    session = onnxruntime.InferenceSession("out/model.onnx")
    feed = {
        "input_ids": [each.ids for each in encoded],
        "attention_mask": [each.attention_mask for each in encoded],
    }
    feed["token_type_ids"] = [each.type_ids for each in encoded]
    [vectors] = session.run(
        ["sentence_embedding"], {own.name: feed[own.name] for own in session.get_inputs()}
    )
    expected = [row["prediction"] for row in ignite_lm.load("run").predict(texts, prompt_name="none")]
    np.testing.assert_allclose(vectors, expected, atol=0.05 if quantize else 1e-5)
    assert found["score"]["before"] == pytest.approx(tiny.metrics(run.dir)["valid"]["ndcg_at_10"])
    assert json.loads(Path("out/config.json").read_text())["prompts"]["query"] == options.get(
        "query_prompt", ""
    )
