"""What programs written for Graphcore's application import beside the batch norm."""

import itertools

import numpy as np
import pytest
import tensorflow as tf

import ipu_train
from batch_config import BatchConfig
from ipu_train.compat import keras
from ipu_train.compat.common import KERAS_3
from optimizers.l2_regularizer import add_l2_regularization
from optimizers.lars_optimizer import LARSIpuOptimizer
from tests.support import (
    assert_all_close,
    examples,
    gradients_of,
    mean_squared_error,
    small_network,
    take_step,
    two_replicas,
    variable,
    varied,
)

BATCH = BatchConfig(4, 1, 2)


@pytest.mark.parametrize(
    ("size", "instances", "discarded", "padding"),
    [(100, 1, 4, 20), (100, 2, 4, 8), (96, 2, 0, 0), (5, 4, 5, 1)],
)
def test_discarded_and_padding_samples(size, instances, discarded, padding):
    batch = BatchConfig(3, 4, 2)
    assert batch.get_num_discarded_samples(size, instances) == discarded
    assert batch.get_num_padding_samples(discarded, instances) == padding
    with pytest.raises(ValueError, match="num_instances"):
        batch.get_num_discarded_samples(size, 0)


def test_l2_is_added_after_clipping_and_adds_up():
    weight = variable(np.float32([2, -4]))
    kind = add_l2_regularization(add_l2_regularization(keras.optimizers.SGD, 0.2), 0.3)
    kind(1.0, clipvalue=1.0).apply_gradients([(tf.constant([5.0, 0.5]), weight)])
    assert_all_close([weight.numpy()], [[2 - 1 - 1, -4 - 0.5 + 2]])


def test_l2_counts_once_on_two_replicas():
    with two_replicas().scope():
        weight = variable(np.float32([2]))
        optimizer = add_l2_regularization(keras.optimizers.SGD, 0.5)(1.0)

    def step():
        optimizer.apply_gradients([(tf.constant([0.1]), weight)])

    tf.function(lambda: two_replicas().run(step))()
    assert_all_close([weight.numpy()], [[2 - 0.2 - 1]])


@pytest.mark.parametrize("base", [keras.optimizers.Adam, LARSIpuOptimizer, ipu_train.AddSignClip])
def test_l2_composes_in_any_order_and_spares_the_statistics(base):
    def train(order, penalty=0.0):
        model, kind = small_network(momentum=0.5), base
        wrappers = {
            "l2": lambda x: add_l2_regularization(x, 0.3),
            "scale": lambda x: ipu_train.add_loss_scaling_to_optimizer(x, 256),
            "norm": lambda x: ipu_train.add_bn_moving_vars_updates_to_optimizer(x, model, BATCH),
            "sum": lambda x: ipu_train.add_gradient_accumulation_to_optimizer(x, BATCH),
        }
        for name in order:
            kind = wrappers[name](kind)
        optimizer = keras.optimizers.deserialize(keras.optimizers.serialize(kind(0.05)))
        weights = [x for x in model.trainable_variables if "moving" not in x.name]
        for seed in range(4):
            inputs, targets = examples(4, seed)

            def loss(inputs=inputs, targets=targets):
                squares = sum(tf.reduce_sum(tf.square(x)) for x in weights)
                error = mean_squared_error(targets, model(inputs, training=True))
                return optimizer.scale_loss(error + penalty / 2 * squares)

            optimizer.apply_gradients(zip(gradients_of(model, loss), model.trainable_variables))
        return model.get_weights()

    others = ["scale", "norm", "sum"]
    expected = train(others, penalty=0.3)
    for place in range(4):
        assert_all_close(train([*others[:place], "l2", *others[place:]]), expected, 1e-4)


def test_wrap_optimizer_and_a_saved_model_keep_l2_and_lars(tmp_path):
    model, path = small_network(), tmp_path / ("model.keras" if KERAS_3 else "model.h5")
    lars = add_l2_regularization(LARSIpuOptimizer, 0.25)(
        0.5, exclude_from_weight_decay=["bias"], use_nesterov=True
    )
    model.compile(ipu_train.wrap_optimizer(model, lars, BatchConfig(4, 1, 1)), "mse")
    take_step(model, model.optimizer, *examples(4))
    model.save(str(path))
    loaded = ipu_train.load_model(path)
    assert loaded.optimizer.l2_regularization == 0.25
    for each in (model, loaded):
        take_step(each, each.optimizer, *examples(4, 1))
    assert_all_close(loaded.get_weights(), model.get_weights(), 0)


@pytest.mark.parametrize(
    ("nesterov", "excludes"), list(itertools.product([False, True], [False, True]))
)
def test_lars_equals_float64(nesterov, excludes):
    model = small_network(None)
    exclusions = {
        "exclude_from_weight_decay": ["^(.*/)?hidden/kernel$"],
        "exclude_from_layer_adaptation": ["head/b.as"],
    }
    optimizer = LARSIpuOptimizer(
        0.7, 0.8, 0.05, 0.02, 0.01, use_nesterov=nesterov, **(exclusions if excludes else {})
    )
    weights = [np.float64(x) for x in model.get_weights()]
    velocities = [0.0] * 4
    for seed in range(3):
        gradients = [varied((1, *x.shape), seed)[0] for x in weights]
        optimizer.apply_gradients(zip(map(tf.constant, gradients), model.trainable_variables))
        for index, (weight, gradient) in enumerate(zip(weights, gradients)):
            decay, ratio = 0.0 if excludes and index == 0 else 0.05, 1.0
            if not (excludes and index == 3):
                size = np.linalg.norm(weight)
                ratio = 0.02 * size / (np.linalg.norm(gradient) + decay * size + 0.01)
                gradient = gradient + decay * weight
            step = 0.7 * ratio * gradient
            velocities[index] = 0.8 * velocities[index] + step
            weight -= step + 0.8 * velocities[index] if nesterov else velocities[index]
    assert_all_close(model.get_weights(), weights)


def test_an_anchored_exclusion_finds_a_weight_of_a_sequential_model():
    layers = [
        keras.layers.Dense(2, use_bias=False, kernel_initializer="ones", name=x) for x in "ab"
    ]
    model = keras.Sequential(layers)
    model(tf.ones((1, 2)))
    optimizer = LARSIpuOptimizer(0.5, 0, 0, 0.01, exclude_from_layer_adaptation=["^a/kernel$"])
    optimizer.apply_gradients([(tf.ones((2, 2)), x) for x in model.trainable_variables])
    assert_all_close(model.get_weights(), [np.full((2, 2), 0.5), np.full((2, 2), 0.995)])


def test_lars_takes_tensors_for_its_numbers():
    numbers, results = (0.5, 0.75, 0.125, 0.25, 0.0625), []
    for given in (numbers, map(tf.constant, numbers)):
        weight, optimizer = variable(varied((2, 3))), LARSIpuOptimizer(*given)
        for seed in (1, 2):
            optimizer.apply_gradients([(tf.constant(varied((2, 3), seed)), weight)])
        results.append([weight.numpy()])
    assert_all_close(*results, 0)
