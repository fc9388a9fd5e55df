"""The library in a Keras program of the user's own, under an IPU strategy."""

import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf

import ipu_train
from ipu_train import BatchConfig, add_gradient_accumulation_to_optimizer, wrap_optimizer
from ipu_train.compat import keras
from tests import deadlines
from tests.support import (
    ROOT,
    SHARED,
    assert_all_close,
    examples,
    gradients_of,
    needs_keras_2,
    needs_shared,
    optimizer_state,
    small_network,
    take_step,
    varied,
)

pytestmark = needs_keras_2


def ipu_scope(ipus=1):
    from tensorflow.python import ipu

    config = ipu.config.IPUConfig()
    config.auto_select_ipus = ipus
    config.configure_ipu_system()
    return ipu.ipu_strategy.IPUStrategy().scope()


def batches(inputs, targets, size=4):
    return tf.data.Dataset.from_tensor_slices((inputs, targets)).batch(size, drop_remainder=True)


def trained(data, optimizer, pipelined=False):
    model = small_network(keras.layers.BatchNormalization, momentum=0.5)
    if pipelined:
        assignments = model.get_pipeline_stage_assignment()
        for index, assignment in enumerate(assignments):
            assignment.pipeline_stage = index // 2
        model.set_pipeline_stage_assignment(assignments)
    model = ipu_train.defer_batch_norm(model)
    optimizer = wrap_optimizer(model, optimizer, BatchConfig(4, 1, 4), loss_scaling="dynamic")
    if pipelined:
        assert [x.pipeline_stage for x in model.get_pipeline_stage_assignment()] == [0, 0, 1, 1]
        model.set_pipelining_options(4)  # This puts the SDK's reduction back to a sum.
    model.compile(optimizer, "mse", steps_per_execution=4)
    model.fit(data, verbose=0)
    return model


@pytest.mark.parametrize("pipelined", [False, True])
def test_fit_and_evaluate_equal_those_on_a_cpu(device, pipelined):
    data = batches(*examples(32))
    expected = trained(data, keras.optimizers.SGD(0.1, 0.9))
    with ipu_scope(1 + pipelined):
        model = trained(data, keras.optimizers.SGD(0.1, 0.9), pipelined)
        loss = model.evaluate(data, verbose=0)
    assert_all_close(model.get_weights(), expected.get_weights(), 1e-4)
    assert loss == pytest.approx(expected.evaluate(data, verbose=0), 1e-4)


def test_xla_changes_no_accumulated_statistic(device, machine, monkeypatch):
    def by_xla(function, specs):
        return tf.function(function, autograph=False, jit_compile=True).get_concrete_function(specs)

    data = batches(*examples(128))
    expected = trained(data, keras.optimizers.SGD(0.1, 0.9))
    monkeypatch.setattr("tests.ipu_double.model_execution.compiled", by_xla)
    with ipu_scope():
        model = trained(data, keras.optimizers.SGD(0.1, 0.9))
    assert_all_close(model.get_weights(), expected.get_weights())


@pytest.mark.parametrize("kind", [keras.optimizers.Adam, ipu_train.PowerSignClip])
def test_an_update_that_is_not_finite_leaves_no_trace(device, kind):
    inputs, targets = examples(32)
    inputs[20, 0] = np.inf
    with ipu_scope():
        model = trained(batches(inputs, targets), kind(0.1))
        expected = trained(batches(inputs[:16], targets[:16]), kind(0.1))
    assert int(model.optimizer.skipped_updates) == 1
    assert_all_close(model.get_weights(), expected.get_weights(), 0)
    own = len(model.optimizer.base_state())
    states = [optimizer_state(x.optimizer)[:own] for x in (model, expected)]
    assert_all_close(*states, 0)


@pytest.mark.parametrize(
    "change",
    [lambda x: tf.clip_by_global_norm(x, 1.0)[0], lambda x: [g + 1 for g in x]],
    ids=["clipped", "added to"],
)
def test_a_step_that_changes_the_moments_is_refused(device, change):
    def step(inputs):
        gradients = gradients_of(model, lambda: model(inputs, training=True))
        optimizer.apply_gradients(zip(change(gradients), model.trainable_variables))

    with ipu_scope():
        model = small_network()
        optimizer = wrap_optimizer(model, keras.optimizers.SGD(), BatchConfig(4, 1, 1))
        with pytest.raises(ValueError, match="Hand them over unchanged"):
            tf.distribute.get_strategy().run(tf.function(step), (examples(4)[0],))


def test_a_summed_loss_gives_the_whole_batchs_update(device):
    def train(size):
        model = small_network(None)
        optimizer = wrap_optimizer(
            model, keras.optimizers.SGD(0.01), BatchConfig(size, 1, 12 // size)
        )
        loss = keras.losses.MeanSquaredError(reduction="sum")
        model.compile(optimizer, loss, steps_per_execution=12 // size)
        model.fit(batches(*examples(12), size), verbose=0)
        return model.get_weights()

    expected = train(12)
    with ipu_scope():
        assert_all_close(train(4), expected, 1e-4)


@pytest.mark.parametrize("batch", [BatchConfig(4, 1, 2), BatchConfig(4, 2, 1)], ids=str)
def test_a_summed_loss_with_penalties_is_refused(device, batch):
    with ipu_scope(batch.num_replicas):
        dense = keras.layers.Dense(3, kernel_regularizer="l2")
        model = keras.Sequential([keras.Input((5,)), dense])
        loss = keras.losses.MeanSquaredError(reduction="sum")
        count = batch.gradient_accumulation_count
        model.compile(wrap_optimizer(model, "sgd", batch), loss, steps_per_execution=count)
        with pytest.raises(ValueError, match=r"on an IPU .* once for each micro-batch"):
            model.fit(batches(*examples(8)), verbose=0)


@pytest.mark.parametrize("policy", ["float16", "mixed_float16"])
@pytest.mark.parametrize("axis", [-1, [1, 2]])
def test_layer_norm_takes_an_outlier_whose_square_overflows_float16(device, policy, axis):
    values = np.zeros((4, 2, 384), np.float32)
    values[:, 0, 0] = 300
    axes = tuple(np.atleast_1d(axis))
    centred = values - values.mean(axes, keepdims=True)
    expected = 2 * centred / np.sqrt(values.var(axes, keepdims=True) + 1e-3) + 1
    with ipu_scope():
        twos = keras.initializers.Constant(2)
        norm = keras.layers.LayerNormalization(
            axis, beta_initializer="ones", gamma_initializer=twos, dtype=policy
        )
        model = keras.Sequential([norm])
        model.compile(ipu_train.prepare(model, "sgd", BatchConfig(4, 1, 1)), "mse")
        model.build(values.shape)
        outputs = model.predict(tf.data.Dataset.from_tensors(values))
    np.testing.assert_allclose(outputs, expected, 1e-3)


def test_counts_that_differ_are_named(device):
    with ipu_scope():
        model = small_network()
        optimizer = wrap_optimizer(model, keras.optimizers.SGD(), BatchConfig(4, 1, 4))
        model.set_gradient_accumulation_options(2)
        model.compile(optimizer, "mse", steps_per_execution=2)
        with pytest.warns(UserWarning, match="accumulate 2 .* BatchConfig has 4"):
            model.fit(batches(*examples(8)), verbose=0)


def test_a_norm_that_is_called_in_two_stages_is_refused(device):
    with ipu_scope():
        inputs, norm = keras.Input((5,)), ipu_train.BatchNormIPU(name="shared")
        hidden = keras.layers.Dense(5)(norm(inputs))
        model = keras.Model(inputs, keras.layers.Dense(3)(norm(hidden)))
        assignments = model.get_pipeline_stage_assignment()
        for index, assignment in enumerate(assignments):
            assignment.pipeline_stage = index // 2
        model.set_pipeline_stage_assignment(assignments)
        optimizer = wrap_optimizer(model, keras.optimizers.SGD(), BatchConfig(4, 1, 4))
        model.set_pipelining_options(4, device_mapping=[0, 0])
        model.compile(optimizer, "mse", steps_per_execution=4)
        with pytest.raises(ValueError, match="'shared' is called in several pipeline stages"):
            model.fit(batches(*examples(16)), verbose=0)


def test_the_wrapper_functions_equal_a_cpu_when_the_sdk_sums(device):
    data, batch = batches(*examples(32)), BatchConfig(4, 1, 4)
    expected = trained(data, keras.optimizers.SGD(0.1, 0.9))
    with ipu_scope():
        model = small_network(momentum=0.5)
        kind = ipu_train.add_loss_scaling_to_optimizer(keras.optimizers.SGD, 128)
        kind = ipu_train.add_bn_moving_vars_updates_to_optimizer(kind, model, batch)
        model.set_gradient_accumulation_options(4)
        model.compile(kind(0.1, 0.9), "mse", steps_per_execution=4)
        model.fit(data, verbose=0)
    assert_all_close(model.get_weights(), expected.get_weights(), 1e-4)


def test_prepare_needs_our_layer_and_then_equals_a_cpu(device):
    data, batch = batches(*examples(32)), BatchConfig(4, 1, 4)
    expected = trained(data, keras.optimizers.SGD(0.1, 0.9))
    with ipu_scope():
        with pytest.raises(ValueError, match=r"'norm' has to be an ipu_train\.BatchNormIPU"):
            ipu_train.prepare(small_network(keras.layers.BatchNormalization), "sgd", batch)
        model = small_network(momentum=0.5)
        optimizer = ipu_train.prepare(model, keras.optimizers.SGD(0.1, 0.9), batch)
        model.compile(optimizer, "mse", steps_per_execution=4)
        model.fit(data, verbose=0)
    assert_all_close(model.get_weights(), expected.get_weights(), 1e-4)


def test_a_model_from_outside_the_scope_is_refused(device):
    model = small_network()
    with ipu_scope(), pytest.raises(ValueError, match="strategy's scope"):
        wrap_optimizer(model, keras.optimizers.SGD(), BatchConfig(4, 1, 4))


@pytest.mark.parametrize("shape", [(8, 4), (8, 3, 4), (8, 3, 3, 4), (8, 2, 3, 3, 4)])
def test_float16_inference_keeps_statistics_that_float16_cannot_hold(device, shape):
    # Variances from a subnormal to an overflow.
    spread = np.float32([1e-4, 1, 30, 1000])
    inputs = np.float16(varied(shape) * spread)
    mean, variance = spread * 0.7, spread**2 * 5
    with ipu_scope():
        layer = ipu_train.BatchNormIPU(epsilon=1e-12, dtype="float16")
        layer.build(shape)
        layer.set_weights([np.full(4, 1.5), np.full(4, 0.25), mean, variance])
        outputs = tf.distribute.get_strategy().run(tf.function(layer), (tf.constant(inputs),))
    expected = 1.5 * (np.float64(inputs) - mean) / np.sqrt(np.float64(variance)) + 0.25
    assert outputs.dtype == tf.float16
    assert_all_close([outputs], [expected], 3e-3)


def test_wrap_optimizer_leaves_accumulation_to_the_sdk(device):
    from tensorflow.python import ipu

    config, batch, (inputs, targets) = ipu.config.IPUConfig(), BatchConfig(4, 1, 2), examples(4)
    config.auto_select_ipus = 1
    config.configure_ipu_system()
    strategy, expected = ipu.ipu_strategy.IPUStrategy(), small_network()
    targets = np.zeros_like(targets)
    with strategy.scope():
        model = small_network()
        model.compile(
            wrap_optimizer(model, keras.optimizers.SGD(0.1), batch), "mse", steps_per_execution=2
        )
        model.fit(
            tf.data.Dataset.from_tensors((inputs, targets)).repeat(), steps_per_epoch=2, verbose=0
        )
        doubly = add_gradient_accumulation_to_optimizer(keras.optimizers.SGD, batch)()
        with pytest.raises(ValueError, match="the SDK accumulates"):
            strategy.run(tf.function(take_step), (small_network(None), doubly, inputs, targets))
    take_step(
        expected,
        wrap_optimizer(expected, keras.optimizers.SGD(0.1), BatchConfig(4, 1, 1)),
        inputs,
        targets,
    )
    assert_all_close(model.get_weights(), expected.get_weights(), 1e-4)


@needs_shared
def test_graphcores_own_batch_norm_test_passes_unchanged(request):
    plugin = ["-p", "tests.ipu_double.plugin"] * (request.config.getoption("--device") == "double")
    example = SHARED / "examples" / "test_batch_norm.py"
    command = [
        sys.executable,
        "-B",
        "-m",
        "pytest",
        "-p",
        "no:cacheprovider",
        *plugin,
        str(example),
    ]
    result = subprocess.run(
        command, cwd=ROOT, capture_output=True, text=True, timeout=deadlines.SECONDS
    )
    assert "2 passed" in result.stdout, result.stdout
