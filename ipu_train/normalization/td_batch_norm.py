"""Threshold-dependent batch norm (Zheng et al., 2021), for spiking networks."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from ipu_train import arguments
from ipu_train.compat import keras
from ipu_train.normalization.batch_norm import BatchNormIPU


@keras.utils.register_keras_serializable("ipu_train")
class TdBatchNorm(BatchNormIPU):
    """Threshold-dependent batch norm, for the inputs of spiking neurons.

    It gives `gamma * alpha * threshold * (x - mean) / sqrt(variance + epsilon) + beta`. The moments
    are taken over batch, time and space together, and are deferred as in `BatchNormIPU`.

    Args:
        alpha: A further factor. Use `1 / sqrt(n)` where `n` branches are summed.
        threshold: The firing threshold of the neurons that follow.
        **kwargs: Those of `BatchNormIPU`.

    Example:
        currents = keras.Input((4, 8, 8, 16))  # Time steps, height, width and channels.
        spikes = ipu_train.LIF(threshold=0.5)(ipu_train.TdBatchNorm(threshold=0.5)(currents))
    """

    def __init__(self, alpha: float = 1.0, threshold: float = 1.0, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.alpha = arguments.positive("alpha", alpha)
        self.threshold = arguments.positive("threshold", threshold)

    def get_config(self) -> dict[str, object]:
        return {**super().get_config(), "alpha": self.alpha, "threshold": self.threshold}

    def scale_and_offset(self) -> tuple[tf.Tensor, tf.Tensor]:
        gamma, beta = super().scale_and_offset()
        return gamma * (self.alpha * self.threshold), beta
