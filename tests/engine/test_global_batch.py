"""Losses that compare examples are the same on any ranks and at any micro-batch size."""

import pytest
import torch

import tiny
from launching import run_jobs

CASES = {
    loss: ("prefer", {"loss": loss, "sft_weight": 0.2, "lr": 0.02}) for loss in ("dpo", "ipo", "simpo", "kto")
}
CASES["embed"] = ("embed", {"matryoshka_dims": "8"})
# The last batch leaves ranks with no example, and the first gives them unlike numbers of passes.
SHARED = {"train_limit": 8, "batch_size": 7, "max_steps": 3, "adam_eps": 1e-3, "eval_batch_size": 2}
WAYS = {"ranks": {}, "parts": {"micro_batch_size": 2}, "sharded": {"micro_batch_size": 2, "shard": True}}


def assert_same(folder, expected):
    torch.testing.assert_close(tiny.last_weights(folder), tiny.last_weights(expected), atol=2e-5, rtol=0)
    assert tiny.numbers(folder) == pytest.approx(tiny.numbers(expected), rel=1e-4, abs=1e-4), folder
    for key in (
        key for key in tiny.history(expected)[0] if key.startswith("train/") and "accuracy" not in key
    ):
        assert tiny.curve(folder, key) == pytest.approx(tiny.curve(expected, key), rel=2e-4, abs=1e-5), (
            folder,
            key,
        )


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_on_any_ranks(ranks):
    ways = {1: ["parts"], 2: ["ranks"], 3: ["parts", "sharded"]}[ranks]
    jobs = [
        (name, SHARED | own | WAYS[way] | {"run_dir": f"{case}-{way}", "cache_dir": f"cache-{way}"}, None)
        for case, (name, own) in CASES.items()
        for way in ways
    ]
    if ranks > 1:
        run_jobs(ranks, *jobs)
    for name, options, _ in jobs if ranks == 1 else ():
        tiny.fit(name, **options)
    for case, (name, own) in CASES.items():
        tiny.fit(name, **SHARED | own, run_dir=case)
        for way in ways:
            assert_same(f"{case}-{way}", case)
    assert max(tiny.curve("kto", "train/baseline")) > 1e-3
