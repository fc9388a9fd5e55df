"""The oracle's network in Keras, and each backend's usual ways to train it."""

import numpy as np
import pytest

import ipu_train
from ipu_train import BatchConfig
from ipu_train.compat import keras
from ipu_train.compat.common import KERAS_3
from tests.compat.backends import oracle
from tests.compat.backends.oracle import MICRO_BATCH

BACKEND = keras.backend.backend()
layers, Norm = keras.layers, keras.layers.BatchNormalization
needs_keras_3 = pytest.mark.skipif(not KERAS_3, reason="Keras 3 only")


def network(case, kind=keras.Model):
    penalty = keras.regularizers.L2(case.penalty) if case.penalty else None
    shared = Norm(momentum=oracle.MOMENTUM, name="shared")
    x = inputs = keras.Input((3,))
    for layer in (
        layers.Dense(4, use_bias=False, name="first"),
        shared,
        layers.Activation("tanh"),
        Norm(trainable=False, name="frozen"),
        layers.Dense(4, use_bias=False, name="second"),
        shared,
        layers.Activation("tanh"),
        layers.Dense(2, use_bias=False, kernel_regularizer=penalty, dtype="float32", name="head"),
    ):
        x = layer(x)
    model, values = kind(inputs, x), oracle.initial_weights()
    for name, variable in variables_of(model).items():
        variable.assign(np.float32(values[name]))
    return model


def variables_of(model):
    found = {name: model.get_layer(name).kernel for name in ("first", "second", "head")}
    for layer, prefix in (("shared", ""), ("frozen", "frozen_")):
        names = (prefix + x for x in ("gamma", "beta", "mean", "variance"))
        found.update(zip(names, model.get_layer(layer).weights))
    return found


def prepared(case, replicas=1, kind=keras.Model, **compile_arguments):
    model, rule = network(case, kind), keras.optimizers.SGD
    rule = ipu_train.add_l2_regularization(rule, case.l2) if case.l2 else rule
    extras = {x: getattr(case, x) for x in ("global_clipnorm", "weight_decay") if getattr(case, x)}
    batch = BatchConfig(MICRO_BATCH, replicas, case.count // replicas)
    optimizer = rule(oracle.RATE, oracle.VELOCITY, **extras)
    loss = keras.losses.MeanSquaredError(**({"reduction": "sum"} if case.summed else {}))
    optimizer = ipu_train.prepare(model, optimizer, batch, case.loss_scaling)
    model.compile(optimizer, loss, **compile_arguments)
    return model


def assert_trained(model, case, tolerance=2e-5):
    expected = oracle.trained(case)
    for name, variable in variables_of(model).items():
        np.testing.assert_allclose(
            variable.numpy(), expected[name], tolerance, tolerance, True, name
        )


def fit(model, inputs, targets, batch_size=MICRO_BATCH, **arguments):
    model.fit(inputs, targets, batch_size=batch_size, shuffle=False, verbose=0, **arguments)


def micro_batches(*data):
    return [[x[i : i + MICRO_BATCH] for x in data] for i in range(0, len(data[0]), MICRO_BATCH)]


def tensorflow_loop(model, *data, loss=None):
    import tensorflow as tf

    optimizer, variables = model.optimizer, model.trainable_variables
    for x, y in micro_batches(*data):
        with tf.GradientTape() as tape:
            scaled = optimizer.scale_loss((loss or model.loss)(y, model(x, training=True)))
        optimizer.apply_gradients(zip(tape.gradient(scaled, variables), variables))


def torch_loop(model, *data, loss=None):
    import torch

    optimizer, variables = model.optimizer, model.trainable_weights
    for x, y in micro_batches(*data):
        model.zero_grad()
        optimizer.scale_loss((loss or model.loss)(y, model(x, training=True))).backward()
        with torch.no_grad():
            optimizer.apply([x.value.grad for x in variables], variables)


def jax_loop(model, *data, loss=None):
    import jax

    optimizer = model.optimizer
    optimizer.build(model.trainable_variables)

    def scaled(trainable, non_trainable, optimizer_values, x, y):
        outputs, non_trainable = model.stateless_call(trainable, non_trainable, x, training=True)
        with keras.StatelessScope(zip(optimizer.variables, optimizer_values)):
            return optimizer.scale_loss((loss or model.loss)(y, outputs)), non_trainable

    @jax.jit
    def step(trainable, optimizer_values, non_trainable, x, y):
        gradients, non_trainable = jax.grad(scaled, has_aux=True)(
            trainable, non_trainable, optimizer_values, x, y
        )
        return optimizer.stateless_apply(optimizer_values, gradients, trainable, non_trainable)

    lists = model.trainable_variables, optimizer.variables, model.non_trainable_variables
    state = [[x.value for x in variables] for variables in lists]
    for batch in micro_batches(*data):
        state = step(*state, *batch)
    for variables, values in zip(lists, state):
        for variable, value in zip(variables, values):
            variable.assign(value)


loop = {"tensorflow": tensorflow_loop, "torch": torch_loop, "jax": jax_loop}[BACKEND]
