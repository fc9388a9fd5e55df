"""Mixup (Zhang et al., 2018): a weighted mean of two images, and of their targets."""

from __future__ import annotations

from dataclasses import dataclass

from ipu_train.config.option import option
from ipu_train.config.values import number
from ipu_train.data.transforms.base import Stream
from ipu_train.data.transforms.mixing import Mix, symmetric_beta
from ipu_train.lazy import tf


@dataclass(frozen=True)
class Mixup(Mix):
    stream = Stream(3, 3)

    mixup: float = option(
        0.0,
        number(),
        "Mixup's alpha, such as 0.2: blend pairs of images and their targets. 0 is off.",
    )

    def partner_weights(
        self, draws: tf.Tensor, height: int, width: int
    ) -> tuple[tf.Tensor, tf.Tensor]:
        share = symmetric_beta(self.mixup, draws)[:, None]
        return tf.tile(share, [1, height]), tf.ones([draws.shape[0], width], tf.float64)
