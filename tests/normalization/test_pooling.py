"""Pooled statistics equal those of the concatenated batch, however it is cut or shared."""

import functools

import numpy as np
import pytest
import tensorflow as tf

from ipu_train import (
    BatchConfig,
    BatchNormIPU,
    add_bn_moving_vars_updates_to_optimizer,
    wrap_optimizer,
)
from ipu_train.compat import keras
from tests.support import assert_all_close, gradients_of, two_replicas, varied

both_ways = pytest.mark.parametrize("as_gradients", [False, True])


def prepared(shape, count=1, replicas=1, as_gradients=False, **arguments):
    """`as_gradients` sends the moments the way that an IPU and the lanes do."""
    layer = BatchNormIPU(**{"momentum": 0.0, "unbiased_variance": False, **arguments})
    layer.build((None, *shape[1:]))
    layer.writes_nothing = as_gradients
    batch = BatchConfig(shape[0], replicas, count)
    optimizer = wrap_optimizer(layer, keras.optimizers.SGD(0.0), batch)

    def step(loss):
        optimizer.apply_gradients(zip(gradients_of(layer, loss), layer.trainable_variables))

    return layer, step


def assert_statistics(layer, *parts, ddof=0):
    values = np.concatenate([np.float64(x).reshape(-1, x.shape[-1]) for x in parts])
    assert_all_close(layer.get_weights()[2:], [values.mean(0), values.var(0, ddof=ddof)], 2e-5)


@pytest.mark.parametrize("seed", range(16))
def test_any_cut_into_accumulation_steps_and_replicas(seed):
    generator = np.random.default_rng(seed)
    count, replicas, unbiased = int(generator.integers(1, 5)), seed % 2 + 1, seed % 4 > 1
    tail = tuple(generator.integers(1, 4, generator.integers(1, 4)).tolist())
    parts = [
        varied((int(n), *tail), 10 * seed + i)
        for i, n in enumerate(generator.integers(2, 7, count * replicas))
    ]
    strategy = two_replicas() if replicas == 2 else tf.distribute.get_strategy()
    with strategy.scope():
        start = keras.initializers.Constant(generator.normal(0, 2))
        layer, step = prepared(
            parts[0].shape,
            count,
            replicas,
            as_gradients=seed >= 8,
            unbiased_variance=unbiased,
            moving_mean_initializer=start,
        )
    for first in range(0, len(parts), replicas):
        values = strategy.experimental_distribute_values_from_function(
            lambda replica, first=first: tf.constant(
                parts[first + replica.replica_id_in_sync_group]
            )
        )
        strategy.run(lambda x: step(lambda: layer(x, training=True)), (values,))
    assert_statistics(layer, *parts, ddof=int(unbiased))


def test_a_process_may_use_one_strategy_after_another():
    for channels in (2, 3):
        inputs = varied((4, channels))
        strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
        with strategy.scope():
            layer, step = prepared(inputs.shape, replicas=2)
        strategy.run(step, (functools.partial(layer, inputs, training=True),))
        assert_statistics(layer, inputs)


def test_gradients_averaged_by_the_caller():
    parts = [varied((3, 2, 2, 4), seed) for seed in range(4)]
    layer = BatchNormIPU(momentum=0.0, unbiased_variance=True)
    layer.build(parts[0].shape)
    kind = add_bn_moving_vars_updates_to_optimizer(
        keras.optimizers.SGD, layer, BatchConfig(3, 1, 4)
    )
    gradients = tf.function(lambda x: gradients_of(layer, lambda: layer(x, training=True)))
    means = [tf.reduce_mean(group, 0) for group in zip(*map(gradients, parts))]
    kind().apply_gradients(zip(means, layer.trainable_variables))
    assert_statistics(layer, *parts, ddof=1)


def test_an_empty_replica_counts_for_nothing():
    inputs, strategy = varied((3, 2, 2, 2)), two_replicas()
    with strategy.scope():
        layer, step = prepared(inputs.shape, replicas=2)
    values = strategy.experimental_distribute_values_from_function(
        lambda replica: tf.constant(inputs[: 0 if replica.replica_id_in_sync_group else 3])
    )
    strategy.run(lambda x: step(lambda: layer(x, training=True)), (values,))
    assert_statistics(layer, inputs)


def test_constant_inputs_at_the_moving_mean_give_zero_variance():
    layer, step = prepared((4, 2))
    step(lambda: layer(tf.zeros((4, 2)), training=True))
    assert_statistics(layer, np.zeros((4, 2)))


@both_ways
def test_micro_batches_that_skip_the_layer_do_not_dilute_it(as_gradients):
    parts = [varied((4, 2), seed) for seed in range(3)]
    layer, step = prepared(parts[0].shape, count=3, as_gradients=as_gradients)
    branching = tf.function(
        lambda x, used: step(lambda: tf.cond(used, lambda: layer(x, training=True), lambda: x))
    )
    for part, used in zip(parts, (True, False, True)):
        branching(tf.constant(part), tf.constant(used))
    assert_statistics(layer, parts[0], parts[2])


def test_a_layer_reached_only_early_in_an_update_still_moves():
    inputs = varied((4, 2))
    layer, step = prepared(inputs.shape, count=2)
    step(lambda: layer(inputs, training=True))
    step(lambda: layer(inputs, training=False))
    assert_statistics(layer, inputs)


@pytest.mark.parametrize("mode", ["eager", "graph", "xla"])
@both_ways
def test_calls_of_a_shared_layer_pool_by_sample_count(mode, as_gradients):
    parts = [varied((size, 3), size) for size in (2, 7, 4)]
    layer, step = prepared(parts[0].shape, as_gradients=as_gradients)

    def loss():
        first = layer(parts[0], training=True)
        layer(100 * parts[0], training=True)  # The loss does not use this call.
        return sum(map(tf.reduce_sum, (first, *(layer(x, training=True) for x in parts[1:]))))

    def two_updates():
        step(lambda: layer(5 * parts[1], training=True))
        step(loss)

    (two_updates if mode == "eager" else tf.function(two_updates, jit_compile=mode == "xla"))()
    assert_statistics(layer, *parts)


def test_interleaved_tapes_stay_apart():
    parts = [varied((4, 2), seed) for seed in range(2)]
    layer, _ = prepared(parts[0].shape, as_gradients=True)
    recorded = []
    for part in parts:
        with tf.GradientTape() as tape:
            recorded.append((tape, layer(part, training=True)))
    for part, (tape, outputs) in zip(parts, recorded):
        assert_all_close(tape.gradient(outputs, [layer.moving_mean]), [part.mean(0)])


@pytest.mark.parametrize("wrap", [lambda f: f, tf.function], ids=["eager", "graph"])
def test_sharing_within_one_recomputed_segment(wrap):
    parts = [varied((4, 2), seed) for seed in range(2)]
    layer, step = prepared(parts[0].shape, as_gradients=True)
    segment = tf.recompute_grad(lambda a, b: layer(a, training=True) + layer(b, training=True))
    for _ in range(2):
        wrap(lambda: step(lambda: segment(*map(tf.constant, parts))))()
    assert_statistics(layer, *parts)


SHARINGS = {
    "more than one tf.recompute_grad": lambda f, x: tf.recompute_grad(f)(tf.recompute_grad(f)(x)),
    "recompute_grad segment": lambda f, x: f(tf.recompute_grad(f)(x)),
    "outside a tf.recompute_grad": lambda f, x: tf.recompute_grad(f)(f(x)),
    "graph loop": lambda f, x: tf.while_loop(
        lambda i, _: i < 2, lambda i, y: (i + 1, f(y)), (0, x)
    )[1],
    "tf.cond": lambda f, x: f(x) + tf.cond(x[0, 0] < 99, lambda: f(x), lambda: x),
}


@pytest.mark.parametrize("phrase", SHARINGS)
def test_sharing_that_gradients_cannot_pool_is_refused(phrase):
    layer, step = prepared((4, 2), as_gradients=True)
    update = tf.function(
        lambda x: step(lambda: SHARINGS[phrase](lambda y: layer(y, training=True), x))
    )
    with pytest.raises(ValueError, match=f"{phrase}.*own layer"):
        update(varied((4, 2)))


@pytest.mark.parametrize("phrase", SHARINGS)
def test_a_ledger_pools_any_sharing(phrase):
    (layer, step), inputs = prepared((4, 2), epsilon=1e-9), varied((4, 2))
    update = tf.function(
        lambda x: step(lambda: SHARINGS[phrase](lambda y: layer(y, training=True), x))
    )
    normalized = (inputs - inputs.mean(0)) / inputs.std(0)
    for _ in range(50):  # A write that is out of order shows only now and then.
        update(inputs)
        assert_statistics(layer, inputs, inputs if phrase == "tf.cond" else normalized)


CHANGES = {
    "clipped": lambda gradients: tf.clip_by_global_norm(gradients, 1.0)[0],
    "added to": lambda gradients: [x + 0.5 for x in gradients],
    "unchanged": lambda gradients: gradients,
}


@pytest.mark.parametrize("accumulates", [False, True])
@pytest.mark.parametrize(("change", "calls"), [("clipped", 1), ("added to", 1), ("unchanged", 2)])
def test_a_step_that_the_optimizer_cannot_see_into(change, calls, accumulates):
    layer, batch = BatchNormIPU(momentum=0.0), BatchConfig(2, 1, 1)
    layer.build((None, 1))
    if accumulates:
        optimizer = wrap_optimizer(layer, "sgd", batch)
    else:
        optimizer = add_bn_moving_vars_updates_to_optimizer(keras.optimizers.SGD, layer, batch)()
    forward, inputs = tf.function(lambda x: layer(x, training=True)), tf.constant([[2.0], [6.0]])
    gradients = gradients_of(layer, lambda: sum(forward(inputs) for _ in range(calls)))
    optimizer.apply_gradients(zip(CHANGES[change](gradients), layer.trainable_variables))
    assert_all_close(layer.get_weights()[2:], [[4], [4]])


def test_a_function_that_was_traced_before_the_optimizer_was_made():
    layer, inputs = BatchNormIPU(momentum=0.0), tf.constant(varied((4, 2)))
    layer.build((None, 2))
    gradients = tf.function(lambda x: gradients_of(layer, lambda: layer(x, training=True)))
    gradients(inputs)
    optimizer = wrap_optimizer(layer, "sgd", BatchConfig(4, 1, 1))
    optimizer.apply_gradients(zip(gradients(inputs), layer.trainable_variables))
    assert_statistics(layer, inputs.numpy())
