"""Which model an export is of, and what a finished run leaves."""

import os
import stat
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import ignite_lm
import tiny
from chats import base_model


def test_a_checkpoint_means_its_step_and_best_the_best_model(cli):
    run = tiny.build(eval_every=2, best_metric="score", keep_checkpoints=2, run_dir="run")
    tiny.scripted_scores(run, {2: 3, 4: 1, 6: 2})
    run.fit()
    _, output, errors = cli("export", "run/checkpoints/step-00000006", "newest")
    assert "model of step 6" in output and not errors
    _, output, errors = cli("export", "run/best", "best")
    assert "model of step 4" in output and not errors
    saved = load_file("run/checkpoints/step-00000004/weights.safetensors")
    assert all(
        torch.equal(t, saved[f"model.{name}"]) for name, t in load_file("best/model.safetensors").items()
    )


@pytest.mark.skipif(os.name != "posix", reason="needs file modes")
def test_a_finished_run_has_no_spare_model_and_files_that_follow_the_umask():
    before = os.umask(0o027)
    try:
        run = tiny.fit(eval_every=2)
    finally:
        os.umask(before)
    assert not list(run.dir.glob(".best-*"))
    assert {stat.S_IMODE(path.stat().st_mode) for path in run.dir.rglob("*.safetensors")} == {0o640}


def test_the_card_has_the_test_scores_lora_and_the_system_prompt():
    pytest.importorskip("peft")
    run = tiny.fit("dialogue", model=base_model(), lora_rank=2, system="Be `brief`.\n# Now", max_length=64)
    card = (run.dir / "best/README.md").read_text()
    assert f"| nll | {tiny.metrics(run.dir)['test']['nll']:.6g} |" in card.split("| Test |")[1]
    assert "LoRA adapters of rank 2" in card and 'system: `` "Be `brief`.\\n# Now" ``' in card


def test_a_best_from_before_heads_were_exported_is_named(capsys):
    spec = str(tiny.ROOT / "tests/own_workloads/wider.py")
    options = {"embed_dim": 16, "num_layers": 1, "vocab_size": 300, "tokenizer": "train", "log_every": 1}
    run = ignite_lm.build(spec, data=[f"{word} fox" for word in tiny.WORDS], run_dir="run", **options)
    guesses = []
    run.objective.register_forward_hook(lambda _, given, sums: guesses.append(sums["guess"].item()))
    run.trainer.add_event_handler(tiny.Events.STARTED, guesses.clear)
    run.fit()
    assert tiny.curve("run", "train/guess")[0] == pytest.approx(guesses[0] / 16, rel=0.01)
    assert torch.equal(ignite_lm.load("run", spec).workload.objective.head.weight, run.objective.head.weight)
    assert "objective.safetensors" in Path("run/best/README.md").read_text()
    for name in ("objective.safetensors", "training.json"):
        Path("run/best", name).unlink()
    with pytest.raises(ignite_lm.InputError, match="has no head.weight, head.bias.*checkpoints"):
        ignite_lm.load("run", spec)
