"""--induction-init: an untrained LFM2 copies from its context, and stays a stock model."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers

import ignite_lm
import tiny

LFM2 = {"arch": "lfm2", "num_layers": 2}


def repeats_predicted(model):
    """Of tokens that follow the same token as they did once before, the share that is a top-three guess."""
    ids = torch.stack([torch.randperm(model.config.vocab_size - 10)[:40] + 10 for _ in range(8)]).repeat(1, 2)
    guesses = model.eval()(ids).logits[:, 40:-1].topk(3).indices
    return float((guesses == ids[:, 41:, None]).any(-1).float().mean())


@pytest.mark.parametrize(("width", "heads", "layers"), [(64, 1, 2), (128, 2, 5)])
def test_an_untrained_model_copies(width, heads, layers):
    shape = LFM2 | {"embed_dim": width, "num_heads": heads, "num_layers": layers}
    plain, copying = (tiny.build(induction_init=on, **shape).model for on in (False, True))
    chance = 3 / plain.config.vocab_size
    assert repeats_predicted(plain) < 3 * chance and repeats_predicted(copying) > 12 * chance


def test_the_export_is_stock_and_a_resume_is_exact():
    options = LFM2 | {"induction_init": True, "residual_lr_scale": 0.125, "optimizer": "muon"}
    run = tiny.fit(run_dir="whole", **options)
    ids, stock = torch.tensor([[5, 6, 7, 8]]), transformers.AutoModelForCausalLM.from_pretrained("whole/best")
    assert "forward" in vars(run.model.base_model.layers[0].conv)  # ours, which training mode uses
    torch.testing.assert_close(run.model.train()(ids).logits, stock(ids).logits)
    tiny.interrupted(3, run_dir="cut", **options)
    tiny.fit(run_dir="cut", **options)
    tiny.assert_same_run("whole", "cut")


@pytest.mark.parametrize("optimizer", ["muon", "adamw"])
def test_the_gates_start_open_and_their_constant_outlasts_training(optimizer):
    options = LFM2 | {"induction_init": True, "embed_dim": 64, "lr": 0.02, "optimizer": optimizer}
    run = tiny.build(**options)
    layer, rows = run.model.base_model.layers[0], run.model.get_input_embeddings().weight
    gates = layer.conv.in_proj(layer.operator_norm(rows[10:]))[:, :128]
    assert gates.mean().item() == pytest.approx(1, abs=0.05)
    before = rows.detach().clone()
    run.fit()
    constant = layer.operator_norm(rows[10:])[:, -4:] / layer.operator_norm.weight[-4:]
    assert (rows - before).abs().mean() > 0.01 and not run.model.config.conv_bias
    torch.testing.assert_close(constant, torch.full_like(constant, (64 / 8) ** 0.5), rtol=0.01, atol=0)


def test_a_stored_run_with_biases_resumes_and_its_weights_load():
    """It was interrupted at step 5 of 12 under rules 3, which went on to `expected.json`."""
    shutil.copytree(tiny.ROOT / "tests/stored/biased", ".", dirs_exist_ok=True)
    found = ignite_lm.build("wikitext", run_dir="run", precision="fp32").fit()["valid"]
    assert found == pytest.approx(json.loads(Path("expected.json").read_text()), rel=1e-4)
    sizes = LFM2 | {
        "embed_dim": 16,
        "hidden_dim": 8,
        "num_heads": 2,
        "max_length": 16,
        "induction_init": True,
    }
    given = {"data": "data", "weights": "run/best/model.safetensors", "tokenizer": "run/best", **sizes}
    loaded = ignite_lm.build("wikitext", eval_only=True, precision="fp32", device="cpu", **given).fit()
    assert loaded["valid"]["nll"] == pytest.approx(found["nll"], rel=1e-5)


@pytest.mark.parametrize(
    ("name", "given"), [("wikitext", {}), ("wikitext", LFM2 | {"num_layers": 1}), ("electra", {})]
)
def test_other_models_are_refused(name, given):
    with pytest.raises(ignite_lm.InputError, match="for --arch lfm2 with two layers"):
        tiny.build(name, induction_init=True, **given)
