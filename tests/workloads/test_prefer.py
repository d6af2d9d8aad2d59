import json
import math
import random
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from ignite.engine import Events

import ignite_lm
import tiny
from ignite_lm import InputError
from ignite_lm.engine.objectives.preference import Preference


def pairs(count, seed=0):
    rng = random.Random(seed)
    return [
        {
            "prompt": tiny.sentence(rng),
            "chosen": f"sun {tiny.sentence(rng, 1, 3)}",
            "rejected": tiny.sentence(rng, 1, 6),
        }
        for _ in range(count)
    ]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return tiny.fit("summarize", run_dir=tmp_path_factory.mktemp("base") / "run").dir / "best"


@pytest.fixture
def files():
    for split, count in (("train", 24), ("valid", 8), ("test", 6)):
        tiny.write_rows(f"pairs/{split}.jsonl", pairs(count, count))
    return {"data": "pairs", "eval_limit": None, "max_length": None}


@pytest.fixture
def measured(monkeypatch):
    """How many examples have been through a reference model."""
    from ignite_lm.running.startup import reference

    sizes, own = [], reference._measured
    monkeypatch.setattr(
        reference, "_measured", lambda *given: sizes.append(len(given[1].examples)) or own(*given)
    )
    return sizes


@pytest.mark.parametrize("loss", ["dpo", "ipo", "simpo", "kto", "kto on pairs"])
def test_one_whole_batch_has_trls_loss_and_gradients(loss, base, monkeypatch):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    load, tokenizer = (
        transformers.AutoModelForCausalLM.from_pretrained,
        transformers.AutoTokenizer.from_pretrained(base),
    )
    worse, rows, name = load(base), pairs(6), loss.split()[0]
    with torch.no_grad():
        worse.get_output_embeddings().weight.add_(torch.randn_like(worse.get_output_embeddings().weight))
    worse.save_pretrained("worse"), tokenizer.save_pretrained("worse")
    if loss == "kto":
        rows = [
            {"prompt": r["prompt"], "completion": r["chosen"], "label": at % 3 > 0}
            for at, r in enumerate(rows)
        ]
    file, sft = (
        tiny.write_rows("rows.jsonl", rows),
        0.3 * (name in ("dpo", "ipo")),
    )  # TRL's KTO has none, and its SimPO's scores the prompt
    own = {"loss": name, "beta": 0.4, "sft_weight": sft, "lr": 0.0, "max_grad_norm": 0.0, "max_steps": 1}
    own |= {"freeze_embeddings": False, "freeze_layers": 0}
    run = tiny.build("prefer", model=base, reference="worse", data=None, train=file, valid=file, **own)
    gradients = {}
    tiny.at_step(
        run, 1, lambda: gradients.update({n: p.grad.clone() for n, p in run.model.named_parameters()})
    )
    run.fit()

    # The run's format, as the plain texts that TRL joins.
    texts = [
        {k: f"{v} :" if k == "prompt" else f" {v}" if isinstance(v, str) else v for k, v in row.items()}
        for row in rows
    ]
    shared = {
        "output_dir": "trl",
        "beta": 0.4,
        "use_cpu": True,
        "bf16": False,
        "report_to": [],
        "per_device_train_batch_size": 64,
    }
    given = {
        "model": load(base),
        "train_dataset": datasets.Dataset.from_list(texts),
        "processing_class": tokenizer,
    }
    if name == "simpo":
        from trl.experimental.cpo import CPOConfig, CPOTrainer

        tokenizer.bos_token = None  # this trainer alone would add one
        trainer = CPOTrainer(args=CPOConfig(loss_type="simpo", cpo_alpha=0.0, **shared), **given)
    elif name == "kto":
        monkeypatch.setattr(datasets.Dataset, "shuffle", lambda rows, seed: rows)  # the same neighbours
        trainer = trl.KTOTrainer(args=trl.KTOConfig(**shared), ref_model=worse, **given)
    else:
        kinds = {"loss_type": [{"dpo": "sigmoid"}.get(name, name), "sft"], "loss_weights": [1.0, sft]}
        trainer = trl.DPOTrainer(args=trl.DPOConfig(**kinds, **shared), ref_model=worse, **given)
    expected = trainer.compute_loss(trainer.model.train(), next(iter(trainer.get_train_dataloader())))
    expected.backward()
    assert tiny.curve(run.dir, "train/loss") == pytest.approx([expected.item()], rel=1e-5)
    assert name != "kto" or tiny.curve(run.dir, "train/baseline")[0] > 0.01
    theirs = {name: param.grad for name, param in trainer.model.named_parameters()}
    torch.testing.assert_close(gradients, theirs, atol=1e-5, rtol=1e-3)


def test_scores_are_those_of_the_stock_models(base, files):
    run = tiny.fit("prefer", model=base, **files, max_steps=12, eval_first=True, sft_weight=0.0)
    tokenizer, found = run.tokenizer, tiny.metrics(run.dir)

    def table(path):
        model, rows = transformers.AutoModelForCausalLM.from_pretrained(path), []
        for row in tiny.lines("pairs/test.jsonl"):
            prompt = tokenizer(row["prompt"] + " :").input_ids
            for reply in (row["chosen"], row["rejected"]):
                ids = [*tokenizer(" " + reply, add_special_tokens=False).input_ids, tokenizer.eos_token_id]
                labels = torch.tensor([[-100] * len(prompt) + ids])
                rows.append(
                    [-model(torch.tensor([prompt + ids]), labels=labels).loss.item() * len(ids), len(ids)]
                )
        return torch.tensor(rows).view(-1, 2, 2).unbind(2)

    (ours, sizes), (theirs, _) = table(run.dir / "best"), table(base)
    margins = 0.1 * (ours - theirs) @ torch.tensor([1.0, -1.0])
    expected = {
        "loss": -margins.sigmoid().log().mean(),
        "accuracy": (margins > 0).float().mean(),
        "margin": margins.mean(),
        "chosen_nll": -ours[:, 0].sum() / sizes[:, 0].sum(),
        "reference_nll": -theirs[:, 0].sum() / sizes[:, 0].sum(),
        "drift": (ours - theirs).abs().sum() / sizes.sum(),
        "longer_accuracy": ((sizes[:, 0] > sizes[:, 1]) + 0.5 * (sizes[:, 0] == sizes[:, 1])).mean(),
        "examples": 6,
    }
    assert found["test"] == pytest.approx({name: float(value) for name, value in expected.items()}, abs=1e-4)
    assert found["test"]["accuracy"] > 0.8 and found["baseline"]["loss"] == pytest.approx(math.log(2))
    page = (run.dir / "report.html").read_text()
    assert "<th>Before</th>" in page and "ROUGE" not in page
    assert all(row["prompt"] in page for row in tiny.lines(run.dir / "predictions/baseline.jsonl"))


def test_single_replies_are_scored_as_every_good_one_against_every_bad_one(base):
    auc = pytest.importorskip("sklearn.metrics").roc_auc_score
    rows = [
        {"prompt": row["prompt"], "completion": row[side], "label": side == "chosen"}
        for at, row in enumerate(pairs(30))
        for side in [("chosen", "rejected")[at % 2]]
    ]
    file, seen = tiny.write_rows("rows.jsonl", rows), []
    run = tiny.build("prefer", model=base, data=None, train=file, valid=file, eval_limit=None, max_steps=2)
    run.evaluator.add_event_handler(
        Events.ITERATION_COMPLETED, lambda e: seen.append(e.state.output["encoded"])
    )
    found, encoded = run.fit()["valid"], torch.cat(seen)
    assert run.config.loss == "kto"
    assert found["accuracy"] == pytest.approx(auc(encoded[:, 6] > 0, encoded[:, 0] - encoded[:, 2]))
    assert found["longer_accuracy"] == pytest.approx(auc(encoded[:, 6] > 0, encoded[:, 4]))


@pytest.mark.parametrize(
    ("name", "own"),
    [
        ("summarize", {"separator": " so:"}),
        ("seq2seq", {"prefix": "old: ", "beam_size": 2}),
        ("dialogue", {"system": "be warm", "chat_template": "chatml", "max_length": 64}),
    ],
)
def test_it_goes_on_in_the_format_of_the_run_that_it_starts_from(name, own, files):
    first = tiny.fit(name, run_dir="first", **own)
    run = tiny.fit("prefer", model="first/best", run_dir="second", **files, lr=0.0, max_new_tokens=None)
    for path in ("second", shutil.copytree("second/best", "copy")):
        model = ignite_lm.load(path)
        assert model.workload.prompt_ids("red fox") == first._workload.prompt_ids("red fox")
        assert model.generate(["red fox", "old man"], max_new_tokens=6) == ignite_lm.load("first").generate(
            ["red fox", "old man"]
        )
    assert run.config.max_length == first.config.max_length


@pytest.mark.parametrize("loss", ["dpo", "kto"])
def test_a_resume_needs_neither_the_first_model_nor_the_cache(loss, base, files, measured):
    options = {
        "name": "prefer",
        "model": shutil.copytree(base, "start"),
        "loss": loss,
        "cache_dir": "cache",
        **files,
    }
    tiny.fit(**options, run_dir="whole")
    tiny.interrupted(3, **options, run_dir="cut")
    assert measured == [24, 8, 6]  # the second run found them in the cache
    shutil.rmtree("start"), shutil.rmtree("cache")
    tiny.fit(**options, run_dir="cut")
    tiny.assert_same_run("cut", "whole")
    assert measured == [24, 8, 6]


def test_the_cache_follows_the_weights_and_not_the_name(base, files, measured):
    options = {"cache_dir": "cache", **files}
    tiny.fit("prefer", model=base, **options, run_dir="first")
    tiny.build("prefer", model=shutil.copytree(base, "copy"), lora_rank=2, seed=3, **options)
    assert len(measured) == 3
    shutil.copy("first/best/model.safetensors", "copy")
    run = tiny.build("prefer", model="copy", loss="simpo", **options)
    assert measured[3:] == [8, 6]  # SimPO trains without a reference
    assert sum(isinstance(module, Preference) for module in run.objective.modules()) == 1


@pytest.mark.parametrize("start", ["a folder", "scratch"])
def test_other_data_is_scored_against_the_model_that_the_run_started_from(start, base, files, cli):
    own = {"model": shutil.copytree(base, "start")} if start == "a folder" else {"max_length": 64}
    tiny.fit("prefer", run_dir="run", **files | own)
    expected = tiny.metrics("run")["test"]
    Path("run/reference.safetensors").write_text("damaged")

    def scored(*more):
        status, output, errors = cli(
            "evaluate", *more, "--test", "pairs/test.jsonl", "--json", "--precision", "fp32"
        )
        return errors if status else json.loads(output)["test"]

    assert scored("run") == pytest.approx(expected, abs=1e-5) and expected["margin"] > 1e-3
    shutil.copytree("run/best", "copy")
    if start == "a folder":
        assert scored("copy", "--reference", "start") == pytest.approx(expected, abs=1e-5)
        shutil.move("start", "moved")
        assert "start is gone or has changed. Name it with --reference" in scored("run")
        assert scored("run", "--reference", "moved") == pytest.approx(expected, abs=1e-5)
    assert "Name it with --reference" in scored("copy")


def test_the_default_loss_keeps_the_chosen_replies_likelier_than_the_plain_one(base, files):
    plain, default = (
        tiny.metrics(tiny.fit("prefer", model=base, **files, max_steps=12, eval_first=True, **own).dir)
        for own in ({"sft_weight": 0.0}, {})
    )
    start = default["baseline"]
    assert start["loss"] == pytest.approx(math.log(2) + 0.2 * start["reference_nll"])
    assert default["test"]["chosen_nll"] < plain["test"]["chosen_nll"]


def test_a_notice_says_when_the_chosen_replies_become_less_likely(base, files, capsys):
    flipped = [row | {"chosen": row["rejected"], "rejected": row["chosen"]} for row in pairs(24)]
    tiny.fit("prefer", model=base, **files, sft_weight=5.0)
    assert "less likely" not in capsys.readouterr().err
    tiny.write_rows("pairs/train.jsonl", flipped)
    tiny.fit("prefer", model=base, **files, lr=0.03, eval_every=2, sft_weight=0.0)
    assert capsys.readouterr().err.count("The chosen replies are becoming less likely") == 1


def test_predict_reads_the_prompts_inside_pairs(base):
    rows = [
        {side: f"{row['prompt']}\n{side} {row[side]}" for side in ("chosen", "rejected")} for row in pairs(8)
    ]
    file = tiny.write_rows("rows.jsonl", rows)
    model = ignite_lm.load(tiny.fit("prefer", model=base, data=None, train=file, valid=file).dir)
    assert [query.text for query in model._queries(file, None, None)] == [row["prompt"] for row in pairs(8)]
    assert len(model.predict([{"prompt": "red"}])) == 1


def test_a_reference_needs_the_same_tokens(base, files):
    other = tiny.fit("summarize", vocab_size=300, run_dir="other").dir / "best"
    with pytest.raises(InputError, match="reference model.*tokenizer lacks"):
        tiny.build("prefer", model=base, reference=other, **files, run_dir="run")
    assert not Path("run").exists()


def test_a_reference_that_has_changed_is_never_mixed_with_the_old_one(base, files, cli):
    options = {"model": shutil.copytree(base, "start"), "sft_weight": 0.0, **files}
    shutil.copytree(tiny.fit("prefer", **options, run_dir="first").dir / "best", "copy")
    tiny.build("prefer", **options, run_dir="second")  # killed before its first checkpoint
    shutil.copy("copy/model.safetensors", "start")
    tiny.fit("prefer", **options, run_dir="second")
    assert tiny.curve("second", "train/loss")[0] == pytest.approx(math.log(2), abs=1e-5)
    assert "Name it with --reference" in cli("evaluate", "copy", "--test", "pairs/test.jsonl")[2]
    other = tiny.write_rows("other.jsonl", [{"prompt": "sun", "chosen": "red", "rejected": "blue"}])
    assert "start is gone or has changed" in cli("evaluate", "first", "--test", other)[2]


def test_an_option_of_one_format_sets_aside_the_other_and_ratings_can_be_scored(base, files, cli):
    run = tiny.fit("prefer", model=base, system="be warm", **files)
    assert (run.config.separator, run.config.system) == (None, "be warm")
    rows = [{"prompt": "red", "completion": text, "ok": text == "sun"} for text in ("sun", "rain")]
    status, output, _ = cli(
        "evaluate",
        run.dir,
        "--test",
        tiny.write_rows("rated.jsonl", rows),
        "--loss",
        "kto",
        "--rating",
        "ok",
        "--json",
    )
    assert status == 0 and json.loads(output)["test"]["accuracy"] == 1
