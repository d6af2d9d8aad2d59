import copy

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from families import examples, stock
from ignite_lm.data.batches import collate
from ignite_lm.engine.parallel.single import total_norm
from ignite_lm.models.patches import cpu_attention, layers
from ignite_lm.models.patches.model import apply_patches


@pytest.mark.parametrize("family", ["gpt2", "llama", "modernbert", "t5"])
def test_attention_with_dropout_is_the_same_attention(family, monkeypatch):
    """With masks that keep everything, so that fp32 can be compared closely."""
    from ignite_lm.models.loading import with_dropout

    lm_type, plain = stock(family)
    fast, calls = type(plain)(with_dropout(copy.deepcopy(plain.config), 0.5)).train(), []
    fast.load_state_dict(plain.state_dict())
    apply_patches(fast)
    monkeypatch.setattr(layers, "dropout", lambda x, rate: calls.append(x.ndim) or x)
    batch = {key: value for key, value in collate(examples(lm_type), 0).items() if key != "labels"}
    real = batch.get("decoder_attention_mask", batch["attention_mask"]).bool()
    torch.testing.assert_close(fast(**batch).logits[real], plain(**batch).logits[real], atol=1e-5, rtol=1e-4)
    assert 4 in calls


def test_dropout_masks_are_fair_independent_and_repeat():
    ones = torch.ones(500, 400, requires_grad=True)
    torch.manual_seed(1)
    first, second = layers.dropout(ones, 0.1), layers.dropout(ones, 0.1)
    assert first.unique().tolist() == pytest.approx([0, 1 / 0.9])
    assert float((first == 0).float().mean()) == pytest.approx(0.1, abs=0.003)
    assert float(((first == 0) & (second == 0)).float().mean()) == pytest.approx(0.01, abs=0.001)
    first.sum().backward()
    assert torch.equal(ones.grad, first)

    layers.dropout(torch.ones(3_000_000), 0.1)  # a larger tensor in between changes nothing
    torch.manual_seed(1)
    assert torch.equal(layers.dropout(ones, 0.1), first)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("kind", ["causal", "window", "packed", "bias"])
def test_attention_in_blocks_skips_what_is_hidden_and_equals_the_formula(kind, dtype):
    torch.manual_seed(0)
    at, inputs = torch.arange(250), [torch.randn(2, heads, 250, 8).requires_grad_() for heads in (4, 2, 2)]
    segments = torch.stack([at // 40, at // 55])
    mask = {
        "window": ((at[:, None] - at).abs() < 5).expand(2, 1, -1, -1),
        "packed": (segments[:, None, :, None] == segments[:, None, None]).tril(),
    }.get(kind)
    bias = torch.randn(1, 4, 250, 250, requires_grad=True) if kind == "bias" else None
    with FlopCounterMode(display=False) as counter:
        found = cpu_attention.attend(*inputs, mask, bias, mask is None, 0.3, 0.0, dtype)
    if kind == "bias" and dtype == torch.float32:
        assert found is None
        return
    query, key, value = inputs[0], *(x.repeat_interleave(2, 1) for x in inputs[1:])
    scores = query @ key.mT * 0.3 + (0 if bias is None else bias)
    scores = scores.masked_fill(at[:, None] < at if mask is None else ~mask, -torch.inf)
    expected, upstream = (scores.softmax(-1) @ value).transpose(1, 2), torch.randn(found.shape)
    inputs += [bias] * (bias is not None)
    for ours, theirs in zip(
        *([x, *torch.autograd.grad((x * upstream).sum(), inputs)] for x in (found, expected)), strict=True
    ):
        assert (ours - theirs).norm() < (1e-5 if dtype == torch.float32 else 0.02) * theirs.norm()
    if dtype == torch.bfloat16 and bias is None:
        assert 0 < counter.get_total_flops() < 0.65 * 4 * query.numel() * 250


def test_a_norm_inside_a_layer_is_cast_once_and_the_residual_stream_stays_fp32():
    model, seen = stock("nanochat")[1], {}
    apply_patches(model)
    for name in ("norm", "layers.0.input_layernorm", "layers.0"):
        model.model.get_submodule(name).register_forward_hook(
            lambda _, inputs, output, name=name: seen.update({name: output.dtype})
        )
    with torch.autocast("cpu", torch.bfloat16):
        model(torch.tensor([[3, 4]]))
    assert seen == {
        "norm": torch.float32,
        "layers.0.input_layernorm": torch.bfloat16,
        "layers.0": torch.float32,
    }


def test_the_norm_of_a_large_gradient_is_exact():
    gradient = torch.randn(30_000, 768, generator=torch.Generator().manual_seed(0))
    expected = (gradient.double().square().sum() + 9).sqrt()
    assert float(total_norm([gradient, torch.ones(9)])) == pytest.approx(float(expected), rel=1e-5)
