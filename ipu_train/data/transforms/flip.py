"""Mirroring half of the images from left to right."""

from __future__ import annotations

from dataclasses import dataclass

from ipu_train.config.option import option
from ipu_train.config.values import boolean
from ipu_train.data.transforms.base import FLIP, GEOMETRY, BatchTransform, Stream
from ipu_train.lazy import tf


@dataclass(frozen=True)
class Flip(BatchTransform):
    flip: bool | None = option(
        None,
        boolean,
        "Mirror half the training images left to right. By default on only for CIFAR and imagenet.",
    )
    alternate_flips: bool = option(
        False,
        boolean,
        "With flip, mirror each image every second epoch, so a short run sees both sides.",
    )

    @property
    def stream(self) -> Stream:  # type: ignore[override]
        return Stream(5, FLIP + 1, alternates=True) if self.alternate_flips else GEOMETRY

    def apply(
        self, images: tf.Tensor, targets: tf.Tensor, draws: tf.Tensor, num_classes: int
    ) -> tuple[tf.Tensor, tf.Tensor]:
        # Choosing between whole images is much faster than gathering pixels.
        both = tf.concat([images, tf.reverse(images, [2])], 0)
        count = images.shape[0]
        chosen = tf.range(count) + tf.where(draws[:, FLIP] < 0.5, count, 0)
        return tf.gather(both, chosen), targets
