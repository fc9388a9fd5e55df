"""The ResNets for ImageNet (He et al., 2015), with timm's weights (Wightman et al., 2021)."""

from __future__ import annotations

import re
from functools import partial
from typing import TYPE_CHECKING, Any, Mapping, Sequence

from ipu_train.lazy import keras, np
from ipu_train.model.spec import ModelSpec, Tensor

if TYPE_CHECKING:
    from ipu_train.model.architecture import Architecture
    from ipu_train.model.layers.factory import LayerFactory
    from ipu_train.model.starting.fitting import StartingWeights

_HEAD = "predictions"
_NORM_WEIGHTS = {
    "weight": "gamma",
    "bias": "beta",
    "running_mean": "moving_mean",
    "running_var": "moving_variance",
}
_LAYERS = {"conv1": "conv1_conv", "bn1": "conv1_bn", "fc": _HEAD}
_SHORTCUT = {"downsample.0": "conv0", "downsample.1": "bn0"}


def resnet(
    factory: LayerFactory, x: Tensor, num_classes: int, blocks: Sequence[int], bottleneck: bool
) -> Tensor:
    """Version 1.5: a bottleneck's stride is in its 3x3 convolution."""
    x = factory.layer(keras.layers.ZeroPadding2D, "conv1_pad", 3)(x)
    x = factory.conv(x, "conv1_conv", 64, 7, stride=2, padding="valid")
    x = factory.relu(factory.norm(x, "conv1_bn"), "conv1_relu")
    x = factory.layer(keras.layers.ZeroPadding2D, "pool1_pad", 1)(x)
    x = factory.layer(keras.layers.MaxPooling2D, "pool1_pool", 3, strides=2)(x)
    for stage, (width, count) in enumerate(zip((64, 128, 256, 512), blocks), 2):
        for block in range(1, count + 1):
            stride = 2 if block == 1 and stage > 2 else 1
            x = _block(factory, x, f"conv{stage}_block{block}", width, stride, bottleneck)
    x = factory.layer(keras.layers.GlobalAveragePooling2D, "avg_pool")(x)
    return factory.dense(x, _HEAD, num_classes)


def _block(
    factory: LayerFactory, x: Tensor, name: str, width: int, stride: int, bottleneck: bool
) -> Tensor:
    if bottleneck:
        convolutions = [(width, 1, 1), (width, 3, stride), (4 * width, 1, 1)]
    else:
        convolutions = [(width, 3, stride), (width, 3, 1)]
    output_width = convolutions[-1][0]
    reshapes = stride > 1 or x.shape[-1] != output_width
    projects = reshapes or (factory.first_block_projects and name == "conv2_block1")
    y = x
    for index, (channels, size, step) in enumerate(convolutions, 1):
        last = index == len(convolutions)
        y = factory.conv(y, f"{name}_{index}_conv", channels, size, step)
        gamma = "zeros" if last and bottleneck and not projects else "ones"
        y = factory.norm(y, f"{name}_{index}_bn", gamma)
        if not last:
            y = factory.relu(y, f"{name}_{index}_relu")
    if projects:
        x = factory.norm(factory.conv(x, f"{name}_0_conv", output_width, 1, stride), f"{name}_0_bn")
    return factory.relu(factory.add(x, y, f"{name}_add"), f"{name}_out")


def _imagenet_weights(repository: str, _: Architecture) -> StartingWeights:
    from ipu_train.model.starting import hub
    from ipu_train.model.starting.fitting import StartingWeights

    conventions = {"pixel_norm": "imagenet", "symmetric_padding": True}
    return StartingWeights("imagenet", from_timm(hub.download(repository)), conventions)


def from_timm(tensors: Mapping[str, np.ndarray]) -> dict[str, Any]:
    weights = {}
    for key, values in tensors.items():
        module, _, kind = key.rpartition(".")
        if kind == "num_batches_tracked":
            continue
        layer = _layer_name(module)
        if layer.endswith("_bn"):
            weights[f"{layer}/{_NORM_WEIGHTS[kind]}"] = values
        elif kind == "bias":
            weights[f"{layer}/bias"] = values
        else:
            # PyTorch puts output and input channels first, Keras last and the other way round.
            weights[f"{layer}/kernel"] = np.moveaxis(values, (0, 1), (-1, -2))
    return weights


def _layer_name(module: str) -> str:
    if module in _LAYERS:
        return _LAYERS[module]
    stage, block, part = re.findall(r"layer(\d)\.(\d+)\.(.+)", module)[0]
    part = _SHORTCUT.get(part, part)
    return f"conv{int(stage) + 1}_block{int(block) + 1}_{part[-1]}_{part[:-1]}"


def _spec(name: str, blocks: Sequence[int], bottleneck: bool, in_timm: bool) -> ModelSpec:
    build = partial(resnet, blocks=blocks, bottleneck=bottleneck)
    pretrained = partial(_imagenet_weights, f"timm/{name}.a1_in1k") if in_timm else None
    return ModelSpec(name, build, _HEAD, lambda _: 32, pretrained=pretrained)


SPECS = [
    _spec("resnet18", (2, 2, 2, 2), bottleneck=False, in_timm=True),
    _spec("resnet34", (3, 4, 6, 3), bottleneck=False, in_timm=False),
    _spec("resnet50", (3, 4, 6, 3), bottleneck=True, in_timm=True),
]
