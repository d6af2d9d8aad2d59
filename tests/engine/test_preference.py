"""The preference losses and their gradients, against a plain calculation from the stock model's logits."""

import copy
import random

import numpy as np
import pytest
import torch
from torch.nn import functional

from families import MODELS, stock
from ignite_lm.config.schema import PreferConfig
from ignite_lm.data.batches import collate
from ignite_lm.data.paired.compared import joined
from ignite_lm.engine.objectives import cross_entropy
from ignite_lm.engine.objectives.log_probs import chunked_log_probs
from ignite_lm.engine.objectives.preference import KTO, Preference, Reference
from ignite_lm.models.patches.model import apply_patches

FAMILIES = [name for name, (lm_type, _) in MODELS.items() if lm_type != "masked"]
BETA, SFT = 0.3, 0.4


def log_prob(model, prompt, reply):
    if model.config.is_encoder_decoder:
        logits = model(torch.tensor([prompt]), decoder_input_ids=torch.tensor([[0, *reply[:-1]]])).logits[0]
    else:
        logits = model(torch.tensor([prompt + reply])).logits[0, len(prompt) - 1 : -1]
    return -functional.cross_entropy(logits, torch.tensor(reply), reduction="sum")


def plain(loss, model, reference, rows):
    """`rows` have a prompt, a chosen and a rejected reply."""

    def table(model, shift=0):
        own = [
            [log_prob(model, row[0], reply) for reply in rows[at - shift][1:]] for at, row in enumerate(rows)
        ]
        return torch.stack([torch.stack(pair) for pair in own])

    ours, sizes = table(model), torch.tensor([[len(reply) for reply in row[1:]] for row in rows])
    with torch.no_grad():
        theirs, borrowed = table(reference), table(reference, 1)
        z = (table(model, 1) - borrowed).mean()
    r = ours - theirs
    losses = {
        "dpo": -functional.logsigmoid(BETA * (r[:, 0] - r[:, 1])),
        "ipo": (r[:, 0] / sizes[:, 0] - r[:, 1] / sizes[:, 1] - 1 / (2 * BETA)) ** 2,
        "simpo": -functional.logsigmoid(BETA * (ours / sizes) @ torch.tensor([1.0, -1.0]) - 0.5),
        "kto": torch.cat(
            [
                1 - torch.sigmoid(BETA * (r[:, 0] - z.clamp(min=0))),
                1.5 * (1 - torch.sigmoid(BETA * (z.clamp(min=0) - r[:, 1]))),
            ]
        ),
    }
    return (
        losses[loss].mean() - SFT * ours[:, 0].sum() / sizes[:, 0].sum(),
        torch.cat([theirs, borrowed], 1),
        z,
    )


@pytest.mark.parametrize(
    ("family", "loss"),
    [(name, "kto") for name in FAMILIES]
    + [(n, loss) for n in ("gpt2", "t5") for loss in ("dpo", "ipo", "simpo")],
)
def test_loss_and_gradients(family, loss):
    (lm_type, model), rng = stock(family), random.Random(0)
    rows = [[rng.choices(range(3, 50), k=k) for k in sizes] for sizes in ((6, 3, 7), (1, 5, 1), (4, 2, 2))]
    rows += [[[5, 6], [7, 8, 9, 2], [7, 8, 2]], [[9], [4, 2], [4, 2, 4, 2]]]  # replies with a common start
    reference = copy.deepcopy(model)
    with torch.no_grad():  # a worse model, so that KTO's baseline is not clamped away
        reference.get_output_embeddings().weight.mul_(3)
    expected, known, baseline = plain(loss, model, reference, rows)
    expected.backward()
    gradients = {name: param.grad for name, param in model.named_parameters()}
    model.zero_grad()

    config = PreferConfig(loss=loss, beta=BETA, sft_weight=SFT, rejected_weight=1.5, max_length=16)
    objective = (KTO if loss == "kto" else Preference)(model, lm_type, config)
    apply_patches(model)
    objective.reference, start = (
        Reference(np.arange(len(rows)), known.numpy()),
        0 if lm_type == "seq2seq" else None,
    )
    examples = [
        joined(row[0], row[1:], start)
        | {"signs": [1, -1], "key": at, "borrowed": joined(row[0], rows[at - 1][1:], start)}
        for at, row in enumerate(rows)
    ]
    batch = collate(examples, 0)
    sums = objective.compare(objective(objective.prepare(batch))["encoded"], [])
    counts = objective.count(batch) | {"examples": len(rows)}
    found = sum(weight * sums[name] / counts[per] for name, (weight, per) in objective.terms.items())
    found.backward()
    assert baseline > 0.05 and objective.shares_prompt == (family not in ("lfm2", "gemma2", "bart"))
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(
        {name: param.grad for name, param in model.named_parameters()}, gradients, atol=2e-5, rtol=1e-3
    )


@pytest.mark.parametrize(("cap", "dtype"), [(None, None), (3.0, None), (None, torch.bfloat16)])
def test_log_probs_over_several_slices_of_the_vocabulary(cap, dtype, monkeypatch):
    monkeypatch.setitem(cross_entropy.CHUNK, "cpu", 1)
    torch.manual_seed(0)
    given = [torch.randn(shape, requires_grad=True) for shape in ((9, 8), (700, 8), (700,))]
    targets, weights = torch.tensor([0, 255, 256, 511, 512, 699, 3, 3, 600]), torch.randn(9)
    logits = functional.linear(*given)
    expected = -functional.cross_entropy(
        (logits / cap).tanh() * cap if cap else logits, targets, reduction="none"
    )
    with torch.autocast("cpu", dtype, enabled=bool(dtype)):
        found = chunked_log_probs(*given, targets, cap)
    both = ([own, *torch.autograd.grad(own @ weights, given)] for own in (found, expected))
    torch.testing.assert_close(*both, atol=0.08 if dtype else 1e-5, rtol=0)
