"""Random erasing (Zhong et al., 2020): filling a box of the image with noise."""

from __future__ import annotations

import math
from dataclasses import dataclass

from ipu_train.config.option import option
from ipu_train.config.values import number
from ipu_train.data.preprocessing import whole_pixels
from ipu_train.data.transforms.base import BatchTransform, Stream, is_long, pick
from ipu_train.lazy import tf

CHANCE, AREA, ASPECT, TOP, LEFT, SEED = range(6)

_AREAS = (0.02, 1 / 3)
_NARROWEST_ASPECT = 0.3
# About standard normal, once ImageNet's mean and standard deviation have normalized it.
_NOISE_MEAN = 0.449 * 255
_NOISE_DEVIATION = 0.226 * 255


@dataclass(frozen=True)
class RandomErasing(BatchTransform):
    stream = Stream(2, SEED + 2)
    distorts = True

    random_erasing: float = option(
        0.0, number(0, 1), "The probability of filling a random box with noise, such as 0.25."
    )

    def apply(
        self, images: tf.Tensor, targets: tf.Tensor, draws: tf.Tensor, num_classes: int
    ) -> tuple[tf.Tensor, tf.Tensor]:
        _, height, width, channels = images.shape
        erased = tf.where(draws[:, CHANCE] < self.random_erasing)
        own = tf.gather_nd(draws, erased)
        rows, columns = _boxes(own, height, width)
        columns = tf.gather(columns, tf.range(width * channels) // channels, axis=1)
        inside = tf.reshape(rows[:, :, None] & columns[:, None, :], [-1, height, width, channels])
        filled = tf.where(inside, _noise(own, images.shape[1:]), tf.gather_nd(images, erased))
        return tf.tensor_scatter_nd_update(images, erased, filled), targets


def _boxes(draws: tf.Tensor, height: int, width: int) -> tuple[tf.Tensor, tf.Tensor]:
    """Which rows and which columns each image's box covers."""
    uniform = tf.cast(draws, tf.float64)
    area = (_AREAS[0] + (_AREAS[1] - _AREAS[0]) * uniform[:, AREA]) * (height * width)
    aspect = tf.exp((1 - 2 * uniform[:, ASPECT]) * math.log(_NARROWEST_ASPECT))
    aspect *= height / width if is_long(height, width) else 1

    def covered(length: int, squared_side: tf.Tensor, start_draws: tf.Tensor) -> tf.Tensor:
        side = tf.minimum(whole_pixels(tf.sqrt(squared_side)), length - 1)
        offsets = tf.range(length) - pick(start_draws, length - side + 1)[:, None]
        return (offsets >= 0) & (offsets < side[:, None])

    rows = covered(height, area * aspect, draws[:, TOP])
    return rows, covered(width, area / aspect, draws[:, LEFT])


def _noise(draws: tf.Tensor, shape: tf.TensorShape) -> tf.Tensor:
    """Draws each image's noise from a seed of its own, so that no layout changes it."""
    seeds = tf.bitcast(draws[:, SEED:], tf.int32)
    normal = tf.map_fn(
        lambda seed: tf.random.stateless_normal(shape, seed),
        seeds,
        fn_output_signature=tf.TensorSpec(shape),
    )
    values = normal * _NOISE_DEVIATION + (_NOISE_MEAN + 0.5)
    return tf.cast(tf.clip_by_value(values, 0, 255), tf.uint8)
