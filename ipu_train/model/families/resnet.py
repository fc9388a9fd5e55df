"""The ResNets for ImageNet (He et al., 2015), with timm's weights (Wightman et al., 2021)."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Sequence

from ipu_train.lazy import keras
from ipu_train.model.families.published import published_weights
from ipu_train.model.spec import ModelSpec, PublishedWeights, Tensor, Weights
from ipu_train.model.starting import hub
from ipu_train.model.starting.pytorch import Layers, converted

if TYPE_CHECKING:
    from ipu_train.model.layers.factory import LayerFactory

_HEAD = "predictions"
_STAGE = r"encoder\.stages\.(\d)\.layers\.(\d+)"
_KINDS = {"convolution": "conv", "normalization": "bn", "0": "conv", "1": "bn"}
_LAYERS: Layers = {
    r"(conv|bn)1": "conv1_{}".format,
    r"layer(\d)\.(\d+)\.(conv|bn)(\d)": lambda s, b, kind, n: _name(int(s) - 1, b, n, kind),
    r"layer(\d)\.(\d+)\.downsample\.([01])": lambda s, b, kind: _name(int(s) - 1, b, 0, kind),
    r"embedder\.embedder\.(\w+)": lambda kind: f"conv1_{_KINDS[kind]}",
    _STAGE + r"\.layer\.(\d)\.(\w+)": lambda s, b, n, kind: _name(s, b, int(n) + 1, kind),
    _STAGE + r"\.shortcut\.(\w+)": lambda s, b, kind: _name(s, b, 0, kind),
    r"fc|classifier\.1": _HEAD.format,
}


def resnet(
    factory: LayerFactory,
    x: Tensor,
    num_classes: int,
    blocks: Sequence[int],
    bottleneck: bool,
    widths: Sequence[int] = (64, 128, 256, 512),
    stem_width: int = 64,
) -> Tensor:
    """Builds a ResNet of version 1.5, in which a bottleneck's stride is in its 3x3 convolution."""
    x = factory.layer(keras.layers.ZeroPadding2D, "conv1_pad", 3)(x)
    x = factory.conv(x, "conv1_conv", stem_width, 7, stride=2, padding="valid")
    x = factory.relu(factory.norm(x, "conv1_bn"), "conv1_relu")
    x = factory.layer(keras.layers.ZeroPadding2D, "pool1_pad", 1)(x)
    x = factory.layer(keras.layers.MaxPooling2D, "pool1_pool", 3, strides=2)(x)
    for stage, (width, count) in enumerate(zip(widths, blocks), 2):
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


def _imagenet_weights(source: str, image_size: Sequence[int], _: object) -> PublishedWeights:
    found = published_weights(hub.locate(source), from_pytorch, image_size)
    conventions = {"pixel_norm": "imagenet", "symmetric_padding": True}
    return found._replace(source="imagenet", conventions=conventions)


def from_pytorch(tensors: Weights, _: Sequence[int]) -> Weights:
    """Renames the weights of timm's or `transformers`' ResNet to ours."""
    return converted(tensors, _LAYERS)


def _name(stage: int | str, block: str, index: int | str, kind: str) -> str:
    """Names a layer of a block, given PyTorch's `stage` and `block`, which count from 0."""
    return f"conv{int(stage) + 2}_block{int(block) + 1}_{index}_{_KINDS.get(kind, kind)}"


def _spec(name: str, blocks: Sequence[int], bottleneck: bool) -> ModelSpec:
    build = partial(resnet, blocks=blocks, bottleneck=bottleneck)
    pretrained = partial(_imagenet_weights, _SOURCES[name]) if name in _SOURCES else None
    return ModelSpec(name, build, _HEAD, lambda _: 32, pretrained=pretrained)


_SOURCES = {
    "resnet18": "timm/resnet18.a1_in1k@491b427b45c94c7fb0e78b5474cc919aff584bbf",
    "resnet50": "timm/resnet50.a1_in1k@767268603ca0cb0bfe326fa87277f19c419566ef",
}
SPECS = [
    _spec("resnet18", (2, 2, 2, 2), bottleneck=False),
    _spec("resnet34", (3, 4, 6, 3), bottleneck=False),
    _spec("resnet50", (3, 4, 6, 3), bottleneck=True),
]
