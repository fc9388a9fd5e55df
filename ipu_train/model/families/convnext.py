"""ConvNeXt (Liu et al., 2022)."""

from __future__ import annotations

from typing import TYPE_CHECKING, Sequence

from ipu_train.lazy import keras
from ipu_train.model.families.published import HEAD, published_spec
from ipu_train.model.spec import PER_CHANNEL, Tensor, Weights
from ipu_train.model.starting.pytorch import Layers, converted

if TYPE_CHECKING:
    from ipu_train.model.layers.factory import LayerFactory

_STAGE = r"(?:encoder\.)?stages\.(\d)\."
_BLOCK = _STAGE + r"(?:blocks|layers)\.(\d+)\."
_LAYERS: Layers = {
    r"stem\.0|embeddings\.patch_embeddings": "stem".format,
    r"stem\.1|embeddings\.layernorm": "stem_norm".format,
    _STAGE + r"(?:downsample|downsampling_layer)\.0": "stage{}_norm".format,
    _STAGE + r"(?:downsample|downsampling_layer)\.1": "stage{}_downsample".format,
    _BLOCK + r"(?:conv_dw|dwconv)": ("stage{}_block{}_conv" + PER_CHANNEL).format,
    _BLOCK + r"(?:norm|layernorm)": "stage{}_block{}_norm".format,
    _BLOCK + r"(?:mlp\.fc1|pwconv1)": "stage{}_block{}_expand".format,
    _BLOCK + r"(?:mlp\.fc2|pwconv2)": "stage{}_block{}_reduce".format,
    _BLOCK + r"(?:gamma|layer_scale_parameter)": ("stage{}_block{}_scale" + PER_CHANNEL).format,
    r"head\.norm|layernorm": "final_norm".format,
    r"head\.fc|classifier": HEAD.format,
}


def convnext(
    factory: LayerFactory,
    x: Tensor,
    num_classes: int,
    blocks: Sequence[int] = (3, 3, 9, 3),
    widths: Sequence[int] = (96, 192, 384, 768),
    patch: int = 4,
    layer_scale: bool = True,
    epsilon: float = 1e-6,
    final_epsilon: float = 1e-6,
) -> Tensor:
    """Builds a ConvNeXt. The defaults are those of ConvNeXt-Tiny."""
    x = factory.layer_norm(factory.patches(x, "stem", widths[0], patch), "stem_norm", epsilon)
    for stage, (width, count) in enumerate(zip(widths, blocks)):
        if stage:
            x = factory.layer_norm(x, f"stage{stage}_norm", epsilon)
            x = factory.patches(x, f"stage{stage}_downsample", width, 2)
        for name in (f"stage{stage}_block{block}" for block in range(count)):
            y = factory.depthwise(x, f"{name}_conv", 7)
            y = factory.mlp(factory.layer_norm(y, f"{name}_norm", epsilon), name, 4 * width)
            if layer_scale:
                y = factory.layer_scale(y, f"{name}_scale", 1e-6)
            x = factory.add(x, y, f"{name}_add")
    x = factory.layer(keras.layers.GlobalAveragePooling2D, "avg_pool")(x)
    return factory.dense(factory.layer_norm(x, "final_norm", final_epsilon), HEAD, num_classes)


def from_pytorch(tensors: Weights, _: Sequence[int]) -> Weights:
    """Renames the weights of timm's or `transformers`' ConvNeXt to ours."""
    return converted(tensors, _LAYERS)


_SOURCE = "timm/convnext_tiny.fb_in22k_ft_in1k@bc48a87f119bae1b06418f5340bfa97ef75d4609"
SPECS = [published_spec("convnext_tiny", convnext, 32, _SOURCE, from_pytorch)]
