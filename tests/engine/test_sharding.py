"""--shard gives the run that one process gives, and its checkpoints open anywhere."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from ignite.engine import Events

import ignite_lm
import tiny
from chats import base_model
from launching import run_jobs
from tiny import interrupt

# 33 examples end in a batch of one, and 5 to evaluate leave ranks with different numbers of batches.
UNEVEN = {"train_limit": 33, "micro_batch_size": 2, "eval_limit": 5, "eval_batch_size": 1}
UNEVEN |= {"adam_eps": 1e-3, "max_grad_norm": 0.5, "shard": True}


def handlers(*specs):
    return [str(tiny.ROOT / "handlers" / spec) for spec in specs]


def best(folder, auto=transformers.AutoModel):
    model, report = auto.from_pretrained(Path(folder, "best"), output_loading_info=True)
    assert not [key for key in report["missing_keys"] if "pooler" not in key]
    return {name: value for name, value in model.state_dict().items() if "pooler" not in name}


def assert_agrees(folder, name, options, atol=5e-6):
    alone = tiny.fit(name, **options | {"micro_batch_size": None, "shard": None}).dir
    torch.testing.assert_close(tiny.last_weights(folder), tiny.last_weights(alone), atol=atol, rtol=0)
    torch.testing.assert_close(best(folder), best(alone), atol=atol, rtol=0)
    assert tiny.numbers(folder) == pytest.approx(tiny.numbers(alone), abs=1e-4, rel=1e-5)
    for key in ("train/loss", "train/grad_norm"):
        assert tiny.curve(folder, key) == pytest.approx(tiny.curve(alone, key), rel=1e-4) != []
    for path in alone.glob("predictions/*"):
        assert tiny.lines(Path(folder, "predictions", path.name)) == tiny.lines(path)
    return alone


def test_three_sharded_ranks_agree_with_one_process():
    two = UNEVEN | {"num_layers": 2}
    lora = {"model": base_model(), "lora_rank": 2, "max_length": 96, "chat_template": "chatml"}
    jobs = {
        "electra": ("electra", two),
        "muon": ("wikitext", two | {"optimizer": "muon", "arch": "llama", "activation_checkpointing": True}),
        "recipe": ("wikitext", two | {"arch": "lfm2", "induction_init": True, "sampled_softmax": 100}),
        "lora": ("dialogue", UNEVEN | lora | {"generate": True}),
        "beams": ("seq2seq", two | {"arch": "bart", "beam_size": 2, "eval_first": True}),
        "taught": ("wikitext", two | {"teacher": str(tiny.fit(num_layers=2).dir / "best")}),
    }
    own = ("weight_average.py", "layer_norms.py,every=2", "samples.py,every=2,temperature=0")
    jobs["handlers"] = ("wikitext", two | {"handler": handlers(*own, "activation_penalty.py")})
    output = run_jobs(3, *((name, options | {"run_dir": job}, None) for job, (name, options) in jobs.items()))
    assert output.count("sharded over 3") == len(jobs)
    for job, (name, options) in jobs.items():
        alone = assert_agrees(job, name, options, 2e-5 if job == "muon" else 5e-6)
    assert tiny.curve("handlers", "sample") == tiny.curve(alone, "sample") != []
    norm = "gradient_norm/transformer.h.1"
    assert tiny.curve("handlers", norm) == pytest.approx(tiny.curve(alone, norm), rel=1e-4) != []
    assert ignite_lm.load("lora").generate("red fox") == ignite_lm.load(
        max(Path("lora/checkpoints").iterdir())
    ).generate("red fox")


def test_two_nodes_shard_within_and_replicate_across():
    jobs = {"dialogue": UNEVEN, "wikitext": UNEVEN | {"optimizer": "muon"}}
    output = run_jobs(2, *((name, jobs[name] | {"run_dir": name}, None) for name in jobs), nodes=2)
    assert output.count("4 ranks, the model sharded over 2") == 2
    assert len(list(Path("dialogue/checkpoints/step-00000006").glob("part-*"))) == 2
    for name, options in jobs.items():
        assert_agrees(name, name, options, 2e-5)


def test_a_run_moves_between_numbers_of_ranks_sharded_or_not(cli):
    options = {"max_steps": 14, "adam_eps": 1e-3, "handler": handlers("weight_average.py")}
    moved, sharded = options | {"run_dir": "moved"}, {"shard": True}
    replicated = options | {"run_dir": "replicated"}
    for run in (tiny.build(**moved), tiny.build(**replicated)):
        interrupt(run, run.trainer, Events.ITERATION_COMPLETED(once=3))
    run_jobs(3, ("wikitext", moved | sharded, 6), ("wikitext", replicated, 5))
    assert tiny.metrics("replicated")["step"] == 5
    assert json.loads(Path("moved/checkpoints/step-00000006/manifest.json").read_text())["parts"] == 3
    assert cli("export", "moved", "exported")[0] == 0

    noisy = sharded | {"dropout": 0.1, "micro_batch_size": 2, "eval_batch_size": 1, "optimizer": "muon"}
    half = sharded | {"precision": "bf16", "run_dir": "bf16"}
    run_jobs(
        2,
        ("wikitext", moved | sharded, 9),
        ("wikitext", replicated, 9),
        ("summarize", noisy | {"run_dir": "whole"}, None),
        *(("summarize", noisy | {"run_dir": "cut"}, trouble) for trouble in (3, "generating", None)),
        ("dialogue", sharded | {"run_dir": "nan"}, "nan"),
        ("wikitext", half, None),
        ("wikitext", half | {"precision": "fp16", "run_dir": "fp16"}, None),
    )
    tiny.assert_same_run("whole", "cut")
    first, second = (max(Path(run).glob("checkpoints/*/part-*")).read_bytes() for run in ("whole", "cut"))
    assert first == second  # Muon's state comes into being in another order than it is loaded in
    assert [row["step"] for row in tiny.history("nan") if "train/skipped" in row] == [2]
    for name in ("bf16", "fp16"):
        assert tiny.numbers(name)["nll"] == pytest.approx(
            tiny.numbers(tiny.fit(precision=name).dir)["nll"], abs=0.01
        )
    assert tiny.metrics("moved")["step"] == tiny.metrics("replicated")["step"] == 9
    whole = tiny.fit(**options).dir
    for own in (moved, replicated):
        assert tiny.build(**own).fit()["valid"]["nll"] == pytest.approx(tiny.numbers(whole)["nll"], abs=1e-5)
    torch.testing.assert_close(best("moved"), best(whole), atol=5e-6, rtol=0)


def test_one_process_says_that_it_does_not_shard(capsys):
    tiny.build(shard=True)
    assert "--shard has no effect on one process" in capsys.readouterr().err


def test_a_stored_sharded_run_resumes_and_a_missing_part_is_noticed():
    shutil.copytree(tiny.ROOT / "tests/stored/format-3", ".", dirs_exist_ok=True)
    shutil.copytree("run", "damaged")
    found = ignite_lm.build("dialogue", run_dir="run", device="cpu", precision="fp32").fit()["valid"]
    assert found == pytest.approx(json.loads(Path("expected.json").read_text()), rel=1e-4)
    next(Path("damaged").glob("checkpoints/*/part-00001.safetensors")).unlink()
    with pytest.raises(ignite_lm.InputError, match="Every checkpoint in .* is damaged"):
        ignite_lm.build("dialogue", run_dir="damaged").fit()
