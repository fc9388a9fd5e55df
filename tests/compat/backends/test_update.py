"""`update` by itself, on numbers that can be checked by hand."""

import numpy as np
import pytest

from ipu_train.compat import backend, ops, tree
from ipu_train.optimizers.update import (
    Accumulation,
    LossScale,
    MicroBatch,
    UpdateSettings,
    UpdateState,
    flush,
    update,
    weighted,
)

SETTINGS = UpdateSettings(2, [], None, [False], True, True, False)


def start(good_updates=0):
    counts = [ops.cast(x, backend.widest_integer) for x in (0, 0, good_updates, 0)]
    sums = Accumulation([ops.zeros((1,))], [], counts.pop(), ops.cast(0, backend.widest_float))
    return UpdateState(LossScale(ops.cast(8, "float32"), *counts), [], sums)


def take(state, gradient, weight=1.0):
    own = MicroBatch([ops.ones((1,)) * gradient], [], weight)
    return update(SETTINGS, state, weighted(SETTINGS, own))


def numbers(structure):
    return [ops.convert_to_numpy(x).item() for x in tree.flatten(structure)]


def test_the_same_state_gives_the_same_result_and_stays_as_it_is():
    state, result = take(start(), 16.0)
    assert not result.should_apply
    before = numbers(state)
    for _ in range(2):
        after, result = take(state, 64.0, weight=0.5)
        assert numbers(result) == [True, (2 + 8 * 0.5) / 1.5]
        assert numbers(after.accumulation) == [0, 0, 0]
    assert numbers(flush(SETTINGS, state)[1]) == [True, 2]
    assert numbers(state) == before


@pytest.mark.parametrize(
    ("gradient", "good_updates", "expected"),
    [(1.0, 5, [8, 0, 0, 6]), (1.0, 1999, [16, 0, 0, 0]), (np.inf, 1999, [4, 1, 1, 0])],
)
def test_the_loss_scale_follows_the_updates(gradient, good_updates, expected):
    state, result = flush(SETTINGS, take(start(good_updates), gradient)[0])
    assert numbers(state.loss_scale) == expected
    assert bool(result.should_apply) == np.isfinite(gradient)
