"""Mirroring half of the images from left to right."""

from __future__ import annotations

from dataclasses import dataclass

from ipu_train.config.option import option
from ipu_train.config.values import boolean
from ipu_train.data.transforms.base import FLIP, GEOMETRY, BatchTransform
from ipu_train.lazy import tf


@dataclass(frozen=True)
class Flip(BatchTransform):
    stream = GEOMETRY

    flip: bool | None = option(
        None,
        boolean,
        "Mirror half of the training images from left to right. By default this is on, except for "
        "MNIST and Fashion-MNIST.",
    )

    def is_on(self) -> bool:
        return bool(self.flip)

    def apply(
        self, images: tf.Tensor, targets: tf.Tensor, draws: tf.Tensor, num_classes: int
    ) -> tuple[tf.Tensor, tf.Tensor]:
        columns = tf.range(images.shape[2])
        columns = tf.where(draws[:, FLIP, None] < 0.5, columns[::-1], columns)
        return tf.gather(images, columns, axis=2, batch_dims=1), targets
