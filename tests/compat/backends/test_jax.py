"""What is particular to JAX: data parallelism, and steps that pass their state along."""

import numpy as np
import pytest

from ipu_train import BatchConfig, prepare
from ipu_train.compat import keras
from tests.compat.backends.oracle import Case
from tests.compat.backends.programs import (
    BACKEND,
    Norm,
    assert_trained,
    fit,
    layers,
    micro_batches,
    prepared,
)

if BACKEND != "jax":
    pytest.skip("JAX only", allow_module_level=True)

import jax

pytestmark = pytest.mark.filterwarnings("ignore:After")


@pytest.mark.parametrize("case", [Case(4, 32), Case(2, 16, "dynamic", spoiled=1)], ids=str)
def test_replicas_give_what_accumulation_does(case):
    with keras.distribution.DataParallel(devices=jax.devices()[:2]).scope():
        model = prepared(case, replicas=2)
        fit(model, *case.data(), batch_size=8)
    assert len(model.weights[0].value.sharding.device_set) == 2
    assert_trained(model, case)


def test_more_replicas_than_devices_are_refused():
    case = Case(count=jax.device_count() + 1)
    with pytest.raises(ValueError, match="device"):
        fit(prepared(case, replicas=case.count), *case.data(), batch_size=4 * case.count)


def test_several_steps_in_one_execution():
    model = prepared(Case(), steps_per_execution=2)
    fit(model, *Case().data())
    assert_trained(model, Case())


def stock_step(model, state, batch, use=lambda trainable: trainable):
    """As one writes it for a stock optimizer."""
    trainable, non_trainable, optimizer_values, metrics = state

    def loss(trainable):
        outputs, new = model.stateless_call(trainable, non_trainable, batch[0], training=True)
        return model.optimizer.scale_loss(model.loss(batch[1], outputs)), new

    gradients, new = jax.grad(loss, has_aux=True)(trainable)
    trainable, optimizer_values = model.optimizer.stateless_apply(
        optimizer_values, gradients, trainable
    )
    return {}, (use(trainable), new, optimizer_values, metrics)


def state_of(model):
    model.optimizer.build(model.trainable_variables)
    lists = model.trainable_variables, model.non_trainable_variables, model.optimizer.variables
    return (*([x.value for x in variables] for variables in lists), [])


class OwnStep(keras.Model):
    train_step = stock_step


class ClipsItsWeights(keras.Model):
    def train_step(self, state, batch):
        return stock_step(self, state, batch, lambda values: [x.clip(-1, 1) for x in values])


def test_a_train_step_of_the_models_own_needs_no_change():
    case = Case(examples=23, loss_scaling=16)
    model = prepared(case, kind=OwnStep)
    fit(model, *case.data())
    assert_trained(model, case)


def test_a_train_step_that_uses_the_updated_weights_is_told_how():
    model = prepared(Case(), kind=ClipsItsWeights)
    before = model.get_weights()
    with pytest.raises(ValueError, match="fourth argument"):
        fit(model, *Case().data())
    np.testing.assert_equal(model.get_weights(), before)


def test_a_model_of_which_only_a_part_is_prepared_is_refused():
    part = prepared(Case())
    model = keras.Sequential([keras.Input((3,)), part])
    model.compile(part.optimizer, "mse")
    with pytest.raises(ValueError, match="Prepare the model that is compiled"):
        fit(model, *Case().data())


@pytest.mark.parametrize(
    ("case", "remedy"),
    [(Case(), "trainable, non_trainable"), (Case(loss_scaling="dynamic"), "StatelessScope")],
)
def test_a_loop_that_would_lose_state_is_told_how(case, remedy):
    model = prepared(case)
    with pytest.raises(ValueError, match=remedy):
        stock_step(model, state_of(model), micro_batches(*case.data())[0])


def test_a_loop_without_batch_norms_needs_no_change():
    model = keras.Sequential([keras.Input((1,)), layers.Dense(1, kernel_initializer="zeros")])
    model.compile(
        prepare(model, keras.optimizers.SGD(0.5), BatchConfig(1, 1, 2)),
        keras.losses.MeanSquaredError(),
    )
    state = state_of(model)
    for target in (2.0, 6.0):
        state = stock_step(model, state, (np.zeros((1, 1)), np.full((1, 1), target)))[1]
    assert state[0][1] == pytest.approx(4)


def test_pmap_is_refused():
    model = prepared(Case())
    step = jax.pmap(lambda state, batch: stock_step(model, state, batch), in_axes=(None, 0))
    with pytest.raises(ValueError, match="DataParallel"):
        step(state_of(model), [x.reshape(2, 12, -1) for x in Case().data()])


class Recomputed(layers.Layer):
    def __init__(self):
        super().__init__()
        self.norm = Norm()

    def call(self, inputs, training=None):
        return keras.remat(lambda x: self.norm(x, training=training))(inputs)

    def build(self, input_shape):
        self.norm.build(input_shape)


def test_a_batch_norm_within_remat_is_refused():
    model = keras.Sequential([keras.Input((3,)), Recomputed(), layers.Dense(2)])
    model.compile(prepare(model, "sgd", BatchConfig(4, 1, 2)), "mse")
    with pytest.raises(ValueError, match=r"keras\.remat"):
        fit(model, *Case().data())


def test_a_remat_scope_without_batch_norms_trains():
    with keras.RematScope():
        model = keras.Sequential([keras.Input((1,)), layers.Dense(1, kernel_initializer="zeros")])
    model.compile(prepare(model, keras.optimizers.SGD(0.5), BatchConfig(4, 1, 2)), "mse")
    fit(model, np.zeros((5, 1)), np.float32([0, 0, 0, 0, 10]))
    assert model.get_weights()[1] == pytest.approx(2)
