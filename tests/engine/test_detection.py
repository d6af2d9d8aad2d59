import pytest
import torch

from ignite_lm.engine.metrics.detection import Detection


def detected(logits, replaced):
    metric = Detection()
    for part in zip(logits.split(7), replaced.split(7), strict=True):
        metric.update(part)
    return metric.compute()


def test_a_discriminator_that_finds_nothing_shows_it():
    scores = detected(torch.full((100,), -2.0), torch.arange(100) < 15)
    expected = {"accuracy": 0.85, "majority_accuracy": 0.85, "replaced_share": 0.15}
    assert scores == expected | {"recall": 0, "precision": 0, "auc": 0.5}


def test_detection_scores_equal_their_definitions():
    torch.manual_seed(0)
    replaced = torch.rand(500) < 0.2
    logits = torch.randn(500) + replaced
    scores, said = detected(logits, replaced), logits > 0
    assert scores["auc"] == pytest.approx(
        float((logits[replaced, None] > logits[~replaced]).float().mean()), abs=2e-4
    )
    assert scores["precision"] == pytest.approx(float(replaced[said].float().mean()))
    assert scores["recall"] == pytest.approx(float(said[replaced].float().mean()))
