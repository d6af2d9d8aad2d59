"""Every fast path gives what the stock model gives, one example at a time."""

import copy

import pytest
import torch
from torch.nn import functional

from families import MODELS, examples, stock
from ignite_lm.data.batches import collate
from ignite_lm.objectives import cross_entropy
from ignite_lm.objectives.token_prediction import TokenPrediction
from ignite_lm.patches.model import apply_patches


def one_by_one(model, rows, dtype):
    total = 0
    for row in rows:
        with torch.autocast("cpu", dtype, enabled=dtype != torch.float32):
            logits = model(**{key: value[None] for key, value in row.items() if key != "labels"}).logits[0]
        total += functional.cross_entropy(logits.float(), row["labels"], reduction="sum")
    total.backward()
    return total


def gradients(model):
    return torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])


@pytest.mark.parametrize(
    ("dtype", "error"), [(torch.float32, 1e-5), (torch.bfloat16, 0.04), (torch.float16, 0.01)]
)
@pytest.mark.parametrize("family", MODELS)
def test_loss_and_gradients_equal_the_stock_models(family, dtype, error, monkeypatch):
    monkeypatch.setattr(cross_entropy, "MIN_ROWS", 2)
    monkeypatch.setattr(cross_entropy, "CHUNK", {"cpu": 1})
    lm_type, plain = stock(family)
    fast, half, rows = copy.deepcopy(plain), copy.deepcopy(plain), examples(lm_type)
    expected = one_by_one(plain, rows, torch.float32)
    one_by_one(half, rows, dtype)
    # Where half precision costs the stock model more than this, as in T5, it may cost us as much.
    error = max(error, 1.5 * float((gradients(half) - gradients(plain)).norm() / gradients(plain).norm()))

    objective = TokenPrediction(fast, lm_type, ragged_up_to=None if lm_type == "masked" else 16)
    apply_patches(fast)
    with torch.autocast("cpu", dtype, enabled=dtype != torch.float32):
        found = objective(objective.prepare(collate(rows, 0)))["nll"]
    (found * 64).backward()  # as the loss scaler does
    assert found.item() == pytest.approx(expected.item(), rel=error / 4)
    assert (gradients(fast) / 64 - gradients(plain)).norm() < error * gradients(plain).norm()
    assert objective.output_layer.chunked == (family != "cohere")  # it scales its logits
    packs = {"gpt2": "packed", "llama": "packed", "nanochat": "packed", "cohere": "packed", "t5": "packed"}
    assert objective.layout == (packs | {"bart": "rows"}).get(family, "padded")


def test_no_targets_give_a_zero_loss():
    hidden, weight = torch.zeros(0, 4, requires_grad=True), torch.ones(9, 4, requires_grad=True)
    loss = cross_entropy.chunked_nll(hidden, weight, None, torch.zeros(0, dtype=torch.long))
    loss.backward()
    assert loss == 0 and not weight.grad.any()
