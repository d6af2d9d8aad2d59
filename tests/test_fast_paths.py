"""Every fast path gives what the stock model gives, one example at a time."""

import copy

import pytest
import torch
import transformers
from torch.nn import functional

from ignite_lm.data.batches import IGNORE, collate
from ignite_lm.models import kernels, nll
from ignite_lm.models.language import TokenPrediction

SIZE = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
TOKENS = {"vocab_size": 50, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
STACKS = {
    f"{side}_{name}": n
    for side in ("encoder", "decoder")
    for name, n in (("layers", 1), ("ffn_dim", 24), ("attention_heads", 2))
}
MODELS = {
    "gpt2": ("causal", {"n_embd": 16, "n_layer": 2, "n_head": 2, "scale_attn_by_inverse_layer_idx": True}),
    "llama": ("causal", SIZE | {"num_key_value_heads": 1}),
    "nanochat": ("causal", SIZE | {"final_logit_softcapping": 2.0}),
    "gemma2": ("causal", SIZE | {"num_key_value_heads": 1, "head_dim": 8, "sliding_window": 3}),
    "cohere": ("causal", SIZE),
    "bert": ("masked", SIZE),
    "roberta": ("masked", SIZE),
    "modernbert": ("masked", SIZE | {"local_attention": 4, "cls_token_id": 1, "sep_token_id": 2}),
    "t5": ("seq2seq", {"d_model": 16, "d_ff": 24, "d_kv": 8, "num_layers": 1, "num_heads": 2}),
    "bart": ("seq2seq", STACKS | {"d_model": 16}),
}
AUTO = {"causal": "CausalLM", "masked": "MaskedLM", "seq2seq": "Seq2SeqLM"}


def stock(family):
    from ignite_lm.models.loading import with_dropout

    kind, sizes = MODELS[family]
    torch.manual_seed(0)
    config = with_dropout(transformers.AutoConfig.for_model(family, **TOKENS, **sizes), 0.0)
    model = getattr(transformers, f"AutoModelFor{AUTO[kind]}").from_config(config)
    with torch.no_grad():
        for tensor in [*model.parameters(), getattr(model, "final_logits_bias", torch.zeros(1))]:
            tensor += 0.2 * torch.randn_like(tensor)
    return kind, model.train()


def examples(kind):
    found = []
    for length in (14, 3, 5, 9, 2, 4):
        written = length // 2 + 1 if kind == "seq2seq" else length
        labels = torch.randint(3, 50, (written,))
        labels[: written // 3] = IGNORE
        decoder = {"decoder_input_ids": torch.randint(0, 50, (written,))} if kind == "seq2seq" else {}
        found.append({"input_ids": torch.randint(2, 50, (length,)), "labels": labels} | decoder)
    return found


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
    monkeypatch.setattr(nll, "MIN_ROWS", 2)
    monkeypatch.setattr(nll, "CHUNK", {"cpu": 1})
    kind, plain = stock(family)
    fast, half, rows = copy.deepcopy(plain), copy.deepcopy(plain), examples(kind)
    expected = one_by_one(plain, rows, torch.float32)
    one_by_one(half, rows, dtype)
    # Where half precision costs the stock model more than this, as in T5, it may cost us as much.
    error = max(error, 1.5 * float((gradients(half) - gradients(plain)).norm() / gradients(plain).norm()))

    objective = TokenPrediction(fast, kind, ragged_up_to=None if kind == "masked" else 16)
    kernels.speed_up(fast)
    with torch.autocast("cpu", dtype, enabled=dtype != torch.float32):
        found = objective(objective.prepare(collate(rows, 0)))["nll"]
    (found * 64).backward()  # as the loss scaler does
    assert found.item() == pytest.approx(expected.item(), rel=error / 4)
    assert (gradients(fast) / 64 - gradients(plain)).norm() < error * gradients(plain).norm()
    assert objective.head.lean == (family != "cohere")  # it scales its logits
    layouts = {"gpt2": "packed", "llama": "packed", "t5": "packed", "bart": "rows", "gemma2": "padded"}
    assert objective.layout == layouts.get(family, objective.layout)


@pytest.mark.parametrize("family", ["gpt2", "llama", "modernbert", "t5"])
def test_attention_with_dropout_is_the_same_attention(family, monkeypatch):
    """With masks that keep everything, so that fp32 can be compared closely."""
    from ignite_lm.models.loading import with_dropout

    kind, plain = stock(family)
    fast, calls = type(plain)(with_dropout(copy.deepcopy(plain.config), 0.5)).train(), []
    fast.load_state_dict(plain.state_dict())
    kernels.speed_up(fast)
    monkeypatch.setattr(kernels, "dropout", lambda x, rate: calls.append(x.ndim) or x)
    batch = {key: value for key, value in collate(examples(kind), 0).items() if key != "labels"}
    real = batch.get("decoder_attention_mask", batch["attention_mask"]).bool()
    torch.testing.assert_close(fast(**batch).logits[real], plain(**batch).logits[real], atol=1e-5, rtol=1e-4)
    assert 4 in calls


def test_dropout_masks_are_fair_independent_and_repeat():
    ones = torch.ones(500, 400, requires_grad=True)
    torch.manual_seed(1)
    first, second = kernels.dropout(ones, 0.1), kernels.dropout(ones, 0.1)
    assert first.unique().tolist() == pytest.approx([0, 1 / 0.9])
    assert float((first == 0).float().mean()) == pytest.approx(0.1, abs=0.003)
    assert float(((first == 0) & (second == 0)).float().mean()) == pytest.approx(0.01, abs=0.001)
    first.sum().backward()
    assert torch.equal(ones.grad, first)

    kernels.dropout(torch.ones(3_000_000), 0.1)  # a larger tensor in between changes nothing
    torch.manual_seed(1)
    assert torch.equal(kernels.dropout(ones, 0.1), first)


def test_no_targets_give_a_zero_loss():
    hidden, weight = torch.zeros(0, 4, requires_grad=True), torch.ones(9, 4, requires_grad=True)
    loss = nll.chunked_nll(hidden, weight, None, torch.zeros(0, dtype=torch.long))
    loss.backward()
    assert loss == 0 and not weight.grad.any()
