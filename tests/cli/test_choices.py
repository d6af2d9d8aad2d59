"""Multiple choice and minimal pairs, against lm-evaluation-harness and plain loops."""

import json
import random
import types
from pathlib import Path

import pytest
import torch

import tiny
from ignite_lm import InputError
from ignite_lm.config.groups import ChoicesOptions
from ignite_lm.config.schema import Config
from ignite_lm.data.choices import read_questions
from sample_files import table, write

RNG = random.Random(0)
QUESTIONS = [
    {
        "question": tiny.sentence(RNG, 2, 6),
        "choices": [f"old {tiny.sentence(RNG, 1, 3)} {n}" for n in range(2 + at % 3)],
        "label": at % 2,
        "subject": "ab"[at < 3],
    }
    for at in range(8)
]
PAIRS = [
    {"sentence_good": f"red {tiny.sentence(RNG)}", "sentence_bad": f"red {tiny.sentence(RNG)}"}
    for _ in range(4)
]


def asked(row):
    if "question" in row:
        return f"Question: {row['question']}\nAnswer:", row["choices"]
    return "", list(row.values())


def evaluated(cli, model, rows, *more):
    status, output, errors = cli(
        "evaluate", model, "--choices", tiny.write_rows("rows.jsonl", rows), "--json", *more
    )
    assert status == 0, errors
    found = json.loads(output)
    return found, [
        row["log_likelihoods"] for row in tiny.lines(Path(found["folder"], "predictions/test.jsonl"))
    ]


@pytest.mark.parametrize(
    ("name", "arch"), [("wikitext", "gpt2"), ("dialogue", "lfm2"), ("seq2seq", "t5"), ("seq2seq", "bart")]
)
def test_log_likelihoods_are_lm_evals_at_any_batch_size(name, arch, cli):
    harness = pytest.importorskip("lm_eval.models.huggingface")
    run = tiny.fit(name, arch=arch, num_layers=2, max_length=64 if name == "seq2seq" else 32, run_dir="run")
    theirs = harness.HFLM(type(run.model).from_pretrained("run/best"), tokenizer=run.tokenizer, device="cpu")
    for rows in (QUESTIONS, PAIRS):
        requests = [
            types.SimpleNamespace(args=(asked(row)[0], f" {own}")) for row in rows for own in asked(row)[1]
        ]
        expected = [value for value, _ in theirs.loglikelihood(requests, disable_tqdm=True)]
        for size in (1, 16):
            found = sum(evaluated(cli, "run", rows, "--eval-batch-size", size)[1], [])
            assert found == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("name", ["mlm", "electra", "a bare electra"])
def test_encoders_are_scored_as_a_plain_loop_scores_them(name, cli):
    run = tiny.fit(name.split()[-1], max_length=64, run_dir="run")
    model, tokenizer = type(run.model).from_pretrained("run/best"), run.tokenizer
    model.save_pretrained("bare"), tokenizer.save_pretrained("bare")

    def score(context, choice):
        ids, total = torch.tensor([tokenizer(f"{context} {choice}".strip()).input_ids]), 0.0
        for at in range(len(tokenizer(context).input_ids) - 1, ids.shape[1] - 1):
            if name == "mlm":
                masked = ids.index_fill(1, torch.tensor(at), tokenizer.mask_token_id)
                total += model(masked).logits[0, at].log_softmax(-1)[ids[0, at]].item()
            else:
                total += (1 - model(ids).logits[0, at].sigmoid()).log().item()
        return total

    for rows in (QUESTIONS[:3], PAIRS):
        expected = [score(asked(row)[0], choice) for row in rows for choice in asked(row)[1]]
        more = ("--eval-batch-size", 1, "--precision", "fp32")
        found = evaluated(cli, "bare" if "bare" in name else "run", rows, *more)[1]
        assert sum(found, []) == pytest.approx(expected, abs=1e-3)


def test_the_scores_and_their_groups(cli):
    tiny.fit(max_length=64, run_dir="run")
    found, values = evaluated(cli, "run/best", QUESTIONS)
    right = torch.tensor(
        [torch.tensor(own).argmax() == row["label"] for own, row in zip(values, QUESTIONS, strict=True)]
    ).double()
    sizes = (torch.tensor(list(map(len, row["choices"]))) for row in QUESTIONS)
    normed = [
        (torch.tensor(own) / size).argmax() == row["label"]
        for own, size, row in zip(values, sizes, QUESTIONS, strict=True)
    ]
    assert found["test"] == pytest.approx(
        {
            "accuracy": right.mean().item(),
            "accuracy_norm": sum(normed).item() / 8,
            "standard_error": right.std().item() / 8**0.5,
            "chance": (3 / 2 + 3 / 3 + 2 / 4) / 8,
            "examples": 8,
        }
    )
    assert found["groups"]["b"]["accuracy"] == pytest.approx(right[:3].mean().item())
    assert (
        evaluated(cli, "run", [{"sentence_good": "red", "sentence_bad": "red"}])[0]["test"]["accuracy"] == 0.5
    )
    tiny.fit("classify", run_dir="labels")
    assert "for language models" in cli("evaluate", "labels", "--choices", "rows.jsonl")[2]
    assert (
        "--beam-size has no meaning" in cli("evaluate", "run", "--choices", "rows.jsonl", "--beam-size", 2)[2]
    )


@pytest.mark.parametrize("name", ["wikitext", "mlm", "electra", "seq2seq", "prefer"])
def test_in_training_it_is_a_validation_score_and_changes_nothing_else(name, cli):
    options = {"eval_every": 2, "dropout": 0.1, "max_length": 96}
    file = tiny.write_rows("questions.jsonl", QUESTIONS + [QUESTIONS[0] | {"label": 1}] * 3)
    assert (
        cli(*tiny.flags(name, **options, choices=file, best_metric="choices_accuracy", run_dir="run"))[0] == 0
    )
    curve, found = tiny.curve("run", "valid/choices_accuracy"), tiny.metrics("run")
    assert len(curve) == 3 and curve[found["best_step"] // 2 - 1] == max(curve)
    assert evaluated(cli, "run", tiny.lines(file))[0]["test"]["accuracy"] == max(curve)
    assert "choices_accuracy" not in found["test"]
    plain = tiny.fit(name, **options)
    torch.testing.assert_close(tiny.last_weights("run"), tiny.last_weights(plain.dir), rtol=0, atol=0)


def test_other_questions_stop_a_resume_and_are_not_ranked_in_silence(cli):
    options = {"max_length": 64, "best_metric": "choices_accuracy"}
    for name, rows in (("one", QUESTIONS), ("other", PAIRS)):
        tiny.fit(choices=tiny.write_rows("rows.jsonl", rows), run_dir=name, **options)
    assert "differ in questions, so their choices_accuracy does not" in cli("report", "one", "other")[1]
    assert (
        "are not those that the run in one started with"
        in cli("wikitext", "--run-dir", "one", "--max-steps", 9)[2]
    )


def read(*rows, **options):
    file = rows[0] if isinstance(rows[0], str) else tiny.write_rows("rows.jsonl", rows)
    return [own[:3] for own in read_questions(ChoicesOptions(choices=str(file), **options), Config())]


def test_layouts():
    expected = [("Question: why\nAnswer:", ["sun", "rain"], 1)]
    write(table([("why", "sun", "rain", "", "B")], ("question", "A", "B", "C", "answer")), "letters.csv")
    write(table([("why", "['sun', 'rain']", "rain")], ("question", "options", "answer")), "texts.csv")
    for row in (
        {"question": "why", "choices": {"text": ["sun", "rain"], "label": ["1", "2"]}, "answerKey": "2"},
        {"question": "why", "options": {"A": "sun", "B": "rain"}, "answer": "(B)"},
        {"goal": "why", "sol1": "sun", "sol2": "rain", "label": "rain"},
        {"question": "why", "option1": "sun", "option2": "rain", "answer": "2"},
        "letters.csv",
        "texts.csv",
    ):
        assert read(row) == expected, row
    sums = {"question": "1 + 1", "choices": ["1", "2", "3"], "answer": "2"}
    with pytest.raises(InputError, match="--choices-key from-0 or text"):
        read(sums)
    assert [read(sums, choices_key=key)[0][2] for key in ("from-0", "text", "from-1")] == [2, 1, 1]
    numbered = {"question": "why", "choices": ["sun", "rain"], "label": 1}
    assert read(numbered, numbered | {"label": 0})[:1] == read(numbered, choices_key="from-0") == expected
    with pytest.raises(InputError, match="--choices-key from-0 or from-1"):
        read(numbered)
    assert read({"ctx": "It is", "endings": ["a", "b"], "label": "0"}) == [("It is", ["a", "b"], 0)]
    row = {"q": "why", "choices": ["a", "b"], "gold": 0}
    assert read(row, choices_prompt="Q: {{ q }}\\nA:") == [("Q: why\nA:", ["a", "b"], 0)]


@pytest.mark.parametrize(
    ("odd", "said"),
    [
        ({"label": 7}, "line 9: the answer '7' is not a choice's number from 0"),
        ({"label": None}, "line 9: the answer ''"),
        ({"choices": ["a"]}, "line 9: a row needs two choices"),
        ({"question": ""}, "line 9: the question is empty"),
        ({"context": "a passage"}, "--choices-prompt"),
    ],
)
def test_a_bad_row_is_named(odd, said):
    with pytest.raises(InputError, match=said):
        read(*QUESTIONS, QUESTIONS[0] | odd)
