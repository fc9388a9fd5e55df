"""The spiking layers and network, against float64 NumPy."""

import numpy as np
import pytest
import tensorflow as tf

import ipu_train
from ipu_train import LIF, BatchConfig, TdBatchNorm, build_model, wrap_optimizer
from ipu_train.compat import keras, keras_api
from ipu_train.model.layers.spiking import TimeFoldedConv2D
from tests.support import assert_all_close, gradients_of, input_gradient, numerical_gradient, varied

SMALL = {"widths": (4, 8), "blocks": 2, "time_steps": 3, "threshold": 0.5, "decay": 0.25}


def potentials_of(currents, threshold, decay, resets=None):
    """With `resets` given, a smooth function of the currents."""
    carried, potentials = 0.0, []
    for step, current in enumerate(np.float64(currents).swapaxes(0, 1)):
        potentials.append(decay * carried + current)
        reset = potentials[-1] >= threshold if resets is None else resets[:, step]
        carried = np.where(reset, 0, potentials[-1])
    return np.stack(potentials, 1)


@pytest.mark.parametrize(("threshold", "decay"), [(1, 0.5), (0.25, 0), (3, 1)])
@pytest.mark.parametrize("shape", [(4, 1), (3, 7, 5), (2, 6, 3, 3, 2)])
def test_lif(shape, threshold, decay):
    currents = varied(shape)
    expected = potentials_of(currents, threshold, decay) >= threshold
    np.testing.assert_array_equal(LIF(threshold, decay)(currents), expected)


def test_lif_fires_at_the_threshold_and_forgets_any_excess():
    currents = np.float32([[1, 0.5, 0.75, np.inf, 0.9, 3e38, 0.9, -1e30, 9]])
    np.testing.assert_array_equal(LIF()(currents), [[1, 0, 1, 1, 0, 1, 0, 0, 0]])
    assert np.isfinite(input_gradient(LIF(), currents, np.ones((1, 9)))).all()


@pytest.mark.parametrize("width", [1.0, 0.4])
def test_the_surrogate_is_the_true_gradient_of_a_smoothed_spike(width):
    currents, upstream = np.float64(varied((3, 5, 4))) / 3, varied((3, 5, 4), 1)
    resets = potentials_of(currents, 0.8, 0.6) >= 0.8
    assert 0.1 < resets.mean() < 0.9

    def smoothed(values):
        gap = np.clip((potentials_of(values, 0.8, 0.6, resets) - 0.8) / width, -1, 1)
        return np.sum(upstream * (gap - gap * np.abs(gap) / 2))

    actual = input_gradient(LIF(0.8, 0.6, width), currents, upstream)
    assert_all_close([actual], [numerical_gradient(smoothed, currents)], 1e-4)


def td_norm(values, gain, gamma, beta, epsilon=1e-3):
    values, axes = np.float64(values), tuple(range(values.ndim - 1))
    return gain * gamma * (values - values.mean(axes)) / np.sqrt(values.var(axes) + epsilon) + beta


@pytest.mark.parametrize("shape", [(3, 4, 2), (2, 3, 2, 2, 2)])
@pytest.mark.parametrize("spread", [1e-4, 1, 1e15])
def test_td_batch_norm_and_its_gradient(shape, spread):
    inputs, upstream = varied(shape) * np.float32(spread), varied(shape, 1)
    layer, (gamma, beta) = TdBatchNorm(alpha=0.7, threshold=2), varied((2, 2), 2)
    layer.build(shape)
    layer.set_weights([gamma, beta, *layer.get_weights()[2:]])
    assert_all_close([layer(inputs, training=True)], [td_norm(inputs, 1.4, gamma, beta)], 1e-4)
    if spread == 1:
        expected = numerical_gradient(
            lambda x: np.sum(upstream * td_norm(x, 1.4, gamma, beta)), np.float64(inputs)
        )
        assert_all_close([input_gradient(layer, inputs, upstream)], [expected], 1e-4)


def test_td_statistics_pool_over_micro_batches_time_and_space():
    inputs = varied((6, 3, 2, 2, 4))
    layer = TdBatchNorm(0.5, 3, momentum=0, unbiased_variance=False)
    model = keras.Sequential([keras.Input(inputs.shape[1:]), layer])
    optimizer = wrap_optimizer(model, keras.optimizers.SGD(0.0), BatchConfig(2, 1, 3))
    for part in np.split(inputs, 3):
        gradients = gradients_of(model, lambda x=part: tf.reduce_sum(model(x, training=True)))
        optimizer.apply_gradients(zip(gradients, model.trainable_variables))
    pooled = np.float64(inputs).reshape(-1, 4)
    assert_all_close(layer.get_weights()[2:], [pooled.mean(0), pooled.var(0)])
    for each in (model, ipu_train.to_stock_batch_norm(model)):
        assert_all_close([each(inputs)], [td_norm(inputs, 1.5, 1, 0)])


def convolve(values, kernel, stride):
    """With TensorFlow's "same" padding, over the last three axes."""
    size, side = len(kernel), values.shape[-2]
    count = -(-side // stride)
    total = max((count - 1) * stride + size - side, 0)
    padding = [(0, 0)] * (values.ndim - 3) + [(total // 2, total - total // 2)] * 2 + [(0, 0)]
    padded = np.pad(values, padding)
    return sum(
        padded[..., row::stride, column::stride, :][..., :count, :count, :] @ kernel[row, column]
        for row in range(size)
        for column in range(size)
    )


def test_the_network_equals_one_that_repeats_the_image_and_averages_the_logits():
    model, images = (
        build_model("spiking_resnet", (7, 7, 2), 3, seed=1, **SMALL),
        varied((4, 7, 7, 2)),
    )

    def current(x, name, stride, alpha):
        (kernel,) = model.get_layer(f"{name}_conv").get_weights()
        return td_norm(convolve(x, kernel, stride), alpha * 0.5, 1, 0, 1.001e-5)

    def fire(x):
        return np.float64(potentials_of(x, 0.5, 0.25) >= 0.5)

    x = fire(current(np.stack([np.float64(images)] * 3, 1), "conv1", 1, 1))
    for name in ("conv2_block1", "conv2_block2", "conv3_block1", "conv3_block2"):
        stride = 2 if name.endswith("1") else 1
        y = current(fire(current(x, f"{name}_1", stride, 1)), f"{name}_2", 1, 0.5**0.5)
        x = fire(y + (current(x, f"{name}_0", 2, 0.5**0.5) if stride == 2 else x))
    assert 0.05 < x.mean() < 0.95
    kernel, bias = model.get_layer("fc_layer").get_weights()
    assert_all_close([model(images, training=True)], [(x.mean((2, 3)) @ kernel + bias).mean(1)])
    assert not isinstance(model.get_layer("conv1_conv"), TimeFoldedConv2D)


@pytest.mark.parametrize("width", [1, 4, 7, 8, 9])
def test_the_gradient_of_a_narrow_projection(width):
    model = build_model("spiking_resnet", (12, 12, 1), 2, seed=0, widths=[width], blocks=1)
    projection = model.get_layer("conv2_block1_0_conv")
    start = keras.Model(model.input, [model.get_layer("conv1_lif").output, projection.output])
    upstream = varied((4, 6, 6, 6, width), seed=1)

    @tf.function
    def spikes_and_gradient(images):
        with tf.GradientTape() as tape:
            spikes, currents = start(images, training=True)
            loss = tf.reduce_mean(currents * upstream) * width
        return spikes, tape.gradient(loss, keras_api.tf_variable(projection.kernel))

    spikes, gradient = spikes_and_gradient(varied((4, 12, 12, 1)))
    seen = np.float64(spikes)[:, :, ::2, ::2].reshape(-1, width)
    assert seen.any()
    assert_all_close([gradient[0, 0]], [seen.T @ upstream.reshape(-1, width) / len(seen)])


def test_at_full_size_xla_equals_eager_while_neurons_fire():
    model = build_model("spiking_resnet", (16, 16, 3), 10, seed=0)
    images = np.random.default_rng(0).random((4, 16, 16, 3), np.float32)
    ipu_train.recalibrate(model, [images])
    neurons = [layer for layer in model.layers if isinstance(layer, LIF)]
    spikes = keras.Model(model.input, [layer.output for layer in neurons])(images[:1])
    assert [x.shape[1:] for x in (spikes[0], spikes[-1])] == [(6, 16, 16, 64), (6, 2, 2, 256)]
    assert len(spikes) == 13
    assert all(0.02 < np.mean(x) < 0.9 for x in spikes)
    compiled = tf.function(model, jit_compile=True)(images[:1])
    np.testing.assert_allclose(compiled, model(images[:1]), rtol=1e-5, atol=0)


@pytest.mark.slow_on_keras_3
def test_the_network_learns_in_fit_and_survives_saving(tmp_path):
    labels = np.arange(16) % 2
    images = np.float32(varied((16, 6, 6, 1)) / 8 + 2 * labels[:, None, None, None] - 1)
    model = build_model("spiking_resnet", (6, 6, 1), 2, seed=0, **{**SMALL, "blocks": 1})
    optimizer = wrap_optimizer(model, keras.optimizers.SGD(0.3), BatchConfig(8, 1, 2), 128, 0.5)
    model.compile(optimizer, keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    model.fit(images, labels, batch_size=8, epochs=20, shuffle=False, verbose=0)
    assert (np.argmax(model(images), 1) == labels).all()
    keras_api.save_model(model, tmp_path / keras_api.MODEL_FILE)
    loaded = ipu_train.load_model(tmp_path / keras_api.MODEL_FILE, compile=False)
    assert_all_close([loaded(images)], [model(images)], 0)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("time_steps", 0),
        ("time_steps", 1.5),
        ("decay", 1.01),
        ("decay", -0.1),
        ("decay", np.nan),
        ("threshold", 0),
        ("widths", ()),
        ("widths", (8, 0)),
        ("blocks", 0),
    ],
)
def test_a_bad_setting_is_refused_by_name(name, value):
    with pytest.raises(ValueError, match=name):
        build_model("spiking_resnet", (8, 8, 1), 2, **{name: value})


@pytest.mark.parametrize("shape", [(0, 3), (None, 3), ()])
def test_lif_needs_time_steps(shape):
    with pytest.raises(ValueError, match="time steps"):
        LIF()(keras.Input(shape))
