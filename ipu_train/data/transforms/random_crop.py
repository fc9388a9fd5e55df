"""The random resized crop: a part of each image, of 3/4 to 4/3 of the input's aspect."""

from __future__ import annotations

import math
from dataclasses import dataclass

from ipu_train.config.option import option
from ipu_train.config.values import boolean, number
from ipu_train.data.preprocessing import Preprocessing, whole_pixels
from ipu_train.data.transforms.base import AREA, ASPECT, GEOMETRY, LEFT, TOP, Crop, pick
from ipu_train.lazy import tf

_WIDEST_ASPECT = 4 / 3


@dataclass(frozen=True)
class RandomCrop(Crop):
    stream = GEOMETRY

    random_crop: bool | None = option(
        None,
        boolean,
        "Train on a random part of each image. By default on only for imagenet, unless image-fit "
        "is squeeze.",
    )
    min_crop_area: float = option(
        0.05, number(0.001, 1), "The smallest fraction of an image that random-crop keeps."
    )

    def crop(self, image: tf.Tensor, draws: tf.Tensor, preprocessing: Preprocessing) -> tf.Tensor:
        extent = tf.shape(image)[:2]
        share = self.min_crop_area + (1 - self.min_crop_area) * draws[AREA]
        area = share * tf.reduce_prod(tf.cast(extent, tf.float32))
        aspect = tf.exp((2 * draws[ASPECT] - 1) * math.log(_WIDEST_ASPECT))
        aspect *= preprocessing.width / preprocessing.height
        sides = tf.sqrt(tf.stack([area / aspect, area * aspect]))
        # Shrinking both sides to fit keeps the aspect.
        sides *= tf.minimum(tf.reduce_min(tf.cast(extent, tf.float32) / sides), 1.0)
        height, width = tf.unstack(tf.minimum(whole_pixels(sides), extent))
        top = pick(draws[TOP], extent[0] - height + 1)
        left = pick(draws[LEFT], extent[1] - width + 1)
        return preprocessing.resized(image[top : top + height, left : left + width])
