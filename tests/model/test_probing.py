"""What a run finds out about a model of the user's."""

import numpy as np
import pytest
import tensorflow as tf

from ipu_train.compat import keras
from ipu_train.model import probing
from ipu_train.model.architecture import Architecture
from ipu_train.model.families.users_code import NamedFunction
from ipu_train.rewrites.classifier import flat_classifier
from tests.support import needs_keras_3

layers, applications = keras.layers, keras.applications


def architecture_of(first=lambda x: x, last=lambda x: x):
    def build(input_shape, num_classes):
        images = keras.Input(input_shape)
        features = layers.Flatten()(layers.BatchNormalization()(first(images)))
        return keras.Model(images, last(layers.Dense(num_classes)(features)))

    return Architecture(NamedFunction.of(build), (4, 4, 3), "abc", {}, "unit", undoes_sigmoid=True)


class Scaling(keras.Model):
    def __init__(self):
        super().__init__()
        self.convolution = layers.Conv2D(2, 1)

    def call(self, x):
        return self.convolution(x / 255)


class Stem(layers.Layer):
    """Prepares pixels, with a gain for each channel at hand, and then convolves them."""

    def __init__(self, prepare):
        super().__init__()
        self.prepare = prepare

    def build(self, input_shape):
        self.gain = self.add_weight(name="gain", shape=(3,), initializer="ones")
        self.kernel = self.add_weight(name="kernel", shape=(1, 1, 3, 2))

    def call(self, x):
        return tf.nn.conv2d(self.prepare(x, self.gain), self.kernel, 1, "SAME") / 100


def keras_3(*values):
    return pytest.param(*values, marks=needs_keras_3)


@pytest.mark.parametrize(
    ("first", "expected"),
    [
        (lambda x: x, None),
        (lambda x: layers.AveragePooling2D(2)(layers.RandomFlip()(x)), None),
        (lambda x: layers.Rescaling(1 / 255)(layers.Conv2D(2, 1)(x)), None),
        (lambda x: layers.Rescaling(1 / 255)(x), "none"),
        (
            lambda x: keras.Sequential([layers.RandomFlip(), layers.Rescaling(2 / 255, -1)])(x),
            "none",
        ),
        (lambda x: x / 127.5 - 1, "none"),
        (lambda x: Scaling()(x), "none"),
        (lambda x: Stem(lambda x, gain: x)(x), None),
        (lambda x: Stem(lambda x, gain: x * gain)(x), None),
        (lambda x: Stem(lambda x, gain: x / 255)(x), "none"),
        (lambda x: Stem(lambda x, gain: x * gain / 127.5 - 1)(x), "none"),
        (lambda x: Stem(lambda x, gain: (x - 0.45) / 0.22)(x), "unit"),
        (lambda x: applications.resnet50.preprocess_input(x), "none"),
        (lambda x: layers.Normalization(mean=120.0, variance=3600.0)(x), "none"),
        (lambda x: layers.Normalization(mean=0.45, variance=0.05)(x), "unit"),
        keras_3(lambda x: layers.RandomBrightness(0.2)(x), "none"),
        keras_3(lambda x: layers.RandomContrast(0.2)(x), "none"),
        keras_3(lambda x: layers.RandomBrightness(0.2, value_range=(0, 1))(x), "unit"),
    ],
)
def test_the_pixels_that_a_model_expects(first, expected):
    assert probing.expected_pixel_norm(architecture_of(first)) == expected


def test_new_weights_are_not_taken_for_loaded_ones():
    assert probing.loaded_by(architecture_of()) == probing.Loaded(False, False)


@pytest.mark.parametrize(
    "last",
    [
        lambda x: layers.Activation("sigmoid")(x),
        lambda x: layers.Lambda(tf.nn.sigmoid, (3,))(x),
        lambda x: layers.Activation("linear", dtype="float32")(layers.Activation("sigmoid")(x)),
    ],
)
def test_a_final_sigmoid_does_not_bound_the_logits(last):
    model = flat_classifier(architecture_of(last=last), seed=0)
    model.set_weights([*model.get_weights()[:-1], np.float32([8, -8, -8])])
    assert tf.nn.softmax(model(tf.zeros((1, 4, 4, 3))))[0, 0] > 0.99
