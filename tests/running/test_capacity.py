"""What a GPU's pass should hold, with a stand-in for the card."""

import math
from types import SimpleNamespace

import pytest
import torch
import transformers

from ignite_lm.config.schema import Config
from ignite_lm.engine import capacity
from ignite_lm.engine.objectives.base import Objective
from ignite_lm.engine.parallel.ranks import Ranks

GPU = torch.device("cuda")


@pytest.fixture
def card(monkeypatch):
    found = SimpleNamespace(total_memory=80 << 30)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: found)
    return found


def gpt2(**settings):
    """The 124M model's shapes, with no values."""
    with torch.device("meta"):
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config())
    return Objective(model), Config(max_length=1024, **settings)


def test_a_planned_micro_batch_follows_the_card_and_splits_the_batch_evenly(card):
    objective, config = gpt2(batch_size=512)
    sizes = {}
    for gigabytes in (16, 40, 80):
        card.total_memory = gigabytes << 30
        sizes[gigabytes] = size = capacity.micro_batch_size(objective, config, Ranks(GPU))
        # Korthikanti and others, 2022: 34 bytes for each token, layer and unit of width, and 16 a parameter.
        assert 0.35 < (size * 1024 * 12 * 768 * 34 + 16 * 124e6) / card.total_memory < 0.8
        assert (size - 1) * math.ceil(512 / size) < 512  # no smaller one makes as few passes
    assert sizes[16] < sizes[40] < sizes[80]
    assert capacity.micro_batch_size(objective, config, Ranks(GPU, 0, 8)) is None
    card.total_memory = 1 << 30
    assert capacity.micro_batch_size(objective, config, Ranks(GPU)) == 1
