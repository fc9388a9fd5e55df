"""Bringing pictures to the model's input size, for training, prediction and every export."""

from __future__ import annotations

from dataclasses import dataclass

from ipu_train.lazy import tf

#: Pillow's weights (ITU-R 601) of red, green and blue in a grey level, in 65,536ths.
LUMA = (19595, 38470, 7471)


@dataclass(frozen=True)
class Preprocessing:
    """Takes the centre square of `centre_share` of the shorter side, if given, and resizes.

    It resizes the width and then the height, as Pillow's `BILINEAR` does each. A picture that has
    the input size is taken for a prepared one, so doing this twice changes nothing. A stored run
    that is not `is_direct` reduces a picture first, and crops it at any size.
    """

    height: int
    width: int
    centre_share: float | None = None
    is_direct: bool = True

    def __call__(self, pictures: tf.Tensor) -> tf.Tensor:
        """Brings one picture or a batch to the input size."""
        if self.centre_share is not None:
            pictures = pictures if self.is_direct else reduced(pictures, self.height)
            extent = tf.shape(pictures)[-3:-1]
            side = whole_pixels(tf.cast(tf.reduce_min(extent), tf.float32) * self.centre_share)
            is_prepared = tf.reduce_all(extent == (self.height, self.width)) & self.is_direct
            kept = tf.where(is_prepared, extent, side)
            (top, left), (height, width) = tf.unstack((extent - kept) // 2), tf.unstack(kept)
            pictures = pictures[..., top : top + height, left : left + width, :]
        if not self.is_direct or tuple(pictures.shape[-3:-1]) == (self.height, self.width):
            return self.resized(pictures)
        # Pillow rounds after each axis, and rounds halves up. One level can move a probability.
        values = pictures
        for size in ((tf.shape(pictures)[-3], self.width), (self.height, self.width)):
            values = tf.floor(tf.image.resize(values, size, antialias=True) + 0.5)
        return tf.cast(tf.clip_by_value(values, 0, 255), pictures.dtype)

    def resized(self, pictures: tf.Tensor) -> tf.Tensor:
        size = (self.height, self.width)
        if tuple(pictures.shape[-3:-1]) == size:
            return pictures
        return _resize(pictures, size)


def reduced(pictures: tf.Tensor, input_size: int) -> tf.Tensor:
    """Limits the shorter side to twice the model's input: enough to crop, and cheap to keep."""
    extent = tf.cast(tf.shape(pictures)[-3:-1], tf.float32)
    shrink = 2 * input_size / tf.reduce_min(extent)
    return tf.cond(
        shrink < 1, lambda: _resize(pictures, whole_pixels(extent * shrink)), lambda: pictures
    )


def whole_pixels(length: tf.Tensor) -> tf.Tensor:
    return tf.maximum(tf.cast(tf.round(length), tf.int32), 1)


def _resize(pictures: tf.Tensor, size: tuple[int, int] | tf.Tensor) -> tf.Tensor:
    resized = tf.round(tf.image.resize(pictures, size, antialias=True))
    return tf.cast(tf.clip_by_value(resized, 0, 255), pictures.dtype)
