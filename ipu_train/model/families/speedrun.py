"""A network after that of the CIFAR-10 speedrun (Jordan, 2024), which learns in a few epochs."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ipu_train.errors import UserError
from ipu_train.lazy import keras, np
from ipu_train.model.spec import ModelSpec, Tensor, Weights

if TYPE_CHECKING:
    from ipu_train.model.layers.factory import LayerFactory

_HEAD, _WHITEN = "fc_layer", "whiten_conv"
_WIDTHS = (64, 256, 256)
_SMALLEST_IMAGE = 2 ** len(_WIDTHS)
# Added to each variance, so that whitening does not blow up the directions that hold only noise.
_VARIANCE_FLOOR = 5e-4
# At this scale of its inputs, the head learns well at the learning rate of the norms' offsets.
_HEAD_SCALE = 1 / 72
_HEAD_DEVIATION = 1 / _WIDTHS[-1] / _HEAD_SCALE


def speedrun(factory: LayerFactory, x: Tensor, num_classes: int) -> Tensor:
    if min(x.shape[1:3]) < _SMALLEST_IMAGE:
        raise UserError(f"speedrun needs an image-size of {_SMALLEST_IMAGE} or more.")
    layers, patch = keras.layers, 4 * x.shape[-1]
    # Each direction comes with both signs, since GELU drops the negative half.
    # The padding makes every later map whole tiles for Winograd's method.
    whiten = {"padding": "same", "activation": "gelu", "trainable": False}
    x = factory.layer(layers.Conv2D, _WHITEN, 2 * patch, 2, **whiten)(x)
    for stage, width in enumerate(_WIDTHS, 1):
        for index in (1, 2):
            name = f"conv{stage}_{index}"
            x = factory.conv(x, f"{name}_conv", width, 3)
            if index == 1:
                x = factory.layer(layers.MaxPooling2D, f"{name}_pool", 2)(x)
            x = factory.norm(x, f"{name}_bn", gamma=None)
            x = factory.layer(layers.Activation, f"{name}_gelu", "gelu")(x)
    x = factory.layer(layers.MaxPooling2D, "max_pool", tuple(x.shape[1:3]))(x)
    x = factory.layer(layers.Flatten, "flatten")(x)
    x = factory.layer(layers.Rescaling, "scale_features", _HEAD_SCALE)(x)
    return factory.dense(x, _HEAD, num_classes, use_bias=False)


def first_weights(weights: Weights, images: np.ndarray) -> Weights:
    """Whitens these images' patches, and starts each other convolution by passing its inputs on."""
    kernel, bias = whitening(images)
    changed = {f"{_WHITEN}/kernel": kernel, f"{_WHITEN}/bias": bias}
    for name, values in weights.items():
        if name.startswith("conv") and name.endswith("/kernel"):
            inputs = values.shape[2]
            changed[name] = values / np.sqrt(3)
            changed[name][..., :inputs] = 0
            changed[name][1, 1, :, :inputs] = np.eye(inputs)
    head = weights[f"{_HEAD}/kernel"]
    return {**changed, f"{_HEAD}/kernel": head * _HEAD_DEVIATION / head.std()}


def whitening(images: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A 2x2 kernel and a bias whose outputs have mean 0 and variance 1, and no correlation."""
    corners = [images[:, :-1, :-1], images[:, :-1, 1:], images[:, 1:, :-1], images[:, 1:, 1:]]
    patches = np.concatenate(corners, -1).reshape(-1, 4 * images.shape[-1])
    variances, directions = np.linalg.eigh(np.cov(patches, rowvar=False))
    half = directions / np.sqrt(np.maximum(variances, 0) + _VARIANCE_FLOOR)
    matrix = np.concatenate([half, -half], 1)
    return matrix.reshape(2, 2, images.shape[-1], -1), -patches.mean(0, np.float64) @ matrix


SPECS = [ModelSpec("speedrun", speedrun, _HEAD, lambda _: 8, first_weights=first_weights)]
