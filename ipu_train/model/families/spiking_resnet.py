"""A spiking ResNet with threshold-dependent batch norm (Zheng et al., 2021)."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Iterable, Sequence

from ipu_train import arguments
from ipu_train.config.option import option
from ipu_train.config.values import ListOf, integer, mapping, number, positive
from ipu_train.errors import UserError
from ipu_train.lazy import keras, np, tf
from ipu_train.model.spec import LayerStatistic, ModelSpec, NormLayer, Tensor

if TYPE_CHECKING:
    from ipu_train.model.layers.factory import LayerFactory

_HEAD = "fc_layer"
_WIDTHS = (64, 128, 256)
# The two arms of a residual sum together have the variance of one plain layer.
_ARM_ALPHA = 1 / math.sqrt(2)
_AVX2_CHANNELS = 8


@dataclass(frozen=True)
class SpikingSettings:
    spiking_params: dict[str, object] | None = option(
        None,
        mapping(
            widths=ListOf(integer(1, 4096)),
            blocks=integer(1, 64),
            time_steps=integer(1, 256),
            threshold=positive,
            decay=number(most=1),
        ),
        "For spiking_resnet: widths (64 128 256), blocks per stage (2), time_steps (6), threshold "
        "(1) and decay (0.5).",
    )

    def check(self) -> None:
        if (self.spiking_params or {}).get("widths") == ():
            raise UserError("spiking-params: widths needs an entry for each stage, but is empty.")


def spiking_resnet(
    factory: LayerFactory,
    x: Tensor,
    num_classes: int,
    widths: Sequence[int] = _WIDTHS,
    blocks: int = 2,
    time_steps: int = 6,
    threshold: float = 1.0,
    decay: float = 0.5,
) -> Tensor:
    """Builds the network, with a stage for each width. Each stage halves height and width."""
    from ipu_train.model.layers.spiking import LIF, RepeatOverTime, TimeFoldedConv2D
    from ipu_train.normalization.td_batch_norm import TdBatchNorm

    _check_norm(factory.norm_layer)
    widths = [arguments.count("Each of widths", width) for width in widths]
    if not widths:
        raise ValueError("widths needs an entry for each stage, but is empty.")

    def fire(x: Tensor, name: str) -> Tensor:
        return factory.layer(LIF, name, threshold, decay)(x)

    def current(x: Tensor, name: str, width: int, size: int, stride: int, alpha: float) -> Tensor:
        if size == 1 and x.shape[-1] < _AVX2_CHANNELS:
            # With a stride, oneDNN's AVX2 kernel gets this filter's gradient wrong.
            pool = keras.layers.AveragePooling3D
            x = factory.layer(pool, f"{name}_subsample", 1, (1, stride, stride))(x)
            stride = 1
        kind = TimeFoldedConv2D if len(x.shape) == 5 else keras.layers.Conv2D
        x = factory.conv(x, f"{name}_conv", width, size, stride, kind=kind)
        return factory.batch_norm(TdBatchNorm, f"{name}_bn", alpha, threshold)(x)

    # The image is the same at every step, and so are the stem's output and its moments.
    x = current(x, "conv1", widths[0], 3, 1, 1.0)
    x = fire(factory.layer(RepeatOverTime, "conv1_repeat", time_steps)(x), "conv1_lif")
    for stage, width in enumerate(widths, 2):
        for block in range(1, arguments.count("blocks", blocks) + 1):
            name = f"conv{stage}_block{block}"
            stride = 2 if block == 1 else 1
            y = fire(current(x, f"{name}_1", width, 3, stride, 1.0), f"{name}_1_lif")
            y = current(y, f"{name}_2", width, 3, 1, _ARM_ALPHA)
            if block == 1:
                x = current(x, f"{name}_0", width, 1, stride, _ARM_ALPHA)
            x = fire(factory.add(x, y, f"{name}_add"), f"{name}_out")
    # The head is linear, so averaging over time before it averages the logits.
    x = factory.layer(keras.layers.GlobalAveragePooling3D, "avg_pool")(x)
    return factory.dense(x, _HEAD, num_classes)


def firing_rates(model: keras.Model, batches: Iterable[tf.Tensor]) -> dict[str, float]:
    """Spikes per neuron and time step in each `LIF` layer."""
    from ipu_train.model.layers.spiking import LIF

    neurons = [layer for layer in model.layers if isinstance(layer, LIF)]
    probe = keras.Model(model.input, [layer.output for layer in neurons])
    rates = [[np.mean(spikes) for spikes in probe(images, training=False)] for images in batches]
    return {layer.name: float(rate) for layer, rate in zip(neurons, np.mean(rates, axis=0))}


def _check_norm(norm_layer: NormLayer) -> None:
    if norm_layer["name"] == "group_norm":
        raise UserError("spiking_resnet is built on batch norm: leave norm-layer group_norm out.")


SPECS = [
    ModelSpec(
        "spiking_resnet",
        spiking_resnet,
        _HEAD,
        total_stride=lambda parameters: 2 ** len(parameters.get("widths", _WIDTHS)),
        parameters=SpikingSettings,
        check_norm=_check_norm,
        statistic=LayerStatistic(
            "firing_rates", "Firing rates", "Spikes per neuron and time step", firing_rates
        ),
    )
]
