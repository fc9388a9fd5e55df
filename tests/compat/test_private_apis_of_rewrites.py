"""What the rewrites assume of Keras and TensorFlow beyond their public APIs."""

import numpy as np
import pytest
import tensorflow as tf

from ipu_train import compat
from ipu_train.compat import keras, keras_api
from ipu_train.compat.common import KERAS_3

layers = keras.layers


def test_a_layer_becomes_another_inside_a_graph():
    inputs, layer = keras.Input((2,)), layers.Activation("relu", name="a")
    model = keras.Model(inputs, layer(inputs))
    compat.become(layer, layers.LeakyReLU(0.5, name="a"))
    assert type(model.get_layer("a")) is layers.LeakyReLU
    assert model(np.float32([[-2, 2]])).numpy().tolist() == [[-1, 2]]
    assert keras_api.graph_nodes(model)[0].operation is layer


def test_a_traced_ops_outputs_can_be_replaced():
    @tf.function(autograph=False)
    def traced(x):
        with compat.replacing_outputs(lambda kind, _: [x + 1] if kind == "Square" else None):
            return tf.square(x)

    assert traced(tf.constant(5.0)) == 6


def test_a_traced_ops_input_can_be_replaced_by_a_later_tensor():
    @tf.function(autograph=False)
    def traced(x):
        result = tf.square(x)
        later = x + 1
        result.op._update_input(0, later)
        assert result.op.inputs[0] is later
        return result

    assert traced(tf.constant(5.0)) == 36


def test_building_afresh_repeats_names_and_draws():
    def build(seed):
        with keras_api.building_afresh(seed):
            drawn = keras.random.normal((3,)) if KERAS_3 else tf.random.normal((3,))
            return layers.Dense(3).name, drawn.numpy().tolist()

    before = layers.Dense(1).name
    assert build(1) == build(1) != build(2)
    assert build(1)[0] == "dense"
    assert layers.Dense(1).name not in ("dense", before)


def test_own_weights_are_frozen_apart_from_inner_layers():
    outer = layers.Layer()
    outer.add_weight(name="gain", shape=(), initializer="ones")
    outer.inner = layers.Dense(1, use_bias=False)
    outer.inner.build((None, 2))
    keras_api.freeze_own_weights(outer)
    assert compat.sublayers(outer) == [outer.inner]
    assert [tuple(x.shape) for x in outer.trainable_weights] == [(2, 1)]


def test_a_weight_keeps_its_dtype_while_a_call_casts_it():
    class Probe(layers.Dense):
        def call(self, x):
            seen.extend(tf.convert_to_tensor(w).dtype for w in (self.bias, stored(self.bias)))
            return x

    seen, stored = [], keras_api.stored_value
    Probe(1, dtype=keras.mixed_precision.Policy("mixed_float16"))(tf.ones((1, 1)))
    assert seen[-2:] == [tf.float16, tf.float32]


def test_what_is_known_of_a_graph_and_its_layers():
    class Doubling(keras.Sequential):
        def call(self, inputs, training=None, mask=None):
            return 2 * super().call(inputs)

    plain, own = (x([keras.Input((2,)), layers.Dropout(0.1)]) for x in (keras.Sequential, Doubling))
    assert keras_api.is_plain_graph_model(plain)
    assert not keras_api.is_plain_graph_model(own)
    assert keras_api.takes_training(plain.layers[0])
    assert not keras_api.takes_training(layers.ReLU())
    assert keras_api.is_symbolic(plain.inputs[0])
    assert not keras_api.is_symbolic(tf.ones(1))
    keras_api.rename(plain.layers[0], "renamed")
    assert plain.get_layer("renamed").rate == 0.1


def test_a_calls_training_mode_ends_with_that_call():
    inputs, first, second = (
        keras.Input((1,)),
        *(layers.BatchNormalization(momentum=0.0) for _ in "ab"),
    )
    model = keras.Model(inputs, second(keras.Sequential([first])(inputs, training=False)))
    for layer in compat.all_layers(model):
        keras_api.confine_training_mode(layer)
    model(np.float32([[2], [4]]), training=True)
    assert [round(float(x.moving_mean[0]), 2) for x in (first, second)] == [0, 3]


@pytest.mark.skipif(not KERAS_3, reason="Keras 2.6 has no ConvNeXt.")
def test_convnexts_layer_scale_multiplies_each_channel_by_its_gamma():
    layer = keras_api.LAYER_SCALE(init_values=0.5, projection_dim=2)
    assert layer(np.float32([[2, 6]])).numpy().tolist() == [[1, 3]]
    layer.gamma.assign([2, -1])
    assert layer(np.float32([[2, 6]])).numpy().tolist() == [[4, -6]]
    own = layer.get_config().keys() - layers.Layer().get_config().keys()
    assert own == {"init_values", "projection_dim"}
