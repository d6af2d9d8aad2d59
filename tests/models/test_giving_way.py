"""When a library's internals change, a patch gives way to the stock path."""

import copy
import subprocess
import sys

import pytest
import torch
from transformers.models.llama import modeling_llama

import tiny
from families import stock
from ignite_lm.engine import optimizers
from ignite_lm.models.patches import attention, fused_step, layers
from ignite_lm.models.patches.model import apply_patches
from ignite_lm.models.residual_dropout import add_residual_dropout

IDS = torch.tensor([[3, 4, 5, 6]])


@pytest.mark.parametrize("change", [None, "formula", "attribute"])
def test_a_norm_is_replaced_only_while_it_computes_the_same(change, monkeypatch):
    plain, norm = stock("llama")[1].eval(), modeling_llama.LlamaRMSNorm
    if change:
        offset = change == "formula"
        monkeypatch.setattr(
            norm, "forward", lambda self, x: torch.rms_norm(x, [16], self.weight + offset, 1e-6)
        )
    if change == "attribute":
        for module in plain.modules():
            vars(module).pop("variance_epsilon", None)
    patched = copy.deepcopy(plain)
    apply_patches(patched)
    assert isinstance(patched.model.norm, layers.RMSNorm) == (change is None)
    torch.testing.assert_close(patched(IDS).logits, plain(IDS).logits)


@pytest.mark.parametrize("changed", [False, True])
@pytest.mark.parametrize("dropout", [0, 0.5])
def test_a_convolution_is_replaced_while_it_computes_the_same_with_dropout_too(dropout, changed, monkeypatch):
    model = stock("lfm2")[1]
    convolution = model.model.layers[0].conv
    add_residual_dropout(model, dropout)
    if changed:
        original = type(convolution).forward
        monkeypatch.setattr(type(convolution), "forward", lambda *a, **k: 2 * original(*a, **k))
    apply_patches(model)
    assert ("forward" in vars(convolution)) == (not changed)


def test_a_loaded_model_takes_no_kernels_from_the_hub():
    run = tiny.build(model=tiny.fit(arch="llama").dir / "best")
    assert not run.model.train().use_kernels


def test_replaced_layers_keep_the_models_mode():
    model = stock("gpt2")[1].eval()
    apply_patches(model)
    assert isinstance(model.transformer.drop, layers.Dropout)
    assert not any(module.training for module in model.modules())


@pytest.mark.parametrize("changed", [False, True])
def test_attention_is_replaced_only_while_it_computes_the_same(changed, monkeypatch):
    original = attention._stock_attention
    monkeypatch.setattr(attention, "_registered", attention._registered.__wrapped__)
    if changed:
        monkeypatch.setattr(attention, "_stock_attention", lambda *a, **k: (2 * original(*a, **k)[0], None))
    model = stock("llama")[1]
    apply_patches(model)
    assert model.config._attn_implementation == ("sdpa" if changed else attention.ATTENTION)


def test_a_fused_step_that_ignores_the_guards_is_found_out(monkeypatch):
    probe, cpu, step = fused_step.has_fused_step.__wrapped__, torch.device("cpu"), torch.optim.AdamW.step
    assert probe(cpu)

    def deaf(optimizer):
        del optimizer.grad_scale, optimizer.found_inf
        step(optimizer)

    monkeypatch.setattr(torch.optim.AdamW, "step", deaf)
    assert not probe(cpu)


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_without_the_fused_step_updates_are_still_clipped_and_skipped(optimizer, monkeypatch):
    def weights():
        run = tiny.build(optimizer=optimizer, max_grad_norm=0.05, adam_eps=1e-3, weight_decay=0.1)
        tiny.poison(run, [3])
        run.fit()
        return tiny.last_weights(run.dir)

    fused = weights()
    monkeypatch.setattr(optimizers, "has_fused_step", lambda device: False)
    monkeypatch.delattr(torch, "_foreach_sub_")
    torch.testing.assert_close(weights(), fused, atol=2e-6, rtol=0)


def test_a_package_of_cuda_kernels_is_not_called_on_the_cpu(tmp_path):
    (tmp_path / "causal_conv1d.py").write_text(
        "def causal_conv1d_fn(x, weight, bias=None, seq_idx=None, activation=None):\n"
        "    raise RuntimeError('Expected x.is_cuda() to be true')\n"
        "causal_conv1d_update = causal_conv1d_fn\n"
    )
    options = tiny.options("wikitext", arch="lfm2", num_layers=2, max_steps=2)
    script = (
        f"import ignite_lm; run = ignite_lm.build('wikitext', **{options}); run.fit(); run.generate('red')"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
