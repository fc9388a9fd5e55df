"""AddSignClip and PowerSignClip, against float64 NumPy on all weights as one vector."""

import numpy as np
import pytest
import tensorflow as tf

from ipu_train import AddSignClip, BatchConfig, PowerSignClip, wrap_optimizer
from tests.support import (
    assert_all_close,
    examples,
    small_network,
    take_step,
    two_replicas,
    variable,
    varied,
)

GAINS = {AddSignClip: np.add, PowerSignClip: np.power}
each_rule = pytest.mark.parametrize("kind", GAINS, ids=lambda x: x.__name__)


def flat(arrays):
    return np.concatenate([np.float64(x).ravel() for x in arrays])


@each_rule
@pytest.mark.parametrize("size", [0, 1e-20, 0.02, 1, 1e3, 1e30])
def test_several_steps(kind, size):
    weights = [variable(np.zeros(shape, np.float32)) for shape in ((3, 4), (5,))]
    optimizer, expected, history = kind(0.1, 0.8, 1.5, 2.0), 0, 0
    for step in range(6):
        gradients = [varied(tuple(w.shape), step) * np.float32(size) for w in weights]
        gradients[1][step % 5] = 0
        optimizer.apply_gradients(zip(map(tf.constant, gradients), weights))
        gradient = flat(gradients)
        history = 0.8 * history + gradient
        direction = gradient * GAINS[kind](1.5, np.sign(gradient) * np.sign(history))
        expected -= 0.1 * direction / (1 + np.logaddexp(0, np.linalg.norm(direction) / 2 - 1))
    actual = flat(weight.numpy() for weight in weights)
    np.testing.assert_allclose(actual, expected, 1e-5, 1e-6 * np.abs(expected).max())


@each_rule
@pytest.mark.parametrize("wrapped", [False, True])
def test_the_norm_is_that_of_the_whole_batchs_gradient(kind, wrapped):
    whole, whole_optimizer = small_network(None), kind(0.3, clip=0.1)
    strategy, count = two_replicas(), 2 if wrapped else 1
    with strategy.scope():
        cut, optimizer = small_network(None), kind(0.3, clip=0.1)
        if wrapped:
            optimizer = wrap_optimizer(cut, optimizer, BatchConfig(2, 2, count), 1024)
        if hasattr(optimizer, "build"):
            optimizer.build(cut.trainable_variables)

    def replica_step(inputs, targets):
        replica = tf.distribute.get_replica_context().replica_id_in_sync_group
        share = (tf.gather(tf.split(x, 2), replica) for x in (inputs, targets))
        take_step(cut, optimizer, *share, replicas=2)

    step = tf.function(lambda *batch: strategy.run(replica_step, batch))
    for seed in range(3):
        batch = examples(8, seed)
        take_step(whole, whole_optimizer, *batch)
        for part in zip(*(tf.split(x, count) for x in batch)):
            step(*part)
    assert_all_close(cut.get_weights(), whole.get_weights())


@each_rule
@pytest.mark.parametrize(
    "bad", [{"mu": 1.1}, {"clip": 0}, {"alpha": -1}, {"clip": np.nan}], ids=str
)
def test_a_bad_setting_is_refused_by_name(kind, bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        kind(**bad)
