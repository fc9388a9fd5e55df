"""The native kernels against float64 NumPy."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

from ipu_train.compat import keras, keras_api
from ipu_train.cpu import cpu_flags
from ipu_train.kernels import build
from ipu_train.kernels.binding import NativeKernels
from ipu_train.normalization.batch_norm import BatchNormIPU

DTYPES = ["float32", "bfloat16"][: 1 + keras_api.TRAINS_IN_BFLOAT16]
# Of the largest value: a few dozen roundings in float32, and one to bfloat16.
TOLERANCE = {"float32": 1e-5, "bfloat16": 2**-8}


def native(threads=1):
    # `test_vectors_of_other_widths` runs this file again with other flags.
    flags = json.loads(os.environ.get("TEST_KERNEL_FLAGS", "[]"))
    return NativeKernels(build.library(flags), threads)


def draw(rng, shape, dtype="float32"):
    return tf.cast(rng.normal(0.3, 1, shape), dtype)


def exact(tensor):
    return tf.cast(tensor, tf.float32).numpy().astype(np.float64)


def assert_close(actual, expected):
    assert actual.shape == expected.shape
    bound = TOLERANCE[actual.dtype.name] * np.abs(expected).max()
    np.testing.assert_allclose(exact(actual), expected, rtol=0, atol=bound)


def convolution_oracle(x, w, dy, stride, padding):
    size, (_, height, width, _) = len(w), dy.shape
    missing = [(n - 1) * stride + size - m for n, m in zip((height, width), x.shape[1:3])]
    pads = [(max(n, 0) // 2, max(n, 0) - max(n, 0) // 2) for n in missing]
    assert padding == "SAME" or pads == [(0, 0)] * 2
    padded = np.pad(x, [(0, 0), *pads, (0, 0)])
    y, dx, dw = np.zeros_like(dy), np.zeros_like(padded), np.zeros_like(w)
    for i, j in np.ndindex(size, size):
        window = np.s_[:, i : i + height * stride : stride, j : j + width * stride : stride]
        y += padded[window] @ w[i, j]
        dx[window] += dy @ w[i, j].T
        dw[i, j] = np.tensordot(padded[window], dy, [(0, 1, 2)] * 2)
    (top, _), (left, _) = pads
    return y, dx[:, top : top + x.shape[1], left : left + x.shape[2]], dw


def check_convolution(rng, shape, outputs, size, stride, padding, dtype="float32", threads=1):
    x, w = draw(rng, shape, dtype), draw(rng, (size, size, shape[-1], outputs))
    with tf.GradientTape() as tape:
        tape.watch([x, w])
        y = native(threads).convolve(x, w, stride, padding)
    dy = draw(rng, y.shape, dtype)
    dx, dw = tape.gradient(y, [x, w], dy)
    expected_y, expected_dx, expected_dw = convolution_oracle(
        *map(exact, (x, w, dy)), stride, padding
    )
    assert y.dtype == dx.dtype == dtype
    assert_close(y, expected_y)
    assert_close(dw, expected_dw)
    if shape[-1] % 16 == 0:  # Otherwise it is TensorFlow's.
        assert_close(dx, expected_dx)


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("shape", "outputs", "size", "stride", "padding"),
    [
        pytest.param((5, 32, 32, 16), 16, 3, 1, "SAME", id="whole tiles"),
        pytest.param((9, 7, 14, 32), 48, 3, 1, "SAME", id="cut tiles"),
        pytest.param((40, 3, 4, 16), 32, 3, 1, "SAME", id="one tile an image"),
        pytest.param((1, 27, 29, 272), 160, 3, 1, "SAME", id="tiles of many channels"),
        pytest.param((1, 1, 1, 64), 64, 3, 1, "SAME", id="one pixel"),
        pytest.param((4, 16, 15, 16), 32, 3, 2, "SAME", id="stride"),
        pytest.param((3, 32, 32, 3), 16, 3, 1, "SAME", id="colour"),
        pytest.param((2, 28, 28, 1), 16, 3, 1, "SAME", id="grey"),
        pytest.param((2, 38, 37, 3), 64, 7, 2, "VALID", id="stem"),
        pytest.param((2, 14, 14, 320), 208, 1, 1, "SAME", id="pointwise"),
        pytest.param((2, 8, 7, 64), 128, 1, 2, "SAME", id="projection"),
    ],
)
def test_convolutions(shape, outputs, size, stride, padding, dtype, threads):
    rng = np.random.default_rng(0)
    check_convolution(rng, shape, outputs, size, stride, padding, dtype, threads)


def test_convolutions_of_random_shapes():
    rng = np.random.default_rng(1)
    for _ in range(80):
        size, stride = [(3, 1), (3, 1), (3, 2), (1, 1), (1, 2), (5, 3), (2, 1)][rng.integers(7)]
        padding = "SAME" if rng.random() < 0.75 else "VALID"
        extent = rng.integers(1 if padding == "SAME" else size, 20, 2).tolist()
        shape = (int(rng.integers(1, 12)), *extent, int(rng.choice([2, 16, 16, 32, 80])))
        outputs, threads = 16 * int(rng.integers(1, 6)), int(rng.integers(1, 5))
        check_convolution(rng, shape, outputs, size, stride, padding, threads=threads)


def batch_norm_layer(rng, shape):
    layer = BatchNormIPU(epsilon=1e-4)
    layer.build(shape)
    layer.set_weights([rng.normal(0.5, 1, shape[-1]) for _ in range(3)] + [np.ones(shape[-1])])
    return layer


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("relu", "shortcuts"), [(False, 0), (True, 0), (False, 1), (True, 1)])
@pytest.mark.parametrize(("shape", "threads"), [((7, 9, 11, 48), 1), ((3, 20, 20, 16), 3)])
def test_batch_norm(shape, threads, relu, shortcuts, dtype):
    rng = np.random.default_rng(2)
    layer = batch_norm_layer(rng, shape)
    x = tf.cast(
        rng.normal(rng.normal(0, 3, shape[-1]), rng.uniform(0.1, 4, shape[-1]), shape), dtype
    )
    dy, *added = (draw(rng, shape, dtype) for _ in range(1 + shortcuts))
    with tf.GradientTape() as tape:
        tape.watch([x, *added])
        y = native(threads).normalize_by_batch(layer, x, added, relu)
    weights = [keras_api.tf_variable(weight) for weight in layer.weights]
    actual = [y, *tape.gradient(y, [x, *weights, *added], dy)]

    gamma, beta, moving_mean, _ = layer.get_weights()
    x, axes = exact(x), (0, 1, 2)
    deviation = np.sqrt(x.var(axes) + 1e-4)
    unit = (x - x.mean(axes)) / deviation
    total = unit * gamma + beta + sum(map(exact, added))
    passed = exact(dy) * (total > 0) if relu else exact(dy)
    expected = [
        np.maximum(total, 0) if relu else total,
        gamma / deviation * (passed - passed.mean(axes) - unit * (passed * unit).mean(axes)),
        (passed * unit).sum(axes),
        passed.sum(axes),
        (x - moving_mean).mean(axes),
        np.square(x - moving_mean).mean(axes),
        *[passed] * shortcuts,
    ]
    assert len(actual) == len(expected)
    for ours, oracles in zip(actual, expected):
        assert_close(ours, oracles)


def test_a_large_mean_does_not_cancel_the_variance():
    x = np.random.default_rng(3).normal(1e4, 0.05, (64, 32, 32, 16)).astype(np.float32)
    mean, variance = native()._ops.native_moments(x, threads=1)
    np.testing.assert_allclose(mean, x.mean((0, 1, 2), np.float64), rtol=1e-7)
    np.testing.assert_allclose(variance, x.astype(np.float64).var((0, 1, 2)), rtol=1e-6)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_value_that_is_not_finite_reaches_the_gradients(bad, dtype):
    rng = np.random.default_rng(4)
    values = rng.normal(size=(8, 8, 8, 16))
    values[3, 7, 0, 5] = bad
    kernel, layer = tf.Variable(draw(rng, (3, 3, 16, 16))), batch_norm_layer(rng, values.shape)
    with tf.GradientTape() as tape:
        convolved = native().convolve(tf.cast(values, dtype), kernel, 1, "SAME")
        y = native().normalize_by_batch(layer, convolved, [], relu=True)
    assert np.isnan(exact(y)).all()
    assert not np.isfinite(tape.gradient(y, kernel)).any()


@pytest.mark.skipif("bfloat16" not in DTYPES, reason="needs bfloat16")
def test_bfloat16_rounds_as_tensorflow_does():
    bits = np.random.default_rng(5).integers(0x30000000, 0x50000000, 4096, np.uint32)
    bits[::2] = bits[::2] & 0xFFFF0000 | 0x8000  # Ties.
    bits[-3:] = 0x7F7FFFFF, 0x7FFFFFFF, 0xFF800000  # The largest number, a NaN, and minus infinity.
    values = bits.view(np.float32)
    one = tf.ones([1, 1, 1, 1], tf.bfloat16)
    y = native().convolve(one, values.reshape(1, 1, 1, -1), 1, "SAME")
    np.testing.assert_array_equal(exact(y).ravel(), exact(tf.cast(values, tf.bfloat16)))


def test_inference_is_the_stock_layers():
    rng = np.random.default_rng(6)
    x, shortcut = draw(rng, (3, 5, 5, 32)), draw(rng, (3, 5, 5, 32))
    layer = keras.layers.BatchNormalization()
    layer.build(x.shape)
    layer.set_weights([rng.uniform(0.2, 2, 32) for _ in range(4)])
    expected = np.maximum(exact(layer(x, training=False) + shortcut), 0)
    assert_close(native().normalize_by_statistics(layer, x, [shortcut], relu=True), expected)


@pytest.mark.parametrize(
    ("images", "kernel", "message"),
    [
        ((2, 8, 8, 16), (3, 3, 32, 16), "does not fit"),
        ((2, 8, 8, 16), (3, 3, 16, 24), "multiple of 16"),
        ((2, 2, 8, 16), (3, 3, 16, 16), "is empty"),
        ((0, 8, 8, 16), (3, 3, 16, 16), "is empty"),
    ],
)
def test_shapes_that_do_not_fit_are_errors(images, kernel, message):
    with pytest.raises(tf.errors.InvalidArgumentError, match=message):
        native().convolve(tf.zeros(images), tf.zeros(kernel), 1, "VALID")


@pytest.mark.skipif(not keras_api.TRAINS_IN_BFLOAT16, reason="one stack is enough")
@pytest.mark.parametrize("lanes", [pytest.param(4, marks=pytest.mark.slow), 8, 16])
def test_vectors_of_other_widths(lanes, monkeypatch):
    """The blocking of NEON, AVX2 and AVX-512, in whatever instructions this CPU has."""
    flags = cpu_flags()
    if lanes == (16 if "avx512f" in flags else 8 if "avx" in flags else 4):
        pytest.skip("this CPU's own width")
    monkeypatch.setenv("TEST_KERNEL_FLAGS", json.dumps([f"-DLANES={lanes}", "-O1"]))
    command = [sys.executable, "-m", "pytest", "-qx", __file__, "-k", "not other_widths"]
    result = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout
