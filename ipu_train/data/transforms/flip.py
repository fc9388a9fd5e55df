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
        # Choosing between whole images is much faster than gathering pixels.
        both, count = tf.concat([images, tf.reverse(images, [2])], 0), images.shape[0]
        chosen = tf.range(count) + count * tf.cast(draws[:, FLIP] < 0.5, tf.int32)
        return tf.gather(both, chosen), targets
