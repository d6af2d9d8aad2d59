"""`classify` and `tag`, from the files as they come to a best/ for transformers' pipeline."""

import copy
import json
from collections import Counter
from pathlib import Path

import pytest
import torch
import transformers

import ignite_lm
import tiny
from chats import base_model
from families import MODELS, SIZE, TOKENS
from ignite_lm import InputError
from ignite_lm.data.batches import collate
from ignite_lm.engine.objectives.base import StepSettings
from ignite_lm.engine.objectives.labelling import Labelling
from ignite_lm.models.loading import with_dropout
from labelled import COLOURS, ROWS, build, of_the_model, rows_of, sentences, texts
from sample_files import table, write


@pytest.mark.parametrize("arch", ["bert", "gpt2"])
def test_a_classifier_learns_and_works_in_a_pipeline_with_its_labels_names(arch, cli):
    run = build("classify", ROWS["classify"], arch=arch, test_size=10)
    result = run.fit()
    assert result["test"]["accuracy"] == result["test"]["macro_f1"] == result["test"]["mcc"] == 1
    asked = ["red old fox", "blue sun"]
    found = transformers.pipeline("text-classification", str(run.dir / "best"))(asked, batch_size=2)
    assert [row["label"] for row in found] == cli("generate", run.dir, *asked)[1].split() == list(COLOURS)
    row = tiny.lines(run.dir / "predictions/test.jsonl")[0]
    assert [row["prediction"]] == row["references"] == row["source"].split()[:1]
    assert json.loads(cli("evaluate", run.dir, "--json")[1])["test"] == of_the_model(result["test"])
    assert "Confusion matrix" in (run.dir / "report.html").read_text()


def test_several_labels_and_a_number():
    run = build(
        "classify",
        texts(lambda words: sorted({"fox", "red"} & {*words})),
        arch="modernbert",  # a one-layer BERT, read at its first token, finds the fox only with luck
        max_steps=100,
        eval_every=100,
        lr=0.004,
    )
    assert run.fit()["valid"]["micro_f1"] > 0.95 and run.generate(["red fox", "blue sun"]) == ["fox, red", ""]
    run = build("classify", texts(lambda words: 0.5 if words[0] == "red" else 2.25))
    assert run.fit()["valid"]["pearson"] > 0.99 and float(run.generate("blue fox")[0]) == pytest.approx(
        2.25, abs=0.2
    )
    assert ignite_lm.load(run.dir).config.problem == "regression"


def test_a_pair_is_encoded_as_its_tokenizer_does(cli):
    Path("bert").mkdir()
    vocabulary = {
        word: id_ for id_, word in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *tiny.WORDS])
    }
    (tokenizer := transformers.BertTokenizer(vocab=vocabulary)).save_pretrained("bert")
    rows = [
        {"premise": row["text"], "hypothesis": "old " * (n % 9 + 1), "label": row["label"]}
        for n, row in enumerate(ROWS["classify"])
    ]
    run = build("classify", rows, tokenizer="bert", vocab_size=None, max_length=12)
    for row, example in zip(rows_of(run)["train"], run._setup.datasets["train"].examples, strict=True):
        first, second = row.texts
        expected = tokenizer(first, second, truncation=True, max_length=12)
        assert len(example["input_ids"]) == len(expected.input_ids) and example["cut"] == (
            len(f"{first} {second}".split()) > 9
        )
        assert example["cut"] or (example["input_ids"], example["token_type_ids"]) == (
            expected.input_ids,
            expected.token_type_ids,
        )
    run.fit()
    assert cli("generate", run.dir, "--input", "rows.jsonl", "--output", "out.jsonl")[0] == 0
    assert all(row["prediction"] == row["label"] for row in tiny.lines("out.jsonl"))


@pytest.mark.parametrize(("spec", "weights"), [("balanced", [4 / 6, 2.0]), ("b=5", [1.0, 5.0])])
def test_class_weights_count_in_training(spec, weights):
    file = tiny.write_rows(
        "four.jsonl", [{"text": f"red {n}", "label": label} for n, label in enumerate("aaab")]
    )
    run = build("classify", file, valid=file, valid_size=None, class_weights=spec)
    ids = run.tokenizer([f"red {n}" for n in range(4)], return_tensors="pt")
    losses = torch.nn.functional.cross_entropy(
        run.model(**ids).logits, torch.tensor([0, 0, 0, 1]), torch.tensor(weights), reduction="sum"
    )
    run.fit()
    assert tiny.curve(run.dir, "train/loss")[0] == pytest.approx(losses.item() / 4, rel=1e-5)


@pytest.mark.parametrize(
    ("header", "options"), [("tweet,source,label", {}), ("tweet,source,id", {"target": "source"})]
)
def test_where_a_row_is_from_is_not_taken_for_its_text(header, options):
    file = write(f"{header}\n" + "".join(f"a red fox runs {n},{'ab'[n % 2]},{n % 3}\n" for n in range(40)))
    assert (
        build("classify", file, **options)._setup.record["data"]["splits"]["train"]["columns"]["source"]
        == "tweet"
    )


def test_held_out_parts_keep_every_class_that_has_rows_to_spare():
    rows = [{"text": f"red {n}", "label": "common" if n >= 125 else f"rare {n % 5}"} for n in range(300)]
    found = rows_of(build("classify", rows, valid_size=20, test_size=10))
    counts = {split: Counter(row.labels[0] for row in own) for split, own in found.items()}
    assert [len(own) for own in counts.values()] == [6] * 3 and [own.total() for own in counts.values()] == [
        270,
        20,
        10,
    ]


def test_every_word_of_a_sentence_that_is_longer_than_the_model_is_tagged(cli):
    run = build("tag", sentences(40), max_length=12, max_steps=80, eval_every=80)
    valid = run.fit()["valid"]
    rows = tiny.lines(run.dir / "predictions/valid.jsonl")
    assert valid["f1"] == valid["accuracy"] == 1 and valid["examples"] == len(rows)
    assert valid["words"] == sum(len(row["source"].split()) for row in rows) > 12 * len(rows)
    assert cli("generate", run.dir, "fox red " * 20)[1].split() == ["O", "B-colour"] * 20
    found = transformers.pipeline("token-classification", str(run.dir / "best"))("old blue man")
    assert [(row["entity"], row["end"]) for row in found] == [("B-colour", 8)]


CONLLU = (
    "# text = Don't go\n1-2\tDon't" + "\t_" * 8 + "\n1\tDo\tdo\tAUX\tVB" + "\t_" * 5 + "\n1.1\tx" + "\t_" * 8
)
CONLLU += "\n2\t#\tnot\tPART\tRB" + "\t_" * 5 + "\n\n"
SPAN = {"type": "Gas", "text": "H 2", "start": 1, "end": 3}


@pytest.mark.parametrize(
    ("name", "content", "options", "expected"),
    [
        ("a.conll", "#fun\tO\n#\tB-x\n\t\nOslo\tB-loc\n", {}, [("#fun #", "O B-x"), ("Oslo", "B-loc")]),
        ("a.txt", "-DOCSTART- -X- O\n\nEU NNP B-ORG\r\nsays VBZ O", {}, [("EU says", "B-ORG O")]),
        ("a.txt", "EU NNP B-ORG\nsays VBZ O", {"target": "2"}, [("EU says", "NNP VBZ")]),
        ("a.tsv", "word\ttag\nEU\tB-ORG\nis\tO", {}, [("EU is", "B-ORG O")]),
        ("a.csv", table([("['a', ',']", "['X' 'Y']")], ("tokens", "tags")), {}, [("a ,", "X Y")]),
        ("a.conllu", CONLLU, {}, [("Do #", "AUX PART")]),
        ("a.conllu", CONLLU, {"target": "xpos"}, [("Do #", "VB RB")]),
        (
            "a.json",
            json.dumps({"sent_tokens": ["a", "H", "2"], "entities": [SPAN]})
            + "\n"
            + json.dumps({"sent_tokens": ["b"], "entities": []}),
            {},
            [("a H 2", "O B-Gas I-Gas"), ("b", "O")],
        ),
        ("a.csv", table([("a b", "X Y")], ("words", "tags")), {}, [("a b", "X Y")]),
    ],
)
def test_tagged_files_as_they_come(name, content, options, expected):
    file = write(content, name)
    rows = rows_of(build("tag", file, valid=file, valid_size=None, **options))["valid"]
    assert [(" ".join(row.texts), " ".join(row.labels)) for row in rows] == expected


@pytest.mark.parametrize(
    ("name", "row", "said"),
    [
        (
            "classify",
            {"text": "a", "label": "green"},
            "bad.jsonl, line 1: the model has no label 'green'",
        ),
        ("classify", {"text": "a", "label": ["red", "blue"]}, "line 1: the row has several labels"),
        ("tag", {"tokens": ["a", "b"], "tags": ["O"]}, "line 1: 2 words and 1 tags"),
    ],
)
def test_a_bad_row_gets_a_clear_message(name, row, said):
    with pytest.raises(InputError, match=said):
        build(name, ROWS[name], test=tiny.write_rows("bad.jsonl", [row]))


@pytest.mark.parametrize("name", ROWS)
@pytest.mark.parametrize(
    "options", [{"dropout": 0.1, "freeze_embeddings": True}, {"lora_rank": 2}, {"random_init": True}], ids=str
)
def test_a_pretrained_encoder_is_tuned_and_resumes_exactly(name, options, cli):
    options = {"model": base_model("mlm", seed=1), "max_steps": 6, "eval_every": 2} | options
    whole = build(name, ROWS[name], **options)
    loaded = transformers.AutoModel.from_pretrained("base").get_input_embeddings().weight
    assert whole.model.get_input_embeddings().weight.equal(loaded) != ("random_init" in options)
    valid, cut = whole.fit()["valid"], build(name, ROWS[name], run_dir="cut", **options)
    tiny.interrupt(cut, cut.trainer, tiny.Events.ITERATION_COMPLETED(once=3))
    build(name, ROWS[name], run_dir="cut", **options).fit()
    tiny.assert_same_run(whole.dir, "cut")
    assert json.loads(cli("evaluate", "cut", "--json")[1])["valid"] == pytest.approx(
        of_the_model(valid), abs=1e-5
    )
    assert cli("export", "cut", "exported")[0] == cli("generate", "exported", "red fox")[0] == 0


@pytest.mark.parametrize("problem", ["single", "tags"])
@pytest.mark.parametrize(
    "family", ["bert", "roberta", "distilbert", "electra", "modernbert", "gpt2", "llama"]
)
def test_packed_rows_give_the_stock_models_logits_and_gradients(family, problem):
    sizes = (
        {"dim": 16, "hidden_dim": 24, "n_layers": 2, "n_heads": 2}
        if family == "distilbert"
        else MODELS.get(family, (0, SIZE))[1]
    )
    torch.manual_seed(0)
    config = with_dropout(transformers.AutoConfig.for_model(family, **TOKENS, **sizes, num_labels=3), 0.0)
    auto = (
        transformers.AutoModelForTokenClassification
        if problem == "tags"
        else transformers.AutoModelForSequenceClassification
    )
    stock = auto.from_config(config).eval()
    for param in stock.parameters():
        param.data += 0.2 * torch.randn_like(param)
    objective, expected = Labelling(copy.deepcopy(stock), problem, 16).eval(), 0
    rows = [
        {"input_ids": torch.randint(3, 50, (n,)), "labels": torch.randint(3, (n,)), "target": n % 3}
        for n in (14, 3, 5, 9, 2)
    ]
    for row in rows:
        labels = row["labels"][None] if problem == "tags" else torch.tensor([row["target"]])
        expected += stock(input_ids=row["input_ids"][None], labels=labels).loss * labels.numel()
    objective.configure_step(StepSettings(None, torch.device("cpu"), torch.float32, False))
    found = objective(objective.prepare(collate(rows, 0)))["loss"]
    gradients = [
        torch.autograd.grad(loss, model.get_input_embeddings().weight)
        for loss, model in ((found, objective.model), (expected, stock))
    ]
    torch.testing.assert_close((found, gradients[0]), (expected, gradients[1]), atol=1e-4, rtol=1e-4)
    assert objective.packs
    reads_first_token = problem == "single" and family not in ("gpt2", "llama")
    assert (objective._first_only is not None) == reads_first_token


@pytest.mark.parametrize("name", ROWS)
def test_the_sample_needs_no_network(name, cli):
    status, output, _ = cli(name, "--arch", "bert", "--embed-dim", 16, "--tokenizer", "train", "--dry-run")
    assert status == 0 and "=> [[" in output
