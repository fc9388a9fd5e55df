"""The `epoch_<n>.h5` files of Graphcore's application, translated to our networks.

Such a file holds only weights and layer names. The network and the data set follow from those,
but the number of groups of a group norm does not.
"""

from __future__ import annotations

import logging
import re
from dataclasses import dataclass, replace
from typing import Collection

import numpy as np

from ipu_train.compat import keras
from ipu_train.errors import UserError
from ipu_train.model.architecture import Architecture
from ipu_train.model.families import BUILT_IN
from ipu_train.model.spec import NormLayer
from ipu_train.model.starting.fitting import StartingWeights
from ipu_train.model.weights import Weights

log = logging.getLogger(__name__)

BASIC_BLOCK_RESNETS = ("resnet18", "resnet34")
_HEADS = ("fc_layer/", "predictions/")
_FIRST_KERNEL = "conv1_conv/kernel"
# MNIST, CIFAR-10 and ImageNet, by their channels and classes.
_PIXEL_NORMS = {(1, 10): "unit", (3, 10): "per_image", (3, 1000): "imagenet"}


@dataclass(frozen=True)
class GraphcoreCheckpoint(StartingWeights):
    """The weights of a ResNet that Graphcore's application trained.

    `likely_pixel_norm` is that of its data set which the weights' shapes match. With `raw_pixels`
    the network took pixels from 0 to 255. With `strided_groups` it has the SDK's group norm, whose
    group `g` holds every channel `c` with `c % groups == g`.
    """

    likely_pixel_norm: str | None = None
    raw_pixels: bool = False
    strided_groups: bool = False

    @classmethod
    def recognize(
        cls, source: str, layers: Collection[str], stored: Weights
    ) -> GraphcoreCheckpoint | None:
        """Translates the application's file, or gives None for another. Refuses its toy models."""
        if "images" in layers:  # Our input layer.
            return None
        _refuse_toy_model(source, stored)
        model_name = _resnet_name(stored)
        if not model_name:
            return None
        weights = {name.replace("_gn/", "_bn/"): values for name, values in stored.items()}
        if weights[_FIRST_KERNEL].shape[2] == 4:
            # Fused preprocessing adds a channel of zeros, so these weights never count.
            weights[_FIRST_KERNEL] = weights[_FIRST_KERNEL][:, :, :3]
        channels = weights[_FIRST_KERNEL].shape[2]
        biases = (x.size for name, x in weights.items() if name in [f"{h}bias" for h in _HEADS])
        pixel_norm = _PIXEL_NORMS.get((channels, next(biases, 0)))
        strided = "conv1_gn/gamma" in stored
        conventions = {}
        if model_name in BASIC_BLOCK_RESNETS and "conv2_block1_0_conv/kernel" in weights:
            conventions["first_block_projects"] = True
        if strided and model_name.startswith("cifar"):
            # Where the shortcut is padded with zeros, a strided group is part old channels and part
            # padding. The padding comes last, so no order of channels makes such groups neighbours.
            conventions["strided_groups"] = True
        return cls(
            source,
            weights,
            conventions,
            model_name=model_name,
            likely_pixel_norm=pixel_norm,
            # The application scales MNIST in this layer, and without it not at all.
            raw_pixels=pixel_norm == "unit" and "preprocessing_layer" not in layers,
            strided_groups=strided,
        )

    def adapt(self, architecture: Architecture, given_pixel_norm: str | None) -> Architecture:
        adapted = super().adapt(architecture, given_pixel_norm)
        same_channels = self.weights[_FIRST_KERNEL].shape[2] == architecture.input_shape[-1]
        if not self.likely_pixel_norm or not same_channels:
            return adapted
        if given_pixel_norm not in (None, self.likely_pixel_norm):
            log.warning(
                "Using pixel-norm %s as given, though Graphcore's application trains a network "
                "like that of %s with %s.",
                given_pixel_norm,
                self.source,
                self.likely_pixel_norm,
            )
            return adapted
        return replace(adapted, pixel_norm=self.likely_pixel_norm)

    def fitted_to(
        self, model: keras.Model, architecture: Architecture, may_replace_head: bool
    ) -> Weights:
        weights = super().fitted_to(model, architecture, may_replace_head)
        if self.raw_pixels and architecture.pixel_norm == "unit":
            weights[_FIRST_KERNEL] = 255 * weights[_FIRST_KERNEL].astype(np.float32)
        if not self.strided_groups:
            return weights
        log.info(
            "%s does not record its number of groups: norm-layer must be as in training.",
            self.source,
        )
        if self.conventions.get("strided_groups"):
            return weights
        return {name: _regrouped(name, x, architecture.norm_layer) for name, x in weights.items()}


def _refuse_toy_model(source: str, weights: Weights) -> None:
    biases = [np.shape(weights.get(f"conv2d_{index}/bias", 0)) for index in (0, 1)]
    if biases == [(4,), (8,)]:
        name = "toy_model_bn" if {"bn_0/gamma", "gn_0/gamma"} & set(weights) else "toy_model"
        raise UserError(
            f"{source} holds the {name} of Graphcore's application, which is another network than "
            f"our {name}: it has 4 and 8 filters with biases, where ours has 16 and 32 without. "
            "Only that application's ResNets load."
        )


def _resnet_name(weights: Weights) -> str | None:
    """Names the ResNet by its depth: the convolutions of its blocks, the first one and the head."""
    if np.ndim(weights.get(_FIRST_KERNEL, 0)) != 4:
        return None
    for family, convolution in (("cifar_resnet", r"layer\d_conv(_ds)?"), ("resnet", "[123]_conv")):
        pattern = re.compile(rf"conv\d_block\d+_{convolution}/kernel")
        name = f"{family}{2 + sum(bool(pattern.fullmatch(x)) for x in weights)}"
        if name in BUILT_IN:
            return name
    return None


def _regrouped(name: str, values: np.ndarray, norm_layer: NormLayer) -> np.ndarray:
    """Reorders a weight's channels so that each strided group is a run of neighbours.

    The order depends on the width alone, so the two sides of every residual sum agree on it.
    """
    if name.startswith(_HEADS):
        axes = [-2] if values.ndim == 2 else []  # The classes keep their order.
    elif name == _FIRST_KERNEL or values.ndim == 1:
        axes = [-1]  # So do the colours.
    else:
        axes = [-2, -1]
    for axis in axes:
        width = values.shape[axis]
        groups = norm_layer.get("num_groups") or width // norm_layer["channels_per_group"]
        values = values.take(np.arange(width).reshape(-1, groups).T.ravel(), axis)
    return values
