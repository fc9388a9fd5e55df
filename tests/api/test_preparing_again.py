"""A model, a part of it or an optimizer that has been through `prepare` before."""

import numpy as np
import pytest

from ipu_train import BatchConfig, prepare
from ipu_train.compat import keras
from tests.support import assert_all_close, needs_keras_3, reseeded, take_step, varied

pytestmark = pytest.mark.filterwarnings("ignore:After")

layers, SGD = keras.layers, keras.optimizers.SGD
INPUTS = varied((8, 2))


def sequence(*parts):
    return reseeded(keras.Sequential([keras.Input((2,)), *parts]))


def fit(model, optimizer, inputs=INPUTS):
    model.compile(optimizer, "mse", run_eagerly=True)
    model.fit(inputs, inputs, batch_size=4, shuffle=False, verbose=0)


@pytest.mark.parametrize(("inner", "outer"), [(1, 2), (2, 1), (1, 1)])
def test_a_prepared_model_inside_another_follows_the_outer_optimizer(inner, outer):
    norm = layers.BatchNormalization()
    base = sequence(norm)
    prepare(base, "sgd", BatchConfig(4, 1, inner), bn_momentum=0.9)
    model, inputs = sequence(base, layers.Dense(2)), INPUTS[: 4 * outer]
    fit(model, prepare(model, "sgd", BatchConfig(4, 1, outer), bn_momentum=0.5), inputs)
    assert_all_close(norm.get_weights()[2:], [inputs.mean(0) / 2, (inputs.var(0) + 1) / 2])


def test_a_layers_momentum_does_not_pass_to_another_of_its_shape():
    model, optimizer = sequence(layers.Dense(2), layers.Dense(2)), SGD(0.01, 0.9)
    first, second = model.layers
    first.trainable = False
    take_step(model, optimizer, INPUTS, INPUTS)
    first.trainable, second.trainable = True, False
    expected = sequence(layers.Dense(2), layers.Dense(2))
    expected.set_weights(model.get_weights())
    take_step(expected, SGD(0.01, 0.9), INPUTS, INPUTS)
    with pytest.warns(UserWarning, match="state is dropped"):
        take_step(model, prepare(model, optimizer, BatchConfig(8, 1, 1)), INPUTS, INPUTS)
    assert_all_close(first.get_weights(), expected.layers[0].get_weights())


@needs_keras_3
def test_the_average_of_a_newly_unfrozen_weight_starts_at_that_weight():
    model, optimizer = sequence(layers.Dense(3), layers.Dense(2)), SGD(0.0, use_ema=True)
    before = model.get_weights()
    for trainable in (False, True):
        model.layers[0].trainable = trainable
        optimizer = prepare(model, optimizer, BatchConfig(4, 1, 2))
        fit(model, optimizer)
    assert_all_close(model.get_weights(), before)


@needs_keras_3
def test_a_fit_without_an_update_does_not_put_empty_averages_in_place_of_the_weights():
    model = sequence(layers.Dense(2))
    before = model.get_weights()
    with pytest.warns(UserWarning, match="no weight update"):
        fit(model, prepare(model, SGD(use_ema=True), BatchConfig(4, 1, 3)))
    np.testing.assert_equal(model.get_weights(), before)


def test_fit_with_the_optimizer_that_was_passed_in_says_so():
    model, optimizer = sequence(layers.Dense(2)), SGD()
    prepare(model, optimizer, BatchConfig(4, 1, 2))
    with pytest.warns(UserWarning, match="that prepare returns") as caught:
        fit(model, optimizer)
    assert [x.filename for x in caught if "prepare" in str(x.message)] == [__file__]
