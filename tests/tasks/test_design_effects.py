"""Intervals on images that come in groups, against seeded simulations."""

import numpy as np
import pytest
import scipy.special

from ipu_train.tasks import TASKS, design_effects, estimates

TRIALS = 1000


def noise(generator, groups, correlation):
    """Standard normal values, of which those in one group have this correlation."""
    shared = generator.normal(size=groups.max() + 1)[groups]
    return correlation**0.5 * shared + (1 - correlation) ** 0.5 * generator.normal(size=len(groups))


def evaluation_of(name, generator, groups, are_known=True, skill=1.0):
    """Scores a model whose errors, like the targets, mostly follow the groups."""
    truth = noise(generator, groups, 1.0)[:, None]
    errors = noise(generator, groups, 0.7)[:, None]
    odds = skill * np.sign(truth) + errors
    logits, targets = {
        "single-label": (np.c_[-odds, odds], np.int32(truth[:, 0] > 0)),
        "multi-label": (odds, np.float32(truth > 0)),
        "regression": (skill * truth + errors / 2, truth),
    }[name]
    task = TASKS[name].for_targets(np.float32([[-9], [0], [9]]))
    if name == "regression":
        logits = task.standardized(logits)
    return task.evaluate(logits, targets, groups if are_known else None)


@pytest.mark.parametrize(
    ("sizes", "correlation"), [([40] * 5, 0.3), ([20] * 30, 0.9), ([100] + [1] * 100, 0.9)]
)
def test_a_shares_and_a_means_interval_hold_the_truth(sizes, correlation):
    generator = np.random.default_rng(0)
    groups = np.repeat(np.arange(len(sizes)), sizes)
    hits = []
    for _ in range(TRIALS):
        values = noise(generator, groups, correlation)
        found = {
            0.6: estimates.share_of(values < scipy.special.ndtri(0.6), groups),
            0.95: estimates.share_of(values < scipy.special.ndtri(0.95), groups),
            9.0: estimates.mean(values + 9, groups),
        }
        hits.append([x.interval[0] <= truth <= x.interval[1] for truth, x in found.items()])
    assert np.mean(hits, axis=0).min() > 0.92


@pytest.mark.parametrize("name", TASKS)
def test_each_score_of_a_task_allows_for_groups(name):
    generator = np.random.default_rng(0)
    truths = evaluation_of(name, generator, np.arange(20_000)).estimates()
    groups = np.arange(300) // 15
    hits = []
    for _ in range(120):
        found = evaluation_of(name, generator, groups).estimates()
        pairs = [(truths[key].value, x.interval) for key, x in found.items() if x.interval]
        hits.append([low <= truth <= high for truth, (low, high) in pairs])
    # Without the groups, most of these hold the truth about half of the time.
    assert np.mean(hits, axis=0).min() > 0.8
    assert np.mean(hits) > 0.92


@pytest.mark.parametrize("name", TASKS)
def test_luck_with_a_few_subjects_seldom_beats_the_baseline(name):
    generator = np.random.default_rng(0)
    groups = np.arange(300) // 30
    lucky = [evaluation_of(name, generator, groups, skill=0).beats_baseline() for _ in range(100)]
    assert sum(lucky) <= 5
    assert evaluation_of(name, generator, np.arange(600) // 10, skill=1.2).beats_baseline()


@pytest.mark.parametrize("name", TASKS)
def test_images_that_are_alone_in_their_groups_are_independent(name):
    grouped, plain = (
        evaluation_of(name, np.random.default_rng(0), np.arange(77), are_known).scores()
        for are_known in (True, False)
    )
    assert grouped == plain


def test_groups_count_from_all_their_images_down_to_one():
    groups = np.arange(2000) // 10
    assert design_effects.of_share(np.arange(2000) % 2, groups) == 1
    assert design_effects.of_share(groups % 2, groups) == 10
    assert design_effects.of_share(np.ones(2000), groups) == 10
    assert design_effects.of_share(np.arange(7) % 2, np.zeros(7, int)) == 7
