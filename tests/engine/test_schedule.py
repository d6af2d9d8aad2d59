import math

import pytest

import tiny

RATES = {
    "constant": [0.5] + [1.0] * 9,
    "linear": [0.5] + [1 - step / 9 for step in range(9)],
    "cosine": [0.5] + [(1 + math.cos(math.pi * step / 9)) / 2 for step in range(9)],
    "wsd": [0.5] + [min(1, (1 - step / 9) / 0.6) for step in range(9)],
}


SHARE = {"wsd": {"decay_share": 0.6}}


@pytest.mark.parametrize("schedule", RATES)
def test_the_rate_follows_the_update(schedule):
    run = tiny.fit(max_steps=10, lr=0.01, schedule=schedule, micro_batch_size=2, **SHARE.get(schedule, {}))
    assert tiny.curve(run.dir, "train/lr") == pytest.approx([0.01 * rate for rate in RATES[schedule]])


@pytest.mark.parametrize(("warmup_steps", "peak"), [(400, 4), (2, 2)])
def test_warm_up_takes_at_most_its_fraction_of_the_run(warmup_steps, peak):
    run = tiny.fit(
        max_steps=10, lr=0.01, schedule="constant", warmup_steps=warmup_steps, max_warmup_share=0.4
    )
    assert tiny.curve(run.dir, "train/lr") == pytest.approx([0.01 * min(1, n / peak) for n in range(1, 11)])
