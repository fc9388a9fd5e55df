"""The ResNets for CIFAR (He et al., 2015), whose shortcuts have no weights."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING

from ipu_train.lazy import keras
from ipu_train.model.spec import ModelSpec, Tensor

if TYPE_CHECKING:
    from ipu_train.model.layers.factory import LayerFactory


def cifar_resnet(
    factory: LayerFactory, x: Tensor, num_classes: int, blocks_per_stage: int
) -> Tensor:
    x = factory.relu(factory.norm(factory.conv(x, "conv1_conv", 16, 3), "conv1_bn"), "conv1_relu")
    for stage, width in enumerate((16, 32, 64), 2):
        for block in range(1, blocks_per_stage + 1):
            x = _cifar_block(factory, x, f"conv{stage}_block{block}", width)
    x = factory.layer(keras.layers.GlobalAveragePooling2D, "avg_pool")(x)
    return factory.dense(x, _HEAD, num_classes)


def _cifar_block(factory: LayerFactory, x: Tensor, name: str, width: int) -> Tensor:
    added_channels = width - x.shape[-1]
    if added_channels:
        y = factory.conv(x, f"{name}_layer1_conv_ds", width, 3, stride=2)
        x = factory.layer(keras.layers.AveragePooling2D, f"{name}_subsample", 1, strides=2)(x)
        # Told that channels come first, the stock layer pads the last axis: our channels.
        padding = ((0, 0), (0, added_channels))
        x = factory.layer(
            keras.layers.ZeroPadding2D, f"{name}_shortcut", padding, "channels_first"
        )(x)
    else:
        y = factory.conv(x, f"{name}_layer1_conv", width, 3)
    y = factory.relu(factory.norm(y, f"{name}_layer1_bn"), f"{name}_layer1_relu")
    y = factory.norm(factory.conv(y, f"{name}_layer2_conv", width, 3), f"{name}_layer2_bn")
    return factory.relu(factory.add(y, x, f"{name}_add"), f"{name}_post_addition_relu")


_HEAD = "fc_layer"
SPECS = [
    ModelSpec(
        f"cifar_resnet{6 * n + 2}", partial(cifar_resnet, blocks_per_stage=n), _HEAD, lambda _: 4
    )
    for n in (1, 3, 5, 7, 9)
]
