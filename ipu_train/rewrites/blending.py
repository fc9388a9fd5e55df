"""A blend of classifiers as one Keras model.

Each member's head is linear, so a weighted sum of their logits is one head on all their features.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any, Iterator, Sequence

import numpy as np

from ipu_train.compat import keras, keras_api
from ipu_train.model.architecture import Architecture
from ipu_train.model.families import blend
from ipu_train.model.weights import Weights

_FEATURES = "blended_features"


def blended_model(
    architecture: Architecture, input_dtype: str = "float32", **kwargs: Any
) -> keras.Model:
    """Builds an architecture that has `members`. The arguments are as for `Architecture.build`."""
    images = keras.Input(tuple(architecture.input_shape), dtype=input_dtype, name="images")
    features = []
    for member in architecture.members:
        own = replace(member, norm_layer=architecture.norm_layer)
        logits = own.logits(own.factory(**{**kwargs, "noise": None}), images)
        model = keras.Model(images, logits)
        features.append(model.get_layer(member.spec.head).input)
        for layer in model.layers[1:]:
            keras_api.rename(layer, _prefix(member) + layer.name)
    factory = architecture.factory(**kwargs)
    joined = factory.layer(keras.layers.Concatenate, _FEATURES)(features)
    logits = architecture.spec.build(factory, joined, len(architecture.classes))
    return keras.Model(images, logits, name=blend.NAME)


def blend_of(
    members: Sequence[tuple[Architecture, Weights]], factors: Sequence[float]
) -> tuple[Architecture, Weights]:
    """Gives the model whose logits are the sum of these models' logits times `factors`."""
    joined: Weights = {}
    kernels = []
    biases = []
    for (member, weights), factor in zip(members, factors):
        own = dict(weights)
        kernels.append(np.float32(factor) * own.pop(f"{member.spec.head}/kernel"))
        biases.append(np.float32(factor) * own.pop(f"{member.spec.head}/bias"))
        joined.update({_prefix(member) + name: values for name, values in own.items()})
    joined[f"{blend.SPEC.head}/kernel"] = np.concatenate(kernels)
    joined[f"{blend.SPEC.head}/bias"] = np.sum(biases, axis=0)
    architectures = [member for member, _ in members]
    return architectures[0].blending(architectures), joined


def backbones_of(
    architecture: Architecture, weights: Weights
) -> Iterator[tuple[Architecture, Weights]]:
    """Yields each member with its own weights, in the order of their features."""
    for member in architecture.members:
        prefix = _prefix(member)
        own = {name[len(prefix) :]: x for name, x in weights.items() if name.startswith(prefix)}
        yield replace(member, norm_layer=architecture.norm_layer), own


def _prefix(member: Architecture) -> str:
    return f"{member.name}_"
