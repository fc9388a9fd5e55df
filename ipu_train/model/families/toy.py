"""Two convolutions and a dense layer, with or without norms."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING

from ipu_train.lazy import keras
from ipu_train.model.spec import ModelSpec, Tensor

if TYPE_CHECKING:
    from ipu_train.model.layers.factory import LayerFactory


def toy_model(factory: LayerFactory, x: Tensor, num_classes: int, normalized: bool) -> Tensor:
    for index, width in enumerate((16, 32)):
        x = factory.conv(x, f"conv2d_{index}", width, 3)
        if normalized:
            x = factory.norm(x, f"bn_{index}")
        x = factory.relu(x, f"relu_{index}")
        x = factory.layer(keras.layers.MaxPooling2D, f"pool_{index}")(x)
    return factory.dense(factory.layer(keras.layers.Flatten, "flatten")(x), _HEAD, num_classes)


_HEAD = "dense"
SPECS = [
    ModelSpec(name, partial(toy_model, normalized=normalized), _HEAD, lambda _: 2)
    for name, normalized in (("toy_model", False), ("toy_model_bn", True))
]
