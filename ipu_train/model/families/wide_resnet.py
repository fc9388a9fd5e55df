"""Wide ResNets (Zagoruyko and Komodakis, 2016), whose blocks start with the norm."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING

from ipu_train.lazy import keras
from ipu_train.model.spec import ModelSpec, Tensor

if TYPE_CHECKING:
    from ipu_train.model.layers.factory import LayerFactory

_HEAD = "fc_layer"


def wide_resnet(
    factory: LayerFactory, x: Tensor, num_classes: int, blocks_per_stage: int, widening: int
) -> Tensor:
    x = factory.conv(x, "conv1_conv", 16, 3)
    for stage, width in enumerate((16, 32, 64), 2):
        for block in range(1, blocks_per_stage + 1):
            stride = 2 if block == 1 and stage > 2 else 1
            x = _block(factory, x, f"conv{stage}_block{block}", width * widening, stride)
    x = factory.relu(factory.norm(x, "post_bn"), "post_relu")
    x = factory.layer(keras.layers.GlobalAveragePooling2D, "avg_pool")(x)
    return factory.dense(x, _HEAD, num_classes)


def _block(factory: LayerFactory, x: Tensor, name: str, width: int, stride: int) -> Tensor:
    y = factory.relu(factory.norm(x, f"{name}_1_bn"), f"{name}_1_relu")
    if x.shape[-1] != width:
        x = factory.conv(y, f"{name}_0_conv", width, 1, stride)
    y = factory.conv(y, f"{name}_1_conv", width, 3, stride)
    y = factory.relu(factory.norm(y, f"{name}_2_bn"), f"{name}_2_relu")
    return factory.add(x, factory.conv(y, f"{name}_2_conv", width, 3), f"{name}_out")


SPECS = [
    ModelSpec(
        "wide_resnet16_4", partial(wide_resnet, blocks_per_stage=2, widening=4), _HEAD, lambda _: 4
    )
]
