"""CutMix (Yun et al., 2019): a box from another image, whose target counts by the box's area."""

from __future__ import annotations

from dataclasses import dataclass

from ipu_train.config.option import option
from ipu_train.config.values import number
from ipu_train.data.transforms.base import Stream, pick
from ipu_train.data.transforms.mixing import Mix, symmetric_beta
from ipu_train.lazy import tf

ROW = 3
COLUMN = 4


@dataclass(frozen=True)
class CutMix(Mix):
    stream = Stream(4, 5)

    cutmix: float = option(
        0.0,
        number(),
        "CutMix's alpha, such as 1: paste in a box from another image. With mixup, each image "
        "gets one of the two. 0 is off.",
    )

    def partner_weights(
        self, draws: tf.Tensor, height: int, width: int
    ) -> tuple[tf.Tensor, tf.Tensor]:
        side = tf.sqrt(symmetric_beta(self.cutmix, draws))

        def covered(length: int, centre_draws: tf.Tensor) -> tf.Tensor:
            half = tf.cast(side * length, tf.int32)[:, None] // 2
            offsets = tf.range(length) - pick(centre_draws, length)[:, None]
            return tf.cast((-half <= offsets) & (offsets < half), tf.float64)

        return covered(height, draws[:, ROW]), covered(width, draws[:, COLUMN])
