"""Threshold-dependent batch norm (Zheng et al., 2021), for spiking networks."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from ipu_train import arguments
from ipu_train.compat import keras
from ipu_train.normalization.batch_norm import BatchNormIPU


@keras.utils.register_keras_serializable("ipu_train")
class TdBatchNorm(BatchNormIPU):
    """`gamma * alpha * threshold * (x - mean) / sqrt(variance + epsilon) + beta`.

    The moments are taken jointly over batch, time and space, and are deferred as in
    `BatchNormIPU`, whose other arguments and weights it has.
    """

    def __init__(self, alpha: float = 1.0, threshold: float = 1.0, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.alpha = arguments.positive("alpha", alpha)
        self.threshold = arguments.positive("threshold", threshold)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "alpha": self.alpha, "threshold": self.threshold}

    def scale_and_offset(self) -> tuple[tf.Tensor, tf.Tensor]:
        gamma, beta = super().scale_and_offset()
        return gamma * (self.alpha * self.threshold), beta
