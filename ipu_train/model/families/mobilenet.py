"""MobileNetV3 (Howard et al., 2019), as timm builds it."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple, Sequence

from ipu_train.lazy import keras
from ipu_train.model.families.published import HEAD, published_spec
from ipu_train.model.spec import PER_CHANNEL, Tensor, Weights
from ipu_train.model.starting.pytorch import Layers, converted

if TYPE_CHECKING:
    from ipu_train.model.layers.factory import LayerFactory


class _Block(NamedTuple):
    """An inverted residual block. With `excites`, it has a squeeze-and-excitation gate."""

    size: int
    stride: int
    expansion: float
    width: int
    excites: bool = False


class _Variant(NamedTuple):
    """The blocks of each stage. The first `relu_stages` have ReLU, and the rest hard swish."""

    stages: Sequence[Sequence[_Block]]
    relu_stages: int
    last_width: int
    features: int


_LARGE = _Variant(
    stages=(
        [_Block(3, 1, 1, 16)],
        [_Block(3, 2, 4, 24), _Block(3, 1, 3, 24)],
        [_Block(5, stride, 3, 40, excites=True) for stride in (2, 1, 1)],
        [_Block(3, 2, 6, 80), *(_Block(3, 1, expansion, 80) for expansion in (2.5, 2.3, 2.3))],
        [_Block(3, 1, 6, 112, excites=True)] * 2,
        [_Block(5, stride, 6, 160, excites=True) for stride in (2, 1, 1)],
    ),
    relu_stages=3,
    last_width=960,
    features=1280,
)
_SMALL = _Variant(
    stages=(
        [_Block(3, 2, 1, 16, excites=True)],
        [_Block(3, 2, 4.5, 24), _Block(3, 1, 3.67, 24)],
        [_Block(5, 2, 4, 40, excites=True), *[_Block(5, 1, 6, 40, excites=True)] * 2],
        [_Block(5, 1, 3, 48, excites=True)] * 2,
        [_Block(5, stride, 6, 96, excites=True) for stride in (2, 1, 1)],
    ),
    relu_stages=2,
    last_width=576,
    features=1024,
)
_BLOCK = r"blocks\.(\d)\.(\d)\."
_LAYERS: Layers = {
    r"conv_stem": "stem_conv".format,
    r"bn1": "stem_bn".format,
    _BLOCK + r"conv_dw": ("stage{}_block{}_dw_conv" + PER_CHANNEL).format,
    _BLOCK + r"conv_(pwl?)": "stage{}_block{}_{}_conv".format,
    _BLOCK + r"conv": "stage{}_block{}_conv".format,
    _BLOCK + r"bn(\d)": "stage{}_block{}_{}_bn".format,
    _BLOCK + r"se\.conv_(reduce|expand)": "stage{}_block{}_gate_{}".format,
    r"conv_head": "features_expand".format,
    r"classifier": HEAD.format,
}


def mobilenet_v3(
    factory: LayerFactory, x: Tensor, num_classes: int, small: bool = False, multiplier: float = 1.0
) -> Tensor:
    """Builds the large or the `small` MobileNetV3, with its widths times `multiplier`."""
    variant = _SMALL if small else _LARGE
    factory.symmetric_padding = True
    x = factory.conv(x, "stem_conv", 16 if multiplier < 0.75 else _rounded(16 * multiplier), 3, 2)
    x = factory.hard_swish(factory.norm(x, "stem_bn"), "stem_activation")
    for stage, blocks in enumerate(variant.stages):
        for number, block in enumerate(blocks):
            scaled = block._replace(width=_rounded(block.width * multiplier))
            x = _block(
                factory, x, f"stage{stage}_block{number}", scaled, stage < variant.relu_stages
            )
    name = f"stage{len(variant.stages)}_block0"
    x = factory.conv(x, f"{name}_conv", _rounded(variant.last_width * multiplier), 1)
    x = factory.hard_swish(factory.norm(x, f"{name}_1_bn"), f"{name}_1_activation")
    x = factory.layer(keras.layers.GlobalAveragePooling2D, "avg_pool")(x)
    x = factory.hard_swish(factory.linear(x, "features_expand", variant.features), "features")
    return factory.dense(x, HEAD, num_classes)


def _block(factory: LayerFactory, x: Tensor, name: str, block: _Block, has_relu: bool) -> Tensor:
    activate = factory.relu if has_relu else factory.hard_swish
    expands = block.expansion > 1
    # timm numbers a block's norms from 1, and has two names for its last convolution.
    depthwise, last, projection = (2, 3, "pwl") if expands else (1, 2, "pw")
    y = x
    if expands:
        y = factory.conv(y, f"{name}_pw_conv", _rounded(x.shape[-1] * block.expansion), 1)
        y = activate(factory.norm(y, f"{name}_1_bn"), f"{name}_1_activation")
    y = factory.depthwise(y, f"{name}_dw_conv", block.size, block.stride, use_bias=False)
    y = activate(factory.norm(y, f"{name}_{depthwise}_bn"), f"{name}_{depthwise}_activation")
    if block.excites:
        y = _squeeze_and_excite(factory, y, f"{name}_gate")
    y = factory.conv(y, f"{name}_{projection}_conv", block.width, 1)
    y = factory.norm(y, f"{name}_{last}_bn")
    has_shortcut = block.stride == 1 and x.shape[-1] == block.width
    return factory.add(x, y, f"{name}_add") if has_shortcut else y


def _squeeze_and_excite(factory: LayerFactory, x: Tensor, name: str) -> Tensor:
    width = x.shape[-1]
    y = factory.layer(keras.layers.GlobalAveragePooling2D, f"{name}_mean")(x)
    y = factory.relu(factory.linear(y, f"{name}_reduce", _rounded(width / 4)), f"{name}_relu")
    y = factory.hard_sigmoid(factory.linear(y, f"{name}_expand", width), f"{name}_shares")
    y = factory.layer(keras.layers.Reshape, f"{name}_map", (1, 1, width))(y)
    return factory.layer(keras.layers.Multiply, name)([x, y])


def _rounded(width: float) -> int:
    """Gives the nearest multiple of 8, or the next one if that would lose over a tenth."""
    nearest = max(8, int(width + 4) // 8 * 8)
    return nearest + 8 if nearest < 0.9 * width else nearest


def from_pytorch(tensors: Weights, _: Sequence[int]) -> Weights:
    """Renames the weights of timm's MobileNetV3 to ours."""
    return converted(tensors, _LAYERS)


_SOURCE = "timm/mobilenetv3_large_100.ra_in1k@96f46a1c52932f27492dff66c72378eb99b443a7"
SPECS = [published_spec("mobilenetv3_large", mobilenet_v3, 32, _SOURCE, from_pytorch)]
