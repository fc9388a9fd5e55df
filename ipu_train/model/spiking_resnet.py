"""A spiking ResNet with threshold-dependent batch norm (Zheng et al., 2021)."""

from __future__ import annotations

import math
from typing import Sequence

from ipu_train import arguments
from ipu_train.compat import keras
from ipu_train.model.parts import Parts, Tensor
from ipu_train.model.spiking_layers import LIF, RepeatOverTime

# The two arms of a residual sum together have the variance of one plain layer.
_ARM_ALPHA = 1 / math.sqrt(2)
_AVX2_CHANNELS = 8


def spiking_resnet(
    parts: Parts,
    x: Tensor,
    num_classes: int,
    widths: Sequence[int] = (64, 128, 256),
    blocks: int = 2,
    time_steps: int = 6,
    threshold: float = 1.0,
    decay: float = 0.5,
) -> Tensor:
    """Each width is a stage of `blocks` blocks, the first of which halves height and width."""
    widths = [arguments.count("Each of widths", width) for width in widths]
    if not widths:
        raise ValueError("widths needs an entry for each stage, but is empty.")

    def fire(x: Tensor, name: str) -> Tensor:
        return parts.layer(LIF, name, threshold, decay)(x)

    def current(x: Tensor, name: str, width: int, size: int, stride: int, alpha: float) -> Tensor:
        if size == 1 and x.shape[-1] < _AVX2_CHANNELS:
            # With a stride, oneDNN's AVX2 kernel gets this filter's gradient wrong.
            pool = keras.layers.AveragePooling3D
            x, stride = parts.layer(pool, f"{name}_subsample", 1, (1, stride, stride))(x), 1
        x = parts.conv(x, f"{name}_conv", width, size, stride)
        return parts.td_norm(x, f"{name}_bn", alpha, threshold)

    # The image is the same at every step, and so are the stem's output and its moments.
    x = current(x, "conv1", widths[0], 3, 1, 1.0)
    x = fire(parts.layer(RepeatOverTime, "conv1_repeat", time_steps)(x), "conv1_lif")
    for stage, width in enumerate(widths, 2):
        for block in range(1, arguments.count("blocks", blocks) + 1):
            name, stride = f"conv{stage}_block{block}", 2 if block == 1 else 1
            y = fire(current(x, f"{name}_1", width, 3, stride, 1.0), f"{name}_1_lif")
            y = current(y, f"{name}_2", width, 3, 1, _ARM_ALPHA)
            if block == 1:
                x = current(x, f"{name}_0", width, 1, stride, _ARM_ALPHA)
            x = fire(parts.add(x, y, f"{name}_add"), f"{name}_out")
    # The head is linear, so averaging over time before it averages the logits.
    x = parts.layer(keras.layers.GlobalAveragePooling3D, "avg_pool")(x)
    return parts.dense(x, "fc_layer", num_classes)
