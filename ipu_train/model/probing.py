"""Finding out what a model of the user's expects and brings, by building and running it."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from ipu_train.compat import all_layers, keras, sublayers
from ipu_train.model import weights as model_weights
from ipu_train.model.architecture import Architecture
from ipu_train.model.families.users_code import explaining_errors

# Dividing by 127.5 or 255 is far below the first, and subtracting a mean of 0-255 above the second.
_LEAST_GAIN, _MOST_OFFSET = 1 / 8, 20
_ROUNDING = 0.02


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
    such as `preprocess_input`. It is judged by what it makes of the values 0 and 1.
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
    readers = filter(_reads_values, all_layers(model))
    with model_weights.recorded_calls(readers) as calls, tf.device("CPU:0"):
        model(tf.constant(images), training=False)
    if not (calls and hasattr(calls[0][1], "numpy")):  # It may run inside a tf.function.
        return None, None
    return calls[0][0], calls[0][1].numpy().astype(np.float64)


def _reads_values(layer: keras.layers.Layer) -> bool:
    if isinstance(layer, keras.layers.Normalization):
        return False
    # A model that scales pixels in its `call` may own a scalar or a vector, but hardly a kernel.
    least_rank = 2 if sublayers(layer) else 1
    has_weights = any(len(x.shape) >= least_rank for x in model_weights.own_weights(layer))
    return has_weights or getattr(layer, "value_range", None) is not None
