"""What a run does on a GPU, with a CPU in its place. XLA compiles for that CPU."""

import os
from pathlib import Path
from unittest.mock import Mock

import pytest
import tensorflow as tf

from ipu_train.runtime.base import Progress
from ipu_train.runtime.host import start_tensorflow
from ipu_train.runtime.portable import runtime, xla
from tests.commands import events, final_state, short_run
from tests.support import assert_all_close, needs_keras_3

MODELS = """
import tensorflow as tf
from ipu_train.compat import keras

layers = keras.layers


def around(layer, shape, classes):
    images = keras.Input(shape)
    return keras.Model(images, layers.Dense(classes)(layers.Flatten()(layer(images))))


def dropout(shape, classes):
    return around(layers.Dropout(0.5), shape, classes)


def frozen(shape, classes):
    stack = [layers.Conv2D(2, 3), layers.BatchNormalization(trainable=False), layers.MaxPool2D()]
    return around(keras.Sequential(stack), shape, classes)


class Warp(layers.Layer):
    def call(self, x):
        shifts = [[1.0, 0, 1, 0, 1, 1, 0, 0]]
        return tf.raw_ops.ImageProjectiveTransformV2(
            images=x, transforms=shifts, output_shape=x.shape[1:3], interpolation="NEAREST"
        )


def warp(shape, classes):
    return around(Warp(), shape, classes)
"""


@pytest.fixture
def gpu(cli, monkeypatch):
    """Records the functions that the runtime makes, by name, and the devices that it feeds."""
    Path("models.py").write_text(MODELS)
    visible, compiled = tf.config.get_visible_devices, xla.compiled
    record = Mock(functions={}, device=Mock(return_value="/device:CPU:0"))

    def recording(function, choice, inputs):
        made = compiled(function, choice, inputs)
        record.functions[function.__name__] = made.get_concrete_function(*inputs)
        return made

    monkeypatch.setattr(tf.config, "get_visible_devices", lambda kind=None: visible("CPU"))
    monkeypatch.setattr(tf.config.experimental, "enable_op_determinism", record.determinism, False)
    monkeypatch.setenv("TF_DETERMINISTIC_OPS", "0")
    monkeypatch.setattr(runtime, "_gpu", record.device)
    monkeypatch.setattr(xla, "compiled", recording)
    return record


def in_xla(gpu):
    attributes = {name: x.function_def.attr for name, x in gpu.functions.items()}
    return {name for name, x in attributes.items() if x["_XlaMustCompile"].b}


def assert_equals_a_cpu(cli, **options):
    cli.train(**options, run_dir="cpu")
    log = cli.train(**options, device="gpu").err
    assert_all_close(final_state(), final_state("cpu"), 1e-4)
    losses = [[x["loss"] for x in events(run)] for run in ("run", "cpu")]
    assert losses[0] == pytest.approx(losses[1], 1e-4)
    return log


@needs_keras_3
@pytest.mark.slow
def test_the_step_and_the_update_run_in_xla_on_prefetched_batches(cli, gpu, monkeypatch):
    reports = Mock(wraps=Progress)
    monkeypatch.setattr("ipu_train.runtime.base.Progress", reports)
    monkeypatch.setattr(runtime, "_UPDATES_PER_GPU_REPORT", 2)
    assert_equals_a_cpu(cli, num_epochs=1)
    assert in_xla(gpu) == {"step", "apply"}
    gpu.device.assert_called_with(0)
    assert [call.args[0] for call in reports.call_args_list] == [1, 2, 3, 2, 3]


@pytest.mark.slow_on_keras_3
@needs_keras_3
def test_dropout_draws_what_it_does_on_a_cpu(cli, gpu):
    assert "--xla on" in assert_equals_a_cpu(cli, model_name="models.py:dropout", num_epochs=1)
    assert in_xla(gpu) == {"apply"}


@pytest.mark.slow_on_keras_3
@needs_keras_3
def test_a_model_that_xla_cannot_compile_trains_without_it(cli, gpu):
    options = {"model_name": "models.py:warp", "num_epochs": 1}
    assert "XLA is off" in assert_equals_a_cpu(cli, **options)
    outcome = cli(*short_run(**options, device="gpu", xla="on", run_dir="forced"))
    assert (outcome.status, "Use --xla off" in outcome.err) == (1, True)


def test_determinism_uses_no_op_that_lacks_it(cli, gpu):
    cli.train(
        device="gpu", deterministic=True, model_name="models.py:frozen", xla="on", num_epochs=1
    )
    gpu.determinism.assert_called_once()
    ops = {op.type for op in gpu.functions["step"].graph.get_operations()}
    assert (in_xla(gpu), "MaxPoolGrad" in ops, "FusedBatchNormGradV3" in ops) == (
        set(),
        True,
        False,
    )


def test_float32_is_whole_and_memory_is_taken_as_needed(monkeypatch):
    monkeypatch.delenv("TF_FORCE_GPU_ALLOW_GROWTH", raising=False)
    tf.config.experimental.enable_tensor_float_32_execution(True)
    start_tensorflow()
    assert not tf.config.experimental.tensor_float_32_execution_enabled()
    assert os.environ["TF_FORCE_GPU_ALLOW_GROWTH"] == "true"
