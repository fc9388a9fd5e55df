"""Models as users write them. Tests name this file, or its functions, as `model-name`."""

import tensorflow as tf

from ipu_train.compat import keras

layers = keras.layers


def excited(input_shape, num_classes):
    """Squeeze-and-excite, dilation, uneven strides, dropout, a regularizer and a final softmax."""
    images = keras.Input(input_shape)
    x = layers.Conv2D(16, 3, padding="same", use_bias=False)(images)
    x = layers.ReLU()(layers.BatchNormalization(momentum=0.8)(x))
    x = layers.Conv2D(32, 3, strides=(2, 1), padding="same", kernel_regularizer="l2")(x)
    x = layers.ReLU()(layers.BatchNormalization(momentum=0.6)(x))
    y = layers.Conv2D(32, 3, dilation_rate=2, padding="same", activation="swish")(x)
    gate = layers.Dense(8, activation="relu")(layers.GlobalAveragePooling2D()(y))
    gate = layers.Reshape((1, 1, 32))(layers.Dense(32, activation="sigmoid")(gate))
    x = layers.MaxPooling2D((2, 4))(x + layers.SpatialDropout2D(0.1)(y * gate))
    x = layers.Dropout(0.3)(layers.Flatten()(x))
    return keras.Model(images, layers.Dense(num_classes, activation="softmax")(x))


def nested(input_shape, num_classes):
    """Nested models with clashing names, a shared block, a base in inference mode, a penalty."""

    def block(channels):
        parts = [
            layers.Conv2D(16, 3, 1, "same", use_bias=False, name="conv", activity_regularizer=small)
        ]
        parts += [layers.BatchNormalization(momentum=0.5, name="norm"), layers.ReLU()]
        return keras.Sequential([keras.Input((None, None, channels)), *parts])

    small = keras.regularizers.l2(1e-5)
    images, shared = keras.Input(input_shape), block(16)
    x = block(input_shape[-1])(images, training=False)
    x = shared(layers.AveragePooling2D(2, name="halve")(shared(x)))
    x = layers.GlobalAveragePooling2D(name="pool")(x * 2 - 1)
    return keras.Model([images], [layers.Softmax()(layers.Dense(num_classes)(x))])


class Subclassed(keras.Model):
    """Its head is declared before a layer with as many outputs, and one is never called."""

    def __init__(self, num_classes, noise=0.1):
        super().__init__()
        self.head = layers.Dense(num_classes)
        self.body = [layers.Conv2D(16, 3, 2), layers.BatchNormalization(momentum=0.5)]
        self.body.insert(0, layers.Dense(num_classes))
        self.dropout, self.unused, self.noise = layers.Dropout(0.2), layers.Dense(3), noise

    def build(self, input_shape):
        self.gain = self.add_weight(name="gain", shape=(), initializer="ones")

    def call(self, x, training=None):
        for layer in self.body:
            x = layer(x)
        if training and self.noise:
            x = self.dropout(x) + tf.random.normal(tf.shape(x), 0, self.noise, x.dtype)
        return tf.nn.softmax(self.head(tf.reduce_mean(tf.nn.relu(x), [1, 2]) * self.gain))


def subclassed(input_shape, num_classes):
    return Subclassed(num_classes)


def quiet_subclassed(input_shape, num_classes):
    return Subclassed(num_classes, noise=0)


def small(input_shape, num_classes, dropout=0.0, initializer="glorot_uniform"):
    parts = [layers.Conv2D(4, 3, kernel_initializer=initializer), layers.BatchNormalization()]
    parts += [layers.Dropout(dropout), layers.Flatten(), layers.Dense(num_classes)]
    return keras.Sequential([keras.Input(input_shape), *parts])
