import itertools

import numpy as np
import pytest
import tensorflow as tf

from ipu_train import (
    BatchConfig,
    add_bn_moving_vars_updates_to_optimizer,
    add_gradient_accumulation_to_optimizer,
    add_loss_scaling_to_optimizer,
    wrap_optimizer,
)
from ipu_train.compat import keras
from ipu_train.compat.common import KERAS_3
from tests.support import (
    assert_all_close,
    examples,
    gradients_of,
    mean_squared_error,
    needs_keras_3,
    optimizer_state,
    small_network,
    take_step,
    two_replicas,
)

Adam, SGD = keras.optimizers.Adam, keras.optimizers.SGD
BUILT_IN = sorted(
    {
        kind
        for name, kind in (
            (name, getattr(keras.optimizers, name)) for name in dir(keras.optimizers)
        )
        if isinstance(kind, type)
        and issubclass(kind, keras.optimizers.Optimizer)
        and name not in ("Optimizer", "LossScaleOptimizer", "MultiOptimizer")
    },
    key=lambda kind: kind.__name__,
)
EXTRAS = [{"clipnorm": 0.05}, {"global_clipnorm": 0.05}, {"clipvalue": 0.01}]
if KERAS_3:
    EXTRAS += [
        {"weight_decay": 0.5},
        {"use_ema": True, "ema_momentum": 0.5, "ema_overwrite_frequency": 2},
    ]


def train_ours(model, optimizer, updates=3):
    for update in range(updates):
        for inputs, targets in zip(*(np.split(x, 3) for x in examples(12, update))):
            take_step(model, optimizer, inputs, targets)
    return model.get_weights()


def train_by_hand(optimizer, updates=3):
    """Stock Keras on the mean gradient of three micro-batches, with statistics from NumPy."""
    model = small_network(keras.layers.BatchNormalization, momentum=1.0)
    for update in range(updates):
        inputs, targets = examples(12, update)
        kernel, bias = model.get_layer("hidden").get_weights()
        hidden = np.float64(inputs) @ kernel + bias

        def loss(parts=tuple(zip(np.split(inputs, 3), np.split(targets, 3)))):  # noqa: B008
            return sum(mean_squared_error(y, model(x, training=True)) for x, y in parts) / 3

        optimizer.apply_gradients(zip(gradients_of(model, loss), model.trainable_variables))
        norm = model.get_layer("norm")
        norm.moving_mean.assign(0.8 * norm.moving_mean + np.float32(0.2 * hidden.mean(0)))
        norm.moving_variance.assign(0.8 * norm.moving_variance + np.float32(0.2 * hidden.var(0)))
    return model.get_weights()


def assert_same_training(actual, expected):
    # A bias before batch norm has only rounding noise for a gradient, which Adam magnifies, and
    # which then shifts the moving mean.
    assert_all_close(
        [actual[i] for i in (0, 2, 3, 5, 6, 7)], [expected[i] for i in (0, 2, 3, 5, 6, 7)], 2e-5
    )


@pytest.mark.parametrize(
    ("kind", "settings"),
    [*((kind, {}) for kind in BUILT_IN), *((Adam, extra) for extra in EXTRAS)],
    ids=lambda x: getattr(x, "__name__", None) or "-".join(x),
)
def test_any_optimizer_steps_as_on_the_mean_gradient(kind, settings):
    model = small_network(momentum=0.8)
    optimizer = wrap_optimizer(
        model, kind(0.02, **settings), BatchConfig(4, 1, 3), loss_scaling=512
    )
    assert isinstance(optimizer, kind)
    assert_same_training(train_ours(model, optimizer), train_by_hand(kind(0.02, **settings)))
    assert int(optimizer.iterations.numpy()) == 3


CLIPPING = {"learning_rate": 0.1, "momentum": 0.9, "global_clipnorm": 0.5}


@pytest.fixture(scope="module")
def clipped_by_hand():
    return train_by_hand(SGD(**CLIPPING))


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))), ids=str)
def test_the_order_of_the_wrappers_is_immaterial(order, clipped_by_hand):
    model, batch, kind = small_network(), BatchConfig(4, 1, 3), SGD
    wrappers = [
        lambda base: add_loss_scaling_to_optimizer(base, 900),
        lambda base: add_bn_moving_vars_updates_to_optimizer(base, model, batch, bn_momentum=0.8),
        lambda base: add_gradient_accumulation_to_optimizer(base, batch),
    ]
    for index in order:
        base, kind = kind, wrappers[index](kind)
        assert issubclass(kind, base)
    assert_all_close(train_ours(model, kind(**CLIPPING)), clipped_by_hand)


@pytest.mark.parametrize("loss_scaling", [None, 128, "dynamic"])
@pytest.mark.parametrize("spoiled", ["inputs", "targets"])
@pytest.mark.parametrize("position", [0, 1])
def test_an_update_that_is_not_finite_changes_nothing(loss_scaling, spoiled, position):
    models = small_network(), small_network()
    optimizers = [wrap_optimizer(m, Adam(0.1), BatchConfig(4, 1, 2), loss_scaling) for m in models]
    for model, optimizer in zip(models, optimizers):
        for seed in range(2):
            take_step(model, optimizer, *examples(4, seed))
    scale = float(optimizers[0].loss_scale)

    for step in range(2):
        batch = dict(zip(("inputs", "targets"), examples(4, 9)))
        batch[spoiled][0, 0] += np.inf if step == position else 0
        take_step(models[0], optimizers[0], **batch)
    assert_all_close(models[0].get_weights(), models[1].get_weights(), 0)
    assert (int(optimizers[0].iterations.numpy()), int(optimizers[0].skipped_updates)) == (1, 1)
    assert float(optimizers[0].loss_scale) == (scale / 2 if loss_scaling == "dynamic" else scale)

    # The next update shows that the slots and the accumulators came through unharmed too.
    for model, optimizer in zip(models, optimizers):
        for seed in range(2, 4):
            take_step(model, optimizer, *examples(4, seed))
    assert_all_close(models[0].get_weights(), models[1].get_weights(), 0)


def test_one_bad_replica_skips_the_update_on_all():
    strategy = two_replicas()
    with strategy.scope():
        model = small_network()
        optimizer = wrap_optimizer(model, SGD(0.1), BatchConfig(4, 2, 1))
    before, (inputs, targets) = model.get_weights(), examples(4)
    values = strategy.experimental_distribute_values_from_function(
        lambda replica: tf.constant(
            inputs * (1, np.nan)[replica.replica_id_in_sync_group], tf.float32
        )
    )
    tf.function(
        lambda: strategy.run(lambda x: take_step(model, optimizer, x, targets), (values,))
    )()
    assert_all_close(model.get_weights(), before, 0)
    assert int(optimizer.skipped_updates) == 1


def test_a_dynamic_scale_doubles_after_2000_good_updates():
    model = small_network(None)
    optimizer = add_loss_scaling_to_optimizer(SGD, "dynamic")(0.0)
    step = tf.function(lambda: take_step(model, optimizer, *examples(2)))
    for _ in range(1999):
        step()
    assert float(optimizer.loss_scale) == 2**15
    step()
    assert float(optimizer.loss_scale) == 2**16


def test_loss_scaling_keeps_gradients_that_float16_would_lose():
    moved = {}
    for scale in (1, 2**15):
        policy = keras.mixed_precision.Policy("mixed_float16")
        layer = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros", dtype=policy)
        layer.build((None, 1))
        optimizer = add_loss_scaling_to_optimizer(SGD, scale)(1.0)
        with tf.GradientTape() as tape:
            loss = optimizer.scale_loss(1e-8 * tf.cast(layer(tf.ones((1, 1))), tf.float32))
        optimizer.apply_gradients([(tape.gradient(loss, layer.kernel), layer.kernel)])
        moved[scale] = layer.get_weights()[0].item()
    assert moved == {1: 0, 2**15: pytest.approx(-1e-8, rel=1e-3)}


def test_a_variable_named_like_a_statistic_is_trained():
    layer = keras.layers.Layer()
    weight = layer.add_weight(name="moving_mean", shape=(), initializer="zeros")
    wrap_optimizer(layer, SGD(1.0), BatchConfig(1, 1, 1)).apply_gradients(
        [(tf.constant(2.0), weight)]
    )
    assert weight.numpy() == -2


def test_sparse_gradients_accumulate():
    layer = keras.layers.Embedding(3, 1, embeddings_initializer="zeros")
    layer.build((None,))
    optimizer = wrap_optimizer(layer, SGD(1.0), BatchConfig(2, 1, 2))
    for rows in ([0, 0], [0, 2]):
        gradients = gradients_of(layer, lambda rows=rows: layer(tf.constant(rows)))
        optimizer.apply_gradients(zip(gradients, layer.trainable_variables))
    assert layer.get_weights()[0].ravel().tolist() == [-1.5, 0, -0.5]


def test_a_layer_frozen_between_updates_stays_as_it_is():
    model = small_network()
    optimizer = wrap_optimizer(model, Adam(0.1), BatchConfig(4, 1, 3))
    train_ours(model, optimizer, updates=1)
    model.get_layer("norm").trainable = False
    frozen, head = (model.get_layer(name).get_weights() for name in ("norm", "head"))
    train_ours(model, optimizer, updates=1)
    assert_all_close(model.get_layer("norm").get_weights(), frozen, 0)
    assert not np.allclose(model.get_layer("head").get_weights()[0], head[0])


def test_statistics_get_no_optimizer_slots():
    model = small_network()
    optimizer = wrap_optimizer(model, Adam(), BatchConfig(4, 1, 1))
    take_step(model, optimizer, *examples(4))
    # Two slots each for the hidden layer's bias, gamma and beta.
    assert [value.shape for value in optimizer_state(optimizer)].count((6,)) == 6


@needs_keras_3
def test_exclusions_from_weight_decay_carry_over():
    model, optimizer = small_network(None), SGD(1.0, weight_decay=0.5)
    optimizer.exclude_from_weight_decay(var_names=["bias"])
    before = model.get_weights()
    zeros = [tf.zeros_like(value) for value in before]
    wrap_optimizer(model, optimizer, BatchConfig(1, 1, 1)).apply(zeros, model.trainable_variables)
    assert_all_close(model.get_weights(), [w / 2 if w.ndim > 1 else w for w in before])


@needs_keras_3
@pytest.mark.filterwarnings("ignore:After")
def test_fit_ends_on_averaged_weights_but_keeps_the_statistics():
    results = []
    for use_ema in (False, True):
        model = small_network()
        model.compile(wrap_optimizer(model, SGD(0.1, use_ema=use_ema), BatchConfig(4, 1, 2)), "mse")
        model.fit(*examples(24), batch_size=4, shuffle=False, verbose=0)
        results.append(model.get_weights())
    assert_all_close(results[1][4:6], results[0][4:6])
    assert not np.allclose(results[1][0], results[0][0])
