import statistics

import pytest
import sacrebleu
from rouge_score import rouge_scorer

import tiny
from ignite_lm import InputError
from tiny import pairs, scored


@pytest.mark.parametrize("name", ["summarize", "seq2seq", "dialogue"])
def test_the_source_is_cut_and_never_the_target(name, opening):
    long = pairs("long.jsonl", (" fox" * 100, "fox fox fox fox fox"), ("fox", "fox " * 40), ("red", "fox"))
    workload = tiny.workload(name, train=long, tokenizer=tiny.fit(name).dir / "best")
    example = workload.datasets["train"].examples[0]
    assert scored(workload, example).strip() == "fox fox fox fox fox</s>" and len(example["input_ids"]) <= 32
    account = workload.prepare_source(workload.data_source).accounts["train"]
    assert (account["rows"], account["cut"], account["too_long"]) == (3, 1, 1) and "of them cut" in opening()
    with pytest.raises(InputError, match="No target of the train split fits"):
        tiny.build(name, train=pairs("none.jsonl", ("fox", "fox " * 40)))


@pytest.mark.parametrize(
    ("name", "arch"), [("summarize", "gpt2"), ("seq2seq", "t5"), ("seq2seq", "bart"), ("dialogue", "llama")]
)
def test_an_overfitted_model_writes_its_targets_and_stops(name, arch):
    file = pairs("few.jsonl", ("red fox", "runs far"), ("a blue bird is here", "sings"))
    options = {"max_steps": 120, "eval_every": 120, "lr": 0.02, "max_new_tokens": 12, "log_every": 50}
    generating = {"generate": True, "eval_train": True} if name == "dialogue" else {}
    run = tiny.fit(name, arch=arch, data=None, train=file, valid=file, **options, **generating)
    assert tiny.lines(run.dir / "predictions/valid.jsonl") == [
        {
            "target": "runs far",
            "source": "red fox",
            "prediction": "runs far",
            "references": ["runs far"],
            "cut": False,
        },
        {
            "target": "sings",
            "source": "a blue bird is here",
            "prediction": "sings",
            "references": ["sings"],
            "cut": False,
        },
    ]
    result = tiny.metrics(run.dir)
    assert (result["valid"]["at_limit"], result["valid"]["rouge1"]) == (0, 100)
    assert result.get("train") == (result["valid"] if generating else None)


@pytest.mark.parametrize("size", [1, 3, 16])
def test_outside_tools_give_the_reported_scores(size):
    long = "red fox runs ☃ " * 20
    rows = [
        ("red fox runs", "red fox"),
        ("old man walks", long),
        ("red fox runs", "fox runs"),
        ("tall", ["a", "red"]),
    ]
    options = {"max_steps": 60, "eval_every": 60, "lr": 0.02, "eval_batch_size": size}
    train = pairs("train.jsonl", *((word, "red fox runs far") for word in tiny.WORDS))
    run = tiny.fit("summarize", train=train, test=pairs("test.jsonl", *rows), **options)
    written, test = tiny.lines(run.dir / "predictions/test.jsonl"), tiny.metrics(run.dir)["test"]
    assert [row["references"] for row in written] == [["red fox", "fox runs"], [long.strip()], ["a", "red"]]
    streams = [[(row["references"] + [None])[at] for row in written] for at in (0, 1)]
    assert test["bleu"] == pytest.approx(
        sacrebleu.corpus_bleu([row["prediction"] for row in written], streams).score
    )
    scorer = rouge_scorer.RougeScorer(["rouge1"], use_stemmer=True)
    best = [scorer.score_multi(row["references"], row["prediction"])["rouge1"].fmeasure for row in written]
    longest = rouge_scorer.RougeScorer(["rougeL"], use_stemmer=True)
    rouge_l = 100 * statistics.fmean(
        longest.score_multi(row["references"], row["prediction"])["rougeL"].fmeasure for row in written
    )
    assert test["bleu_rouge"] == pytest.approx(2 * test["bleu"] * rouge_l / (test["bleu"] + rouge_l)) != 0
    assert test["rouge1"] == pytest.approx(100 * statistics.fmean(best)) != 0


def test_a_plateau_halves_the_rate_and_min_epochs_delays_the_stop():
    options = {"schedule": "constant", "warmup_steps": 0, "lr": 0.008, "batch_size": 37, "epochs": 9}
    run = tiny.build("dialogue", best_metric="score", patience=3, plateau_patience=2, min_epochs=6, **options)
    tiny.scripted_scores(run, {step: 1.0 + step for step in range(10)})
    assert run.fit()["step"] == 6
    assert tiny.curve(run.dir, "train/lr") == [0.008] * 3 + [0.004] * 2 + [0.002]
