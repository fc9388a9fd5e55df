"""What mixup and CutMix share: pairing images, choosing a method, and mixing the targets."""

from __future__ import annotations

import abc
import math
from typing import Sequence

from ipu_train.data.transforms.base import Transform
from ipu_train.lazy import tf

# The stream of every mix starts with these columns.
PRIORITY, RADIUS, ANGLE = range(3)


class Mix(Transform):
    """Mixes each image with its partner, after all other transforms."""

    distorts = True

    @abc.abstractmethod
    def partner_weights(
        self, draws: tf.Tensor, height: int, width: int
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Gives the partner's share by row and by column: float64 [images, height or width]."""


def mix_pairs(
    images: tf.Tensor, targets: tf.Tensor, mixes: Sequence[tuple[Mix, tf.Tensor]], num_classes: int
) -> tuple[tf.Tensor, tf.Tensor]:
    """Mixes images 2k and 2k + 1 and their targets, each by the mix that drew the top priority."""
    count, height, width, channels = images.shape
    chosen = tf.argmax(tf.stack([draws[:, PRIORITY] for _, draws in mixes]), 0)
    offered = zip(*(mix.partner_weights(draws, height, width) for mix, draws in mixes))
    rows, columns = (tf.gather(tf.stack(x, 1), chosen, batch_dims=1) for x in offered)
    shares = tf.cast(tf.reduce_mean(rows, 1) * tf.reduce_mean(columns, 1), tf.float32)
    partners = tf.bitwise.bitwise_xor(tf.range(count), 1)

    def mixed(values: tf.Tensor, share: tf.Tensor) -> tf.Tensor:
        return values + share * (tf.gather(values, partners) - values)

    # Broadcasting over whole rows of values is much faster than over the channels.
    column_of_value = tf.range(width * channels) // channels
    columns = tf.gather(tf.cast(columns, tf.float32), column_of_value, axis=1)
    weights = tf.cast(rows, tf.float32)[:, :, None] * columns[:, None, :]
    pixels = mixed(tf.cast(images, tf.float32), tf.reshape(weights, images.shape))
    rows_of_targets = targets if targets.dtype.is_floating else tf.one_hot(targets, num_classes)
    return tf.cast(pixels + 0.5, tf.uint8), mixed(rows_of_targets, shares[:, None])


def symmetric_beta(alpha: float, draws: tf.Tensor) -> tf.Tensor:
    """Samples Beta(alpha, alpha) for each row in float64, exactly and without rejection.

    The polar method gives Student's t with n = 2 alpha degrees of freedom, and then
    t / sqrt(n + t^2) is that beta distribution, stretched to lie between -1 and 1.
    """
    uniform = tf.cast(draws, tf.float64)
    radius = tf.sqrt(tf.math.expm1(-tf.math.log1p(-uniform[:, RADIUS]) / alpha))
    # A small alpha makes the radius infinite, which the arctangent can take.
    return (1 + tf.sin(tf.atan(radius * tf.cos(2 * math.pi * uniform[:, ANGLE])))) / 2
