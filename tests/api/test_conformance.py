"""One contract for every layer and optimizer. A new one fails here until it is listed."""

import functools
import importlib
import json
import pkgutil

import numpy as np
import pytest
import tensorflow as tf

import ipu_train
from ipu_train import BatchConfig
from ipu_train.compat import keras
from ipu_train.compat.common import KERAS_3
from ipu_train.model.layers.noise import Noise
from ipu_train.model.layers.spiking import RepeatOverTime, TimeFoldedConv2D
from ipu_train.normalization.group_norm import GroupNormalization
from ipu_train.optimizers.rule_optimizer import RecipeOptimizer
from ipu_train.optimizers.rules import RULES
from tests.support import assert_all_close, examples, small_network, take_step, varied

SGD, BATCH = keras.optimizers.SGD, BatchConfig(4, 1, 2)
POLICIES = ["float32", "mixed_float16", *["mixed_bfloat16"] * KERAS_3]
LAYERS = {
    ipu_train.BatchNormIPU: {"momentum": 0.5, "epsilon": 0.1, "gamma_regularizer": "l2"},
    GroupNormalization: {"groups": 2, "epsilon": 0.1},
    ipu_train.TdBatchNorm: {"alpha": 0.5, "threshold": 3, "momentum": 0.5},
    ipu_train.LIF: {"threshold": 2.5, "decay": 0.25, "surrogate_width": 2},
    ipu_train.NoiseInjector: {"scale": 0.5, "absolute": True, "backwards": True, "seed": 1},
    ipu_train.NoiseMultiplier: {"scale": 0.5, "uniform": True, "backwards": False, "seed": 1},
    RepeatOverTime: {"time_steps": 3},
    TimeFoldedConv2D: {
        "filters": 4,
        "kernel_size": 1,
        "kernel_initializer": keras.initializers.RandomNormal(seed=1),
    },
}
OPTIMIZERS = {
    ipu_train.add_loss_scaling_to_optimizer: lambda add, model: add(SGD, 64)(0.1, 0.9),
    ipu_train.add_gradient_accumulation_to_optimizer: lambda add, model: add(SGD, BATCH)(0.1),
    ipu_train.add_bn_moving_vars_updates_to_optimizer: lambda add, model: add(
        SGD, model, BATCH, 0.5
    )(0.1),
    ipu_train.wrap_optimizer: lambda wrap, model: wrap(model, SGD(0.1), BATCH, 64, 0.5),
    ipu_train.prepare: lambda prepare, model: prepare(model, SGD(0.1), BATCH, 64, 0.5),
    ipu_train.LARSIpuOptimizer: lambda kind, model: kind(
        0.1, eeta=0.5, weight_decay=0.1, exclude_from_layer_adaptation=["head/bias"], momentum=0
    ),
    ipu_train.add_l2_regularization: lambda add, model: add(SGD, 0.5)(0.1, 0.9),
    ipu_train.AddSignClip: lambda kind, model: kind(0.05, mu=0.5, alpha=2, clip=0.5),
    ipu_train.PowerSignClip: lambda kind, model: kind(0.05, mu=0.5, alpha=1.2, clip=2),
}
# A rule's fields and its optimizer's arguments. One that is not listed is tested at its defaults.
RULE_SETTINGS = {
    "sgd": ({"momentum": 0.9, "nesterov": True}, {"learning_rate": 0.1, "l2": 0.1}),
    "muon": ({"momentum": 0.5, "sgd_momentum": 0.7, "sgd_rate_ratio": 2}, {"learning_rate": 0.05}),
    "lars": ({"eeta": 0.1, "weight_decay": 0.1, "nesterov": True}, {"learning_rate": 1.0}),
    "adamw": ({"beta_1": 0.5, "epsilon": 0.01}, {"learning_rate": 0.02, "decoupled_decay": 1.0}),
    "rmsprop": ({"rho": 0.5, "momentum": 0.5, "epsilon": 0.01}, {"learning_rate": 0.02}),
}


def recipe_optimizer(rule, model):
    (name,) = (name for name, each in RULES.items() if each is rule)
    fields, settings = RULE_SETTINGS.get(name, ({}, {"learning_rate": 0.02}))
    return RecipeOptimizer(name, fields, **settings)


OPTIMIZERS.update(dict.fromkeys(RULES.values(), recipe_optimizer))
DEFERRING = (ipu_train.add_bn_moving_vars_updates_to_optimizer, ipu_train.wrap_optimizer)
ABSTRACT = {"RuleOptimizer", "WrappedOptimizer", "Noise"}

each_layer = pytest.mark.parametrize("kind", LAYERS, ids=lambda x: x.__name__)
each_optimizer = pytest.mark.parametrize("maker", OPTIMIZERS, ids=lambda x: x.__name__)


def test_nothing_is_left_out():
    found = {
        getattr(ipu_train, name)
        for name in ipu_train.__all__
        if name.startswith(("add_", "wrap_", "prep"))
    }
    for module in pkgutil.walk_packages(ipu_train.__path__, "ipu_train."):
        if module.name.split(".")[1] in ("model", "normalization", "optimizers"):
            found |= {
                value
                for name, value in vars(importlib.import_module(module.name)).items()
                if isinstance(value, type)
                and value.__module__ == module.name
                and issubclass(value, (keras.layers.Layer, keras.optimizers.Optimizer))
                and name not in ABSTRACT
            }
    assert found == {*LAYERS, *OPTIMIZERS, RecipeOptimizer} - set(RULES.values())


def inputs_for(kind):
    return varied((5, 2, 3, 3, 4) if kind is TimeFoldedConv2D else (5, 3, 3, 4))


@each_layer
@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("jit_compile", [False, True])
def test_layer_is_the_same_eager_symbolic_and_compiled(kind, training, jit_compile):
    inputs = inputs_for(kind)
    eager = kind(**LAYERS[kind])(inputs, training=training)
    symbol = keras.Input(inputs.shape[1:])
    functional = keras.Model(symbol, kind(**LAYERS[kind])(symbol, training=training))
    assert tuple(functional.output_shape) == (None, *eager.shape[1:])
    signature = [tf.TensorSpec((None, *inputs.shape[1:]))]
    compiled = tf.function(
        lambda x: functional(x, training=training), signature, jit_compile=jit_compile
    )
    if issubclass(kind, Noise) and training and jit_compile:  # XLA has a generator of its own.
        assert np.std(compiled(inputs) - inputs) == pytest.approx(np.std(eager - inputs), rel=0.3)
    else:
        assert_all_close([compiled(inputs)], [eager], 1e-4)


@each_layer
@pytest.mark.parametrize("policy", POLICIES)
def test_layer_follows_the_dtype_policy(kind, policy):
    inputs, layer = (
        inputs_for(kind),
        kind(dtype=keras.mixed_precision.Policy(policy), **LAYERS[kind]),
    )
    outputs = layer(inputs, training=True)
    assert outputs.dtype == layer.compute_dtype
    assert all(weight.dtype in ("float32", "int64") for weight in layer.get_weights())
    assert_all_close(
        [tf.cast(outputs, tf.float32)], [kind(**LAYERS[kind])(inputs, training=True)], 0.03
    )


@each_layer
def test_layer_survives_its_config(kind):
    layer, inputs = kind(**LAYERS[kind]), inputs_for(kind)
    copy = keras.layers.deserialize(json.loads(json.dumps(keras.layers.serialize(layer))))
    assert copy.get_config() == layer.get_config()
    assert_all_close([copy(inputs, training=True)], [layer(inputs, training=True)], 0)


def trained(maker, wrap=lambda step: step, rebuild=lambda optimizer: optimizer):
    model = small_network(ipu_train.BatchNormIPU if maker in DEFERRING else None)
    optimizer, before = rebuild(OPTIMIZERS[maker](maker, model)), model.get_weights()
    step = wrap(lambda *batch: take_step(model, optimizer, *batch))
    for seed in range(4):
        step(*examples(4, seed))
    assert not np.allclose(model.get_weights()[0], before[0], atol=1e-3)
    return model.get_weights()


# Eagerly and in float32.
expected_of = functools.lru_cache(None)(trained)


@each_optimizer
def test_optimizer_is_the_same_eager_and_compiled(maker):
    for jit_compile in (False, True):
        assert_all_close(trained(maker, tf.function(jit_compile=jit_compile)), expected_of(maker))


@each_optimizer
@pytest.mark.parametrize("policy", POLICIES[1:])
def test_optimizer_in_mixed_precision(maker, policy):
    expected = expected_of(maker)
    keras.mixed_precision.set_global_policy(policy)
    assert_all_close(trained(maker), expected, 0.03)


@each_optimizer
def test_optimizer_survives_its_config(maker):
    def rebuild(optimizer):
        stored = json.dumps(keras.optimizers.serialize(optimizer), default=float)
        return keras.optimizers.deserialize(json.loads(stored))

    assert_all_close(trained(maker, rebuild=rebuild), expected_of(maker), 1e-6)
