"""The toy models and the ResNets (He et al., 2015). Each maps normalized images to logits.

Recipes split pipelines at these layer names, and checkpoints store weights under them.
"""

from __future__ import annotations

from typing import Sequence

from ipu_train.compat import keras
from ipu_train.model.parts import Parts, Tensor

layers = keras.layers


def toy_model(parts: Parts, x: Tensor, num_classes: int, normalized: bool) -> Tensor:
    for index, width in enumerate((16, 32)):
        x = parts.conv(x, f"conv2d_{index}", width, 3)
        if normalized:
            x = parts.norm(x, f"bn_{index}")
        x = parts.relu(x, f"relu_{index}")
        x = parts.layer(layers.MaxPooling2D, f"pool_{index}")(x)
    return parts.dense(parts.layer(layers.Flatten, "flatten")(x), "dense", num_classes)


def cifar_resnet(parts: Parts, x: Tensor, num_classes: int, blocks_per_stage: int) -> Tensor:
    x = parts.relu(parts.norm(parts.conv(x, "conv1_conv", 16, 3), "conv1_bn"), "conv1_relu")
    for stage, width in enumerate((16, 32, 64), 2):
        for block in range(1, blocks_per_stage + 1):
            x = _cifar_block(parts, x, f"conv{stage}_block{block}", width)
    x = parts.layer(layers.GlobalAveragePooling2D, "avg_pool")(x)
    return parts.dense(x, "fc_layer", num_classes)


def _cifar_block(parts: Parts, x: Tensor, name: str, width: int) -> Tensor:
    added_channels = width - x.shape[-1]
    if added_channels:
        y = parts.conv(x, f"{name}_layer1_conv_ds", width, 3, stride=2)
        x = parts.layer(layers.AveragePooling2D, f"{name}_subsample", 1, strides=2)(x)
        # Told that channels come first, the stock layer pads the last axis: our channels.
        padding = ((0, 0), (0, added_channels))
        x = parts.layer(layers.ZeroPadding2D, f"{name}_shortcut", padding, "channels_first")(x)
    else:
        y = parts.conv(x, f"{name}_layer1_conv", width, 3)
    y = parts.relu(parts.norm(y, f"{name}_layer1_bn"), f"{name}_layer1_relu")
    y = parts.norm(parts.conv(y, f"{name}_layer2_conv", width, 3), f"{name}_layer2_bn")
    return parts.relu(parts.add(y, x, f"{name}_add"), f"{name}_post_addition_relu")


def resnet(
    parts: Parts, x: Tensor, num_classes: int, blocks: Sequence[int], bottleneck: bool
) -> Tensor:
    """Version 1.5: a bottleneck's stride is in its 3x3 convolution."""
    x = parts.layer(layers.ZeroPadding2D, "conv1_pad", 3)(x)
    x = parts.conv(x, "conv1_conv", 64, 7, stride=2, padding="valid")
    x = parts.relu(parts.norm(x, "conv1_bn"), "conv1_relu")
    x = parts.layer(layers.ZeroPadding2D, "pool1_pad", 1)(x)
    x = parts.layer(layers.MaxPooling2D, "pool1_pool", 3, strides=2)(x)
    for stage, (width, count) in enumerate(zip((64, 128, 256, 512), blocks), 2):
        for block in range(1, count + 1):
            stride = 2 if block == 1 and stage > 2 else 1
            x = _block(parts, x, f"conv{stage}_block{block}", width, stride, bottleneck)
    x = parts.layer(layers.GlobalAveragePooling2D, "avg_pool")(x)
    return parts.dense(x, "predictions", num_classes)


def _block(parts: Parts, x: Tensor, name: str, width: int, stride: int, bottleneck: bool) -> Tensor:
    if bottleneck:
        convolutions = [(width, 1, 1), (width, 3, stride), (4 * width, 1, 1)]
    else:
        convolutions = [(width, 3, stride), (width, 3, 1)]
    output_width = convolutions[-1][0]
    reshapes = stride > 1 or x.shape[-1] != output_width
    projects = reshapes or (parts.first_block_projects and name == "conv2_block1")
    y = x
    for index, (channels, size, step) in enumerate(convolutions, 1):
        last = index == len(convolutions)
        y = parts.conv(y, f"{name}_{index}_conv", channels, size, step)
        gamma = "zeros" if last and bottleneck and not projects else "ones"
        y = parts.norm(y, f"{name}_{index}_bn", gamma)
        if not last:
            y = parts.relu(y, f"{name}_{index}_relu")
    if projects:
        x = parts.norm(parts.conv(x, f"{name}_0_conv", output_width, 1, stride), f"{name}_0_bn")
    return parts.relu(parts.add(x, y, f"{name}_add"), f"{name}_out")
