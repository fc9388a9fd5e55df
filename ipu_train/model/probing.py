"""Finding out what a model of the user's expects and brings, by building and running it."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple, Sequence

import numpy as np
import tensorflow as tf

from ipu_train.compat import all_layers, keras, sublayers
from ipu_train.model import weights as model_weights
from ipu_train.model.architecture import Architecture
from ipu_train.model.families.users_code import explaining_errors

# Dividing by 127.5 or 255 is far below the first, and subtracting a mean of 0-255 above the second.
_LEAST_GAIN, _MOST_OFFSET = 1 / 8, 20
_ROUNDING = 0.02
_SCALING_OPS = ("Add", "AddV2", "BiasAdd", "Mul", "RealDiv", "Sub")
_SHAPE_OPS = ("Shape", "ShapeN", "Size", "Rank")


class Loaded(NamedTuple):
    """Whether a function loads trained kernels into its model, and batch-norm statistics."""

    kernels: bool = False
    statistics: bool = False


def loaded_by(architecture: Architecture) -> Loaded:
    """Finds which weights the user's function loads: those that vary, but not with the seed."""
    first, second = (
        model_weights.read(model_weights.named_variables(architecture.build(seed=seed)))
        for seed in (0, 1)
    )
    loaded = [x for x in first if np.ptp(first[x]) > 0 and np.array_equal(first[x], second[x])]
    return Loaded(
        any(first[name].ndim > 1 for name in loaded),
        any(name.endswith("/moving_variance") for name in loaded),
    )


def expected_pixel_norm(architecture: Architecture) -> str | None:
    """Finds the `pixel-norm` that the model's own preprocessing needs, or None if it has none.

    Whatever comes before its first weights is that preprocessing: layers, operations or a function
    such as `preprocess_input`, also within a layer of the user's. It is judged by what it makes of
    the values 0 and 1.
    """
    black = np.zeros(architecture.input_shape, np.float32)
    half_lit = black.copy()
    half_lit[:, black.shape[1] // 2 :] = 1
    model = replace(architecture, pixel_norm="none").build(seed=0)
    with explaining_errors(architecture.name, "on a batch of images"):
        layer, values = _first_to_read_values(model, np.stack([black, black + 1, half_lit]))
    if values is None:
        return None
    gain, offset = np.ptp(values, axis=0).max(), np.abs(values[0]).max()
    if gain < _LEAST_GAIN or offset > _MOST_OFFSET:
        return "none"
    if abs(gain - 1) > _ROUNDING or offset > _ROUNDING:
        return "unit"
    return {(0, 255): "none", (0, 1): "unit"}.get(tuple(getattr(layer, "value_range", None) or ()))


def _first_to_read_values(
    model: keras.Model, images: np.ndarray
) -> tuple[keras.layers.Layer | None, np.ndarray | None]:
    """The first layer to run that has weights or a range of values, and its inputs."""
    readers = list(filter(_reads_values, all_layers(model)))
    with model_weights.recorded_calls(readers) as calls, tf.device("CPU:0"):
        model(tf.constant(images), training=False)
    if calls and _runs_users_code(calls[0][0]):
        return _first_read_in_graph(model, [x for x in readers if not _runs_users_code(x)], images)
    if not (calls and hasattr(calls[0][1], "numpy")):  # It may run inside a tf.function.
        return None, None
    return calls[0][0], calls[0][1].numpy().astype(np.float64)


def _first_read_in_graph(
    model: keras.Model, readers: Sequence[keras.layers.Layer], images: np.ndarray
) -> tuple[keras.layers.Layer | None, np.ndarray | None]:
    """As `_first_to_read_values`, but sees what the user's layers do before they use weights."""
    layers: list[keras.layers.Layer | None] = []

    def until_read(image: tf.Tensor) -> tf.Tensor:
        with model_weights.recorded_calls(readers) as calls:
            model(image, training=False)
        layer, layer_input = calls[0] if calls else (None, None)
        read = _first_read(image, layer_input)
        layers.append(layer if read is layer_input else None)
        return read

    with tf.device("CPU:0"):
        traced = tf.function(until_read, autograph=False)
        values = [traced(tf.constant(image[None])).numpy() for image in images]
    return layers[0], np.array(values, np.float64)


def _first_read(image: tf.Tensor, layer_input: tf.Tensor | None) -> tf.Tensor:
    """Follows a traced image up to `layer_input`, or to the first op that joins it with weights.

    Weights that only scale or shift each channel count as preprocessing.
    """
    from_image = {image.name}
    from_weights: set[str] = set()
    for operation in image.graph.get_operations():
        pixels = [x for x in operation.inputs if x.name in from_image]
        weights = [x for x in operation.inputs if x.name in from_weights or x.dtype == tf.resource]
        if any(x is layer_input for x in pixels):
            return layer_input
        if operation.type in _SHAPE_OPS:
            continue
        is_scaling = operation.type in _SCALING_OPS and all(
            x.shape.num_elements() in (1, image.shape[-1]) for x in weights
        )
        if pixels and weights and not is_scaling:
            return pixels[0]
        if pixels or weights:
            (from_image if pixels else from_weights).update(x.name for x in operation.outputs)
    return image


def _runs_users_code(layer: keras.layers.Layer) -> bool:
    return type(layer).call.__module__.partition(".")[0] not in ("keras", "tensorflow", "ipu_train")


def _reads_values(layer: keras.layers.Layer) -> bool:
    if isinstance(layer, keras.layers.Normalization):
        return False
    # A model that scales pixels in its `call` may own a scalar or a vector, but hardly a kernel.
    least_rank = 2 if sublayers(layer) else 1
    has_weights = any(len(x.shape) >= least_rank for x in model_weights.own_weights(layer))
    return has_weights or getattr(layer, "value_range", None) is not None
