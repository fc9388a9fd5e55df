"""Training on the native kernels, and doing without them."""

import functools
import os
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

from ipu_train.compat import keras, keras_api
from ipu_train.compat.common import KERAS_3
from ipu_train.kernels import binding, build
from ipu_train.model.architecture import Architecture
from ipu_train.model.weights import freeze_batch_norms
from ipu_train.rewrites.accelerated import uses_kernels
from ipu_train.rewrites.fusion import FusedNorm, fused
from ipu_train.rewrites.stages import split_into_stages
from ipu_train.runtime.portable.forward import Forward
from tests.commands import final_state, short_run, summary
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
    while True:
        images = rng.uniform(0, 255, (4, *model.input_shape[1:])).astype(np.float32)
        if min(np.abs(x).min() for x in inputs_of_relus(images, training=True)) > 1e-5:
            return tf.constant(images)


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


def test_a_run_ends_where_it_does_on_tensorflows_kernels(cli):
    options = {"model_name": "cifar_resnet8", "micro_batch_size": 8, "validation": True}
    assert "native CPU kernels" in cli.train(**options, num_epochs=1, cpu_kernels="native").err
    stock = cli.train(**options, num_epochs=1, cpu_kernels="tensorflow", run_dir="stock")
    assert "native" not in stock.err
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
    model = fused(stage.as_model("stage"), lambda layer: layer.name in arms, lambda *_: None)
    nodes, found = keras_api.graph_nodes(model), []
    for node in (x for x in nodes if x.operation.name in arms):
        relu = isinstance(node.operation, FusedNorm) and node.operation.relu
        name = node.operation.name[len("conv3_block1_") :]
        found.append([name, *["add"] * (len(node.inputs) - 1), *["out"] * relu])
    assert sorted(found) == sorted(expected)
    assert len(nodes) + sum(len(chain) - 1 for chain in found) == len(stage.layers)


@needs_keras_3
@pytest.mark.parametrize("instructions", [False, True])
def test_wide_convolutions_are_left_to_bfloat16_instructions(monkeypatch, instructions):
    monkeypatch.setattr(binding, "has_bfloat16", lambda: instructions)
    model, native = network("resnet18", policy="mixed_bfloat16"), binding.open_kernels("native", 1)
    assert uses_kernels(model.get_layer("conv2_block1_1_conv"), native)
    assert uses_kernels(model.get_layer("conv3_block1_1_conv"), native) is not instructions


@pytest.fixture
def compiler(tmp_path, monkeypatch):
    """Names a shell script in CXX, with an empty cache."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(
        build, "in_background", functools.lru_cache(build.in_background.__wrapped__)
    )

    def install(script):
        path = tmp_path / "my compiler"
        path.write_text(f"#!/bin/sh\n{script}\n")
        path.chmod(0o755)
        monkeypatch.setenv("CXX", f"'{path}'")
        return path

    return install


WRITES_ITS_OUTPUT = 'for last; do :; done; echo built > "$last"; echo >> "$0.calls"'


@needs_keras_3
def test_without_a_compiler_auto_falls_back_and_native_refuses(cli, compiler):
    compiler("").unlink()
    assert "warning: Using TensorFlow's slower kernels" in cli.train(num_epochs=1).err
    cli(*short_run(cpu_kernels="native", run_dir="other")).refused("install g++")
    assert not Path("other").exists()


def test_auto_leaves_the_sdks_tensorflow_its_own_kernels():
    assert build.wanted("auto") is KERAS_3


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("echo 'x.h:1: error: no OpenMP' >&2; echo note >&2; exit 1", "error: no OpenMP"),
        (WRITES_ITS_OUTPUT, "file too short"),
    ],
)
def test_a_failed_build_names_its_cause(cli, compiler, script, message):
    compiler(script)
    cli(*short_run(cpu_kernels="native")).refused(message)
    assert not list(Path("cache/ipu-train").glob(".partial*"))


def test_kernels_are_compiled_once_for_each_kind_of_cpu(compiler, monkeypatch):
    calls = Path(f"{compiler(WRITES_ITS_OUTPUT)}.calls")
    first, count = build.library(), len(calls.read_text())
    assert (build.library(), len(calls.read_text())) == (first, count)
    monkeypatch.setattr(build, "cpu_flags", lambda: {"another"})
    assert build.library() != first


def test_an_unwritable_cache_is_done_without(compiler):
    compiler(WRITES_ITS_OUTPUT)
    Path(os.environ["XDG_CACHE_HOME"]).write_text("a file")
    assert build.library().read_bytes().startswith(b"built\n")
