import numpy as np
import pytest
import tensorflow as tf

import ipu_train
from ipu_train import BatchConfig, NoiseInjector, NoiseMultiplier, wrap_optimizer
from ipu_train.compat import keras, keras_api
from tests.support import assert_all_close, input_gradient, two_replicas, variable, varied

SHAPE = (200, 100)
each_kind = pytest.mark.parametrize("kind", [NoiseInjector, NoiseMultiplier])


def draw(shape=SHAPE, **arguments):
    """What a layer with these arguments draws on its first call."""
    return np.float64(NoiseInjector(**arguments)(tf.zeros(shape), training=True))


@pytest.mark.parametrize(("uniform", "deviation"), [(False, 0.3), (True, 0.3 / np.sqrt(3))])
def test_the_distribution(uniform, deviation):
    noise = draw(scale=0.3, uniform=uniform, seed=0)
    assert (noise.mean(), noise.std()) == pytest.approx((0, deviation), abs=0.005)
    assert (np.abs(noise).max() <= 0.3) == uniform


@pytest.mark.parametrize(
    ("kind", "extra", "oracle"),
    [
        (NoiseInjector, {}, lambda x, n: x + n),
        (NoiseInjector, {"absolute": True}, lambda x, n: x + np.abs(n)),
        (NoiseMultiplier, {}, lambda x, n: x * np.exp(n)),
    ],
)
@pytest.mark.parametrize("forwards", [False, True])
@pytest.mark.parametrize("backwards", [False, True])
@pytest.mark.parametrize(("scale", "uniform"), [(0.5, False), (30, True), (0, False)])
def test_each_direction(kind, extra, oracle, forwards, backwards, scale, uniform):
    shared = {"scale": scale, "uniform": uniform, "seed": 3}
    inputs, upstream, noise = varied((4, 5)), varied((4, 5), 1), draw((4, 5), **shared)

    def layer():
        return kind(forwards=forwards, backwards=backwards, **shared, **extra)

    assert_all_close(
        [layer()(inputs, training=True), input_gradient(layer(), inputs, upstream)],
        [
            oracle(inputs, noise) if forwards else inputs,
            oracle(upstream, noise) if backwards else upstream,
        ],
    )


@each_kind
def test_identity_at_inference(kind):
    layer, inputs = kind(backwards=True), varied((4, 5))
    for training in (None, False, tf.constant(False)):
        np.testing.assert_array_equal(layer(inputs, training=training), inputs)


@each_kind
def test_each_call_draws_afresh_and_a_seed_repeats_them(kind):
    def calls(seed, wrap=lambda call: call):
        layer = kind(seed=seed)
        layer.build((50,))
        call = wrap(lambda: layer(tf.ones(50), training=True))
        return [call() for _ in range(3)]

    assert_all_close(calls(1, tf.function), calls(1), 1e-6)
    assert len({x.numpy().tobytes() for seed in (1, 2, None, None) for x in calls(seed)}) == 12


@each_kind
def test_with_a_key_it_keeps_no_state(kind):
    layer = kind(seed=1)
    layer.build((9,))
    perturb = tf.function(lambda key: layer.perturb(tf.ones(9), key))
    first, other, again = (perturb(tf.constant(key, tf.int64)).numpy() for key in (5, 6, 5))
    assert (first == again).all()
    assert (first != other).all()
    assert not perturb.get_concrete_function(tf.constant(5, tf.int64)).graph.variables


def test_a_recomputed_pass_sees_the_same_noise():
    layer, inputs = NoiseMultiplier(seed=1), tf.ones((4, 5))
    layer.build((4, 5))
    with tf.GradientTape() as tape:
        tape.watch(inputs)
        outputs = tf.recompute_grad(lambda x: layer(x, training=True))(inputs)
    assert_all_close([tape.gradient(outputs, inputs)], [outputs])


@pytest.mark.parametrize("loss_scale", [None, 1024])
@pytest.mark.parametrize("replicas", [1, 2])
def test_gradient_noise_keeps_its_size_under_loss_scaling_and_replicas(loss_scale, replicas):
    strategy = two_replicas() if replicas == 2 else tf.distribute.get_strategy()
    with strategy.scope():
        layer = NoiseInjector(0.5, backwards=True, seed=0)
        layer.build(SHAPE)
        weight = variable(np.zeros(SHAPE, np.float32))
        batch = BatchConfig(1, replicas, 1)
        optimizer = wrap_optimizer(layer, keras.optimizers.SGD(1.0), batch, loss_scale)
        optimizer.build([weight])

    def step():
        with tf.GradientTape() as tape:
            noisy = layer(tf.convert_to_tensor(weight), training=True)
            loss = optimizer.scale_loss(0 * tf.reduce_sum(noisy))
        optimizer.apply_gradients([(tape.gradient(loss, weight), weight)])

    tf.function(lambda: strategy.run(step))()
    # The mean of each replica's own draw.
    assert weight.numpy().std() == pytest.approx(0.5 / np.sqrt(replicas), rel=0.02)


def test_gradient_noise_keeps_its_size_under_keras_own_loss_scale():
    layer = NoiseInjector(0.5, backwards=True, seed=0)
    layer.build(SHAPE)
    weight = variable(np.zeros(SHAPE, np.float32))
    scaler = keras.mixed_precision.LossScaleOptimizer(keras.optimizers.SGD(), initial_scale=1024.0)

    def gradient(scale_loss):
        with tf.GradientTape() as tape:
            noisy = layer(tf.convert_to_tensor(weight), training=True)
            loss = scale_loss(0 * tf.reduce_sum(noisy))
        return tape.gradient(loss, weight)

    scale_loss = getattr(scaler, "scale_loss", None) or scaler.get_scaled_loss
    assert np.std(tf.function(gradient)(scale_loss)) == pytest.approx(0.5 * 1024, rel=0.02)
    assert np.std(gradient(tf.identity)) == pytest.approx(0.5, rel=0.02)


def test_a_saved_model_goes_on_with_the_same_noise(tmp_path):
    model, inputs = keras.Sequential([keras.Input((5,)), NoiseInjector()]), varied((4, 5))
    model(inputs, training=True)
    keras_api.save_model(model, tmp_path / keras_api.MODEL_FILE)
    loaded = ipu_train.load_model(tmp_path / keras_api.MODEL_FILE, compile=False)
    assert_all_close([loaded(inputs, training=True)], [model(inputs, training=True)], 0)


@each_kind
def test_a_negative_scale(kind):
    with pytest.raises(ValueError, match="scale"):
        kind(-1)
