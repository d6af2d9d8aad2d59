"""Every workload through every shared feature. A workload that joins the registry is in here at once."""

import functools
import json
import random
import re
from pathlib import Path

import pytest
import torch

import ignite_lm
import tiny
from ignite_lm import InputError, workloads
from ignite_lm.config.recipes import BUILT_IN
from ignite_lm.testing import check_workload
from ignite_lm.testing.checks import CHECKS
from ignite_lm.testing.subject import Subject
from launching import run_builds

NAMES = [*BUILT_IN, "mlm", "answering", "wider", "released"]
SMALL = {"embed_dim": 16, "hidden_dim": 32, "num_layers": 1, "num_heads": 2, "max_length": 32, "dropout": 0.1}
SMALL |= {"tokenizer": "train", "vocab_size": 320, "optimizer": "muon"}
PAIRED = {"max_new_tokens": 6}
OPTIONS = {
    "wikitext": {"arch": "gpt2"},
    "mlm": {"arch": "bert", "mlm": True},
    "electra": {"arch": "electra"},
    "summarize": {"arch": "gpt2", "separator": " :", **PAIRED},
    "seq2seq": {"arch": "t5", "prefix": "old ", **PAIRED},
    "dialogue": {"arch": "llama", "generate": True, "system": "sun", **PAIRED},
    "prefer": {"sft_weight": 0.2, "dropout": 0.1},
    "reinforce": {"reward": "chrf", "samples": 3, "kl_weight": 0.1, "dropout": 0.1},
    "classify": {"arch": "bert"},
    "tag": {"arch": "bert", "max_length": 8},  # so that sentences come in parts
    "embed": {"arch": "bert", "matryoshka_dims": "8", "query_prompt": "old ", "mine_negatives": 1},
    "rerank": {"arch": "bert", "retriever": "none", "mine_negatives": 2},
    "answering": {"arch": "bert", "max_length": 48},
    "wider": {"arch": "gpt2"},
}
# What a workload lacks. Its users are told why, in the words that the check returns.
LACKS = {
    "electra": {"LoRA": {"lora_rank": 2}, "teacher": {"teacher": "x"}},
    "prefer": {"teacher": {"teacher": "x"}},
    "reinforce": {"teacher": {"teacher": "x"}},
    "embed": {"teacher": {"teacher": "x"}, "generate": None},
    "rerank": {"teacher": {"teacher": "x"}, "generate": None},
    "answering": {"teacher": {"teacher": "x"}, "generate": None, "predict": None},
    "wider": {"teacher": {"teacher": "x"}},
    "released": {"LoRA": {"lora_rank": 2}, "teacher": {"teacher": "x"}, "generate": None, "predict": None},
}


def apart(path):
    """The predictions without their probabilities, and those."""
    scores = []
    return [
        json.loads(line, parse_float=lambda text: scores.append(float(text)))
        for line in path.read_text().splitlines()
    ], scores


def row(name, rng):
    text = tiny.sentence(rng, 4, 10)
    words = text.split()
    if name in ("summarize", "seq2seq", "dialogue", "reinforce"):
        return {"source": text, "target": " ".join(words[: rng.randint(1, 3)])}
    if name == "prefer":
        return {
            "prompt": text,
            "chosen": " ".join(words[:2]),
            "rejected": " ".join(words[: rng.choice([1, 4])]),
        }
    if name in ("embed", "rerank"):
        return {"query": " ".join(words[:3]), "positive": text} | (
            {"negative": words[3]} if len(words) % 2 else {}
        )
    if name == "tag":
        return {"words": words, "tags": ["B-short" if len(word) < 4 else "O" for word in words]}
    if name == "answering":
        return {"question": words[1], "context": text, "answer": words[2]}
    return {"text": text} | ({"label": "abc"[len(words) % 3]} if name in ("classify", "released") else {})


def rows(name):
    rng = random.Random(0)
    return [row(name, rng) for _ in range(48)]


@pytest.fixture(scope="module")
def subjects(tmp_path_factory):
    """By name, each with the spec that a command line would give."""
    files = {
        "answering": tiny.ROOT / "examples/answering.py",
        "wider": tiny.ROOT / "tests/own_workloads/wider.py",
    }
    files["released"] = tiny.ROOT / "tests/stored/classify.py"

    @functools.cache
    def subject(name):
        spec, texts = (
            str(files.get(name) or tiny.command(name)),
            ["red [MASK]", "[MASK] man walks"] * (name == "mlm"),
        )
        if base := {"released": "mlm", "prefer": "dialogue", "reinforce": "dialogue"}.get(name):
            own = {"model": subject(base).passes("", lambda s: s.plain.dir / "best")} | OPTIONS.get(name, {})
        else:
            own = SMALL | OPTIONS[name]
        found = Subject(spec, rows(name), texts, own, tmp_path_factory.mktemp(name))
        found.spec = spec
        return found

    return subject


@pytest.mark.parametrize("feature", CHECKS)
@pytest.mark.parametrize("name", NAMES)
def test_in_one_process(name, feature, subjects):
    subject = subjects(name)
    said = subject.passes(feature, CHECKS[feature])
    if feature not in LACKS.get(name, ()):
        assert said == "ok"
        return
    with pytest.raises(InputError, match=re.escape(said)):
        if asked := LACKS[name][feature]:
            subject.build("refused", **asked)
        ignite_lm.load(subject.plain.dir, subject.workload).generate("red")


def test_on_two_ranks_and_sharded(subjects):
    """A mixture, with a batch that the ranks share unevenly. Dropout would follow the ranks."""
    Path("still.py").write_text("from ignite_lm.testing.checks import switch_off_dropout as attach\n")
    jobs, rng = {}, random.Random(0)
    pairs = ({"good": tiny.sentence(rng), "bad": tiny.sentence(rng)} for _ in range(24))
    choices = tiny.write_rows("choices.jsonl", pairs)
    for name in NAMES:
        subject = subjects(name)
        data = [subject.folder / "first", subject.folder / "second"]
        options = subject.options | {
            "data": data,
            "batch_size": 5,
            "optimizer": "adamw",
            "handler": "still.py",
        }
        options |= {"micro_batch_size": 2, "eval_batch_size": 1, "adam_eps": 1e-3, "max_grad_norm": 0.5}
        options |= {"choices": choices} if name in ("wikitext", "mlm", "electra", "seq2seq") else {}
        for way in ("one", "ranks", "sharded"):
            jobs[name, way] = (
                subject.spec,
                options | {"run_dir": f"{name}-{way}", "shard": way == "sharded"},
            )
    run_builds(2, *((*job, None) for (_, way), job in jobs.items() if way != "one"))
    for name in NAMES:
        spec, options = jobs[name, "one"]
        ignite_lm.build(spec, **options).fit()
        for folder in (f"{name}-ranks", f"{name}-sharded"):
            torch.testing.assert_close(
                tiny.last_weights(folder), tiny.last_weights(f"{name}-one"), atol=5e-6, rtol=0
            )
            assert tiny.numbers(folder) == pytest.approx(tiny.numbers(f"{name}-one"), rel=1e-5, abs=1e-4), (
                folder
            )
            for key in ("train/loss", "train/grad_norm"):
                assert (
                    tiny.curve(folder, key) == pytest.approx(tiny.curve(f"{name}-one", key), rel=1e-4) != []
                )
            for path in Path(f"{name}-one").glob("predictions/*"):
                (ours, our_scores), (theirs, their_scores) = map(
                    apart, (Path(folder, "predictions", path.name), path)
                )
                assert ours == theirs and our_scores == pytest.approx(their_scores, abs=1e-4)
    assert Path("wider-sharded/best/objective.safetensors").is_file()


def test_check_workload_passes_a_right_workload_and_finds_a_mean_in_place_of_a_sum():
    wider = workloads.find(str(tiny.ROOT / "tests/own_workloads/wider.py"))
    options = SMALL | OPTIONS["wider"]
    found = check_workload(wider, rows("wider"), **options)
    assert [feature for feature in CHECKS if found[feature] != "ok"] == ["teacher"]

    class Averaging(wider):
        def build_objective(self):
            objective = super().build_objective()
            objective.register_forward_hook(
                lambda _, given, sums: sums | {"error": sums["error"] / len(given[0]["words"])}
            )
            return objective

    with pytest.raises(AssertionError, match="does forward return sums"):
        check_workload(Averaging, rows("wider"), **options)
