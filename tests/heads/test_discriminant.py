"""The head's fit, its cross-validation and its calibration, on random features."""

import importlib
import tracemalloc

import numpy as np
import pytest
from scipy import special

from ipu_train.heads import discriminant
from ipu_train.heads.calibration import calibrate
from ipu_train.heads.discriminant import cross_validate, discriminants
from ipu_train.tasks.single_label import softmax

WIDTH = 40


def log_softmax(logits):
    return special.log_softmax(logits, axis=1)


def drawn(sizes, seed=0, distance=0.35):
    """The classes' means are the same for every seed."""
    labels = np.repeat(np.arange(len(sizes)), sizes)
    means = np.random.default_rng(99).normal(0, distance, (len(sizes), WIDTH))
    noise = np.random.default_rng(seed).normal(0, 1, (len(labels), WIDTH))
    return np.float32((means[labels] + noise) * np.linspace(0.5, 3, WIDTH) + 5), labels


def validated(features, labels, is_balanced=True, widths=(WIDTH,), classes=None):
    folds = np.arange(len(labels)) % 5
    return cross_validate(features, widths, labels, folds, classes or labels.max() + 1, is_balanced)


def probabilities(result, training, features):
    kernel, bias = result.solver.fit(*training)
    return np.exp(log_softmax(features @ kernel + bias))


@pytest.mark.parametrize("sizes", [(4, 9, 6), (30, 50, 20)], ids=["wide", "tall"])
def test_a_discriminant_is_the_mahalanobis_distance_under_the_shrunk_covariance(sizes):
    (features, labels), (new, _) = drawn(sizes), drawn((2, 2, 2), seed=1)
    features, new = np.float64(features), np.float64(new)
    spread = np.sqrt(features.var(0) + 0.01 * features.var(0).mean())
    means = np.stack([(features / spread)[labels == x].mean(0) for x in range(3)])
    covariance = np.cov((features / spread - means[labels]).T)
    inverse = np.linalg.inv(covariance / np.diag(covariance).mean() + 2 * np.eye(WIDTH))
    gaps = (new / spread)[:, None] - means
    ((kernel, bias),) = discriminants(features, labels, 3, [2])
    expected = -np.einsum("icw,wv,icv->ic", gaps, inverse, gaps)
    assert log_softmax(new @ kernel + bias) == pytest.approx(log_softmax(expected), abs=1e-6)


def test_calibration_finds_the_factors_that_made_the_labels():
    generator = np.random.default_rng(0)
    logits = generator.normal(0, 1, (3, 5000, 4)) * np.reshape([10, 0.1, 1], (3, 1, 1))
    true = np.tensordot([0.2, 5, -0.1], logits, 1)
    labels = (true + generator.gumbel(size=true.shape)).argmax(1)
    factors = calibrate(logits, labels, np.ones(5000)).factors
    assert factors == pytest.approx([0.2, 5, 0], rel=0.15)


@pytest.mark.parametrize("wrong_share", [0, 0.08])
def test_the_head_is_calibrated_on_new_images_and_doubts_wrong_labels(wrong_share):
    (features, labels), (new, truth) = drawn([80] * 5, distance=0.45), drawn([600] * 5, 1, 0.45)
    wrong = np.random.default_rng(0).permutation(400)[: int(400 * wrong_share)]
    labels[wrong] = (labels[wrong] + 1 + wrong % 4) % 5
    result = validated(features, labels)
    found = probabilities(result, (features, labels), new)
    assert found.max(1).mean() == pytest.approx(np.mean(found.argmax(1) == truth), abs=0.04)
    doubted = np.argsort(log_softmax(result.logits)[np.arange(400), labels])[: len(wrong)]
    assert np.isin(wrong, doubted).sum() >= 0.7 * len(wrong)


def test_a_part_that_is_noise_gets_no_say():
    features, labels = drawn([60] * 3)
    noise = np.random.default_rng(1).normal(0, 50, (180, 200)).astype(np.float32)
    result = validated(np.c_[noise, features], labels, widths=(200, WIDTH))
    kernel, _ = result.solver.fit(np.c_[noise, features], labels)
    assert (noise @ kernel[:200]).std() < 0.15 * (features @ kernel[200:]).std(0).mean()


def test_classes_of_one_size_get_no_term_for_rarity():
    assert validated(*drawn([30] * 3)).solver.rarity == 0


def test_no_image_is_scored_by_a_head_that_saw_its_fold():
    generator = np.random.default_rng(0)
    features, labels = np.float32(generator.normal(0, 1, (60, 200))), np.arange(60) % 2
    copies, folds = np.arange(180) // 3, np.arange(180) // 6 % 5
    result = cross_validate(features[copies], [200], labels[copies], folds, 2, True)
    assert np.exp(log_softmax(result.logits)).max(1).mean() < 0.7


def test_rare_classes_count_as_much_only_when_balanced():
    training, (new, truth) = drawn((200, 10, 10)), drawn([300] * 3, 1)
    found = (probabilities(validated(*training, x), training, new).argmax(1) for x in (True, False))
    balanced, plain = (np.mean(x[truth > 0] == truth[truth > 0]) for x in found)
    assert balanced > max(plain + 0.15, 0.65)


@pytest.mark.parametrize("sizes", [(1, 1), (2, 2), (9, 1, 9), (9, 0, 9)])
def test_classes_of_one_image_or_none(sizes):
    features, labels = drawn(sizes, distance=3)
    result = validated(features, labels, classes=len(sizes))
    assert result.is_scored.tolist() == [sizes[x] > 1 for x in labels]
    assert probabilities(result, (features, labels), features).argmax(1).tolist() == list(labels)


@pytest.mark.parametrize("sizes", [[1] * 10, [99, 1]], ids=["one a class", "99 and 1"])
def test_a_head_that_cannot_be_calibrated_is_no_surer_than_it_is_right(sizes):
    rng = np.random.default_rng(0)
    means = 0.2 * rng.normal(size=(len(sizes), 200))
    labels = np.repeat(np.arange(len(sizes)), sizes)
    features = np.float32(means[labels] + rng.normal(size=(len(labels), 200)))
    folds = np.arange(len(labels)) % 5
    fit = cross_validate(features, [200], labels, folds, len(sizes), True)
    kernel, bias = fit.solver.fit(features, labels)
    new = np.arange(1000) % len(sizes)
    probabilities = softmax((means[new] + rng.normal(size=(1000, 200))) @ kernel + bias)
    accuracy = np.mean(probabilities.argmax(axis=1) == new)
    assert 1 / len(sizes) < accuracy < 0.9
    assert probabilities.max(axis=1).mean() < accuracy + 0.05


def test_memory_for_many_classes_is_in_step_with_the_features(monkeypatch):
    """A model of 2,000 classes, 4,000 images and 768 features, with each axis at a quarter."""
    monkeypatch.setattr(discriminant, "_MOST_LOGITS", discriminant._MOST_LOGITS // 4**2)
    labels = np.arange(1000) // 2
    features = np.random.default_rng(0).normal(size=(1000, 192)).astype(np.float32)
    for name in ("optimize", "sparse"):
        importlib.import_module(f"scipy.{name}")  # Loading is not to count.
    tracemalloc.start()
    try:
        fit = cross_validate(features, [96] * 2, labels, np.arange(1000) % 5, 500, True)
        fit.solver.fit(features, labels)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 30 * features.nbytes
