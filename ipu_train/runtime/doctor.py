"""Checking a device: a few updates in each of its modes, against stock Keras and NumPy."""

from __future__ import annotations

from dataclasses import replace
from typing import Mapping, NamedTuple

import numpy as np
import tensorflow as tf

from ipu_train.compat import keras, releasing_gradients
from ipu_train.config.recipes import from_python
from ipu_train.config.resolve import resolve
from ipu_train.cpu import usable_cores
from ipu_train.data.discovery.names import TRAIN
from ipu_train.data.examples import Examples
from ipu_train.data.pipeline import TrainingStream, plain_batches
from ipu_train.errors import counted
from ipu_train.model import weights as model_weights
from ipu_train.model.architecture import Architecture
from ipu_train.model.settings import ModelSettings
from ipu_train.model.spec import NormLayer
from ipu_train.model.weights import Weights
from ipu_train.optimizers.settings import OptimizerSettings
from ipu_train.rewrites.classifier import stock_classifier
from ipu_train.runtime.devices import open_devices
from ipu_train.runtime.failures import explained_failures
from ipu_train.runtime.settings import RuntimeSettings

_UPDATES = 3
_MICRO_BATCH = 16
_MOMENTUM = 0.9
_NORM_MOMENTUM = 0.5
_NORM: NormLayer = {"name": "custom_batch_norm", "momentum": _NORM_MOMENTUM}
_NETWORK = Architecture("toy_model_bn", (8, 8, 3), ("a", "b", "c"), _NORM, "unit")
_SIZES = {"depth": 1, "width": 16, "heads": 2, "mlp_width": 32, "patch": 4}
_TRANSFORMER = replace(_NETWORK, name="vit_small", parameters=_SIZES)
# Trained transformers have such values in a few tokens. Its square is too large for float16.
_OUTLIER = 300


class Check(NamedTuple):
    """A way to train. `limit` bounds the error of each weight's change, as a share of that."""

    name: str
    options: Mapping[str, object]
    limit: float = 1e-3
    network: Architecture = _NETWORK
    learning_rate: float = 0.1


class CheckResult(NamedTuple):
    name: str
    status: str
    error: float | None = None
    note: str = ""


class Machine(NamedTuple):
    """A device. `lacks` gives the reason for each check that cannot run on it."""

    device: str
    description: str
    lacks: Mapping[str, str]


_FOUR_STEPS = {"gradient_accumulation_count": 4}
_HALF = {**_FOUR_STEPS, "precision": "16.32", "loss_scaling": 128}
CHECKS = (
    Check("plain", {}),
    Check("accumulated", _FOUR_STEPS),
    Check("replicas", {"num_replicas": 2, "gradient_accumulation_count": 2}),
    Check("pipelined", {**_FOUR_STEPS, "pipeline_splits": ["conv2d_1"], "recomputation": True}),
    Check("float16", _HALF, 0.1),
    Check("pure float16", {**_HALF, "precision": "16.16"}, 0.2),
    # At a lower rate, its scales would move by little more than float16's spacing near 1.
    Check("transformer", {**_HALF, "precision": "16.16"}, 0.2, _TRANSFORMER, learning_rate=0.5),
    Check("bfloat16", {**_FOUR_STEPS, "precision": "bf16.32"}, 0.2),
    Check("overflow", {**_HALF, "loss_scaling": 2**40, "nanoo": True}, 0),
    # It comes last, since a GPU stays deterministic for the rest of the process.
    Check("deterministic", {"deterministic": True}),
)


def find_machine(asked: str) -> Machine:
    """Describes the device that is asked for, or raises a `UserError` if it is not there."""
    decided = open_devices(_settings(asked, {"precision": "auto"})).settings
    device = decided.device
    lacks = {}
    if decided.precision != "bf16.32":
        lacks["bfloat16"] = "this device, or this TensorFlow, does not train in it."
    if device == "ipu":
        from ipu_train.runtime.ipu.config import count_ipus

        count = count_ipus()
        description = counted(count, "IPU")
        if count < 2:
            lacks.update(dict.fromkeys(("replicas", "pipelined"), "it needs two IPUs."))
    elif device == "ipu-model":
        description = "the IPU Model"
        lacks["replicas"] = "the IPU Model has one replica."
        lacks["overflow"] = "the IPU Model ignores the settings for overflow."
    elif device == "gpu":
        details = map(
            tf.config.experimental.get_device_details, tf.config.get_visible_devices("GPU")
        )
        description = ", ".join(x.get("device_name", "a GPU") for x in details)
    else:
        description = f"{counted(usable_cores(), 'CPU core')}, emulating replicas and float16"
        lacks["deterministic"] = "a CPU always is."
    return Machine(device, description, lacks)


def run_check(check: Check, machine: Machine) -> CheckResult:
    if check.name in machine.lacks:
        return CheckResult(check.name, "skipped", note=machine.lacks[check.name])
    try:
        errors = _errors(check, _settings(machine.device, check.options))
    except Exception as error:  # Whatever it is, it belongs in the report.
        return CheckResult(check.name, "FAILED", note=f"{type(error).__name__}: {error}")
    worst = max(errors, key=lambda name: np.inf if np.isnan(errors[name]) else errors[name])
    if errors[worst] <= check.limit:
        return CheckResult(check.name, "passed", errors[worst])
    return CheckResult(check.name, "FAILED", errors[worst], f"the largest error is in {worst}.")


def _settings(device: str, options: Mapping[str, object]) -> RuntimeSettings:
    usual = {"device": device, "precision": "32.32", "micro_batch_size": _MICRO_BATCH}
    usual["on_demand"] = False  # Busy IPUs are reported, not waited for.
    return resolve(RuntimeSettings, [from_python({**usual, **options}, "doctor")])


def _errors(check: Check, settings: RuntimeSettings) -> dict[str, float]:
    """Trains and infers on the device. Returns the error of each weight, and of the logits."""
    network = check.network
    size = settings.batch.global_batch_size
    images, labels = _examples(size // _MICRO_BATCH)
    pixels = images.reshape(-1, 8, 8, 3).astype(np.uint8)
    split = Examples.of_arrays(network.classes, {TRAIN: (pixels, labels.ravel())})
    stream = TrainingStream(split, 3, network.preprocessing, (), 0, False, _UPDATES, size)
    sgd = from_python({"optimizer": "sgd", "optimizer_params": {"momentum": _MOMENTUM}}, "doctor")
    rule, arguments = resolve(OptimizerSettings, [sgd]).rule(size)

    def first_batches(size: int, multiple: int) -> tf.data.Dataset:
        return plain_batches(split, network.preprocessing, np.arange(size), size, multiple)

    runtime = open_devices(settings).runtime(settings.batch)
    with explained_failures(runtime.cluster), releasing_gradients():
        runtime.build(
            network, 0, rule, {**arguments, "learning_rate": check.learning_rate}, ModelSettings()
        )
        variables = model_weights.named_variables(runtime.model)
        before = model_weights.read(variables)
        if network is _TRANSFORMER:
            before["positions/bias"] = _positions(before["positions/bias"])
            model_weights.load(runtime.model, before)
        runtime.train(stream, range(_UPDATES), _UPDATES, lambda _: True)
        after = model_weights.read(variables)
        if check.name == "overflow":
            skipped = int(runtime.state()["optimizer/skipped_updates"].numpy())
            moved = {name: float(np.abs(after[name] - before[name]).max()) for name in before}
            return {**moved, "the count of skipped updates": abs(skipped - _UPDATES)}
        (logits, _), *_ = runtime.infer(network, after, first_batches)
    with tf.device("CPU:0"):
        expected = _reference_training(check, before, images.astype(np.float32), labels)
        expected_logits = stock_classifier(network, after)(np.float32(images[0, 0])).numpy()
    # Softmax ignores what is added to every key, so that bias has no gradient to compare with.
    names = [name for name in after if not name.endswith("_key/bias")]
    errors = {
        x: _distance(after[x], expected[x]) / _distance(before[x], expected[x]) for x in names
    }
    error = _distance(logits[:_MICRO_BATCH], expected_logits) / _distance(0, expected_logits)
    return {**errors, "the logits of inference": error}


def _examples(micro_batches: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns images and labels, indexed by update, micro-batch and example."""
    generator = np.random.default_rng(0)
    # Micro-batches differ in brightness, so that wrongly pooled statistics show.
    brightness = generator.integers(0, 128, (_UPDATES, micro_batches, 1, 1, 1, 1))
    noise = generator.integers(0, 128, (_UPDATES, micro_batches, _MICRO_BATCH, 8, 8, 3))
    return brightness + noise, generator.integers(0, 3, noise.shape[:3])


def _positions(zeros: np.ndarray) -> np.ndarray:
    """Returns a position embedding whose tokens differ, and of which one has an outlier."""
    positions = np.random.default_rng(0).normal(0, 0.25, zeros.shape).astype(np.float16)
    positions[1, 0] = _OUTLIER
    return positions.astype(zeros.dtype)


def _reference_training(
    check: Check, start: Weights, images: np.ndarray, labels: np.ndarray
) -> Weights:
    """SGD with momentum and pooled statistics, written apart from our optimizers and layers."""
    model = stock_classifier(check.network, start)
    norms = [x for x in model.layers if isinstance(x, keras.layers.BatchNormalization)]
    probe = keras.Model(model.input, [model.output, *(norm.input for norm in norms)])
    variables = model_weights.named_variables(model)
    trained = {name: variable for name, variable in variables.items() if variable.trainable}
    weights = {name: np.array(values, np.float64) for name, values in start.items()}
    velocity = dict.fromkeys(trained, 0.0)
    for batch, targets in zip(images, labels):
        model_weights.load(model, weights)
        with tf.GradientTape() as tape:
            outputs = [tf.nest.flatten(probe(micro, training=True)) for micro in batch]
            logits, *norm_inputs = zip(*outputs)
            losses = tf.nn.sparse_softmax_cross_entropy_with_logits(targets, tf.stack(logits))
            loss = tf.reduce_mean(losses)
        for name, gradient in tape.gradient(loss, trained).items():
            velocity[name] = _MOMENTUM * velocity[name] + gradient.numpy()
            weights[name] -= check.learning_rate * velocity[name]
        for norm, inputs in zip(norms, norm_inputs):
            values = np.float64(np.concatenate(inputs))
            for name, moment in (("moving_mean", values.mean), ("moving_variance", values.var)):
                moving = weights[f"{norm.name}/{name}"]
                moving += (1 - _NORM_MOMENTUM) * (moment(axis=(0, 1, 2)) - moving)
    return weights


def _distance(first: np.ndarray | float, second: np.ndarray) -> float:
    return float(np.linalg.norm(np.subtract(first, second, dtype=np.float64)))
