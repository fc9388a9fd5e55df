"""Whole networks and runs on the native kernels."""

import collections
import functools

import numpy as np
import pytest
import tensorflow as tf

import ipu_train
from ipu_train.compat import keras, keras_api
from ipu_train.kernels import binding
from ipu_train.model.architecture import Architecture
from ipu_train.model.weights import freeze_batch_norms
from ipu_train.rewrites import chains, native_layers
from ipu_train.rewrites.accelerated import accelerated
from ipu_train.rewrites.deferred import deferred
from ipu_train.rewrites.fusion import fused
from ipu_train.rewrites.stages import split_into_stages
from ipu_train.runtime.portable.forward import Forward
from tests.commands import final_state, summary
from tests.support import assert_all_close, needs_keras_3


def network(name, size=32, **kwargs):
    norm = {"name": "custom_batch_norm"}
    return Architecture(name, (size, size, 3), range(10), norm, "unit").build(seed=0, **kwargs)


def freeze_norms_at_varied_values(model):
    rng = np.random.default_rng(1)
    for layer in model.layers:
        if isinstance(layer, keras.layers.BatchNormalization):
            layer.set_weights([rng.uniform(0.5, 1.5, x.shape) for x in layer.get_weights()])
    freeze_batch_norms(model)


def images_clear_of_kinks(model, rng):
    """A ReLU's input within rounding of zero may fall either way, and its gradient with it."""
    relus = [layer for layer in model.layers if isinstance(layer, keras.layers.Activation)]
    inputs_of_relus = keras.Model(model.input, [layer.input for layer in relus])
    for _ in range(1000):
        images = rng.uniform(0, 255, (4, *model.input_shape[1:])).astype(np.float32)
        if min(np.abs(x).min() for x in inputs_of_relus(images, training=True)) > 1e-5:
            return tf.constant(images)
    pytest.fail("Every draw of images came near a kink.")


@pytest.mark.parametrize(
    ("name", "size", "splits", "frozen"),
    [
        ("cifar_resnet8", 16, ["conv3_block1_add"], False),
        ("cifar_resnet8", 16, ["conv3_block1_add"], True),
        pytest.param("resnet18", 34, [], False, marks=needs_keras_3),
    ],
)
def test_gradients_are_those_of_the_keras_model_in_float64(name, size, splits, frozen):
    model, oracle = network(name, size), network(name, size, policy="float64")
    oracle.set_weights(model.get_weights())
    for each in (model, oracle) if frozen else ():
        freeze_norms_at_varied_values(each)
    rng = np.random.default_rng(0)
    images, upstream = images_clear_of_kinks(oracle, rng), rng.normal(size=(4, 10))
    forward = Forward(model, 0, binding.open_kernels("native", 2), split_into_stages(model, splits))
    results = []
    for run, owner in (
        (lambda x: forward(x, key=0)[0], model),
        (functools.partial(oracle, training=True), oracle),
    ):
        with tf.GradientTape() as tape:
            logits = run(images)
        variables = [keras_api.tf_variable(v) for v in owner.trainable_variables]
        results.append([logits, *tape.gradient(logits, variables, tf.cast(upstream, logits.dtype))])
    for ours, exact in zip(*results):
        assert np.linalg.norm(ours.numpy() - exact.numpy()) <= 2e-5 * np.linalg.norm(exact)


@pytest.mark.slow_on_keras_3
def test_a_run_ends_where_it_does_on_tensorflows_kernels(cli):
    cli.cores = 2
    options = {"model_name": "cifar_resnet8", "micro_batch_size": 8, "validation": True}
    assert "native CPU kernels" in cli.train(**options, num_epochs=1, cpu_kernels="native").err
    stock = cli.train(**options, num_epochs=1, cpu_kernels="tensorflow", run_dir="stock")
    assert "kernels" not in stock.err
    assert_all_close(final_state(), final_state("stock"), 1e-4)
    assert summary()["validation_accuracy"] == summary("stock")["validation_accuracy"]


@pytest.mark.parametrize(
    ("splits", "expected"),
    [
        ([], [["0_bn", "add", "out"], ["2_bn"]]),
        (["conv3_block1_out"], [["0_bn", "add"], ["2_bn"]]),
        (["conv3_block1_add"], [["2_bn"], ["0_bn"]]),
    ],
)
def test_a_sum_fuses_with_one_of_its_arms_and_within_a_stage(splits, expected):
    stage = split_into_stages(network("resnet18"), splits)[0]
    arms = ("conv3_block1_2_bn", "conv3_block1_0_bn")
    pattern = functools.partial(
        chains.norm_with_sum_and_activation, lambda layer: layer.name in arms, lambda *_: None
    )
    model = fused(stage.as_model("stage"), [pattern])
    nodes, found = keras_api.graph_nodes(model), []
    for node in (x for x in nodes if x.operation.name in arms):
        relu = getattr(node.operation, "activation", None) == "relu"
        name = node.operation.name[len("conv3_block1_") :]
        found.append([name, *["add"] * (len(node.inputs) - 1), *["out"] * relu])
    assert sorted(found) == sorted(expected)
    assert len(nodes) + sum(len(chain) - 1 for chain in found) == len(stage.layers)


@needs_keras_3
@pytest.mark.parametrize(("has_them", "expected"), [(False, [1, 1, 1]), (True, [1, 1, 0])])
def test_wide_convolutions_are_left_to_amx(monkeypatch, has_them, expected):
    monkeypatch.setattr(native_layers, "has_bfloat16", lambda: has_them)
    monkeypatch.setattr(native_layers, "has_fast_bfloat16_vectors", lambda: False)
    model, kernels = (
        network("resnet18", policy="mixed_bfloat16"),
        binding.open_kernels("native", 1, True),
    )
    layers = [model.get_layer(f"conv{x}_conv") for x in ("2_block1_1", "3_block2_1", "4_block1_1")]
    assert [bool(native_layers.native_call(x, kernels)) for x in layers] == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["MobileNetV2", "EfficientNetB0", pytest.param("MobileNetV3Small", marks=needs_keras_3)]
)
def test_an_application_leaves_no_convolution_norm_or_padding_to_tensorflow(name):
    model = getattr(keras.applications, name)(weights=None, input_shape=(32, 32, 3))
    model = accelerated(deferred(model), binding.open_kernels("native", 1), training=True)
    function = tf.function(lambda x: model(x, training=True))
    graph = function.get_concrete_function(tf.TensorSpec((2, 32, 32, 3))).graph
    kinds = {op.type for op in graph.get_operations()}
    assert {"NativeConvolve", "NativeGrouped", "NativeNormalize", "NativeAveragePool"} < kinds
    assert not kinds & {"Conv2D", "DepthwiseConv2dNative", "FusedBatchNormV3", "Pad", "Mean"}


@pytest.fixture
def native_calls(monkeypatch):
    """Counts the ops that are run or traced, by name."""
    calls, run = collections.Counter(), binding.NativeKernels.run

    def counted(kernels, op, *args, **kwargs):
        calls[op] += 1
        return run(kernels, op, *args, **kwargs)

    monkeypatch.setattr(binding.NativeKernels, "run", counted)
    return calls


@pytest.mark.slow_on_keras_3
def test_filters_are_prepared_once_an_update(cli, monkeypatch):
    cli.cores = 2
    options = {"model_name": "cifar_resnet8", "num_epochs": 1, "cpu_kernels": "native"}
    monkeypatch.setattr("ipu_train.training.profile._LISTED_OPS", 1000)
    lines = cli.train(**options, profile=True).err.splitlines()
    calls = {x.split()[0]: x.split()[-1] for x in lines if x.startswith("Native")}
    # Seven convolutions, in two directions, and in four micro-batches.
    assert (calls["NativePrepareFilter"], calls["NativeConvolve"]) == ("14", "28")


def test_no_gradient_is_computed_for_what_frozen_layers_give():
    x = images = keras.Input((8, 8, 8))
    for trainable in (False, True, True):
        x = keras.layers.Conv2D(8, 3, use_bias=False, trainable=trainable)(x)
    model = accelerated(keras.Model(images, x), binding.open_kernels("native", 1), training=True)

    @tf.function
    def gradients():
        return tf.gradients(model(tf.ones((2, 8, 8, 8))), variables)

    variables = [keras_api.tf_variable(x) for x in model.trainable_weights]
    ops = [x.op for x in gradients.get_concrete_function().outputs]
    while ops[0].type != "NativeConvolveBackward":
        ops = [op.inputs[0].op for op in ops]
    assert [op.get_attr("input_gradient") for op in ops] == [False, True]


@pytest.mark.slow_on_keras_3
@needs_keras_3
def test_recalibration_and_predict_run_on_the_kernels_and_agree_with_tensorflows(cli, native_calls):
    options = {"model_name": "cifar_resnet8", "num_epochs": 1, "recalibrate_batches": 3}
    options["learning_rate"] = 0  # Or a ReLU's kink could part the two runs before they end.
    images = np.random.default_rng(0).integers(0, 256, (40, 12, 12), np.uint8)
    cli.train(**options, cpu_kernels="tensorflow", run_dir="stock")
    expected = ipu_train.load_run("stock").predict(images)
    assert not native_calls
    cli.train(**options)
    assert native_calls["Moments"] >= 7 * (1 + 3)
    assert_all_close(final_state(), final_state("stock"), 1e-4)
    native_calls.clear()
    assert_all_close([ipu_train.load_run("run").predict(images)], [expected], 1e-4)
    assert (native_calls["PrepareFilter"], native_calls["Convolve"]) == (7, 7)
