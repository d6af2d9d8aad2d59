"""Every fast path gives what the stock model gives, one example at a time."""

import copy

import pytest
import torch
from torch.nn import functional

from families import MODELS, examples, stock
from ignite_lm.data.batches import collate
from ignite_lm.engine.objectives import cross_entropy
from ignite_lm.engine.objectives.base import StepSettings
from ignite_lm.engine.objectives.shapes import Shapes
from ignite_lm.engine.objectives.token_prediction import TokenPrediction
from ignite_lm.models.patches.model import apply_patches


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
@pytest.mark.parametrize("rounded", [False, True])
@pytest.mark.parametrize("family", MODELS)
def test_loss_and_gradients_equal_the_stock_models(family, rounded, dtype, error, monkeypatch):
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
    objective.configure_step(
        StepSettings(Shapes.of(rows, 16) if rounded else None, torch.device("cpu"), dtype, False)
    )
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


@pytest.mark.parametrize("scale", [1, 30, 300])
def test_logits_far_above_the_targets_give_the_right_gradient(scale):
    torch.manual_seed(0)
    hidden, weight, bias = (torch.randn(shape).requires_grad_() for shape in ((7, 4), (9, 4), 9))
    tensors, targets = (hidden, weight, bias), torch.arange(7)
    found = cross_entropy.chunked_nll(hidden * scale, weight, bias, targets)
    expected = functional.cross_entropy(
        functional.linear(hidden * scale, weight, bias), targets, reduction="sum"
    )
    for ours, theirs in zip(*(torch.autograd.grad(loss, tensors) for loss in (found, expected)), strict=True):
        assert (ours - theirs).norm() < 1e-4 * theirs.norm()


@pytest.mark.parametrize("family", ["gpt2", "llama", "bert", "modernbert"])
def test_the_last_layer_ends_at_the_scored_positions_unless_a_hook_may_look(family, monkeypatch):
    lm_type, model = stock(family)
    objective, rows, linear, addmm = TokenPrediction(model, lm_type), [], functional.linear, torch.addmm
    objective.configure_step(StepSettings(None, torch.device("cpu"), torch.float32, False))
    inputs = objective.prepare(collate(examples(lm_type), 0))
    monkeypatch.setattr(
        functional, "linear", lambda x, *more: rows.append(x.shape[:-1].numel()) or linear(x, *more)
    )
    monkeypatch.setattr(torch, "addmm", lambda bias, x, weight: rows.append(len(x)) or addmm(bias, x, weight))
    narrow = objective.features(inputs).hidden
    assert rows[-1] == len(inputs["targets"])
    model.base_model.register_forward_hook(lambda *_: None)
    torch.testing.assert_close(objective.features(inputs).hidden, narrow)
    assert rows[-1] == inputs["input_ids"].numel()


def test_in_bf16_a_cpu_gets_products_of_few_shapes_and_the_same_loss(monkeypatch):
    lm_type, plain = stock("llama")
    fast, rows, seen, linear = copy.deepcopy(plain), examples(lm_type), set(), functional.linear
    expected = one_by_one(plain, rows, torch.float32)
    objective = TokenPrediction(fast, lm_type, ragged_up_to=16)
    objective.configure_step(StepSettings(None, torch.device("cpu"), torch.bfloat16, False, 32))
    monkeypatch.setattr(
        functional, "linear", lambda x, *more: seen.add(x.shape[:-1].numel()) or linear(x, *more)
    )
    with torch.autocast("cpu", torch.bfloat16):
        found = objective(objective.prepare(collate(rows, 0)))["nll"]
    found.backward()
    assert sum(len(row["input_ids"]) for row in rows) % 32
    assert seen and not any(count % 32 for count in seen)
    assert found.item() == pytest.approx(expected.item(), rel=0.01)
    assert (gradients(fast) - gradients(plain)).norm() < 0.04 * gradients(plain).norm()
