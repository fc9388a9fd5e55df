"""The choice among candidates, from their outputs alone."""

from types import SimpleNamespace

import numpy as np
import pytest

from ipu_train.features.fit import Outputs
from ipu_train.tasks import DEFAULT_TASK, TASKS
from ipu_train.workflows.select import Candidate, Selection

COUNT = 2000
LABELS = np.arange(COUNT) % 2


def candidate(gap, seed, megabytes=100, images=slice(None)):
    """Its logits are the true log odds of a measurement whose classes lie `gap` apart."""
    measured = np.random.default_rng(seed).normal(size=COUNT) + gap * (LABELS - 0.5)
    logits = np.c_[np.zeros(COUNT), gap * measured]
    outputs = Outputs(np.arange(COUNT)[images], logits[images], LABELS[images])
    return Candidate(SimpleNamespace(megabytes=megabytes), outputs)


def selected(*candidates, task=DEFAULT_TASK):
    selection = Selection(task, is_balanced=True)
    for each in candidates:
        selection = selection.trying(each)
    return selection


def test_independent_evidence_is_added_up():
    selection = selected(candidate(2, 0), candidate(2, 1))
    assert selection.shares == [0.5, 0.5]
    assert selection.factor == pytest.approx(2, rel=0.1)


@pytest.mark.parametrize(("megabytes", "shares"), [(400, [1, 0]), (25, [0, 1])])
def test_of_two_that_know_about_the_same_the_smaller_is_taken(megabytes, shares):
    assert selected(candidate(2, 0), candidate(2.01, 0, megabytes)).shares == shares


def test_a_guesser_gets_no_share_however_small_it_is():
    assert selected(candidate(2, 0), candidate(0.01, 1, 1)).shares == [1, 0]


def test_a_candidate_is_compared_on_the_images_that_it_has_not_seen():
    selection = selected(candidate(0.1, 0, 400), candidate(2, 1, 45, images=slice(500)))
    assert selection.shares == [0, 1]
    assert len(selection.outputs.images) == 500


def test_a_rejected_candidate_speaks_for_the_other_images_only_if_it_is_about_as_good():
    network = candidate(2, 1, 45, images=slice(500))
    assert len(selected(candidate(0.1, 0, 400), network).widest_outputs.images) == 500
    head = candidate(1.9, 1, 400)
    selection = selected(head, network)
    assert selection.shares == [0, 1]
    assert np.array_equal(selection.widest_outputs.logits[:500], network.outputs.logits)
    assert np.allclose(selection.widest_outputs.logits[500:], head.outputs.logits[500:])


def test_numbers_are_blended_too():
    generator = np.random.default_rng(0)
    values = generator.normal(size=(COUNT, 1)).astype(np.float32)
    task = TASKS["regression"].for_targets(values)

    def noisy():
        logits = task.standardized(values) + generator.normal(0, 0.5, values.shape)
        return Candidate(SimpleNamespace(megabytes=1), Outputs(np.arange(COUNT), logits, values))

    assert selected(noisy(), noisy(), task=task).shares == [0.5, 0.5]
