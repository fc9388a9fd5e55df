"""Common programs end at stock Keras's weights, when `prepare` is their only change."""

import numpy as np
import pytest
import tensorflow as tf

from ipu_train import BatchConfig, prepare
from ipu_train.compat import all_layers, keras
from tests.support import assert_all_close, examples, mean_squared_error, reseeded, varied

pytestmark = pytest.mark.filterwarnings("ignore:After")

layers, SGD = keras.layers, keras.optimizers.SGD
Norm = layers.BatchNormalization
ONE = BatchConfig(8, 1, 1)


def stock(model, optimizer):
    return optimizer


def prepared(model, optimizer):
    return prepare(model, optimizer, ONE)


def network(inputs, outputs):
    hidden = [layers.Dense(6, use_bias=False), Norm(momentum=0.7), layers.Activation("tanh")]
    return reseeded(keras.Sequential([keras.Input((inputs,)), *hidden, layers.Dense(outputs)]))


def fit(model, *data):
    model.fit(*data, batch_size=8, shuffle=False, verbose=0)


def descend(optimizer, tape, loss, model):
    variables = model.trainable_variables
    optimizer.apply_gradients(zip(tape.gradient(loss, variables), variables))


class Block(layers.Layer):
    def __init__(self):
        super().__init__()
        self.convolution = layers.Conv1D(4, 2, padding="same", use_bias=False)
        self.norms = {"inner": Norm(momentum=0.6)}

    def call(self, inputs, training=None):
        return inputs + self.norms["inner"](self.convolution(inputs), training=training)


class Subclassed(keras.Model):
    def __init__(self):
        super().__init__()
        self.stem, self.blocks, self.head = Norm(momentum=0.8), [Block(), Block()], network(4, 3)

    def call(self, inputs, training=None):
        x = self.stem(inputs, training=training)
        for block in self.blocks:
            x = block(x, training=training)
        return self.head(tf.reduce_mean(x, 1), training=training)


def subclassed(ready):
    model, inputs = Subclassed(), varied((24, 3, 4))
    model(inputs)
    reseeded(model).compile(ready(model, keras.optimizers.Adam(0.05, clipnorm=0.5)), "mse")
    fit(model, inputs, examples(24)[1])
    return model


def transfer_learning(ready):
    base = keras.Sequential([keras.Input((5,)), network(5, 4), network(4, 4)])
    base.trainable = False
    model = reseeded(keras.Sequential([keras.Input((5,)), base, network(4, 3)]))
    model.compile(ready(model, SGD(0.1, 0.9)), "mse")
    fit(model, *examples(16))
    base.trainable = True
    for layer in all_layers(base.layers[0])[1:]:
        layer.trainable = not isinstance(layer, Norm)
    model.compile(ready(model, keras.optimizers.RMSprop(0.01)), "mse")
    fit(model, *examples(16, 1))
    return model


def embedding(ready):
    """Its gradient is sparse, and Keras 3 hands its mask to the batch norm."""
    table = layers.Embedding(20, 4, mask_zero=True)
    pooled = [Norm(momentum=0.5), layers.GlobalAveragePooling1D(), layers.Dense(3)]
    model = reseeded(keras.Sequential([keras.Input((4,), dtype="int32"), table, *pooled]))
    words = np.random.default_rng(0).integers(1, 20, (24, 4), np.int32)
    words[::2, 2:] = 0
    model.compile(ready(model, keras.optimizers.Adamax(0.05)), "mse")
    fit(model, words, examples(24)[1])
    return model


@pytest.mark.parametrize(
    "program", [subclassed, transfer_learning, pytest.param(embedding, marks=pytest.mark.slow)]
)
def test_all_weights_agree(program):
    assert_all_close(program(prepared).get_weights(), program(stock).get_weights(), 1e-6)


def application(name, ready):
    model = getattr(keras.applications, name)(input_shape=(32, 32, 3), weights=None, classes=3)
    for layer in model.layers:
        if isinstance(layer, layers.Dropout):
            layer.rate = 0.0
    optimizer = ready(reseeded(model, 0.1), SGD(0.01, 0.9))
    # Two graphs may round differently, and here the inputs' last bit moves a weight by over 1.
    model.compile(optimizer, "sparse_categorical_crossentropy", run_eagerly=True)
    fit(model, varied((16, 32, 32, 3)), np.arange(16) % 3)
    return model.get_weights()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["MobileNetV2", "ResNet50", "EfficientNetB0"])
def test_keras_applications_agree(name):
    assert_all_close(application(name, prepared), application(name, stock), 1e-5)


# These programs call a layer several times for one update.


def gan(ready, compiled):
    generator, critic = network(2, 5), network(5, 1)
    optimizers = ready(generator, SGD(0.1, 0.5)), ready(critic, keras.optimizers.Adam(0.01))

    def step(real, noise):
        with tf.GradientTape() as tape:
            fake = critic(generator(noise), training=True)
            loss = tf.reduce_mean(
                tf.nn.softplus(fake) + tf.nn.softplus(-critic(real, training=True))
            )
        descend(optimizers[1], tape, loss, critic)
        with tf.GradientTape() as tape:
            made = generator(noise, training=True)
            fake = critic(made, training=True) + critic(made, training=False)
            loss = tf.reduce_mean(tf.nn.softplus(-fake))
        descend(optimizers[0], tape, loss, generator)

    step = compiled(step)
    for seed in range(3):
        step(varied((8, 5), seed), varied((8, 2), seed + 10))
    return generator, critic


def sharpness_aware(ready, compiled):
    model = network(5, 3)
    optimizer, variables = ready(model, SGD(0.1, 0.9)), model.trainable_variables

    def gradients(inputs, targets):
        with tf.GradientTape() as tape:
            loss = mean_squared_error(targets, model(inputs, training=True))
        return tape.gradient(loss, variables)

    def step(*batch):
        first = gradients(*batch)
        ascent = [0.3 * x / tf.linalg.global_norm(first) for x in first]
        for variable, change in zip(variables, ascent):
            variable.assign_add(change)
        second = gradients(*batch)
        for variable, change in zip(variables, ascent):
            variable.assign_sub(change)
        optimizer.apply_gradients(zip(second, variables))

    step = compiled(step)
    for seed in range(3):
        step(*examples(8, seed))
    return [model]


def siamese(ready, compiled):
    encoder, predictor, views = network(5, 4), network(4, 4), [keras.Input((5,)) for _ in "ab"]
    target = layers.Lambda(tf.stop_gradient, output_shape=(4,))(encoder(views[1]))
    model = keras.Model(views, [predictor(encoder(views[0])), target])
    optimizer = ready(model, SGD(0.1, 0.9))

    def step(*views):
        with tf.GradientTape() as tape:
            loss = mean_squared_error(*model(list(views), training=True))
        descend(optimizer, tape, loss, model)

    step = compiled(step)
    for seed in range(3):
        step(varied((8, 5), seed), varied((8, 5), seed + 10) + 3)
    return [model]


@pytest.mark.parametrize(
    "compiled",
    [lambda step: step, pytest.param(tf.function, marks=pytest.mark.slow)],
    ids=["eager", "graph"],
)
@pytest.mark.parametrize("program", [gan, sharpness_aware, siamese])
def test_all_weights_agree_after_a_step_of_the_programs_own(program, compiled):
    for ours, theirs in zip(program(prepared, compiled), program(stock, compiled)):
        assert_all_close(ours.get_weights(), theirs.get_weights())
