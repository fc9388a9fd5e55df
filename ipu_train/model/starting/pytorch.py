"""Converting the tensors of a PyTorch model to Keras's names and layouts."""

from __future__ import annotations

import re
from typing import Callable, Mapping

from ipu_train.lazy import np
from ipu_train.model.spec import PER_CHANNEL, Weights

#: From a pattern for a module's name, to a function of its groups that gives the layer's name.
Layers = Mapping[str, Callable[..., str]]

# A `transformers` classifier keeps its network under the name of its family or tower.
_FAMILY_PREFIX = re.compile(r"^(resnet|convnext|vit|dinov2|vision_model)\.")
_UNUSED = re.compile(r"num_batches_tracked$|mask_token$|^pooler\.")
_PYTORCH_EPSILON = 1e-5
_NORM_WEIGHTS = {
    "weight": "gamma",
    "bias": "beta",
    "running_mean": "moving_mean",
    "running_var": "moving_variance",
}


def converted(tensors: Weights, layers: Layers) -> Weights:
    """Gives PyTorch's tensors our names and layouts. An unknown one stays, and so fits no model."""
    from ipu_train.model.layers.factory import EPSILON

    weights = {}
    for full_name, values in tensors.items():
        key = _FAMILY_PREFIX.sub("", full_name)
        if _UNUSED.search(key):
            continue
        module, _, kind = key.rpartition(".")
        if kind not in _NORM_WEIGHTS:  # It is a module's own parameter, such as a layer scale.
            module = key
            kind = "weight"
        layer = _layer_name(module, layers)
        if layer is None:
            weights[key] = values
        elif kind == "running_var":  # Our norms add a little more to it than PyTorch's do.
            weights[f"{layer}/moving_variance"] = values - (EPSILON - _PYTORCH_EPSILON)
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
    """Moves a kernel's output and input channels from PyTorch's places to Keras's."""
    if values.ndim == 1:
        return values.reshape(1, 1, -1, 1)
    if layer.endswith(PER_CHANNEL):
        return np.moveaxis(values, (0, 1), (-2, -1))
    if layer.endswith(("_expand", "_reduce")):  # timm writes some of these as 1x1 convolutions.
        return values.reshape(values.shape[:2]).T
    return np.moveaxis(values, (0, 1), (-1, -2))
