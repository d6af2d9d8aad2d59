"""--sampled-softmax: an unbiased denominator, and one run however the batch is split."""

import numpy as np
import pytest
import torch
from torch.nn import functional

import ignite_lm
import tiny
from ignite_lm.engine.objectives.sampled_softmax import Candidates

ZIPF = 1 / np.arange(1, 1001)
SAMPLED = {"arch": "llama", "sampled_softmax": 100}


def test_the_denominator_is_right_on_average_and_holds_every_target():
    rng, targets = np.random.default_rng(0), np.array([3, 3, 500, 999, 40])
    odds, estimates = np.exp(rng.normal(size=1000)) * ZIPF**0.5, []
    for _ in range(3000):
        drawn = {name: t.numpy() for name, t in Candidates(64, ZIPF).draw(targets, rng).items()}
        ids, places = drawn["candidates"], drawn["candidate_places"][targets]
        assert len(set(ids)) == 64 and (ids[places] == targets).all() and not drawn["offsets"][places].any()
        estimates.append(odds[ids] @ np.exp(drawn["offsets"]))
    assert np.mean(estimates) == pytest.approx(odds.sum(), rel=0.01) and np.std(estimates) > 0.05 * odds.sum()


def test_a_sample_grows_to_twice_the_targets_and_ends_as_the_whole_vocabulary():
    rng = np.random.default_rng(0)
    assert len(Candidates(64, ZIPF).draw(np.arange(100), rng)["candidates"]) == 320
    assert Candidates(64, ZIPF).draw(np.arange(500), rng) == Candidates(1000, ZIPF).draw([1], rng) == {}


@pytest.mark.parametrize(("name", "arch"), [("wikitext", "llama"), ("mlm", "bert")])
def test_the_loss_and_gradients_are_those_of_the_stock_logits_at_the_candidates(name, arch):
    run = tiny.build(name, arch=arch, sampled_softmax=100)
    objective, batch = run.objective.train(), run._setup.datasets["train"].batch([0, 1], 0)
    for param in objective.parameters():
        param.data.normal_(std=0.3)
    drawn = objective.inputs_of_update(batch, lambda own: [own], np.random.default_rng(0))
    ours = objective(objective.prepare(batch) | drawn)["nll"]
    offsets = torch.full((len(run.tokenizer),), -torch.inf).index_copy(
        0, drawn["candidates"], drawn["offsets"]
    )
    logits = run.model(batch["input_ids"]).logits + offsets
    plain = functional.cross_entropy(logits.transpose(1, 2), batch["labels"], reduction="sum")
    torch.testing.assert_close(ours, plain)
    found, expected = (torch.autograd.grad(loss, list(objective.parameters())) for loss in (ours, plain))
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-4)


def test_micro_batches_and_a_resume_change_nothing_and_scores_use_the_whole_vocabulary():
    whole = tiny.fit(run_dir="whole", **SAMPLED)
    losses = tiny.curve("whole", "train/loss")
    assert tiny.curve(tiny.fit(micro_batch_size=3, **SAMPLED).dir, "train/loss") == pytest.approx(
        losses, 1e-5
    )
    exact = tiny.curve(tiny.fit(arch="llama").dir, "train/loss")
    assert exact != pytest.approx(losses, 1e-4) and exact == pytest.approx(losses, 0.05)
    tiny.interrupted(3, run_dir="cut", **SAMPLED)
    tiny.fit(run_dir="cut", **SAMPLED)
    tiny.assert_same_run("whole", "cut")
    scored = tiny.build(model=whole.dir / "best", eval_only=True, max_steps=None).fit()
    assert scored["valid"]["nll"] == pytest.approx(tiny.metrics("whole")["valid"]["nll"], 1e-5)


def test_a_teacher_is_refused():
    with pytest.raises(ignite_lm.InputError, match="cannot leave some out"):
        tiny.build(teacher="any", **SAMPLED)
