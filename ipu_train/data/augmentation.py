"""Bringing pictures to the model's input size, plainly or with random crops and flips.

Randomness comes only from `draws`, uniform numbers that belong to an example's place in the run.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

NUM_DRAWS = 5
_FLIP, _TOP, _LEFT, _AREA, _ASPECT = range(NUM_DRAWS)
_WIDEST_ASPECT = 4 / 3


@dataclass(frozen=True)
class Framing:
    height: int
    width: int
    centre_share: float | None = None
    crop_padding: int = 0
    min_crop_area: float = 1.0
    flip: bool = False

    def framed(self, pictures: tf.Tensor) -> tf.Tensor:
        """What validation, prediction and an exported model see of one picture or a batch."""
        if self.centre_share is not None:
            pictures = reduced(pictures, self.height)
            extent = tf.shape(pictures)[-3:-1]
            side = _pixels(tf.cast(tf.reduce_min(extent), tf.float32) * self.centre_share)
            top, left = tf.unstack((extent - side) // 2)
            pictures = pictures[..., top : top + side, left : left + side, :]
        return self.resized(pictures)

    def resized(self, pictures: tf.Tensor) -> tf.Tensor:
        size = (self.height, self.width)
        if tuple(pictures.shape[-3:-1]) == size:
            return pictures
        return _resize(pictures, size)

    def shifted_and_flipped(self, images: tf.Tensor, draws: tf.Tensor) -> tf.Tensor:
        """Pads a batch with black, and crops and mirrors each image, in two gathers."""
        pad = self.crop_padding
        if not pad and not self.flip:
            return images
        offsets = _pick(draws, 2 * pad + 1)
        rows = offsets[:, _TOP, None] + tf.range(self.height)
        columns = offsets[:, _LEFT, None] + tf.range(self.width)
        if self.flip:
            columns = tf.where(draws[:, _FLIP, None] < 0.5, columns[:, ::-1], columns)
        padded = tf.pad(images, [[0, 0], [pad, pad], [pad, pad], [0, 0]])
        return tf.gather(
            tf.gather(padded, rows, axis=1, batch_dims=1), columns, axis=2, batch_dims=1
        )

    def random_crop(self, picture: tf.Tensor, draws: tf.Tensor) -> tf.Tensor:
        """A random part of one picture, of aspect 3/4 to 4/3, resized and perhaps mirrored."""
        extent = tf.shape(picture)[:2]
        share = self.min_crop_area + (1 - self.min_crop_area) * draws[_AREA]
        area = share * tf.reduce_prod(tf.cast(extent, tf.float32))
        aspect = tf.exp((2 * draws[_ASPECT] - 1) * math.log(_WIDEST_ASPECT))
        sides = tf.sqrt(tf.stack([area / aspect, area * aspect]))
        # Shrinking both sides to fit keeps the aspect.
        sides *= tf.minimum(tf.reduce_min(tf.cast(extent, tf.float32) / sides), 1.0)
        height, width = tf.unstack(tf.minimum(_pixels(sides), extent))
        top = _pick(draws[_TOP], extent[0] - height + 1)
        left = _pick(draws[_LEFT], extent[1] - width + 1)
        image = self.resized(picture[top : top + height, left : left + width])
        return tf.where(draws[_FLIP] < 0.5, image[:, ::-1], image) if self.flip else image


def reduced(pictures: tf.Tensor, input_size: int) -> tf.Tensor:
    """Limits the shorter side to twice the model's input: enough to crop, and cheap to keep."""
    extent = tf.cast(tf.shape(pictures)[-3:-1], tf.float32)
    shrink = 2 * input_size / tf.reduce_min(extent)
    return tf.cond(
        shrink < 1, lambda: _resize(pictures, _pixels(extent * shrink)), lambda: pictures
    )


def _resize(pictures: tf.Tensor, size: Any) -> tf.Tensor:
    resized = tf.round(tf.image.resize(pictures, size, antialias=True))
    return tf.cast(tf.clip_by_value(resized, 0, 255), pictures.dtype)


def _pick(draws: tf.Tensor, choices: tf.Tensor | int) -> tf.Tensor:
    return tf.minimum(tf.cast(draws * tf.cast(choices, tf.float32), tf.int32), choices - 1)


def _pixels(length: tf.Tensor) -> tf.Tensor:
    return tf.maximum(tf.cast(tf.round(length), tf.int32), 1)
