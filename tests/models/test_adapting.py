import signal
from pathlib import Path

import pytest
import torch
import transformers

import tiny


def test_frozen_parts_stay_as_they_were():
    run = tiny.build("dialogue", num_layers=2, freeze_embeddings=True, freeze_layers=1)
    before = tiny.snapshot(run)
    run.fit()
    for name, param in tiny.snapshot(run).items():
        assert torch.equal(param, before[name]) != (".h.1." in name or "ln_f" in name)


def test_added_tokens_grow_the_embedding():
    start = tiny.fit("dialogue").dir / "best"
    run = tiny.fit("dialogue", model=start, add_token=["<user>"])
    tokenizer = transformers.AutoTokenizer.from_pretrained(run.dir / "best")
    assert (
        tokenizer.encode("<user>")
        == [run.model.config.vocab_size - 1]
        == run._workload.codec.encode("<user>")
    )


@pytest.mark.parametrize("name", ["dialogue", "seq2seq"])
def test_lora_trains_adapters_alone_resumes_and_merges(name, cli):
    pytest.importorskip("peft")
    options = {"model": tiny.fit(name).dir / "best", "lora_rank": 2, "best_metric": "nll", "lr": 0.02}
    run = tiny.build(name, run_dir="whole", **options)
    assert all(("lora_" in key) == param.requires_grad for key, param in run.model.named_parameters())
    valid = run.fit()["valid"]
    assert valid["nll"] < tiny.metrics(options["model"].parent)["valid"]["nll"] - 0.01
    merged = tiny.build(name, model="whole/best", eval_only=True).fit()
    assert merged["valid"]["nll"] == pytest.approx(valid["nll"], abs=1e-5)

    cut = tiny.build(name, run_dir="cut", **options)
    tiny.at_step(cut, 3, lambda: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        cut.fit()
    tiny.fit(name, run_dir="cut", **options)
    tiny.assert_same_run("whole", "cut")
    assert cli("export", "cut", "exported")[0] == cli("generate", "cut", "red fox")[0] == 0
    assert (
        Path("exported/model.safetensors").read_bytes() == Path("whole/best/model.safetensors").read_bytes()
    )


def test_lora_trains_the_rows_of_added_tokens():
    pytest.importorskip("peft")
    run = tiny.build("dialogue", model=tiny.fit("dialogue").dir / "best", add_token=["<user>"], lora_rank=2)
    before = run.model.lm_head.weight[-1].clone()
    run.fit()
    assert not torch.equal(run.model.lm_head.weight[-1], before)
