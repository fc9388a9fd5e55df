"""The native kernels against float64 NumPy."""

import functools
import math

import numpy as np
import pytest
import tensorflow as tf

from ipu_train.compat import keras, keras_api
from ipu_train.cpu import has_fast_bfloat16_vectors
from ipu_train.kernels import norm_ops, window_ops
from ipu_train.kernels.binding import open_kernels
from ipu_train.kernels.window_ops import Window
from ipu_train.normalization.batch_norm import BatchNormIPU

DTYPES = ["float32", "bfloat16"][: 1 + keras_api.TRAINS_IN_BFLOAT16]
# Of the largest value: a few dozen roundings in float32, and one to bfloat16.
TOLERANCE = {"float32": 1e-5, "bfloat16": 2**-8}


def native(threads=1):
    return open_kernels("native", threads, keras_api.TRAINS_IN_BFLOAT16)


def draw(rng, shape, dtype="float32"):
    return tf.cast(rng.normal(0.3, 1, shape), dtype)


def draw_weights(rng, shape, dtype):
    """Float32 weights that a product in `dtype` has no need to round."""
    return tf.cast(tf.cast(rng.normal(0.3, 1, shape), dtype), tf.float32)


def multiplies_in_bfloat16(dtype):
    return dtype == "bfloat16" and has_fast_bfloat16_vectors()


def exact(tensor):
    return tf.cast(tensor, tf.float32).numpy().astype(np.float64)


def assert_close(actual, expected, roundings=0):
    """`roundings` counts those to bfloat16 on the way, before that of the result."""
    assert actual.shape == expected.shape
    bound = (TOLERANCE[actual.dtype.name] + roundings * 2**-8) * np.abs(expected).max()
    np.testing.assert_allclose(exact(actual), expected, rtol=0, atol=bound)


def window_for(images, size, stride, padding):
    """`padding` is SAME, VALID, or the four sides."""
    window = Window(*(np.broadcast_to(x, 2).tolist() for x in (size, stride)))
    if padding == "SAME":
        return window.padded_the_same(images)
    return window if padding == "VALID" else window._replace(paddings=padding)


def taps(x, window, fill=0.0):
    """The padded images, the index of the unpadded ones in them, and the index of each tap."""
    top, bottom, left, right = window.paddings
    padded = np.pad(x, [(0, 0), (top, bottom), (left, right), (0, 0)], constant_values=fill)
    (rows, columns), (down, across) = window.size, window.strides
    height, width = padded.shape[1] - rows + 1, padded.shape[2] - columns + 1
    places = {
        (i, j): np.s_[:, i : i + height : down, j : j + width : across]
        for i, j in np.ndindex(rows, columns)
    }
    return padded, np.s_[:, top : top + x.shape[1], left : left + x.shape[2]], places


def convolution_oracle(x, w, bias, dy, window):
    padded, inside, places = taps(x, window)
    y, dx, dw = np.zeros_like(dy) + bias, np.zeros_like(padded), np.zeros_like(w)
    for tap, place in places.items():
        y += np.tensordot(padded[place], w[tap], 1)
        dx[place] += np.tensordot(dy, w[tap].T, 1)
        dw[tap] = np.tensordot(padded[place], dy, [(0, 1, 2)] * 2)
    return [y, dx[inside], dw, dy.sum((0, 1, 2))]


def check_convolution(
    rng, shape, outputs, size, stride, padding, dtype="float32", threads=1, groups=1
):
    """Without `outputs`, it is depthwise."""
    outputs, groups = (outputs, groups) if outputs else (shape[-1], shape[-1])
    x = draw(rng, shape, dtype)
    window = window_for(x, size, stride, padding)
    w = draw_weights(rng, (*window.size, shape[-1] // groups, outputs), dtype)
    bias = draw(rng, outputs)
    grouped = functools.partial(window_ops.convolve_groups, groups=groups)
    convolve = window_ops.convolve if groups == 1 else grouped
    with tf.GradientTape() as tape:
        tape.watch([x, w, bias])
        y = convolve(native(threads), x, w, bias, window)
    dy = draw(rng, y.shape, dtype)
    actual = [y, *tape.gradient(y, [x, w, bias], dy)]
    is_linked = np.kron(np.eye(groups), np.ones((w.shape[2], outputs // groups)))
    full = np.tile(exact(w), (groups, 1)) * is_linked
    expected = convolution_oracle(exact(x), full, exact(bias), exact(dy), window)
    expected[2] = sum(np.split(expected[2] * is_linked, groups, axis=2))
    assert y.dtype == actual[1].dtype == dtype
    # Winograd's transforms enlarge the rounding of both operands, eight times at a tile's corners.
    may_transform = (*window.size, *window.strides) == (3, 3, 1, 1) and groups == 1
    roundings = 8 if may_transform and multiplies_in_bfloat16(dtype) else 0
    for ours, oracles in zip(actual, expected):
        assert_close(ours, oracles, roundings)


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("shape", "outputs", "size", "stride", "padding"),
    [
        pytest.param((5, 32, 32, 16), 16, 3, 1, "SAME", id="whole tiles"),
        pytest.param((9, 7, 14, 24), 45, 3, 1, "SAME", id="cut tiles"),
        pytest.param((9, 9, 14, 32), 48, 3, 1, "VALID", id="tiles without padding"),
        pytest.param((40, 3, 4, 16), 32, 3, 1, "SAME", id="one tile an image"),
        pytest.param((3, 27, 29, 272), 160, 3, 1, "SAME", id="tiles of many channels"),
        pytest.param((35, 8, 7, 270), 290, 3, 1, "SAME", id="a filter transformed as it is used"),
        pytest.param((1, 1, 1, 64), 64, 3, 1, "SAME", id="one pixel"),
        pytest.param((4, 16, 15, 16), 32, 3, 2, "SAME", id="stride"),
        pytest.param((3, 32, 32, 3), 16, 3, 1, "SAME", id="colour"),
        pytest.param((2, 28, 28, 1), 10, 3, 1, "SAME", id="grey"),
        pytest.param((2, 38, 37, 3), 64, 7, 2, (3, 3, 3, 3), id="stem"),
        pytest.param((2, 9, 9, 20), 7, (1, 7), (2, 1), "SAME", id="oblong"),
        pytest.param((2, 14, 14, 600), 208, 1, 1, "SAME", id="pointwise"),
        pytest.param((2, 12, 11, 512), 70, 1, 1, "SAME", id="rows that share a cache set"),
        pytest.param((2, 8, 7, 64), 128, 1, 2, "SAME", id="projection"),
        pytest.param((2, 40, 30, 144), None, 3, 1, "SAME", id="depthwise"),
        pytest.param((4, 5, 1, 37), None, 3, 1, "SAME", id="depthwise on one column"),
        pytest.param((4, 1, 5, 37), None, 3, 1, "SAME", id="depthwise on one row"),
        pytest.param((2, 6, 7, 24), None, 3, 1, (0, 2, 1, 1), id="depthwise off centre"),
        pytest.param((3, 8, 9, 37), None, 5, 2, (1, 2, 2, 2), id="depthwise with a stride"),
        pytest.param((3, 17, 19, 37), None, 7, 1, "SAME", id="a large depthwise window"),
        pytest.param((3, 4, 2, 96), None, 7, 1, "SAME", id="a window larger than the image"),
        pytest.param((2, 6, 9, 20), None, (3, 5), 1, (4, 0, 6, 1), id="more padding than window"),
        pytest.param((2, 1, 31, 45), None, 1, 1, "SAME", id="layer scale"),
        pytest.param((2, 43, 29, 3), 40, 14, 14, "VALID", id="patches"),
    ],
)
def test_convolutions(shape, outputs, size, stride, padding, dtype, threads):
    rng = np.random.default_rng(0)
    check_convolution(rng, shape, outputs, size, stride, padding, dtype, threads)


def test_convolutions_of_random_shapes():
    rng = np.random.default_rng(1)
    for _ in range(120):
        size, stride = [(3, 1), (3, 1), (3, 2), (1, 1), (1, 2), (5, 3), (2, 1)][rng.integers(7)]
        padding = ["SAME", "SAME", "VALID", rng.integers(0, 4, 4).tolist()][rng.integers(4)]
        extent = rng.integers(1 if padding == "SAME" else size, 20, 2).tolist()
        shape = (int(rng.integers(1, 12)), *extent, int(rng.choice([2, 9, 16, 24, 32, 80])))
        outputs = int(rng.integers(1, 90)) if rng.random() < 0.75 else None
        threads = int(rng.integers(1, 5))
        check_convolution(rng, shape, outputs, size, stride, padding, threads=threads)


@pytest.mark.parametrize("dtype", DTYPES)
def test_grouped_convolutions_of_random_shapes(dtype):
    rng = np.random.default_rng(10)
    for _ in range(40):
        size, stride = [(3, 1), (3, 2), (1, 1), (5, 1), (7, 1), (7, 2)][rng.integers(6)]
        groups = int(rng.choice([2, 3, 7, 12]))
        inputs, outputs = (groups * rng.choice([1, 1, 2, 4, 9], 2)).tolist()
        shape = (*rng.integers(1, [5, 14, 14]).tolist(), inputs)
        threads = int(rng.integers(1, 4))
        check_convolution(rng, shape, outputs, size, stride, "SAME", dtype, threads, groups)


def test_the_same_padding_is_tensorflows():
    rng = np.random.default_rng(7)
    for size, stride in np.ndindex(5, 3):
        x, w = draw(rng, (2, 7, 8, 8)), draw(rng, (size + 1, size + 1, 8, 2))
        y = window_ops.convolve(native(), x, w, None, window_for(x, size + 1, stride + 1, "SAME"))
        assert_close(y, tf.nn.conv2d(exact(x), exact(w), stride + 1, "SAME").numpy())


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("kind", ["max", "max among zeros", "average"])
@pytest.mark.parametrize(
    ("shape", "size", "stride", "padding"),
    [
        ((3, 9, 8, 70), 2, 2, "VALID"),
        ((2, 9, 8, 16), 3, 2, "SAME"),
        ((2, 5, 6, 3), (1, 3), (2, 1), "SAME"),
        ((2, 15, 15, 33), 15, 1, "VALID"),
    ],
)
def test_pooling(shape, size, stride, padding, kind, dtype):
    rng = np.random.default_rng(8)
    # Many values tie, but none with the zeros around them.
    x = tf.cast(rng.integers(-9, 3, shape) + 0.5, dtype)
    window = window_for(x, size, stride, padding)
    with tf.GradientTape() as tape:
        tape.watch(x)
        if kind == "average":
            y = window_ops.average_pool(native(2), x, window)
        else:
            y = window_ops.max_pool(native(2), x, window, pads_with_zeros=kind != "max")
    dy = draw(rng, y.shape, dtype)

    padded, inside, places = taps(exact(x), window, 0 if "zeros" in kind else np.nan)
    values, dx = np.stack([padded[place] for place in places.values()]), np.zeros_like(padded)
    for number, place in enumerate(places.values()):
        share = 1 / np.isfinite(values).sum(0)
        dx[place] += exact(dy) * (share if kind == "average" else np.nanargmax(values, 0) == number)
    assert_close(y, (np.nanmean if kind == "average" else np.nanmax)(values, 0))
    assert_close(tape.gradient(y, x, dy), dx[inside])


ACTIVATIONS = {
    "linear": lambda z: z,
    "relu": lambda z: np.maximum(z, 0),
    "relu6": lambda z: np.clip(z, 0, 6),
    "hard_swish": lambda z: z * np.clip(z + 3, 0, 6) / 6,
    "silu": lambda z: z * (1 + np.tanh(z / 2)) / 2,
    "gelu": lambda z: z * np.vectorize(math.erfc)(-z / math.sqrt(2)) / 2,
    "tanh_gelu": lambda z: z * (1 + np.tanh(math.sqrt(2 / math.pi) * (z + 0.044715 * z**3))) / 2,
}


def derivative(activation, z):
    return (ACTIVATIONS[activation](z + 1e-6) - ACTIVATIONS[activation](z - 1e-6)) / 2e-6


def clear_of_kinks(dy, z):
    """There, rounding decides the derivative."""
    return dy * tf.cast(np.abs(z[..., None] - [-3, 0, 3, 6]).min(-1) > 0.05, dy.dtype)


def batch_norm_layer(rng, shape):
    layer = BatchNormIPU(epsilon=1e-4)
    layer.build(shape)
    layer.set_weights([rng.normal(0.5, 1, shape[-1]) for _ in range(3)] + [np.ones(shape[-1])])
    return layer


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("activation", norm_ops.ACTIVATIONS)
@pytest.mark.parametrize("shortcuts", [0, 1])
def test_batch_norm(shortcuts, activation, frozen, dtype):
    rng, axes = np.random.default_rng(2), (0, 1, 2)
    shape, threads = ((7, 9, 5, 43), 1) if shortcuts == frozen else ((3, 20, 20, 16), 3)
    layer = batch_norm_layer(rng, shape)
    x = tf.cast(
        rng.normal(rng.normal(0, 3, shape[-1]), rng.uniform(0.1, 4, shape[-1]), shape), dtype
    )
    added = [3 * draw(rng, shape, dtype) for _ in range(shortcuts)]
    gamma, beta, moving_mean, moving_variance = layer.get_weights()
    mean = moving_mean if frozen else exact(x).mean(axes)
    deviation = np.sqrt((np.float64(moving_variance) if frozen else exact(x).var(axes)) + 1e-4)
    unit = (exact(x) - mean) / deviation
    total = unit * gamma + beta + sum(map(exact, added))
    dy = clear_of_kinks(draw(rng, shape, dtype), total)
    passed = exact(dy) * derivative(activation, total)
    explained = 0 if frozen else passed.mean(axes) + unit * (passed * unit).mean(axes)
    shifted = exact(x) - moving_mean
    of_weights = [(passed * unit).sum(axes), passed.sum(axes), shifted.mean(axes)]
    expected = [
        ACTIVATIONS[activation](total),
        gamma / deviation * (passed - explained),
        *[passed] * shortcuts,
        *([] if frozen else [*of_weights, np.square(shifted).mean(axes)]),
    ]

    normalize = norm_ops.normalize_by_statistics if frozen else norm_ops.normalize_by_batch
    with tf.GradientTape(watch_accessed_variables=not frozen) as tape:
        tape.watch([x, *added])
        y = normalize(native(threads), layer, x, added, activation)
    weights = [] if frozen else [keras_api.tf_variable(weight) for weight in layer.weights]
    actual = [y, *tape.gradient(y, [x, *added, *weights], dy)]
    assert len(actual) == len(expected)
    for ours, oracles in zip(actual, expected):
        assert_close(ours, oracles)


@pytest.mark.parametrize("activation", norm_ops.ACTIVATIONS)
def test_an_activation_is_right_at_every_scale(activation):
    sizes = np.r_[0, np.geomspace(1e-20, 1e30, 100), np.linspace(0.01, 100, 2000)]
    z = np.float32([*sizes, *-sizes, np.nan]).reshape(1, 1, 1, -1)
    actual = norm_ops.activate(native(), tf.constant(z), activation).numpy()
    np.testing.assert_allclose(actual, ACTIVATIONS[activation](np.float64(z)), 1e-6, 1e-6)


def moments(x):
    return native().run("Moments", tf.float32, x=x)


def test_a_large_mean_does_not_cancel_the_variance():
    x = np.random.default_rng(3).normal(1e4, 0.05, (64, 32, 32, 16)).astype(np.float32)
    mean, variance = moments(x)
    np.testing.assert_allclose(mean, x.mean((0, 1, 2), np.float64), rtol=1e-7)
    np.testing.assert_allclose(variance, x.astype(np.float64).var((0, 1, 2)), rtol=1e-6)


def test_nor_does_an_outlier_among_the_rows_that_the_mean_is_guessed_from():
    x = np.random.default_rng(3).normal(0, 1, (64, 64, 64, 16)).astype(np.float32)
    x[0, 0, 0] = 1e4
    np.testing.assert_allclose(moments(x)[1], x.astype(np.float64).var((0, 1, 2)), rtol=1e-6)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_value_that_is_not_finite_reaches_the_gradients(bad, dtype):
    rng = np.random.default_rng(4)
    values = rng.normal(size=(8, 8, 8, 16))
    values[3, 7, 0, 5] = bad
    kernel, layer = tf.Variable(draw(rng, (3, 3, 16, 16))), batch_norm_layer(rng, values.shape)
    with tf.GradientTape() as tape:
        x = window_ops.max_pool(native(), tf.cast(values, dtype), Window((2, 2), (1, 1)))
        x = window_ops.convolve(native(), x, kernel, None, window_for(x, 3, 1, "SAME"))
        y = norm_ops.normalize_by_batch(native(), layer, x, [], "relu")
    assert np.isnan(exact(y)).all()
    assert not np.isfinite(tape.gradient(y, kernel)).any()


@pytest.mark.skipif("bfloat16" not in DTYPES, reason="needs bfloat16")
def test_bfloat16_rounds_as_tensorflow_does():
    bits = np.random.default_rng(5).integers(0x30000000, 0x50000000, 4096, np.uint32)
    bits[::2] = bits[::2] & 0xFFFF0000 | 0x8000  # Ties.
    bits[-3:] = 0x7F7FFFFF, 0x7FFFFFFF, 0xFF800000  # The largest number, a NaN, and minus infinity.
    values = bits.view(np.float32)
    one = tf.ones([1, 1, 1, 1], tf.bfloat16)
    y = window_ops.convolve(native(), one, values[None, None, None], None, Window((1, 1), (1, 1)))
    np.testing.assert_array_equal(exact(y).ravel(), exact(tf.cast(values, tf.bfloat16)))


def test_inference_is_the_stock_layers():
    rng = np.random.default_rng(6)
    x, shortcut = draw(rng, (3, 5, 5, 32)), draw(rng, (3, 5, 5, 32))
    layer = keras.layers.BatchNormalization()
    layer.build(x.shape)
    layer.set_weights([rng.uniform(0.2, 2, 32) for _ in range(4)])
    expected = np.maximum(exact(layer(x, training=False) + shortcut), 0)
    assert_close(norm_ops.normalize_by_statistics(native(), layer, x, [shortcut], "relu"), expected)


@pytest.mark.parametrize("activation", ["linear", "relu", "gelu"])
def test_a_graph_that_reuses_memory_gives_what_eager_calls_do(activation):
    rng, shape = np.random.default_rng(9), (4, 6, 6, 24)
    layer, window = batch_norm_layer(rng, shape), Window((3, 3), (1, 1), (1, 1, 1, 1))

    def gradients(x, w):
        with tf.GradientTape() as tape:
            tape.watch([x, w])
            y = x * 2
            for shortcuts in (1, 0):
                z = window_ops.convolve_groups(native(), y, w, None, window, 24)
                z = norm_ops.normalize_by_batch(native(), layer, z, [y] * shortcuts, activation)
                y = norm_ops.normalize_by_statistics(
                    native(), layer, z, [y] * shortcuts, activation
                )
        return [y, *tape.gradient(y, [x, w], x)]

    arguments = draw(rng, shape), draw(rng, (3, 3, 24, 1))
    for traced, eager in zip(tf.function(gradients)(*arguments), gradients(*arguments)):
        assert_close(traced, exact(eager))


@pytest.mark.parametrize(
    ("images", "kernel", "message"),
    [
        ((2, 8, 8, 16), (3, 3, 32, 16), "does not fit"),
        ((2, 8, 8, 16), (3, 3, 16, 0), "is empty"),
        ((2, 2, 8, 16), (3, 3, 16, 16), "is empty"),
        ((0, 8, 8, 16), (3, 3, 16, 16), "is empty"),
    ],
)
def test_shapes_that_do_not_fit_are_errors(images, kernel, message):
    with pytest.raises(tf.errors.InvalidArgumentError, match=message):
        window_ops.convolve(
            native(), tf.zeros(images), tf.zeros(kernel), None, Window((3, 3), (1, 1))
        )
