import numpy as np
import pytest
import tensorflow as tf

from ipu_train import BatchConfig, BatchNormIPU, wrap_optimizer
from ipu_train.compat import keras
from ipu_train.model.weights import short_name
from tests.support import (
    assert_all_close,
    gradients_of,
    needs_keras_2,
    needs_keras_3,
    two_replicas,
    varied,
)

Stock = keras.layers.BatchNormalization
SHAPE = (6, 3, 4, 2, 5)
RANKS_AND_AXES = [(rank, axis) for rank in range(2, 6) for axis in (*range(rank), -1)]


def pair(shape, **arguments):
    """Our layer and the stock one, with the same unusual weights."""
    layers = BatchNormIPU(**arguments), Stock(**arguments)
    for layer in layers:
        layer.build(shape)
        generator = np.random.default_rng(1)
        layer.set_weights([generator.uniform(0.5, 2, w.shape) for w in layer.get_weights()])
    return layers


def outputs_and_gradients(layer, inputs, training, **arguments):
    inputs = tf.constant(inputs)
    with tf.GradientTape() as tape:
        tape.watch(inputs)
        outputs = layer(inputs, training=training, **arguments)
        loss = tf.reduce_sum(outputs * varied(tuple(inputs.shape), seed=5))
    return [outputs, *tape.gradient(loss, [inputs, layer.gamma, layer.beta])]


def move_statistics(layer, inputs, **arguments):
    optimizer = wrap_optimizer(layer, keras.optimizers.SGD(0.0), BatchConfig(len(inputs), 1, 1))
    gradients = gradients_of(layer, lambda: layer(inputs, training=True, **arguments))
    optimizer.apply_gradients(zip(gradients, layer.trainable_variables))


@pytest.mark.parametrize(("rank", "axis"), RANKS_AND_AXES)
def test_equals_the_stock_layer(rank, axis):
    inputs = varied(SHAPE[:rank])
    ours, stock = pair(inputs.shape, axis=axis, momentum=0.6)
    for training in (False, True):
        expected = outputs_and_gradients(stock, inputs, training)
        assert_all_close(outputs_and_gradients(ours, inputs, training), expected, 2e-4)
    move_statistics(ours, inputs)
    assert_all_close(ours.get_weights(), stock.get_weights())


@pytest.mark.parametrize(("rank", "axis"), RANKS_AND_AXES)
def test_outputs_and_carried_moments_equal_float64(rank, axis):
    inputs = varied(SHAPE[:rank], seed=rank)
    layer, _ = pair(inputs.shape, axis=axis)
    values = np.moveaxis(np.float64(inputs), axis, -1)
    mean, variance = (f(values, tuple(range(rank - 1))) for f in (np.mean, np.var))
    gamma, beta, moving_mean, _ = before = layer.get_weights()

    outputs = np.moveaxis(layer(inputs, training=True), axis, -1)
    carried = gradients_of(layer, lambda: 1000 * layer(inputs, training=True))[2:]

    assert_all_close([outputs], [(values - mean) / np.sqrt(variance + 1e-3) * gamma + beta], 1e-4)
    assert_all_close(carried, [mean - moving_mean, variance + (mean - moving_mean) ** 2])
    assert_all_close(layer.get_weights(), before, 0)


@pytest.mark.parametrize(("center", "scale"), [(True, True), (False, True), (False, False)])
def test_has_the_stock_weights_in_order(center, scale):
    ours, stock = pair((None, 3), center=center, scale=scale)
    assert [short_name(w.name) for w in ours.weights] == [short_name(w.name) for w in stock.weights]
    move_statistics(ours, varied((4, 3)))
    stock(varied((4, 3)), training=True)
    assert_all_close(ours.get_weights(), stock.get_weights())


def test_forward_graph_writes_no_variable():
    layer, _ = pair((None, 2, 2, 3))
    forward = tf.function(lambda x: layer(x, training=True))
    graph = forward.get_concrete_function(tf.TensorSpec((None, 2, 2, 3))).graph
    kinds = {operation.type for operation in graph.get_operations()}
    assert "FusedBatchNormV3" in kinds
    assert not [kind for kind in kinds if kind.startswith("Assign")]


@pytest.mark.parametrize("jit_compile", [False, pytest.param(True, marks=needs_keras_3)])
def test_is_accurate_when_the_mean_dwarfs_the_spread(jit_compile):
    inputs = np.float32(np.random.default_rng(0).normal(1000, 1, (8, 4, 4, 2)))
    layer = BatchNormIPU(moving_mean_initializer=keras.initializers.Constant(1000))
    layer.build(inputs.shape)

    @tf.function(jit_compile=jit_compile)
    def carried(x):
        return gradients_of(layer, lambda: layer(x, training=True))[2:]

    first, second = carried(inputs)
    np.testing.assert_allclose(second - first**2, np.float64(inputs).var((0, 1, 2)), 1e-3)


@pytest.mark.parametrize("shape", [(8, 2), (8, 2, 2, 2)])
@pytest.mark.parametrize("policy", ["float16", "mixed_float16"])
def test_float16_inputs_whose_squares_overflow(shape, policy):
    inputs = np.float16(varied(shape) * 300)
    layer = BatchNormIPU(
        momentum=0, unbiased_variance=False, dtype=keras.mixed_precision.Policy(policy)
    )
    layer.build(shape)
    assert layer(inputs, training=True).dtype == tf.float16
    carried = gradients_of(layer, lambda: layer(inputs, training=True))[2:]
    values = np.float64(inputs).reshape(-1, 2)
    assert_all_close(carried, [values.mean(0), (values**2).mean(0)], 1e-4)


@pytest.mark.parametrize("training", [False, True])
def test_training_may_be_a_tensor(training):
    inputs = varied((6, 3))
    layer, _ = pair(inputs.shape)
    optimizer = wrap_optimizer(
        layer, keras.optimizers.SGD(0.0), BatchConfig(6, 1, 1), bn_momentum=0
    )
    expected = [inputs.mean(0), inputs.var(0)] if training else layer.get_weights()[2:]

    @tf.function
    def step(flag):
        gradients = gradients_of(layer, lambda: layer(inputs, training=flag))
        optimizer.apply_gradients(zip(gradients, layer.trainable_variables))

    step(tf.constant(training))
    assert_all_close(layer.get_weights()[2:], expected)


@needs_keras_3
def test_a_mask_leaves_values_out_as_in_the_stock_layer():
    inputs, mask = varied((4, 5, 3)), tf.sequence_mask([5, 1, 3, 2])
    ours, stock = pair(inputs.shape, momentum=0.5)
    expected = stock(inputs, training=True, mask=mask)
    assert_all_close([ours(inputs, training=True, mask=mask)], [expected], 1e-4)
    move_statistics(ours, inputs, mask=mask)
    assert_all_close(ours.get_weights(), stock.get_weights())


@needs_keras_2
def test_several_axes_as_in_the_stock_layer():
    inputs = varied((6, 3, 4, 2))
    ours, stock = pair(inputs.shape, axis=[1, 3], momentum=0.5)
    assert_all_close([ours(inputs, training=True)], [stock(inputs, training=True)], 1e-4)
    move_statistics(ours, inputs)
    assert_all_close(ours.get_weights(), stock.get_weights())


def test_synchronized_normalizes_over_replicas():
    inputs, strategy = varied((8, 3)), two_replicas()
    with strategy.scope():
        layer = BatchNormIPU(synchronized=True, epsilon=0)
        layer.build(inputs.shape)
    halves = strategy.experimental_distribute_values_from_function(
        lambda replica: tf.constant(np.split(inputs, 2)[replica.replica_id_in_sync_group])
    )
    outputs = strategy.gather(strategy.run(lambda x: layer(x, training=True), (halves,)), 0)
    assert_all_close([outputs], [(inputs - inputs.mean(0)) / inputs.std(0)])


@pytest.mark.parametrize(
    "arguments",
    [{"renorm": True}, {"virtual_batch_size": 2}, {"momentum": 1.5}, {"epsilon": -1}, {"axis": 2}],
    ids=str,
)
def test_refuses_by_name(arguments):
    with pytest.raises(ValueError, match=next(iter(arguments))):
        BatchNormIPU(**arguments).build((None, 3))
