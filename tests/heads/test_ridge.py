"""The ridge head."""

import numpy as np
import pytest

from ipu_train.heads import ridge


@pytest.mark.parametrize("shape", [(12, 30), (40, 6)])
def test_one_decomposition_solves_the_normal_equations_at_every_penalty(shape):
    generator = np.random.default_rng(0)
    features = generator.normal(3, generator.uniform(0.5, 5, shape[1]), shape)
    wanted = generator.normal(7, 2, (shape[0], 2))
    spread = np.sqrt(features.var(0) + 0.01 * features.var(0).mean())
    rows = (features - features.mean(0)) / spread
    for penalty, kernel in zip((0.01, 3), ridge.ridge_kernels(features, wanted, (0.01, 3))):
        penalized = rows.T @ rows + len(rows) * penalty * np.eye(shape[1])
        expected = np.linalg.solve(penalized, rows.T @ wanted) / spread[:, None]
        np.testing.assert_allclose(kernel, expected, 1e-7, 1e-9)


def draw(count):
    """Features in two parts, of which only the first, with five columns, tells the targets."""
    generator = np.random.default_rng(0)
    features = np.float32(generator.normal(1, 1, (count, 105)))
    signal = features[:, :5] @ generator.normal(0, 3, (5, 2))
    return features, 50 + signal + generator.normal(size=(count, 2))


def cross_validated(features, targets):
    folds = np.arange(len(features)) % 5
    return ridge.cross_validate(features, [5, 100], targets, folds, np.float64)


def test_the_part_that_predicts_gets_the_weight():
    # Among a few hundred images, the other part can predict a little by chance.
    features, targets = draw(20_000)
    kernel, _ = cross_validated(features, targets).solver.fit(features, targets)
    assert np.linalg.norm(kernel[5:]) < 0.02 * np.linalg.norm(kernel[:5])


def test_held_out_errors_are_those_on_new_images():
    features, targets = draw(2500)
    solver, logits, _ = cross_validated(features[:500], targets[:500])
    kernel, bias = solver.fit(features[:500], targets[:500])
    on_new = np.std(features[500:] @ kernel + bias - targets[500:])
    assert on_new < 1.1
    assert np.std(logits - targets[:500]) == pytest.approx(on_new, 0.1)


def test_a_held_out_output_is_that_of_the_head_without_its_fold():
    """The folds' means differ, which once widened the intervals of an accurate head."""
    features = np.float32(np.random.default_rng(0).normal(size=(40, 6)))
    targets = 9 + 3 * features[:, :2]
    folds = np.arange(40) % 4
    solver, logits, _ = ridge.cross_validate(features, [2, 4], targets, folds, np.float64)
    kernel, bias = solver.fit(features[folds != 0], targets[folds != 0])
    np.testing.assert_allclose(logits[folds == 0], features[folds == 0] @ kernel + bias, 1e-5)
