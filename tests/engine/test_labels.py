"""Against seqeval, scikit-learn and SciPy."""

import random

import numpy as np
import pytest

from ignite_lm.engine.metrics import calibration, labels

seqeval = pytest.importorskip("seqeval.metrics")
sklearn, stats = pytest.importorskip("sklearn.metrics"), pytest.importorskip("scipy.stats")
pytestmark = pytest.mark.filterwarnings("ignore")


def rows(predicted, actual):
    return [{"predicted": one, "actual": other} for one, other in zip(predicted, actual, strict=True)]


@pytest.mark.parametrize("places", ["BI", "BIES"])
def test_span_scores_are_seqevals_even_for_tags_in_no_valid_order(places):
    rng, tags = (
        random.Random(0),
        ["O", "O", *(f"{place}-{name}" for place in places for name in ("loc", "creative-work"))],
    )
    actual = [rng.choices(tags, k=rng.randint(1, 9)) for _ in range(300)]
    predicted = [[tag if rng.random() < 0.7 else rng.choice(tags) for tag in row] for row in actual]
    found, expected = (
        labels.tag_scores(rows(predicted, actual)),
        seqeval.classification_report(actual, predicted, output_dict=True),
    )
    by_type = labels.by_class(
        (labels.spans(one), labels.spans(other)) for one, other in zip(predicted, actual, strict=True)
    )
    for own, theirs in [(found, "micro avg"), *((scores, name) for name, scores in by_type.items())]:
        assert [own[key] for key in ("precision", "recall", "f1")] == pytest.approx(
            [expected[theirs][key] for key in ("precision", "recall", "f1-score")]
        )
    assert found["accuracy"] == pytest.approx(seqeval.accuracy_score(actual, predicted)) and len(by_type) == 2


def test_class_scores_and_correlations():
    rng = random.Random(0)
    actual = rng.choices("abcd", [9, 3, 2, 1], k=200)
    predicted = [name if rng.random() < 0.6 else rng.choice("abe") for name in actual]
    found = labels.label_scores(rows(map(list, predicted), map(list, actual)))
    assert (found["accuracy"], found["macro_f1"], found["mcc"]) == pytest.approx(
        (
            sklearn.accuracy_score(actual, predicted),
            sklearn.f1_score(actual, predicted, average="macro"),
            sklearn.matthews_corrcoef(actual, predicted),
        )
    )
    numbers = [[ord(name) ** 2 for name in side] for side in (predicted, actual)]
    found = labels.number_scores(rows(*([[n] for n in side] for side in numbers)))
    assert (found["pearson"], found["spearman"]) == pytest.approx(
        (stats.pearsonr(*numbers)[0], stats.spearmanr(*numbers)[0])
    )


def test_the_calibration_error_is_that_of_scikit_learns_curve():
    rng = np.random.default_rng(0)
    scores = rng.random(500)
    right = rng.random(500) < scores**2
    actual, said = pytest.importorskip("sklearn.calibration").calibration_curve(right, scores, n_bins=15)
    expected = np.histogram(scores, 15, (0, 1))[0] @ np.abs(actual - said) / 500
    assert calibration.calibration_error(list(zip(scores, right, strict=True))) == pytest.approx(expected)
