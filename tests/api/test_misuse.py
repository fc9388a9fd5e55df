"""Each misuse works, or raises an error that gives the remedy."""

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
from tests.support import (
    assert_all_close,
    examples,
    gradients_of,
    mean_squared_error,
    needs_keras_3,
    small_network,
    take_step,
    two_replicas,
)

SGD = keras.optimizers.SGD
BATCH = BatchConfig(4, 1, 2)


@pytest.mark.parametrize(
    "kind",
    [
        SGD,
        add_loss_scaling_to_optimizer(SGD, 8),
        add_gradient_accumulation_to_optimizer(SGD, BATCH),
    ],
    ids=["plain", "scaled", "accumulating"],
)
def test_no_statistics_wrapper(kind):
    model = small_network()
    before = model.get_weights()
    model.compile(kind(), "mse")
    with pytest.raises(ValueError, match="wrap_optimizer"):
        model.fit(*examples(8), verbose=0)
    assert_all_close(model.get_weights(), before, 0)


def test_stock_layers_left_in_the_model():
    with pytest.warns(UserWarning, match="defer_batch_norm"):
        wrap_optimizer(small_network(keras.layers.BatchNormalization), SGD(), BATCH)


def test_keras_loss_scale_optimizer_around_ours():
    optimizer = wrap_optimizer(small_network(), SGD(), BATCH)
    with pytest.raises((TypeError, ValueError), match="LossScaleOptimizer"):
        keras.mixed_precision.LossScaleOptimizer(optimizer)


def test_ours_around_keras_loss_scale_optimizer():
    with pytest.raises(ValueError, match="add_loss_scaling_to_optimizer"):
        wrap_optimizer(small_network(), keras.mixed_precision.LossScaleOptimizer(SGD()), BATCH)


def test_two_loss_scales():
    with pytest.raises(ValueError, match="second owner"):
        add_loss_scaling_to_optimizer(add_loss_scaling_to_optimizer(SGD, 8), "dynamic")


@needs_keras_3
@pytest.mark.parametrize("setting", ["loss_scale_factor", "gradient_accumulation_steps"])
def test_keras_own_setting_on_top_of_ours(setting):
    with pytest.raises(ValueError, match=f"{setting}.*Remove"):
        wrap_optimizer(small_network(), SGD(**{setting: 4}), BATCH)


def test_two_different_batches():
    kind = add_gradient_accumulation_to_optimizer(SGD, BATCH)
    with pytest.raises(ValueError, match="same BatchConfig"):
        add_bn_moving_vars_updates_to_optimizer(kind, small_network(), BatchConfig(4, 1, 3))


@pytest.mark.parametrize(("configured", "running"), [(1, 2), (2, 1)])
def test_a_batch_that_contradicts_the_strategy(configured, running):
    with (two_replicas() if running == 2 else tf.distribute.get_strategy()).scope():
        model = small_network()
        model.compile(wrap_optimizer(model, SGD(), BatchConfig(4, configured, 1)), "mse")
    with pytest.raises(ValueError, match=r"strategy\.num_replicas_in_sync"):
        model.fit(*examples(8), verbose=0)


@pytest.mark.parametrize("scale", [0, -1, float("inf"), "auto", True, None])
def test_an_impossible_loss_scale(scale):
    with pytest.raises(ValueError, match="positive number or 'dynamic'"):
        add_loss_scaling_to_optimizer(SGD, scale)


def test_an_instance_for_a_class():
    with pytest.raises(TypeError, match="wrap_optimizer"):
        add_loss_scaling_to_optimizer(SGD(), 8)


@pytest.mark.filterwarnings("ignore:After")
def test_a_step_that_never_scales_trains_unscaled_even_after_a_fit():
    inputs, targets = examples(4)
    results = []
    for scale in (1, 1024):
        model = small_network()
        optimizer = wrap_optimizer(model, SGD(0.1), BatchConfig(4, 1, 1), scale)
        model.compile(optimizer, "mse")
        model.fit(inputs, targets, shuffle=False, verbose=0)
        gradients = gradients_of(
            model, lambda m=model: mean_squared_error(targets, m(inputs, training=True))
        )
        with pytest.warns(UserWarning, match="scale_loss"):
            optimizer.apply_gradients(zip(gradients, model.trainable_variables))
        results.append(model.get_weights())
    assert_all_close(*results)


def test_scaling_in_one_function_and_applying_in_another():
    inputs, targets = examples(4)
    model, expected = small_network(), small_network()
    optimizer = wrap_optimizer(model, SGD(0.1), BatchConfig(4, 1, 1), 1024)
    plain = wrap_optimizer(expected, SGD(0.1), BatchConfig(4, 1, 1))

    def loss():
        return optimizer.scale_loss(mean_squared_error(targets, model(inputs, training=True)))

    gradients = tf.function(lambda: gradients_of(model, loss))
    for _ in range(3):
        optimizer.apply_gradients(zip(gradients(), model.trainable_variables))
        take_step(expected, plain, inputs, targets)
    assert_all_close(model.get_weights(), expected.get_weights())
