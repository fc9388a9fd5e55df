"""DINOv2 (Oquab et al., 2024): a ViT with layer scales, whose head sees the mean patch too."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Sequence

from ipu_train.lazy import keras, np
from ipu_train.model.families import vit
from ipu_train.model.families.published import HEAD, published_spec
from ipu_train.model.spec import Tensor, Weights

if TYPE_CHECKING:
    from ipu_train.model.layers.factory import LayerFactory

MULTIPOOL = "dinov2_small_multipool"
_PATCH = 14
_STEP = 2 * _PATCH
_LEAST_SIDE = 224
_SOURCE = "facebook/dinov2-small@ed25f3a31f01632728cabb09d1542f84ab7b0056"


def dinov2(factory: LayerFactory, x: Tensor, num_classes: int, **sizes: float) -> Tensor:
    """Builds a DINOv2. `sizes` are the arguments of `vit.encoder`."""
    tokens = vit.encoder(factory, x, layer_scale=True, **sizes)[-1]  # type: ignore[arg-type]
    patches = vit.patch_tokens(factory, tokens, "patch_tokens")
    mean = factory.layer(keras.layers.GlobalAveragePooling2D, "mean_patch")(patches)
    join = factory.layer(keras.layers.Concatenate, "features")
    return factory.dense(join([vit.class_token(factory, tokens), mean]), HEAD, num_classes)


def multipool(factory: LayerFactory, x: Tensor, num_classes: int) -> Tensor:
    """DINOv2-small with more for its head to see, for when the network stays frozen.

    The strongest patches show a small defect, and the quarters of the image tell left from right.
    Earlier blocks have the plain shapes that the last ones abstract from.
    """
    layers = keras.layers
    size = _working_size(x.shape[1:3])
    if size != tuple(x.shape[1:3]):
        x = layers.Resizing(*size, name="enlarge", dtype="float32")(x)
    tokens = vit.encoder(factory, x, patch=_PATCH, layer_scale=True)
    rows, columns = (side // _PATCH for side in size)

    def grid(block: int) -> Tensor:
        name = f"tap{block}"
        plain = {"epsilon": 1e-6, "center": False, "scale": False}
        y = factory.layer(layers.LayerNormalization, f"{name}_norm", **plain)(tokens[block])
        y = vit.patch_tokens(factory, y, f"{name}_patches")
        return factory.layer(layers.Reshape, f"{name}_grid", (rows, columns, y.shape[-1]))(y)

    quarters = factory.layer(layers.AveragePooling2D, "quarters", (rows // 2, columns // 2))(
        grid(7)
    )
    whole = factory.layer(layers.AveragePooling2D, "mean_quarter", 2)(quarters)
    layout = factory.layer(layers.Subtract, "quarter_differences")([quarters, whole])
    last = vit.patch_tokens(factory, tokens[-1], "patch_tokens")
    parts = [
        vit.class_token(factory, tokens[-1]),
        factory.layer(layers.GlobalAveragePooling2D, "mean_patch")(last),
        factory.layer(layers.GlobalMaxPooling2D, "strongest_patch")(last),
        factory.layer(layers.GlobalMaxPooling2D, "strongest_early_patch")(grid(5)),
        factory.layer(layers.Flatten, "layout")(layout),
    ]
    return factory.dense(factory.layer(layers.Concatenate, "features")(parts), HEAD, num_classes)


def _working_size(image_size: Sequence[int]) -> tuple[int, ...]:
    """Rounds an image's size up for good features, in its shape, to even numbers of patches."""
    scale = max(_LEAST_SIDE / math.sqrt(math.prod(image_size)), 1)
    return tuple(-(-round(side * scale) // _STEP) * _STEP for side in image_size)


def _multipool_weights(tensors: Weights, image_size: Sequence[int]) -> Weights:
    return vit.from_pytorch(tensors, _working_size(image_size))


def from_pytorch(
    tensors: Weights, image_size: Sequence[int], trained_size: Sequence[int] | None = None
) -> Weights:
    """Converts as `vit.from_pytorch` does, and widens a head that saw the class token alone."""
    weights = vit.from_pytorch(tensors, image_size, trained_size)
    width = weights["patches/kernel"].shape[-1]
    if len(weights.get(f"{HEAD}/kernel", ())) == width:
        weights[f"{HEAD}/kernel"] = np.pad(weights[f"{HEAD}/kernel"], ((0, width), (0, 0)))
    return weights


_small = partial(dinov2, patch=_PATCH)
SPECS = [
    published_spec("dinov2_small", _small, _PATCH, _SOURCE, from_pytorch),
    # It enlarges a small image, so no map is smaller than that.
    replace(published_spec(MULTIPOOL, multipool, 4, _SOURCE, _multipool_weights), size_step=_STEP),
]
