"""A model's weights by name, such as `conv1_bn/gamma`: the same with either Keras."""

from __future__ import annotations

from typing import Any, Dict, Mapping

import numpy as np

from ipu_train.compat import generation, keras
from ipu_train.model.noise import Noise

Weights = Dict[str, np.ndarray]


def short_name(weight_name: str) -> str:
    return weight_name.rpartition("/")[2].partition(":")[0]


def named_variables(model: keras.Model) -> dict[str, Any]:
    """Less the noise layers' counters, which a run never uses."""
    return {
        f"{layer.name}/{short_name(weight.name)}": generation.tf_variable(weight)
        for layer in model.layers
        if not isinstance(layer, Noise)
        for weight in layer.weights
    }


def read(variables: Mapping[str, Any]) -> Weights:
    return {name: np.array(variable.numpy()) for name, variable in variables.items()}


def write(variables: Mapping[str, Any], values: Mapping[str, np.ndarray]) -> None:
    for name, variable in variables.items():
        variable.assign(np.asarray(values[name], variable.dtype.as_numpy_dtype))
