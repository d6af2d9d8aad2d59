import copy

import pytest
import torch

from families import examples, stock
from ignite_lm.data.batches import collate
from ignite_lm.patches import layers
from ignite_lm.patches.model import apply_patches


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
