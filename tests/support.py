"""What the library's tests share."""

import functools

import numpy as np
import pytest
import tensorflow as tf

from ipu_train import BatchNormIPU
from ipu_train.compat import keras
from ipu_train.compat.common import KERAS_3
from tests.places import ROOT, SHARED, needs_shared  # noqa: F401

needs_keras_3 = pytest.mark.skipif(not KERAS_3, reason="Keras 3 only")
needs_keras_2 = pytest.mark.skipif(KERAS_3, reason="Poplar stack only")


def varied(shape, seed=0):
    """Examples differ in mean and channels in spread, so that no wrong pooling passes."""
    generator = np.random.default_rng(seed)
    offsets = generator.normal(0, 2, shape[:1] + (1,) * (len(shape) - 1))
    spreads = generator.uniform(0.3, 3, shape[-1])
    return np.float32(generator.normal(1, 1, shape) * spreads + offsets)


def small_network(norm=BatchNormIPU, seed=0, **norm_arguments):
    """From 5 features to 3 outputs, with the same weights for the same seed."""
    inputs = keras.Input((5,))
    x = keras.layers.Dense(6, name="hidden")(inputs)
    if norm:
        x = norm(name="norm", **norm_arguments)(x)
    x = keras.layers.Activation("tanh")(x)
    model = keras.Model(inputs, keras.layers.Dense(3, name="head", dtype="float32")(x))
    generator = np.random.default_rng(seed)
    for layer in (model.get_layer("hidden"), model.get_layer("head")):
        layer.set_weights([generator.normal(0, 0.5, w.shape) for w in layer.get_weights()])
    return model


def reseeded(model, spread=0.5):
    """With the same kernels for the same shapes, whatever Keras has drawn."""
    generator = np.random.default_rng(0)
    for weight in model.weights:
        if len(weight.shape) > 1:
            weight.assign(np.float32(generator.normal(0, spread, tuple(weight.shape))))
    return model


def examples(count, seed=0):
    return varied((count, 5), seed), varied((count, 3), seed + 100) / 4


def mean_squared_error(targets, outputs):
    return tf.reduce_mean(tf.square(targets - tf.cast(outputs, tf.float32)))


def gradients_of(model, loss):
    with tf.GradientTape() as tape:
        value = loss()
    return tape.gradient(value, model.trainable_variables)


def numerical_gradient(function, values, step=1e-6):
    nudges = np.eye(values.size).reshape(-1, *values.shape) * step
    slopes = [(function(values + x) - function(values - x)) / (2 * step) for x in nudges]
    return np.reshape(slopes, values.shape)


def input_gradient(layer, inputs, upstream):
    inputs = tf.constant(inputs, tf.float32)
    with tf.GradientTape() as tape:
        tape.watch(inputs)
        outputs = layer(inputs, training=True)
    return tape.gradient(outputs, inputs, tf.constant(upstream, tf.float32))


def variable(values):
    layer = keras.layers.Layer()
    weight = layer.add_weight(name="w", shape=values.shape, initializer="zeros")
    weight.assign(values)
    return weight


def take_step(model, optimizer, inputs, targets, replicas=1):
    def loss():
        value = mean_squared_error(targets, model(inputs, training=True)) / replicas
        return optimizer.scale_loss(value) if hasattr(optimizer, "skipped_updates") else value

    optimizer.apply_gradients(zip(gradients_of(model, loss), model.trainable_variables))


def optimizer_state(optimizer):
    variables = optimizer.variables if KERAS_3 else optimizer.weights
    return [variable.numpy() for variable in variables]


@functools.lru_cache(None)
def two_replicas():
    """One for all tests: in TensorFlow 2.22 the collective keys of two strategies clash."""
    return tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])


def assert_all_close(actual, expected, tolerance=1e-5):
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        for name in expected:
            np.testing.assert_allclose(
                actual[name], expected[name], tolerance, tolerance, err_msg=name
            )
    else:
        assert_all_close(dict(enumerate(actual)), dict(enumerate(expected)), tolerance)
