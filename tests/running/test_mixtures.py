"""Several --data: how they are drawn, and their scores."""

import json
import random
from collections import Counter
from pathlib import Path

import pytest
from ignite.engine import Events

import tiny
from ignite_lm import InputError
from ignite_lm.data.mixture import Mixture


def second(name):
    rng = random.Random(1)
    if name in ("wikitext", "mlm", "electra"):
        Path("digits.txt").write_text("".join(f"{rng.random()}\n" for _ in range(400)))
        return "digits.txt"
    return str(tiny.pairs("digits.jsonl", *((str(rng.random())[:6], "7") for _ in range(20))))


def sources(name):
    return [tiny.options(name)["data"], second(name)]


def test_weights_share_out_the_draws_and_no_example_repeats_before_the_others_have_come():
    mixture = Mixture({"small": range(10), "large": range(100, 190)}, [3, 1])
    drawn = [
        (int(p), mixture[int(i)])
        for epoch in (1, 2, 3, 4)
        for i, p in zip(*mixture.order(0, epoch), strict=True)
    ]
    small, large = ([pair for pair in drawn if (pair[1] < 100) == side] for side in (True, False))
    assert (len(small), len(large)) == (300, 100) and len(set(drawn)) == 400
    assert sorted(value for _, value in large[:90]) == list(range(100, 190))
    assert set(Counter(value for _, value in small).values()) == {30}
    assert 5 < sum(value >= 100 for _, value in drawn[:50]) < 20
    assert mixture.order(1, 1)[0].tolist() != mixture.order(0, 1)[0].tolist()
    assert sorted(Mixture({"a": range(3), "b": range(4)}).order(0, 2)[0]) == list(range(7))


@pytest.mark.parametrize("name", ["wikitext", "seq2seq"])
def test_each_source_scores_as_it_does_alone(name, cli):
    data = sources(name)
    run = tiny.fit(name, data=data, data_weights=[1, 3], best_metric=f"nll/{data[1]}")
    found, short = tiny.metrics(run.dir), [Path(each).name for each in data]
    for spec, source in zip(data, short, strict=True):
        alone = tiny.build(name, model=run.dir / "best", data=spec, max_steps=1, eval_first=True).fit()[
            "baseline"
        ]
        for score in ("nll", "tokens", "examples", *["rouge1"] * (name == "seq2seq")):
            assert found["valid"][f"{score}/{source}"] == pytest.approx(alone[score], abs=1e-4)
    assert found["valid"]["nll_sum"] == pytest.approx(sum(found["valid"][f"nll_sum/{s}"] for s in short))
    assert f"nll/{short[0]}" in found["test"] and f"nll/{short[1]}" not in found["test"]
    assert json.loads(cli("evaluate", run.dir, "--json")[1])["test"] == pytest.approx(found["test"], abs=1e-5)


@pytest.mark.parametrize("name", ["electra", "dialogue"])
def test_a_mixture_resumes_exactly_and_with_its_own_weights_only(name, cli):
    options = {
        "data": sources(name),
        "data_weights": "1,4",
        "max_steps": 12,
        "batch_size": 16,
        "dropout": 0.1,
    }
    run = tiny.build(name, run_dir="cut", **options)
    tiny.interrupt(run, run.trainer, Events.ITERATION_COMPLETED(once=5))
    status, _, errors = cli(*tiny.flags(name, run_dir="cut", **options | {"data_weights": "1,1"}))
    assert status == 2 and "--data-weights" in errors
    status, output, _ = cli(name, "--run-dir", "cut", "--precision", "fp32", "--device", "cpu")
    assert (
        status == 0
        and "digits" in output
        and "80." in output.split("Mixture")[1].split("\n")[0].replace("79.", "80.")
    )
    tiny.assert_same_run("cut", tiny.fit(name, **options).dir)


def test_a_classifier_has_the_labels_of_all_sources():
    for name, labels in (("a", "xy"), ("b", "yz")):
        tiny.write_rows(
            f"{name}.jsonl", [{"text": w, "label": labels[at % 2]} for at, w in enumerate(tiny.WORDS)]
        )
    run = tiny.fit("classify", data=["a.jsonl", "b.jsonl"])
    assert run.config.label_names == ("x", "y", "z") and "accuracy/b.jsonl" in tiny.numbers(run.dir)


def test_a_named_validation_file_is_scored_once():
    valid = tiny.DATA["text"] / "valid.txt"
    found = tiny.numbers(
        tiny.fit(data=[tiny.DATA["text"] / "train.txt", second("wikitext")], valid=valid).dir
    )
    assert found["words"] == len(valid.read_text().split()) + 25 and not any("/" in name for name in found)


@pytest.mark.parametrize("weights", ["1", "1,2,3", "1,x", "1,-1", "0,0", "1,nan", "1,inf"])
def test_bad_weights_are_refused(weights):
    with pytest.raises(InputError, match="--data-weights"):
        tiny.build(data=sources("wikitext"), data_weights=weights)
