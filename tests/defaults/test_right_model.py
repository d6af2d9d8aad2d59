"""With no options, a model computes what the stock one does, and keeps what its run gave it."""

import json
import random
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import folders
import ignite_lm
import labelled
import tiny
from families import by_example
from ignite_lm import InputError, console
from ignite_lm.engine import acceleration
from ignite_lm.models.patches import layers, varlen

ON_CPU = {"device": "cpu", "precision": "fp32"}
TEXTS = [folders.text_of(300), folders.text_of(40, 1), folders.text_of(298, 2)]


def stock_outputs(model, text):
    with torch.no_grad():
        return model(folders.tokenizer("masked")(text, return_tensors="pt").input_ids)[0][0]


def assert_stock_probabilities(model, texts, **changes):
    found = ignite_lm.load("model", **ON_CPU, **changes).predict(texts)
    expected = [float(stock_outputs(model, text).softmax(-1).max()) for text in texts]
    assert [row["score"] for row in found] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("family", folders.ENCODERS)
def test_a_classifier_predicts_as_transformers_does(family):
    assert_stock_probabilities(folders.write(family, "ForSequenceClassification"), TEXTS)


def test_a_window_that_reaches_both_ways_is_kept_in_texts_shorter_than_it():
    model = folders.write("modernbert", "ForSequenceClassification", classifier_pooling="mean")
    assert_stock_probabilities(model, [folders.text_of(120), "red fox"], max_length=128)


@pytest.mark.parametrize(("family", "length"), [("modernbert", 128), ("gemma3_text", 400), ("bert", 400)])
def test_vectors_are_the_means_of_the_stock_outputs(family, length):
    model, texts = folders.write(family, ""), [folders.text_of(length - 4), "red fox"]
    found = ignite_lm.load("model", "embed", max_length=length, pooling="mean", **ON_CPU).predict(texts)
    for row, text in zip(found, texts, strict=True):
        expected = torch.nn.functional.normalize(stock_outputs(model, text).mean(0), dim=0)
        assert row["prediction"] == pytest.approx(expected.tolist(), abs=1e-5)


def first_loss_and_the_stock_one(model):
    """Of one update on dialogues, with the paths that a GPU takes where the test has turned them on."""
    rows = [(text, folders.text_of(20, 5 + at)) for at, text in enumerate(TEXTS)]
    data = {"data": tiny.pairs("rows.jsonl", *rows), "valid": tiny.pairs("valid.jsonl", ("red", "fox"))}
    run = ignite_lm.build("dialogue", model="model", max_steps=1, dropout=0.0, log_every=1, **data, **ON_CPU)
    run.fit()
    encode, total, count = transformers.AutoTokenizer.from_pretrained("model").encode, 0, 0
    for source, target in rows:
        prompt, reply = encode(source) + [1], encode(target) + [1]
        with torch.no_grad():
            logits = model(torch.tensor([prompt + reply])).logits[0, len(prompt) - 1 : -1]
        total += torch.nn.functional.cross_entropy(logits, torch.tensor(reply), reduction="sum")
        count += len(reply)
    return tiny.curve(run.dir, "train/loss")[0], float(total / count)


@pytest.mark.parametrize("family", [*folders.DECODERS, "gemma4_text"])
def test_a_decoders_loss_is_transformers_on_the_paths_of_a_gpu(family, monkeypatch):
    monkeypatch.setattr(acceleration, "rounds_shapes", lambda config, device: True)
    monkeypatch.setattr(varlen, "_kernel", by_example)
    monkeypatch.setattr(varlen, "agrees", lambda *_: True)
    found, expected = first_loss_and_the_stock_one(folders.write(family, "ForCausalLM"))
    assert found == pytest.approx(expected, rel=1e-4)


def test_patches_that_pass_alone_and_change_the_whole_model_are_taken_out(monkeypatch):
    forward = layers.RMSNorm.forward
    monkeypatch.setattr(layers.RMSNorm, "forward", lambda self, x: forward(self, x) * (1 + (x.ndim > 2)))
    found, expected = first_loss_and_the_stock_one(folders.write("llama", "ForCausalLM"))
    assert found == pytest.approx(expected, rel=1e-4)


def rated_pairs(labels):
    rng = random.Random(0)
    return [
        {"text_a": tiny.sentence(rng), "text_b": tiny.sentence(rng), "label": labels[at % 2]}
        for at in range(60)
    ]


@pytest.mark.parametrize("labels", [(0, 1), ("no", "yes"), ("false", "true")])
def test_a_rerankers_one_output_stays_the_score_of_the_positive_class(labels, cli):
    model, rows = folders.write("bert", "ForSequenceClassification", num_labels=1), rated_pairs(labels)
    run = labelled.build("classify", rows, model="model", lr=0.0, max_steps=1)
    run.fit()
    assert cli("export", run.dir, "exported")[0] == 0
    pair = (rows[0]["text_a"], rows[0]["text_b"])
    inputs = folders.tokenizer("masked")(*pair, return_tensors="pt")
    saved = transformers.AutoModelForSequenceClassification.from_pretrained("exported")
    temperature = tiny.metrics(run.dir)["valid"]["temperature"]
    torch.testing.assert_close(saved(**inputs).logits * temperature, model(**inputs).logits)
    for path in (run.dir, "exported"):
        top = ignite_lm.load(path, **ON_CPU).predict([pair], top_k=2)[0]["top"]
        scores = {each["label"]: each["score"] for each in top}
        assert scores[str(labels[1])] == pytest.approx(saved(**inputs).logits.sigmoid().item(), abs=1e-5)


def test_a_reranker_asks_which_of_two_names_is_the_positive_one():
    folders.write("bert", "ForSequenceClassification", num_labels=1)
    with pytest.raises(InputError, match="--label-names"):
        labelled.build("classify", rated_pairs(("apt", "off")), model="model")
    run = labelled.build("classify", rated_pairs(("apt", "off")), model="model", label_names="off,apt")
    assert run.model.config.id2label == {0: "apt"}


@pytest.mark.parametrize("head", ["ForSequenceClassification", "", "ForCausalLM"])
def test_what_overflows_in_fp16_is_computed_in_fp32(head):
    model = folders.write("llama" if head == "ForCausalLM" else "bert", head)
    with torch.no_grad():
        next(p for n, p in model.named_parameters() if "intermediate" in n or "up_proj" in n).mul_(1e6)
    model.save_pretrained("model")
    narrow, wide = (
        ignite_lm.load("model", None if head else "embed", "cpu", precision).predict(["red fox"])
        for precision in ("fp16", "fp32")
    )
    assert narrow == wide


def test_a_model_that_gives_nan_writes_no_row_and_no_score(cli):
    model = folders.write("bert", "ForSequenceClassification")
    model.classifier.bias.data[0] = torch.nan
    model.save_pretrained("model")
    tiny.write_rows("rows.jsonl", [{"text": "red", "label": 0}, {"text": "fox", "label": 1}])
    for command in (
        ["predict", "model", "red", "--output", "x.csv"],
        ["evaluate", "model", "--test", "rows.jsonl"],
    ):
        status, _, errors = cli(*command)
        assert status == 1 and "not finite" in errors and not Path("x.csv").exists()


def sentence_folder(name="sentence_bert_config.json", **settings):
    folders.write("bert", "")
    kinds = {"": "Transformer", "1_Pooling": "Pooling"}
    modules = [
        {"idx": at, "name": str(at), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for at, (path, kind) in enumerate(kinds.items())
    ]
    tiny.write_rows("model/modules.json", [modules])
    pooling = {"word_embedding_dimension": 128, "pooling_mode_mean_tokens": True}
    tiny.write_rows("model/1_Pooling/config.json", [pooling])
    tiny.write_rows(Path("model", name), [{"max_seq_length": 12} | settings])


@pytest.mark.parametrize("name", ["sentence_bert_config.json", "sentence_roberta_config.json"])
def test_a_sentence_transformers_folder_gives_that_librarys_vectors(name):
    library = pytest.importorskip("sentence_transformers")
    sentence_folder(name)
    texts = [folders.text_of(40), " red fox  "]
    found = [row["prediction"] for row in ignite_lm.load("model", **ON_CPU).predict(texts)]
    expected = library.SentenceTransformer("model", device="cpu").encode(texts, convert_to_tensor=True)
    torch.testing.assert_close(torch.tensor(found), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"tokenizer_args": {"padding_side": "left"}}, "tokenizer_args"),
        ({"query_length": 4}, "query_length"),
        ({"modality_config": {"text": {}, "message": {"format": "flat"}}}, "modality_config.message"),
        ({}, "truncation_side"),
    ],
)
def test_what_such_a_folder_says_is_never_ignored(settings, named):
    sentence_folder(**settings)
    if not settings:
        own = Path("model/tokenizer_config.json")
        own.write_text(json.dumps(json.loads(own.read_text()) | {"truncation_side": "left"}))
    with pytest.raises(InputError, match=named):
        ignite_lm.load("model")


def test_a_hub_that_does_not_answer_is_not_taken_to_say_that_a_model_has_no_modules(monkeypatch):
    from huggingface_hub.errors import LocalEntryNotFoundError

    from ignite_lm.models import sentence_modules

    def silent(*arguments):
        raise LocalEntryNotFoundError("no answer")

    monkeypatch.setattr(sentence_modules, "hf_hub_download", silent)
    with pytest.raises(InputError, match="modules.json"):
        sentence_modules.read("nobody/nothing")


def test_vectors_get_the_prompt_of_the_column_that_is_read():
    run = tiny.fit("embed", query_prompt="query: ", passage_prompt="passage: ", max_steps=1)
    model, rows = ignite_lm.load(run.dir), [{"query": "red fox", "positive": "old man"}]
    assert model.predict(rows) == model.predict(rows, prompt_name="query")
    assert model.predict(rows) != model.predict(rows, prompt_name="none")
    for unclear in ({"rows": ["red fox"]}, {"rows": rows, "source": "positive"}):
        with pytest.raises(InputError, match="--prompt-name"):
            model.predict(**unclear)


class Lengths(ignite_lm.Objective):
    def forward(self, inputs):
        logits = self.model(input_ids=inputs["input_ids"], attention_mask=inputs["attention_mask"]).logits
        return {"loss": (logits[:, 0] - inputs["attention_mask"].sum(1)).square().sum()}


class Scratch(ignite_lm.Workload):
    def build_objective(self):
        sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
        config = transformers.BertConfig(vocab_size=len(self.tokenizer), num_labels=1, **sizes)
        return Lengths(transformers.BertForSequenceClassification(config))

    def build_datasets(self):
        return {
            split: [{"input_ids": self.encode(row["source"])} for row in rows]
            for split, rows in self.rows.items()
        }


def test_a_workload_that_builds_its_own_model_is_scored_with_the_runs_weights(cli):
    options = {"data": tiny.DATA["pairs"], "tokenizer": "train", "vocab_size": 300, "max_steps": 9, "lr": 0.1}
    result = ignite_lm.build(Scratch, run_dir="run", **options, **ON_CPU).fit()
    _, output, _ = cli("evaluate", "run", "--workload", f"{__file__}:Scratch", "--json")
    assert json.loads(output)["test"]["loss"] == pytest.approx(result["test"]["loss"], rel=1e-5)


@pytest.mark.parametrize("lost", ["classifier.weight", "bert.encoder.layer.1.output.dense.weight"])
def test_weights_that_a_folder_lacks_are_not_made_up(lost, cli):
    folders.write("bert", "ForSequenceClassification")
    weights = load_file("model/model.safetensors")
    del weights[lost]
    save_file(weights, "model/model.safetensors", {"format": "pt"})
    status, output, errors = cli("predict", "model", "red fox")
    assert status == 2 and lost in errors and not output


@pytest.mark.parametrize(
    ("name", "setting", "value"),
    [
        ("dialogue", "system", "blue bird"),
        ("seq2seq", "prefix", "old man: "),
        ("seq2seq", "target_lang", "de"),
        ("summarize", "separator", " =>"),
        ("mlm", "mlm_probability", 0.4),
    ],
)
def test_a_run_goes_on_in_the_format_of_the_run_that_it_starts_from(name, setting, value):
    tiny.fit(name, run_dir="first", max_steps=1, **{setting: value})
    options = {"model": "first/best", "run_dir": "second", setting: None}
    tiny.interrupted(2, name=name, **options)
    assert getattr(tiny.fit(name, **options).config, setting) == value


def test_a_resume_keeps_its_precision_and_needs_its_handlers(cli):
    Path("extra.py").write_text("def attach(run):\n    run.add_loss('extra', lambda _, out: out['nll'])\n")
    Path("other.py").write_text("def attach(run): ...\n")
    tiny.interrupted(2, run_dir="run", handler="extra.py", precision="fp16")
    for without in ([], ["--handler", "other.py"]):
        status, _, errors = cli("wikitext", "--run-dir", "run", *without)
        assert status == 2 and "--handler extra.py" in errors and "--handler none" in errors
    assert cli("wikitext", "--run-dir", "run", "--handler", Path("extra.py").resolve())[0] == 0
    assert tiny.metrics("run")["scoring"]["precision"] == "fp16"
    assert len(tiny.curve("run", "train/extra")) == 6
    assert cli("wikitext", "--run-dir", "run", "--handler", "none", "--max-steps", 7)[0] == 0
    assert tiny.metrics("run")["step"] == 7


def test_dropout_reaches_the_configs_inside_a_config():
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "head_dim": 8}
    stack = sizes | {"vocab_size": 330, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.T5GemmaConfig(encoder=stack, decoder=stack, vocab_size=330)
    folders.write("t5gemma", "ForSeq2SeqLM", config=config)
    model = tiny.build("seq2seq", model="model", dropout=0.25).model
    assert {own.attention_dropout for own in model.modules() if hasattr(own, "q_proj")} == {0.25}


@pytest.mark.parametrize("beams", [1, 2])
def test_a_model_with_a_cache_of_its_own_generates_as_it_would_without(beams, cli):
    model = folders.write("minimax", "ForCausalLM")
    status, output, errors = cli(
        "generate", "model", "red fox", "old man walks", "--max-new-tokens", 4, "--beam-size", beams,
        "--precision", "fp32",
    )  # fmt: skip
    tokenizer = folders.tokenizer("causal")
    settings = {"max_new_tokens": 4, "num_beams": beams, "use_cache": False}
    ids = model.generate(**tokenizer("red fox", return_tensors="pt"), **settings)[0]
    assert status == 0, errors
    assert output.splitlines()[0] == console.printable(tokenizer.decode(ids))


def test_bigbird_is_exported_to_onnx_or_refused(cli):
    pytest.importorskip("onnxscript")
    folders.write("big_bird", "ForSequenceClassification", hidden_size=16, block_size=2, num_random_blocks=1)
    status, _, errors = cli("export", "model", "onnx", "--format", "onnx")
    assert "Traceback" not in errors and (status == 0 or "big_bird" in errors)


def test_a_random_start_gets_as_many_updates_as_the_pretrained_one():
    options = {"model": tiny.fit("mlm", max_steps=1).dir / "best", "data": "sample", "train_limit": 40}
    trained, random = (ignite_lm.build("tag", **options, random_init=own).config for own in (False, True))
    assert (random.epochs, random.batch_size) == (trained.epochs, trained.batch_size) and random.epochs > 3
    assert not random.freeze_embeddings
