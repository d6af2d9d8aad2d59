"""Labels meet a trained head by name."""

import pytest
import torch
import transformers

import ignite_lm
import tiny
from chats import base_model
from ignite_lm import InputError
from labelled import ROWS, build, of_the_model, set_up

SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


def labelled(*labels):
    return [{"text": f"red fox {n}", "label": label} for n, label in enumerate(labels)]


def with_head(*labels, **more):
    base = base_model("mlm")
    transformers.AutoModelForSequenceClassification.from_pretrained(
        base, id2label=dict(enumerate(labels)), **more
    ).save_pretrained("head")
    transformers.AutoTokenizer.from_pretrained(base).save_pretrained("head")
    return transformers.AutoModelForSequenceClassification.from_pretrained("head")


@pytest.mark.parametrize(("labels", "said"), [("acd", "New: a. Dropped: b."), ("abcd", "New: a.")])
def test_a_head_keeps_its_rows_by_name(labels, said, opening):
    old, ids = with_head(*"bcd").eval(), torch.tensor([[5, 6, 7]])
    new = set_up("classify", labelled(*labels), model="head").workload.objective.model.eval()
    assert list(new.config.id2label.values()) == list(labels) and said in opening()
    torch.testing.assert_close(new(ids).logits[:, -2:], old(ids).logits[:, -2:])
    assert new(ids, labels=torch.tensor([0])).loss > 0


@pytest.mark.parametrize("labels", [(1, 0), ("positive", "negative")])
@pytest.mark.parametrize("eval_only", [False, True])
def test_numbers_and_other_case_are_matched_to_the_heads_names(labels, eval_only, opening):
    with_head("NEGATIVE", "POSITIVE")
    setup = set_up("classify", labelled(*labels), model="head", eval_only=eval_only)
    assert [example["target"] for example in setup.datasets["valid"].examples] == [1, 0]
    assert f"{labels[0]} is POSITIVE" in opening()


def test_label_names_reorder_a_head_or_name_its_numbers():
    old, ids = with_head("a", "b", "c").eval(), torch.tensor([[5, 6, 7]])
    new = set_up(
        "classify", labelled(0, 2), model="head", eval_only=True, label_names="c,b,a"
    ).workload.objective.model
    torch.testing.assert_close(new.eval()(ids).logits, old(ids).logits.flip(1))
    old = with_head("LABEL_0", "LABEL_1").eval()
    with pytest.raises(InputError, match="--label-names"):
        set_up("classify", labelled("no", "yes"), model="head", eval_only=True)
    new = set_up(
        "classify", labelled("no", "yes"), model="head", label_names="no,yes"
    ).workload.objective.model
    torch.testing.assert_close(new.eval()(ids).logits, old(ids).logits)


@pytest.mark.hub
def test_a_hub_classifier_scores_numbered_rows_and_gives_the_pipelines_probabilities():
    rows = [{"sentence": "a wonderful film", "label": 1}, {"sentence": "it is a film, I suppose", "label": 0}]
    expected = transformers.pipeline("text-classification", SST2)([row["sentence"] for row in rows])
    found = ignite_lm.load(SST2, precision="fp32").predict(rows)
    assert [(row["prediction"], row["score"]) for row in found] == [
        (row["label"], pytest.approx(row["score"], abs=1e-5)) for row in expected
    ]
    right = [(row["label"] == "POSITIVE") == own["label"] for row, own in zip(expected, rows, strict=True)]
    assert (
        build("classify", rows, model=SST2, eval_only=True, valid_size=None).fit()["valid"]["accuracy"]
        == sum(right) / 2
    )


@pytest.mark.parametrize("name", ROWS)
def test_an_exported_adapter_scores_as_its_run(name, cli):
    run = build(name, ROWS[name], model=base_model("mlm"), lora_rank=2, max_steps=4, max_length=16)
    valid = of_the_model(run.fit()["valid"])
    assert cli("export", run.dir, "adapter", "--adapter")[0] == 0
    exported = {"adapter": "adapter", "model": run.config.model}
    for adapter in (exported, {"model": run.dir / "best/adapter"}):
        again = build(name, ROWS[name], **adapter, eval_only=True, valid_size=None).fit()["valid"]
        assert again == pytest.approx(valid, abs=1e-5, nan_ok=True)
    for options in ({"eval_only": True, "run_dir": "scored"}, {"max_steps": 1, "run_dir": "tuned"}):
        first, second = (build(name, ROWS[name], **exported, **options).fit() for _ in range(2))
        assert first == second


def test_a_teacher_for_another_problem_is_refused():
    with_head("a", "b", problem_type="single_label_classification")
    with pytest.raises(
        InputError, match="trained for single label classification, and this run has --problem multi"
    ):
        set_up("classify", labelled(["a"], ["a", "b"]), model="base", teacher="head")


def test_a_byte_level_export_gives_the_runs_tokens_for_a_list_of_words():
    letters = [chr(code) for code in (*range(33, 127), 0x120)]
    vocabulary = {token: at for at, token in enumerate(["<s>", "<pad>", "</s>", "<unk>", "<mask>", *letters])}
    transformers.RobertaTokenizer(vocab=vocabulary, merges=[]).save_pretrained("roberta")
    run = build("tag", ROWS["tag"], tokenizer="roberta", vocab_size=None, max_steps=1)
    run.fit()
    saved = transformers.AutoTokenizer.from_pretrained(run.dir / "best")
    for example in run._setup.datasets["valid"].examples:
        assert saved(list(example["row"].texts), is_split_into_words=True).input_ids == example["input_ids"]


def test_an_unknown_type_or_class_counts_as_a_miss(opening):
    seqeval = pytest.importorskip("seqeval.metrics")
    test = [{"tokens": ["red", "red", "fox"], "tags": ["B-colour", "I-colour", "B-animal"]}, *ROWS["tag"][:9]]
    run = build("tag", ROWS["tag"], test=tiny.write_rows("test.jsonl", test))
    assert run.config.label_names == ("B-colour", "I-colour", "O") and "no label B-animal" in opening()
    f1, predicted = (
        run.fit()["test"]["f1"],
        [row["prediction"].split() for row in tiny.lines(run.dir / "predictions/test.jsonl")],
    )
    assert 0 < f1 == pytest.approx(seqeval.f1_score([row["tags"] for row in test], predicted)) and f1 < 1
    test = tiny.write_rows("test.jsonl", [{"text": "red", "label": "green"}, *ROWS["classify"][:3]])
    assert build("classify", ROWS["classify"], test=test).fit()["test"]["accuracy"] == 0.75
