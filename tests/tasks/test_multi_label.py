"""Tags: their scores, calibration, thresholds and suspects."""

import numpy as np
import pytest
from scipy.special import expit

from ipu_train.tasks.multi_label import MultiLabel

TAGS = ["common", "rare", "unlearned"]


def draw(count, seed=0):
    """Overconfident logits, the targets, and their true probabilities."""
    generator = np.random.default_rng(seed)
    evidence = generator.normal(size=(count, 3))
    probabilities = expit(evidence * [3, 2, 0] + [0, -4, -1.5])
    return 8 * evidence + 2, np.float32(generator.random((count, 3)) < probabilities), probabilities


def test_scores_are_scikit_learns():
    metrics = pytest.importorskip("sklearn.metrics")
    logits, targets, _ = draw(300)
    logits = np.round(logits / 4)  # Ties count as they do there.
    task = MultiLabel(thresholds=(0.5, 0.9, 0.3))
    evaluation = task.evaluate(logits, targets)
    named = expit(logits) >= task.thresholds
    expected = {
        "mean_average_precision": metrics.average_precision_score(targets, logits),
        "f1": metrics.f1_score(targets, named, average="macro"),
        "micro_f1": metrics.f1_score(targets, named, average="micro"),
        "loss": metrics.log_loss(targets.ravel(), expit(logits).ravel()),
        "baseline": metrics.average_precision_score(targets, np.zeros_like(logits)),
    }
    scores = evaluation.scores()
    assert {x: scores[f"validation_{x}"] for x in expected} == pytest.approx(expected)
    keys = ("average_precision", "precision", "recall", "f1", "examples")
    found = [[tag[key] for tag in evaluation.per_class(TAGS).values()] for key in keys]
    precisions = metrics.average_precision_score(targets, logits, average=None)
    others = metrics.precision_recall_fscore_support(targets, named)
    np.testing.assert_allclose(found, [precisions, *others])


def test_calibration_finds_the_true_probabilities_and_nearly_the_best_thresholds():
    task = MultiLabel().calibrated(*draw(10_000)[:2])
    logits, targets, probabilities = draw(20_000, seed=1)
    assert np.abs(task.answers(logits) - probabilities).mean(axis=0).max() < 0.025

    def f1(tag, threshold):
        named = task.answers(logits)[:, tag] >= threshold
        return 2 * targets[named, tag].sum() / (named.sum() + targets[:, tag].sum())

    for tag in (0, 1):
        best = max(f1(tag, x) for x in np.linspace(0.05, 0.95, 19))
        assert f1(tag, task.thresholds[tag]) > best - 0.02
    assert f1(1, task.thresholds[1]) > f1(1, 0.5) + 0.03
    # Naming it on every image would have the best F1.
    assert task.predicted(task.answers(logits))[:, 2].mean() < 0.05


def test_a_tag_that_no_image_has_is_not_calibrated_and_left_out_of_the_scores():
    logits, targets, _ = draw(200)
    targets[:, 2] = 0
    task = MultiLabel().calibrated(logits, targets)
    assert (task.predicted(task.answers(logits))[:, 2] == (logits[:, 2] > 0)).all()
    evaluation = task.evaluate(logits, targets)
    tags = evaluation.per_class(TAGS)
    assert tags["unlearned"]["average_precision"] is None
    assert evaluation.merit() == pytest.approx(
        np.mean([tags[x]["average_precision"] for x in TAGS[:2]])
    )
    assert "left out of the scores: unlearned." in evaluation.warnings(TAGS)[0]


def test_a_wrong_tag_is_suspect_and_one_that_is_merely_not_learned_is_not():
    generator = np.random.default_rng(0)
    targets = np.float32(generator.random((300, 3)) < [0.5, 0.2, 0.04])
    logits = generator.normal(targets * [8, 8, 0])
    right = targets[7].copy()
    targets[7, 0] = 1 - targets[7, 0]
    suspects = MultiLabel().calibrated(logits, targets).suspects(logits, targets)
    assert suspects.images.tolist() == [7]
    assert suspects.suggested.tolist() == [right.tolist()]


def test_an_images_stratum_is_its_rarest_tag():
    targets = np.float32([[1, 0, 0], [1, 1, 0], [1, 1, 1], [0, 0, 0]])
    assert MultiLabel().strata(targets).tolist() == [0, 1, 2, 3]


def test_predict_names_each_tag_from_its_own_threshold_on():
    task = MultiLabel(thresholds=(0.5, 0.2, 0.9))
    assert list(task.csv_rows(np.array([0.5, 0.6, 0.8]), TAGS, 1)) == [
        ("rare", 0.6),
        ("common", 0.5),
    ]
    ((label, probability),) = task.csv_rows(np.zeros(3), TAGS, 1)
    assert (label, task.format_number(probability)) == ("", "")
