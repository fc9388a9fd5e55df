"""Every way to train ends at the same weights as an eager, hand-written loop in float32."""

import functools

import numpy as np
import pytest
import tensorflow as tf

from ipu_train import BatchConfig, BatchNormIPU, wrap_optimizer
from ipu_train.compat import keras
from ipu_train.compat.common import KERAS_3
from tests.support import (
    assert_all_close,
    examples,
    mean_squared_error,
    needs_keras_3,
    small_network,
    take_step,
    two_replicas,
)

pytestmark = pytest.mark.filterwarnings("ignore:After")

INPUTS, TARGETS = examples(32)
TOLERANCES = {"float32": 1e-5, "mixed_float16": 3e-3, "mixed_bfloat16": 3e-2}


class Falling(keras.optimizers.schedules.LearningRateSchedule):
    """Has no config, as many a user's schedule."""

    def __call__(self, step):
        return 0.2 / tf.cast(step + 1, tf.float32)


class OwnStep(keras.Model):
    def __init__(self):
        super().__init__()
        self.network = small_network(momentum=0.5)
        self.tracker = keras.metrics.Mean(name="error")

    def call(self, inputs, training=False):
        return self.network(inputs, training=training)

    def train_step(self, data):
        take_step(self, self.optimizer, *data, tf.distribute.get_strategy().num_replicas_in_sync)
        self.tracker.update_state(mean_squared_error(data[1], self(data[0])))
        return {"error": self.tracker.result()}


def train(driver, mode, policy="float32", replicas=1):
    keras.mixed_precision.set_global_policy(policy)
    strategy = two_replicas() if replicas == 2 else tf.distribute.get_strategy()
    with strategy.scope():
        model = OwnStep() if driver == "own_step" else small_network(momentum=0.5)
        base = keras.optimizers.SGD(Falling(), momentum=0.9)
        optimizer = wrap_optimizer(model, base, BatchConfig(4, replicas, 4 // replicas))
        jit = {"jit_compile": mode == "xla"} if KERAS_3 else {}
        model.compile(optimizer, "mse", run_eagerly=mode == "eager", **jit)
    assert model.optimizer is optimizer
    dataset = tf.data.Dataset.from_tensor_slices((INPUTS, TARGETS)).batch(4 * replicas)
    if driver == "loop":

        def step(batch):
            strategy.run(lambda x, y: take_step(model, optimizer, x, y, replicas), batch)

        step = step if mode == "eager" else tf.function(step, jit_compile=mode == "xla")
        for batch in strategy.experimental_distribute_dataset(dataset):
            step(batch)
    else:
        model.fit(dataset, verbose=0, shuffle=False)
    assert (int(optimizer.iterations.numpy()), int(optimizer.skipped_updates)) == (2, 0)
    assert float(optimizer.loss_scale) == (2**15 if policy == "mixed_float16" else 1)
    return getattr(model, "network", model).get_weights()


@functools.lru_cache(maxsize=None)
def reference():
    return train("loop", "eager")


@pytest.mark.parametrize(
    "policy",
    ["float32", "mixed_float16", pytest.param("mixed_bfloat16", marks=pytest.mark.slow)],
)
@pytest.mark.parametrize(
    ("mode", "replicas"), [("eager", 1), ("graph", 1), ("xla", 1), ("graph", 2)]
)
@pytest.mark.parametrize(
    "driver", ["fit", *(pytest.param(x, marks=pytest.mark.slow) for x in ("own_step", "loop"))]
)
def test_ends_at_the_same_weights(driver, mode, replicas, policy):
    if not KERAS_3 and (policy == "mixed_bfloat16" or (mode == "xla" and driver != "loop")):
        pytest.skip("Keras 2.6 has no bfloat16 on a CPU, and no jit_compile in fit")
    expected = reference()
    assert_all_close(train(driver, mode, policy, replicas), expected, TOLERANCES[policy])


def test_the_optimizer_may_be_wrapped_before_the_model_is_built():
    model = keras.Sequential([BatchNormIPU(momentum=0.0)])
    model.compile(wrap_optimizer(model, "sgd", BatchConfig(5, 1, 3)), "mse")
    # The last micro-batch is short.
    model.fit(INPUTS[:12], INPUTS[:12], batch_size=5, verbose=0)
    assert_all_close(model.get_weights()[2:], [INPUTS[:12].mean(0), INPUTS[:12].var(0)])


@needs_keras_3
def test_gradients_that_are_never_finite_end_a_fit_under_xla_with_an_error():
    model = small_network()
    model.compile(wrap_optimizer(model, "sgd", BatchConfig(2, 1, 1)), "mse", jit_compile=True)
    with pytest.raises(FloatingPointError, match="in a row"):
        model.fit(np.full((120, 5), np.nan), np.zeros((120, 3)), batch_size=2, verbose=0)
