"""With no options: the head's fit, calibration, the choice of a model, and an honest ending."""

import json
import random
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from huggingface_hub import constants
from torch.nn import functional

import folders
import ignite_lm
import labelled
import launching
import tiny
from ignite_lm.config.option import values_of
from ignite_lm.config.recipes import BUILT_IN
from ignite_lm.engine import linear_fit
from ignite_lm.engine.metrics import simple
from ignite_lm.models.patches import packed_weights
from labelled import ROWS

ON_CPU = {"device": "cpu", "precision": "fp32"}


def summed(logits, targets):
    return functional.cross_entropy(logits, targets, reduction="sum")


def drawn(size, scale=1.0):
    """Vectors, their true logits, and classes that are drawn from those."""
    torch.manual_seed(0)
    vectors = torch.randn(size, 8) * torch.linspace(0.1, 5, 8) + 3
    logits = (vectors - 3) / torch.linspace(0.1, 5, 8) @ torch.randn(8, 4) * scale + torch.randn(4)
    return vectors, logits, torch.distributions.Categorical(logits=logits).sample()


@pytest.mark.parametrize("has_bias", [True, False])
def test_a_linear_fit_is_as_good_as_scikit_learns(has_bias):
    models = pytest.importorskip("sklearn.linear_model")
    vectors, _, targets = drawn(3000)
    found = linear_fit.fit(vectors[:1500], targets[:1500], torch.arange(1500) % 4, summed, 4, has_bias, True)
    theirs = models.LogisticRegression(max_iter=2000, fit_intercept=has_bias).fit(
        vectors[:1500], targets[:1500]
    )
    expected = summed(torch.tensor(theirs.decision_function(vectors[1500:])), targets[1500:])
    assert summed(vectors[1500:] @ found.weight.T + found.bias, targets[1500:]) < 1.01 * expected
    assert has_bias or not found.bias.any()


def test_vectors_that_say_nothing_explain_nothing():
    vectors, _, targets = drawn(400, scale=0.0)
    assert (
        abs(linear_fit.fit(vectors, targets, torch.arange(400) % 4, summed, 4, True, True).explained) < 0.03
    )


def test_a_temperature_undoes_overconfidence_and_few_rows_leave_it_near_the_guess():
    _, logits, targets = drawn(5000)
    assert linear_fit.temperature(3 * logits, targets, summed) == pytest.approx(3, rel=0.05)
    assert linear_fit.temperature(3 * logits[:2], targets[:2], summed, 1.5, 0.1) == pytest.approx(
        1.5, rel=0.05
    )


def started(name, rows, family="bert", **options):
    """A run whose one update changes nothing."""
    folders.write(family, "ForCausalLM" if family == "gpt2" else "")
    return labelled.build(name, rows, model="model", lr=0.0, max_steps=1, **options)


@pytest.mark.parametrize(
    "family", ["bert", "roberta", "distilbert", "electra", "modernbert", "deberta-v2", "gpt2"]
)
def test_a_fitted_head_is_the_stock_one_and_knows_the_labels_before_any_update(family):
    rows = [
        {"text": f"{word} {n % 7} {n // 7}", "label": word}
        for n, word in enumerate(["red", "blue", "fox"] * 60)
    ]
    run = started("classify", rows, family, test_size=20)
    result = run.fit()
    assert min(result["baseline"]["accuracy"], result["test"]["accuracy"]) > 0.9
    ours = ignite_lm.load(run.dir, **ON_CPU).predict(["red 9", "fox fox"])
    theirs = transformers.pipeline("text-classification", str(run.dir / "best"))(["red 9", "fox fox"])
    assert [(own["prediction"], pytest.approx(own["score"], abs=1e-4)) for own in ours] == [
        (own["label"], own["score"]) for own in theirs
    ]


@pytest.mark.parametrize(
    ("name", "rows", "score"),
    [
        ("tag", ROWS["tag"], "f1"),
        ("classify", labelled.texts(lambda words: sorted({*words} & {"red", "fox"})), "micro_f1"),
        ("classify", labelled.texts(lambda words: 100.5 if words[0] == "red" else 300.0), "pearson"),
    ],
    ids=["tags", "several", "number"],
)
def test_the_head_is_fitted_for_every_kind_of_label(name, rows, score):
    fitted, plain = (started(name, rows, fit_head=fits).fit()["baseline"] for fits in (True, False))
    assert fitted[score] > 0.9 and fitted["loss"] < plain["loss"] / 2


def test_a_trained_head_is_not_fitted_again():
    model = folders.write("bert", "ForSequenceClassification", id2label={0: "blue", 1: "red"})
    assert labelled.build("classify", ROWS["classify"], model="model").model.classifier.weight.equal(
        model.classifier.weight
    )


def noisy(count):
    """A fifth of the labels are wrong, and each text is new."""
    rng = random.Random(count)
    words = (rng.choice(labelled.COLOURS) for _ in range(count))
    return [
        {
            "text": f"{word} {rng.random():.6f}",
            "label": labelled.COLOURS[(word == "blue") != (rng.random() < 0.2)],
        }
        for word in words
    ]


def test_calibration_is_in_the_exported_weights_and_leaves_the_training_alone(cli):
    files = {
        split: tiny.write_rows(f"{split}.jsonl", noisy(n)) for split, n in (("valid", 400), ("test", 401))
    }
    options = files | {"valid_size": None, "max_steps": 120, "eval_every": 60, "eval_first": False}
    runs = [
        labelled.build("classify", noisy(60), calibrate=on, best_metric="loss", **options)
        for on in (True, False)
    ]
    calibrated, plain = (run.fit() for run in runs)
    assert calibrated["test"]["calibration_error"] < 0.06 < plain["test"]["calibration_error"] / 2
    torch.testing.assert_close(*(tiny.last_weights(run.dir) for run in runs), atol=0, rtol=0)
    texts = [row["text"] for row in noisy(400)]
    theirs = transformers.pipeline("text-classification", str(runs[0].dir / "best"))(texts)
    kept = tiny.lines(runs[0].dir / "predictions/valid.jsonl")
    assert [row["score"] for row in theirs] == pytest.approx([row["score"] for row in kept], abs=1e-4)
    last = json.loads(
        cli("evaluate", runs[0].dir / "checkpoints/step-00000120", "--test", files["valid"], "--json")[1]
    )
    assert last["test"]["loss"] == pytest.approx(tiny.curve(runs[0].dir, "valid/loss")[-1], abs=1e-5)


def test_a_fitted_head_is_the_same_on_any_ranks():
    folders.write("roberta", "")
    options = ON_CPU | {
        "model": "model",
        "data": tiny.write_rows("rows.jsonl", noisy(200)),
        "eval_batch_size": 8,
    }
    options |= {"max_steps": 3, "dropout": 0.0, "adam_eps": 1e-4}
    alone = ignite_lm.build("classify", **options).fit()
    jobs = (("classify", options | {"run_dir": str(shard), "shard": shard}, None) for shard in (False, True))
    launching.run_builds(2, *jobs)
    for folder in ("False", "True"):
        for split in ("baseline", "valid"):
            assert tiny.metrics(folder)[split] == pytest.approx(alone[split], abs=1e-3)


@pytest.mark.parametrize("name", ["classify", "dialogue"])
def test_a_run_that_only_gets_worse_ends_with_its_start(name, capsys):
    if name == "classify":
        folders.write("bert", "")
        run = labelled.build(name, ROWS[name], model="model", lr=10.0, max_steps=8)
    else:
        run = tiny.build(name, lr=10.0, eval_first=True)
    result = run.fit()
    assert result["best_step"] == 0 and result["valid"] == result["baseline"]
    assert "no update did better than the start" in capsys.readouterr().out
    assert ignite_lm.load(run.dir).predict("red fox")
    assert len(list((run.dir / "checkpoints").iterdir())) == 1


def test_the_last_lines_say_when_a_simple_method_wins(capsys):
    result = labelled.build("classify", ROWS["classify"], lr=0.0, max_steps=1).fit()
    assert result["valid"]["simple_accuracy"] == 1 > result["valid"]["accuracy"]
    assert (
        "1.000 on the validation rows by counting words, which is better than the model"
        in capsys.readouterr().out
    )
    assert labelled.build("tag", ROWS["tag"]).fit()["valid"]["simple_f1"] == 1
    assert "f1 1.000 on the validation rows by taking each word's commonest tag\n" in capsys.readouterr().out


def test_words_and_a_linear_head_is_a_support_vector_machine():
    machines, texts = pytest.importorskip("sklearn.svm"), [row["text"][:-4] for row in noisy(200)]
    targets = torch.tensor([[1.0 if row["label"] == "red" else -1.0] for row in noisy(200)])
    ours = simple.WordsAndLinearHead(texts, targets, are_classes=True)
    rows, columns, values = ours._entries(
        [[ours._ids[term] for term in simple._terms(text)] for text in texts]
    )
    features = np.zeros((len(texts), len(ours._ids)))
    features[rows, columns] = values
    theirs = machines.LinearSVC(C=0.5 / simple._PENALTY).fit(features, targets[:, 0])
    np.testing.assert_allclose(ours(texts)[:, 0], theirs.decision_function(features), atol=0.05)


@pytest.fixture
def candidates(monkeypatch):
    """Writes a model under a candidate's name. A `blind` one gives every text the same vector."""
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    groups = {
        "english": (("absent/quick", "en/quick"), ("en/large",)),
        "other": (("all/quick",), ("all/large",)),
    }
    monkeypatch.setattr(BUILT_IN["classify"], "candidates", groups)

    def write(name, blind=False):
        model = folders.write("bert", "", name)
        if blind:
            model.embeddings.LayerNorm.weight.data.zero_()
            model.save_pretrained(name)
        pieces = [
            "[PAD]",
            "[UNK]",
            "[CLS]",
            "[SEP]",
            "[MASK]",
            *tiny.WORDS,
            *"абвгдежз",
            *(f"##{c}" for c in "абвгдежз"),
        ]
        for old in Path(name).glob("tokenizer*"):
            old.unlink()
        transformers.BertTokenizer(vocab={piece: at for at, piece in enumerate(pieces)}).save_pretrained(name)

    return write


def chosen(rows, **options):
    return ignite_lm.build(
        "classify", data=rows, cache_dir=Path("cache").resolve(), **ON_CPU, **options
    ).config.model


def colours(*words):
    rng = random.Random(0)
    firsts = (rng.choice(words[:2]) for _ in range(120))
    return [{"text": " ".join([first, *rng.choices(words[2:], k=4)]), "label": first} for first in firsts]


@pytest.mark.parametrize(("blind", "expected"), [(True, "en/large"), (False, "en/quick")])
def test_a_larger_model_is_tried_only_where_the_quick_one_falls_short(blind, expected, candidates, opening):
    candidates("en/quick", blind)
    candidates("en/large")
    assert chosen(colours("bird", "tree", "cold", "rain", "warm", "sings", "walks")) == expected
    assert ("en/large" in (said := opening())) == blind and "en/quick" in said


def test_a_printed_preset_leaves_the_model_and_the_recipe_to_the_data(candidates, cli):
    candidates("en/quick")
    Path("preset.toml").write_text(cli("presets", "classify", "quick")[1])
    data = {"data": colours("bird", "tree", "cold", "rain", "warm"), "cache_dir": Path("cache").resolve()}
    bare, printed = (
        ignite_lm.build("classify", **data, **own).config for own in ({}, {"config": "preset.toml"})
    )
    assert bare.model == "en/quick" and values_of(printed) == values_of(bare) | {"run_dir": printed.run_dir}
    said = " ".join(cli("classify", "--help")[1].split())
    assert "[by the data]" in said and "distilbert" not in said
    assert cli("cache", "--cache-dir", "cache", "--clear")[0] == 0
    assert not [path for path in Path("cache").rglob("*") if path.is_file()]


def test_another_script_gets_a_multilingual_model_if_one_is_at_hand(candidates):
    rows = colours("абв", "где", "жза", "бвг", "дежз", "зазг", "вед")
    candidates("en/quick")
    assert chosen(rows) == "en/quick"
    candidates("all/large")
    assert chosen(rows) == "all/large"


def test_the_recipe_follows_the_rows_and_the_model_and_gives_way_to_options():
    folders.write("bert", "", hidden_size=256, num_hidden_layers=3)
    few, many = (
        ignite_lm.build("classify", data=noisy(n), model="model", fit_head=False).config for n in (50, 3000)
    )
    assert (few.epochs, few.best_metric, many.epochs, many.best_metric) == (30, "loss", 4, "accuracy")
    assert (many.lr, many.freeze_layers, many.freeze_embeddings) == (6e-4, 1, True)
    asked = {"max_steps": 7, "lr": 1e-5, "freeze_layers": 0, "freeze_embeddings": False, "best_metric": "mcc"}
    own = ignite_lm.build("classify", data=noisy(50), model="model", **asked).config
    assert {name: getattr(own, name) for name in asked} == asked and own.epochs is None


def test_a_batch_size_for_each_rank_is_not_overridden():
    folders.write("bert", "")
    options = {"train_batch_size": 8, "gradient_accumulation_steps": 8, "fit_head": False}
    assert ignite_lm.build("classify", data=noisy(50), model="model", **options).config.batch_size == 64


def test_a_model_whose_layers_are_all_one_trains_them():
    folders.write("albert", "", num_hidden_layers=6)
    assert labelled.build("classify", ROWS["classify"], model="model").config.freeze_layers == 0


def test_layers_that_a_handler_unfreezes_are_validated_as_they_have_become(monkeypatch, cli):
    monkeypatch.setattr(packed_weights, "SMALLEST", 1)
    folders.write("bert", "", num_hidden_layers=3)
    options = {"max_steps": 4, "lr": 1e-3, "eval_batch_size": 4, "keep_checkpoints": "all", "eval_every": 2}
    run = labelled.build("classify", noisy(200), model="model", **options)
    run.model.requires_grad_(True)
    run.fit()
    last = json.loads(cli("evaluate", run.dir / "checkpoints/step-00000004", "--json")[1])
    assert last["valid"]["loss"] == pytest.approx(tiny.curve(run.dir, "valid/loss")[-1], abs=1e-5)


def test_a_resume_keeps_the_checkpoints_that_its_run_was_asked_to():
    options = {"run_dir": "run", "eval_every": 2}
    tiny.fit("classify", max_steps=4, keep_checkpoints="all", **options)
    tiny.fit("classify", max_steps=6, **options)
    assert len(list(Path("run/checkpoints").iterdir())) == 3


def test_large_numbers_are_told_apart_in_bf16():
    rows = labelled.texts(lambda words: 2000.5 if words[0] == "red" else 2004.5)
    assert started("classify", rows, precision="bf16").fit()["valid"]["pearson"] > 0.9


@pytest.mark.parametrize(
    "label", [lambda words: words[:2], lambda words: len(words) / 2], ids=["several", "number"]
)
@pytest.mark.parametrize("limit", [1, 4])
def test_next_to_no_rows_still_give_a_model(label, limit):
    assert np.isfinite(started("classify", labelled.texts(label), train_limit=limit).fit()["valid"]["loss"])


def test_a_candidate_whose_weights_are_not_at_hand_is_passed_over(candidates):
    for name in ("en/quick", "en/large"):
        candidates(name)
    Path("en/quick/model.safetensors").unlink()
    assert chosen(colours("bird", "tree", "cold", "rain", "warm", "sings", "walks")) == "en/large"
