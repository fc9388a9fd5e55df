"""Padding each image, and cropping it back to its size at a random place."""

from __future__ import annotations

from dataclasses import dataclass

from ipu_train.config.option import option
from ipu_train.config.values import Choice, integer
from ipu_train.data.transforms.base import GEOMETRY, LEFT, TOP, BatchTransform, pick
from ipu_train.lazy import tf


@dataclass(frozen=True)
class Shift(BatchTransform):
    stream = GEOMETRY

    crop_padding: int | None = option(
        None,
        integer(0, 1024),
        "Shift training images by up to this many pixels. By default 4 for CIFAR, otherwise 0.",
    )
    crop_fill: str = option(
        "black",
        Choice("black", "reflect"),
        "What crop-padding shifts in: black, or with reflect the mirrored border.",
    )

    def apply(
        self, images: tf.Tensor, targets: tf.Tensor, draws: tf.Tensor, num_classes: int
    ) -> tuple[tf.Tensor, tf.Tensor]:
        pad = self.crop_padding or 0
        offsets = pick(draws, 2 * pad + 1)
        rows = offsets[:, TOP, None] + tf.range(images.shape[1])
        columns = offsets[:, LEFT, None] + tf.range(images.shape[2])
        if self.crop_fill == "black":
            images = tf.pad(images, [[0, 0], [pad, pad], [pad, pad], [0, 0]])
        else:
            rows, columns = map(_reflected, (rows - pad, columns - pad), images.shape[1:3])
        shifted = tf.gather(images, rows, axis=1, batch_dims=1)
        return tf.gather(shifted, columns, axis=2, batch_dims=1), targets


def _reflected(places: tf.Tensor, length: int) -> tf.Tensor:
    last = length - 1
    return last - tf.abs(places % (2 * last) - last)
