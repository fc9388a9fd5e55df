"""Converting the tensors of a PyTorch model to Keras's names and layouts."""

from __future__ import annotations

import re
from typing import Callable, Dict, Mapping

from ipu_train.lazy import np
from ipu_train.model.spec import PER_CHANNEL

#: A PyTorch model's tensors by name.
Tensors = Dict[str, "np.ndarray"]
#: From a pattern for a module's name, to a function of its groups that gives the layer's name.
Layers = Mapping[str, Callable[..., str]]

# A `transformers` classifier keeps its network under the name of its family.
_FAMILY_PREFIX = re.compile(r"^(resnet|convnext|vit|dinov2)\.")
_UNUSED = re.compile(r"num_batches_tracked$|mask_token$|^pooler\.")
_NORM_WEIGHTS = {
    "weight": "gamma",
    "bias": "beta",
    "running_mean": "moving_mean",
    "running_var": "moving_variance",
}


def used(tensors: Tensors) -> Tensors:
    """Those that a classifier needs, without their family's prefix."""
    named = {_FAMILY_PREFIX.sub("", key): values for key, values in tensors.items()}
    return {key: values for key, values in named.items() if not _UNUSED.search(key)}


def converted(tensors: Tensors, layers: Layers) -> Tensors:
    """Our weights by name. An unknown tensor keeps its own name, and so fits no model."""
    weights = {}
    for key, values in used(tensors).items():
        module, _, kind = key.rpartition(".")
        if kind not in _NORM_WEIGHTS:  # It is a module's own parameter, such as a layer scale.
            module, kind = key, "weight"
        layer = _layer_name(module, layers)
        if layer is None:
            weights[key] = values
        elif layer.endswith(("_bn", "_norm")):
            weights[f"{layer}/{_NORM_WEIGHTS[kind]}"] = values
        elif kind == "bias":
            weights[f"{layer}/bias"] = values
        else:
            weights[f"{layer}/kernel"] = _kernel(layer, values)
    return weights


def _layer_name(module: str, layers: Layers) -> str | None:
    for pattern, name in layers.items():
        match = re.fullmatch(pattern, module)
        if match:
            return name(*match.groups())
    return None


def _kernel(layer: str, values: np.ndarray) -> np.ndarray:
    """PyTorch puts output and input channels first, Keras last and the other way round."""
    if values.ndim == 1:
        return values.reshape(1, 1, -1, 1)
    if layer.endswith(PER_CHANNEL):
        return np.moveaxis(values, (0, 1), (-2, -1))
    if layer.endswith(("_expand", "_reduce")):  # timm writes some of these as 1x1 convolutions.
        return values.reshape(values.shape[:2]).T
    return np.moveaxis(values, (0, 1), (-1, -2))
