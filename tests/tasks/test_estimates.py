"""Scores and their intervals."""

import numpy as np
import pytest

from ipu_train.tasks import estimates


@pytest.mark.parametrize("classes", [2, 4])
def test_the_auc_is_the_share_of_pairs_in_order_with_ties_as_halves(classes):
    generator = np.random.default_rng(0)
    labels = generator.integers(0, classes, 60)
    scores = np.round(generator.normal(0, 1, (classes, 60)) + np.eye(classes)[:, labels])
    if classes == 2:
        scores[0] = -scores[1]
    pairs = [x[labels == n, None] - x[labels != n] for n, x in enumerate(scores)]
    expected = np.mean([np.mean((np.sign(x) + 1) / 2) for x in pairs])
    assert estimates.auc(scores, labels).value == pytest.approx(expected)


def test_one_class_has_no_auc():
    assert estimates.auc(np.ones((3, 5)), np.ones(5, int)) == (None, None)


def test_the_calibration_error_lets_no_bin_cancel_another():
    confidence = np.array([0.55] * 4 + [1.0] * 4)
    is_right = np.array([1, 1, 1, 1, 1, 1, 0, 0], bool)
    assert estimates.calibration_error(confidence, is_right).value == pytest.approx(0.475)


@pytest.mark.slow
def test_the_intervals_hold_the_truth_nineteen_times_in_twenty():
    generator, hits = np.random.default_rng(0), []
    for _ in range(600):
        recalls = generator.binomial([8, 100], [0.7, 0.9]) / [8, 100]
        labels = np.repeat([0, 1], [15, 60])
        scores = generator.normal(labels, 1)
        confidence = generator.uniform(0.5, 1, 80)
        truths = {
            0.8: estimates.mean_share(recalls, [8, 100]),
            0.76025: estimates.auc(np.stack([-scores, scores]), labels),
            1.0: estimates.mean(generator.exponential(1, 200)),
            0.1: estimates.calibration_error(np.full(80, 0.85), generator.random(80) < 0.75),
            0.04: estimates.calibration_error(np.full(30, 0.99), generator.random(30) < 0.95),
            0.0: estimates.calibration_error(confidence, generator.random(80) < confidence),
        }
        hits.append([x.interval[0] <= truth <= x.interval[1] for truth, x in truths.items()])
    assert np.mean(hits, axis=0).min() > 0.9
