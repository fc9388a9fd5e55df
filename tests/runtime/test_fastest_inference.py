"""Inference in a CPU's fastest arithmetic, and the layers that are fused for transformers."""

import functools

import numpy as np
import tensorflow as tf

from ipu_train.compat import keras
from ipu_train.kernels.binding import open_kernels
from ipu_train.model.families import vit
from ipu_train.model.layers.factory import LayerFactory
from ipu_train.rewrites.accelerated import accelerated
from ipu_train.runtime.portable import inference
from ipu_train.runtime.portable.inference import Inference
from tests.support import assert_all_close, needs_keras_3

pytestmark = needs_keras_3

IMAGES = np.random.default_rng(0).uniform(0, 255, (5, 16, 16, 3)).astype(np.float32)


def transformer(policy, **options):
    factory = LayerFactory({}, policy, seed=0)
    images = keras.Input((16, 16, 3))
    x = vit.embedding(factory, keras.layers.Rescaling(1 / 64, -2)(images), 256, 4, True)
    x = vit.block(factory, x, "block", 4, 256, 1e-6, **options)
    return keras.Model(images, factory.dense(vit.class_token(factory, x), "head", 40))


def outputs(fastest, batches=(IMAGES,)):
    running = Inference(functools.partial(transformer, tanh_gelu=True), "native", fastest)
    return np.concatenate([x for (x,) in running.over((batch,) for batch in batches)])


def error(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


def test_int8_is_used_where_it_stays_close_and_no_image_depends_on_its_batch(monkeypatch):
    monkeypatch.setattr(inference, "has_int8", lambda: True)
    monkeypatch.setattr(inference, "has_bfloat16", lambda: False)
    expected = transformer("float32", tanh_gelu=True)(IMAGES).numpy()
    assert error(outputs(fastest=False), expected) < 1e-5
    rounded = outputs(fastest=True, batches=[IMAGES, IMAGES[:2], IMAGES[2:]])
    assert 1e-3 < error(rounded[:5], expected) < 0.03
    assert error(rounded[5:], rounded[:5]) < 1e-5
    monkeypatch.setattr(inference, "_MOST_INT8_ERROR", 1e-3)
    assert error(outputs(fastest=True), expected) < 1e-5


def test_pairs_change_only_the_rounding_of_float32(monkeypatch):
    found = []
    for has_them in (False, True):
        monkeypatch.setattr(inference, "has_spare_adders", lambda answer=has_them: answer)
        found.append(outputs(fastest=False))
    assert 0 < error(*found) < 1e-5


def test_bfloat16_and_int8_together_stay_close(monkeypatch):
    for name in ("has_int8", "has_bfloat16"):
        monkeypatch.setattr(inference, name, lambda: True)
    assert (
        1e-3 < error(outputs(True), transformer("float32", tanh_gelu=True)(IMAGES).numpy()) < 0.03
    )


def test_a_layer_scale_and_the_tanh_gelu_are_fused_with_stock_kerass_gradients():
    stock, own = (transformer("float32", tanh_gelu=True, layer_scale=True) for _ in range(2))
    for model in (stock, own):
        model.get_layer("block_scale1_per_channel").set_weights(
            [np.linspace(-1, 2, 256).reshape(1, 1, -1, 1)]
        )
    fused = accelerated(own, open_kernels("native", 1), training=True)
    assert not {"block_gelu", "block_gelu_square", "block_add"} & {x.name for x in fused.layers}

    def with_gradients(model, weights):
        with tf.GradientTape() as tape:
            y = model(IMAGES, training=True)
            loss = tf.reduce_mean(tf.square(y))
        return [y, *tape.gradient(loss, weights)]

    expected = with_gradients(stock, stock.trainable_weights)
    assert_all_close(with_gradients(fused, own.trainable_weights), expected, 1e-4)
