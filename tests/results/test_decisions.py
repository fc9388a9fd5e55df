"""Thresholds, comparisons and familiarity as functions, against simulations and SciPy."""

import numpy as np
import pytest
import scipy.stats

from ipu_train.compat import keras
from ipu_train.results.alarms import alarm_for
from ipu_train.results.comparison import p_value
from ipu_train.results.familiarity import Familiarity, spliced
from ipu_train.results.predictions import Predictions
from ipu_train.tasks import TASKS
from ipu_train.tasks.evaluation import PerImage

SINGLE = TASKS["single-label"]


def negatives(log_odds, is_own=True):
    count = len(log_odds)
    zeros = np.zeros(count, int)
    results = PerImage(zeros, zeros, np.ones(count), np.c_[-log_odds, log_odds])
    numbers = np.arange(count)
    return Predictions(results, numbers, numbers, zeros > 0, np.broadcast_to(is_own, count))


@pytest.mark.parametrize(("count", "rate"), [(49, 0.02), (120, 0.05), (999, 0.01)])
def test_a_threshold_keeps_its_rate_on_new_images(count, rate):
    rng = np.random.default_rng(0)
    alarms = (
        alarm_for(negatives(rng.normal(size=count)), SINGLE, "ab", "b", rate) for _ in range(1500)
    )
    rates = scipy.stats.norm.sf(scipy.special.logit([alarm.threshold for alarm in alarms]))
    assert rate - 1 / count < rates.mean() < rate + 3 * rates.std() / 1500**0.5


def test_only_the_delivered_models_outputs_set_a_threshold():
    log_odds = np.r_[np.linspace(-3, -1, 20), np.full(20, 5.0)]
    alarm = alarm_for(negatives(log_odds, log_odds < 0), SINGLE, "ab", "b", 0.05)
    assert alarm.threshold == pytest.approx(scipy.special.expit(-1))


def answering(is_right):
    count = len(is_right)
    return PerImage(np.ones(count), 1.0 * is_right, np.ones(count), np.zeros((count, 0)))


@pytest.mark.parametrize(("wins", "losses"), [(0, 0), (4, 0), (6, 0), (12, 5), (5, 15)])
def test_a_comparison_is_mcnemars_exact_test(wins, losses):
    first = np.repeat([True, False, True, False], [wins, losses, 50, 9])
    second = np.repeat([False, True, True, False], [wins, losses, 50, 9])
    expected = min(2 * scipy.stats.binom.cdf(min(wins, losses), wins + losses, 0.5), 1)
    found = p_value(SINGLE, answering(first), answering(second), np.arange(len(first)))
    assert found == pytest.approx(expected, abs=3 * (expected / 2000) ** 0.5)


def test_many_wins_on_one_subject_are_one_piece_of_luck():
    is_won = np.arange(100) < 20
    assert p_value(SINGLE, answering(is_won), answering(is_won & False), np.arange(100) // 20) == 1


def clustered(rng, count, centres):
    return np.float32(centres[rng.integers(0, len(centres), count)] + rng.normal(size=(count, 96)))


@pytest.mark.parametrize("count", [20, 60, 1500])
def test_few_of_a_sets_own_features_are_unfamiliar_and_other_sets_are(count):
    rng = np.random.default_rng(count)
    own, others = 2 * rng.normal(size=(2, 2, 96))
    familiarity = Familiarity.fit(clustered(rng, count, own), [32, 64], np.arange(count))
    assert np.mean(familiarity.margins(clustered(rng, 2000, own)) <= 0) < 0.03
    assert np.mean(familiarity.margins(clustered(rng, 2000, others)) <= 0) > 0.95
    assert len(familiarity.prototypes) <= min(64, count / 3)


def test_no_prototype_is_an_outliers_own_features_and_the_layers_agree():
    rng = np.random.default_rng(1)
    features = np.r_[clustered(rng, 50, 2 * rng.normal(size=(1, 96))), 9 * np.eye(96)[:10]]
    familiarity = Familiarity.fit(features, [96], np.arange(60))
    assert (familiarity.margins(features) + familiarity.limit)[50:].max() < 0.7
    inputs = keras.Input((96,))
    found = keras.Model(inputs, familiarity.margin_layers(inputs))(features)
    np.testing.assert_allclose(found[:, 0], familiarity.margins(features), atol=1e-5)


def test_a_renamed_class_is_no_mistake_of_the_earlier_run():
    old = PerImage(np.array([0, 0, 1, 1]), np.array([0, 1, 1, 1]), np.ones(4), np.zeros((4, 0)))
    aligned = SINGLE.aligned(old, ["field", "forest"], ["field"])
    renamed = np.array(["field", "field", "woodland", "woodland"])
    assert SINGLE.main_score(SINGLE.relabelled(aligned, renamed, ["field"])) == 0.75


def test_unseen_images_lower_a_limit_that_memorized_ones_have_set():
    rng = np.random.default_rng(2)
    centres = 2 * rng.normal(size=(2, 96))
    memorized = Familiarity.fit(clustered(rng, 300, 5 * centres), [96], np.arange(300))
    new = clustered(rng, 2000, centres)
    assert np.mean(memorized.margins(new) <= 0) > 0.5
    assert np.mean(memorized.admitting(clustered(rng, 300, centres)).margins(new) <= 0) < 0.03


def test_a_stray_among_the_unseen_images_leaves_the_limit():
    rng = np.random.default_rng(3)
    centres = 2 * rng.normal(size=(2, 96))
    familiarity = Familiarity.fit(clustered(rng, 300, centres), [96], np.arange(300))
    stray = rng.normal(size=(1, 96))
    admitted = familiarity.admitting(np.r_[np.repeat(centres, 10, axis=0), stray])
    assert admitted.margins(stray) < 0
    assert admitted.limit == familiarity.limit


def test_spliced_images_stand_for_unseen_ones_where_a_network_knows_its_images_by_heart():
    rng = np.random.default_rng(4)
    images, new = rng.integers(0, 256, (2, 200, 4, 4, 1))
    known = {image.tobytes() for image in images}
    centre = rng.normal(size=96)

    def features(batch):
        spreads = [[0.1 if image.tobytes() in known else 1] for image in batch]
        return centre + spreads * rng.normal(size=(len(batch), 96))

    memorized = Familiarity.fit(features(images), [96], np.arange(200))
    assert np.mean(memorized.margins(features(new)) <= 0) > 0.9
    admitted = memorized.admitting(features(spliced(images)))
    assert np.mean(admitted.margins(features(new)) <= 0) < 0.05
    assert np.mean(admitted.margins(rng.normal(size=(200, 96))) <= 0) > 0.95
