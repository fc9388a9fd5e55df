"""The kernels for dense layers, layer norm and attention against TensorFlow in float64."""

import numpy as np
import pytest
import tensorflow as tf

from ipu_train.kernels import norm_ops, token_ops
from ipu_train.kernels.binding import filter_key
from tests.kernels.test_ops import (
    DTYPES,
    assert_close,
    clear_of_kinks,
    draw,
    exact,
    multiplies_in_bfloat16,
    native,
)

ACTIVATIONS = {
    "linear": tf.identity,
    "relu": tf.nn.relu,
    "relu6": tf.nn.relu6,
    "hard_swish": lambda z: z * tf.nn.relu6(z + 3) / 6,
    "silu": lambda z: z * tf.sigmoid(z),
    "gelu": lambda z: z * tf.math.erfc(-z / np.sqrt(2)) / 2,
    "tanh_gelu": lambda z: z * (1 + tf.tanh(np.sqrt(2 / np.pi) * (z + 0.044715 * z**3))) / 2,
}


def with_gradients(function, inputs, dy):
    with tf.GradientTape() as tape:
        tape.watch(inputs)
        # In a graph, a kernel may write over a tensor that nothing else holds.
        y = function(*(x * 1 for x in inputs))
    return [y, *tape.gradient(y, inputs, tf.cast(dy, y.dtype))]


def check(ours, oracle, inputs, dy, traced=False, roundings=0):
    run = tf.function(with_gradients, autograph=False) if traced else with_gradients
    expected = with_gradients(oracle, [tf.constant(exact(x)) for x in inputs], dy)
    for actual, wanted in zip(run(ours, inputs, dy), expected):
        assert_close(actual, wanted.numpy(), roundings)


def check_dense(
    rng, shape, outputs, activation, threads, is_training=True, needs_both=True, dtype="float32"
):
    x, bias = draw(rng, shape, dtype), draw(rng, outputs)
    kernel = rng.normal(size=(shape[-1], outputs)) / shape[-1] ** 0.5
    kernel = tf.cast(tf.cast(kernel, dtype), tf.float32)
    dy = clear_of_kinks(
        draw(rng, (*shape[:-1], outputs), dtype), exact(x) @ exact(kernel) + exact(bias)
    )
    kernels = native(threads)
    with kernels.sharing({}, is_training):
        check(
            lambda *inputs: token_ops.dense(kernels, *inputs, activation, needs_both),
            lambda x, kernel, bias: ACTIVATIONS[activation](tf.tensordot(x, kernel, 1) + bias),
            [x, kernel, bias],
            dy,
            traced=shape[0] == 2,
            # The slopes are rounded, and so is their product with `dy`, in terms that may cancel.
            roundings=3 if dtype == "bfloat16" and activation != "linear" else 0,
        )


@pytest.mark.parametrize("activation", norm_ops.ACTIVATIONS)
@pytest.mark.parametrize("needs_both", [False, True])
def test_a_dense_layer_of_several_blocks_along_each_axis(activation, needs_both):
    check_dense(np.random.default_rng(0), (2, 401, 397), 419, activation, 1, True, needs_both)


@pytest.mark.parametrize("dtype", DTYPES)
def test_dense_layers_of_random_shapes(dtype):
    rng = np.random.default_rng(1)
    for _ in range(60):
        inputs, outputs = rng.choice([1, 7, 16, 33, 96, 200, 385, 800], 2).tolist()
        shape = (*rng.integers(1, 12, rng.integers(1, 4)).tolist(), inputs)
        hints = (rng.random(2) < 0.7).tolist()
        activation, threads = str(rng.choice(norm_ops.ACTIVATIONS)), int(rng.integers(1, 4))
        check_dense(rng, shape, outputs, activation, threads, *hints, dtype)


def in_int8(x, kernel, threads=1):
    kernels = native(threads)
    levels = token_ops.quantize_kernel(kernels, x.dtype, kernel)
    with kernels.sharing({filter_key(kernel, backward=False): levels}):
        return exact(token_ops.dense(kernels, x, kernel, None))


@pytest.mark.parametrize("dtype", DTYPES)
def test_int8_is_within_its_rounding_at_any_scale_of_a_row_or_a_column(dtype):
    rng = np.random.default_rng(6)
    for number in range(20):
        rows, inputs, outputs = (
            int(rng.choice(x)) for x in ([7, 13, 50], [65, 384, 1001], [9, 130])
        )
        row_scales, column_scales = (
            10 ** rng.uniform(-4, 4, (rows, 1)),
            10 ** rng.uniform(-4, 4, outputs),
        )
        x = tf.cast(rng.normal(size=(rows, inputs)) * row_scales, dtype)
        kernel = tf.constant(rng.normal(size=(inputs, outputs)) * column_scales, tf.float32)
        errors = in_int8(x, kernel, 1 + number % 3) - exact(x) @ exact(kernel)
        # Each operand's levels reach about 3.3 deviations, which gives 1.1% in all.
        padded = -(-inputs // 64) * 64
        assert 0.003 < np.std(errors / row_scales / column_scales) / padded**0.5 < 0.014


def test_int8_keeps_the_small_channels_beside_a_huge_one_and_passes_a_nan():
    rng = np.random.default_rng(7)
    x, kernel = rng.normal(size=(40, 384)), rng.normal(size=(384, 64))
    x[:, 5], kernel[5] = 100, 0
    x[0, 200] = np.nan
    found = in_int8(tf.constant(x, tf.float32), tf.constant(kernel, tf.float32))
    assert np.isnan(found[0]).all()
    # A plain step of 100 / 127 would leave an error of 23%.
    assert np.std((found - x @ kernel)[1:]) < 0.07 * np.std((x @ kernel)[1:])


def in_pairs(x, kernel, threads=1):
    kernels = native(threads)
    x, kernel = (tf.constant(array, tf.float32) for array in (x, kernel))
    pairs = token_ops.pair_kernel(kernels, kernel)
    with kernels.sharing({filter_key(kernel, backward=False): pairs}):
        return exact(token_ops.dense(kernels, x, kernel, None))


@pytest.mark.parametrize("kind", ["centred", "positive", "two huge channels"])
def test_pairs_round_as_float32_does_at_any_scale_of_a_row_or_a_column(kind):
    rng = np.random.default_rng(8)
    for number in range(20):
        rows, inputs, outputs = (
            int(rng.choice(x)) for x in ([1, 13, 50], [65, 384, 1001], [9, 47, 130, 401])
        )
        x, kernel = rng.normal(size=(rows, inputs)), rng.normal(size=(inputs, outputs))
        if kind == "positive":
            x = np.abs(x)
        if kind == "two huge channels":
            x[:, [0, 4, 8, 16]] *= 1000  # With any width of vector, some of these are a pair.
        x = np.float32(x * 10 ** rng.uniform(-8, 8, (rows, 1)))
        kernel = np.float32(kernel * 10 ** rng.uniform(-8, 8, outputs))
        x64, kernel64 = np.float64(x), np.float64(kernel)
        lengths = np.outer(np.linalg.norm(x64, axis=1), np.linalg.norm(kernel64, axis=0))
        errors = in_pairs(x, kernel, 1 + number % 3) - x64 @ kernel64
        assert np.abs(errors / lengths).max() < 8 * np.finfo(np.float32).eps


def test_in_pairs_a_row_depends_on_no_other_and_zeros_and_nans_pass():
    rng = np.random.default_rng(9)
    x, kernel = rng.normal(size=(20, 400)), rng.normal(size=(400, 70))
    x[0, 200], x[1], kernel[:, 3] = np.nan, 0, 0
    found = in_pairs(x, kernel)
    assert np.isnan(found[0]).all()
    assert not found[1].any()
    assert not found[1:, 3].any()
    np.testing.assert_array_equal([in_pairs(row[None], kernel)[0] for row in x], found)


def stock_layer_norm(x, gamma, beta):
    mean, variance = tf.nn.moments(x, -1, keepdims=True)
    return tf.nn.batch_normalization(x, mean, variance, beta, gamma, 1e-3)


@pytest.mark.parametrize("dtype", DTYPES)
def test_layer_norms_of_random_shapes(dtype):
    rng = np.random.default_rng(2)
    for number in range(30):
        channels, kernels = int(rng.choice([3, 7, 16, 45, 96, 769])), native(1 + number % 3)
        shape = (*rng.integers(1, 14, rng.integers(1, 4)).tolist(), channels)
        x = tf.cast(rng.normal(rng.normal(0, 3, (*shape[:-1], 1)), 2, shape), dtype)
        check(
            lambda *inputs, kernels=kernels: token_ops.layer_norm(kernels, *inputs, 1e-3),
            stock_layer_norm,
            [x, draw(rng, channels), draw(rng, channels)],
            draw(rng, shape, dtype),
            traced=number < 3,
        )


def test_a_large_mean_does_not_cancel_a_rows_variance():
    x = np.random.default_rng(3).normal(1e3, 1, (5, 384)).astype(np.float32)
    y = token_ops.layer_norm(native(), x, tf.ones(384), tf.zeros(384), 0)
    np.testing.assert_allclose(exact(y).std(axis=1), 1, 1e-6)


def stock_attention(query, key, value):
    weights = tf.nn.softmax(0.2 * tf.einsum("bqhc,bkhc->bhqk", query, key))
    return tf.einsum("bhqk,bkhc->bqhc", weights, value)


@pytest.mark.parametrize("dtype", DTYPES)
def test_attention_of_random_shapes(dtype):
    rng = np.random.default_rng(4)
    for number in range(30):
        (batch, heads), kernels = rng.integers(1, 4, 2), native(1 + number % 3)
        queries, keys = rng.choice([2, 5, 16, 50, 145, 401], 2)
        width, wide = rng.choice([3, 8, 21, 64], 2)
        sizes = ((queries, width), (keys, width), (keys, wide), (queries, wide))
        *inputs, dy = (draw(rng, (batch, count, heads, size), dtype) for count, size in sizes)
        check(
            lambda *inputs, kernels=kernels: token_ops.attend(kernels, inputs, 0.2),
            stock_attention,
            inputs,
            dy,
            traced=number < 3,
            # The weights and their gradients are rounded before they are multiplied.
            roundings=2 * multiplies_in_bfloat16(dtype),
        )


def test_large_scores_do_not_overflow():
    x = tf.reshape(300 * tf.eye(9), (1, 9, 1, 9))
    np.testing.assert_array_equal(token_ops.attend(native(), [x, x, x], 1.0), x)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize(
    "run",
    [
        lambda x: token_ops.dense(native(), x, tf.ones((8, 3)), None, "gelu"),
        lambda x: token_ops.layer_norm(native(), x, tf.ones(8), tf.zeros(8), 1e-3),
        lambda x: token_ops.attend(native(), [x, tf.ones_like(x), tf.ones_like(x)], 1.0),
    ],
    ids=["dense", "layer norm", "attention"],
)
def test_a_value_that_is_not_finite_reaches_the_gradient(run, bad):
    values = np.random.default_rng(5).normal(size=(2, 5, 2, 8)).astype(np.float32)
    values[1, 3, 0, 2] = bad
    x = tf.constant(values)
    _, gradient = with_gradients(run, [x], run(x))
    assert not np.isfinite(gradient).all()
