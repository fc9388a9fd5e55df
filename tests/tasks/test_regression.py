"""Numbers: their scaling, scores and intervals."""

import numpy as np
import pytest

from ipu_train.tasks.regression import Regression

COLUMNS = ["price", "angle"]


def draw(count, seed=0):
    """Prices that are known to a factor and angles to a difference, and a model's answers."""
    generator = np.random.default_rng(seed)
    known = generator.normal(size=(count, 2))
    truth = known + generator.normal(0, 0.4, (count, 2))
    return tuple(np.float32(np.c_[np.exp(12 + x[:, 0]), 30 * x[:, 1] - 5]) for x in (truth, known))


def fitted(count=500):
    targets, answers = draw(count)
    task = Regression().for_targets(targets)
    return task.calibrated(task.standardized(answers), targets)


def test_scores_are_scikit_learns():
    metrics = pytest.importorskip("sklearn.metrics")
    task = fitted()
    targets, answers = map(np.float64, draw(200, seed=1))
    answers = np.clip(answers, task.lowest, task.highest)
    evaluation = task.evaluate(task.standardized(answers), targets)
    functions = {
        "mae": metrics.mean_absolute_error,
        "rmse": metrics.root_mean_squared_error,
        "r2": metrics.r2_score,
        "baseline": lambda x, _: metrics.mean_absolute_error(x, np.median(x, 0) + 0 * x),
    }
    for name, function in functions.items():
        assert evaluation.scores()[f"validation_{name}"] == pytest.approx(
            function(targets, answers)
        )
        found = [column[name] for column in evaluation.per_class(COLUMNS).values()]
        assert found == pytest.approx(list(map(function, targets.T, answers.T)))
    assert evaluation.merit() == pytest.approx(metrics.d2_absolute_error_score(targets, answers))


@pytest.mark.parametrize(
    ("values", "is_logarithmic"),
    [
        (np.exp(np.random.default_rng(0).normal(12, 1, 300)), True),
        (np.floor(np.exp(np.random.default_rng(0).normal(2, 1.5, 300))), True),
        (-np.exp(np.random.default_rng(0).normal(2, 1, 300)), False),
        (np.repeat([0, 1 / 3, 2 / 3, 1], [57, 11, 4, 28]), False),
        (np.linspace(37.771, 37.773, 300), False),
        (np.full(5, 3.0), False),
    ],
    ids=["prices", "counts with zeros", "debts", "grades", "latitudes", "constant"],
)
def test_targets_are_standardized_and_come_back_in_their_units(values, is_logarithmic):
    targets = np.float32(values[:, None])
    task = Regression().for_targets(targets)
    assert task.is_logarithmic == (is_logarithmic,)
    logits = task.standardized(targets)
    assert (logits.mean(), logits.std()) == pytest.approx((0, float(np.ptp(values) > 0)), abs=1e-6)
    np.testing.assert_allclose(task.answers(logits), targets, 1e-9, 1e-9)
    assert task.answers(np.array([[-1e9], [1e9]])).tolist() == [[targets.min()], [targets.max()]]
    assert np.isfinite(task.standardized(np.float32([[-1e9]]))).all()


def test_intervals_hold_nine_in_ten_new_values_of_cheap_and_dear_houses_alike():
    task = fitted(2000)
    targets, answers = draw(20_000, seed=1)
    low, high = task.intervals(answers)
    is_covered = (low <= targets) & (targets <= high)
    is_dear = answers[:, 0] > np.median(answers[:, 0])
    for part in (is_dear, ~is_dear):
        assert is_covered[part].mean(axis=0) == pytest.approx([0.9, 0.9], abs=0.02)
    scores = task.evaluate(task.standardized(answers), targets).scores()
    assert scores["validation_coverage"] == pytest.approx(is_covered.mean(), abs=1e-3)


def test_few_images_widen_an_interval_and_under_nine_give_none():
    task = fitted().uncalibrated()
    targets, answers = draw(9)
    logits = task.standardized(answers)
    widest = np.abs(logits - task.standardized(targets)).max(axis=0)
    assert task.calibrated(logits, targets).margins == pytest.approx(widest)
    fewer = task.calibrated(logits[:8], targets[:8])
    assert fewer.lacks_calibration
    assert np.isnan(fewer.intervals(answers)).all()
    assert fewer.evaluate(logits, targets).scores()["validation_coverage"] is None


def test_an_exports_metadata_gives_the_same_intervals():
    task = fitted()
    answers = task.answers(np.random.default_rng(0).normal(0, 2, (50, 2)))
    interval = task.export_metadata()["interval"]
    ends = [answers * interval[x]["scale"] + interval[x]["offset"] for x in ("low", "high")]
    np.testing.assert_allclose(np.clip(ends, *interval["range"]), task.intervals(answers))


def test_a_price_with_a_slipped_decimal_point_is_the_first_suspect():
    task = fitted()
    targets, answers = draw(200, seed=1)
    targets[5, 0] /= 100
    suspects = task.suspects(task.standardized(answers), targets)
    assert suspects.images[0] == 5
    assert len(suspects.images) <= 3


def test_strata_are_quantile_bins_that_keep_equal_values_together():
    prices = draw(400)[0]
    assert Regression().strata(prices)[np.argsort(prices[:, 0])].tolist() == sorted(
        [*range(10)] * 40
    )
    grades = np.repeat([0, 0.5, 1], [120, 20, 60])[:, None]
    assert (Regression().strata(grades) == 2 * grades[:, 0]).all()


def test_a_fitted_head_reaches_the_ends_at_which_grades_pile_up():
    generator = np.random.default_rng(0)
    features = np.float32(generator.normal(size=(1200, 4)))
    grades = np.clip(0.5 + features[:, :1], 0, 1)
    task = Regression().for_targets(grades[:200])
    folds = np.arange(200) % 5
    solver, logits, _ = task.cross_validate_head(features[:200], [4], grades[:200], folds, 1, False)
    kernel, bias = solver.fit(features[:200], grades[:200])
    error = np.abs(task.answers(features[200:] @ kernel + bias) - grades[200:]).mean()
    line = np.polyval(np.polyfit(features[:200, 0], grades[:200, 0], 1), features[200:, :1])
    assert error < 0.5 * np.abs(line.clip(0, 1) - grades[200:]).mean()
    assert np.abs(task.answers(logits) - grades[:200]).mean() == pytest.approx(error, abs=0.01)
