"""TrivialAugment (Müller and Hutter, 2021): one operation for each image, at a random magnitude.

The ranges are the wide ones, as torchvision has them, and the operations round as Pillow's do.
Each takes uint8 images, and for each a level from -30 to 30, whose sign some ignore.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Callable

from ipu_train.config.option import option
from ipu_train.config.values import Choice
from ipu_train.data.preprocessing import LUMA
from ipu_train.data.transforms.base import BatchTransform, Stream, is_long, pick
from ipu_train.lazy import np, tf

_TOP_LEVEL = 30


@dataclass(frozen=True)
class TrivialAugment(BatchTransform):
    stream = Stream(1, 3)
    distorts = True

    auto_augment: str = option(
        "none",
        Choice("none", "trivial"),
        "trivial changes each training image by one of TrivialAugment's 14 operations; none does "
        "not.",
    )

    def is_on(self) -> bool:
        return self.auto_augment == "trivial"

    def apply(
        self, images: tf.Tensor, targets: tf.Tensor, draws: tf.Tensor, num_classes: int
    ) -> tuple[tf.Tensor, tf.Tensor]:
        choices = tf.constant([len(WARPS) + len(RECOLOURINGS), _TOP_LEVEL + 1, 2])
        operations, magnitudes, signs = tf.unstack(pick(draws, choices), axis=1)
        levels = magnitudes * (2 * signs - 1)
        # Each operation runs once, on the images that drew it. All the warps are one group.
        groups = tf.maximum(operations - len(WARPS) + 1, 0)
        places, drawn, parts, own_levels = (
            tf.dynamic_partition(x, groups, 1 + len(RECOLOURINGS))
            for x in (tf.range(images.shape[0]), operations, images, levels)
        )
        changed = [_warped(parts[0], drawn[0], own_levels[0])]
        changed += [f(*group) for f, *group in zip(RECOLOURINGS, parts[1:], own_levels[1:])]
        return tf.ensure_shape(tf.dynamic_stitch(places, changed), images.shape), targets


def _rotation(strength: float, x: float, y: float) -> list[float]:
    cos, sin = math.cos(math.radians(135 * strength)), math.sin(math.radians(135 * strength))
    return [cos, -sin, x - cos * x + sin * y, sin, cos, y - sin * x - cos * y]


#: From a strength of -1 to 1 and the centre (x, y), to the two rows of the matrix that takes a
#: pixel's (column, row, 1) to those of its source.
WARPS: dict[str, Callable[[float, float, float], list[float]]] = {
    "identity": lambda s, x, y: [1, 0, 0, 0, 1, 0],
    "shear_x": lambda s, x, y: [1, 0.99 * s, 0.99 * s / 2, 0, 1, 0],
    "shear_y": lambda s, x, y: [1, 0, 0, 0.99 * s, 1, 0.99 * s / 2],
    "translate_x": lambda s, x, y: [1, 0, int(32 * s), 0, 1, 0],
    "translate_y": lambda s, x, y: [1, 0, 0, 0, 1, int(32 * s)],
    "rotate": _rotation,
}


def _warped(images: tf.Tensor, warps: tf.Tensor, levels: tf.Tensor) -> tf.Tensor:
    """Warps each image, taking the nearest pixel, and black outside the image."""
    _, height, width, _ = images.shape
    centre = ((width - 1) / 2, (height - 1) / 2)
    strengths = _levels() / _TOP_LEVEL
    matrices = [
        [[*warp(s, *centre), 0, 0] for s in strengths * _damping(name, height, width)]
        for name, warp in WARPS.items()
    ]
    entries = tf.stack([warps, levels + _TOP_LEVEL], 1)
    return tf.raw_ops.ImageProjectiveTransformV2(
        images=images,
        transforms=tf.gather_nd(tf.constant(matrices, tf.float32), entries),
        output_shape=[height, width],
        interpolation="NEAREST",
    )


def _damping(warp: str, height: int, width: int) -> float:
    """Weakens the warps that would push a long image, such as a line of text, out of its frame."""
    if not is_long(height, width):
        return 1
    ratio = min(height, width) / max(height, width)
    across = "y" if height < width else "x"
    factors = {"rotate": ratio, f"shear_{across}": ratio, f"translate_{across}": math.sqrt(ratio)}
    return factors.get(warp, 1)


def brightness(images: tf.Tensor, levels: tf.Tensor) -> tf.Tensor:
    return _enhanced(tf.cast(images, tf.float32), 0.0, levels)


def colour(images: tf.Tensor, levels: tf.Tensor) -> tf.Tensor:
    pixels = tf.cast(images, tf.float32)
    return _enhanced(pixels, _grey(pixels), levels)


def contrast(images: tf.Tensor, levels: tf.Tensor) -> tf.Tensor:
    pixels = tf.cast(images, tf.float32)
    means = tf.reduce_mean(tf.cast(_grey(pixels), tf.float64), [1, 2, 3], keepdims=True)
    return _enhanced(pixels, tf.cast(tf.floor(means + 0.5), tf.float32), levels)


def sharpness(images: tf.Tensor, levels: tf.Tensor) -> tf.Tensor:
    """Moves each image away from its blur, in which a pixel weighs 5 and each neighbour 1."""
    pixels = tf.cast(images, tf.float32)
    rows = pixels[:, :-2] + pixels[:, 1:-1] + pixels[:, 2:]
    nine = rows[:, :, :-2] + rows[:, :, 1:-1] + rows[:, :, 2:]
    change = tf.round((nine - 9 * pixels[:, 1:-1, 1:-1]) / 13)
    return _enhanced(pixels, pixels + tf.pad(change, [[0, 0], [1, 1], [1, 1], [0, 0]]), levels)


def posterize(images: tf.Tensor, levels: tf.Tensor) -> tf.Tensor:
    dropped_bits = np.round(6 * abs(_levels()) / _TOP_LEVEL).astype(int)
    return tf.bitwise.bitwise_and(images, _by_level(256 - 2**dropped_bits, levels, tf.uint8))


def solarize(images: tf.Tensor, levels: tf.Tensor) -> tf.Tensor:
    thresholds = _by_level(255 - 255 * abs(_levels()) // _TOP_LEVEL, levels, tf.uint8)
    return tf.where(images < thresholds, images, tf.bitwise.invert(images))


def auto_contrast(images: tf.Tensor, levels: tf.Tensor) -> tf.Tensor:
    """Stretches each channel that has more than one value to run from 0 to 255."""

    def table(counts: tf.Tensor) -> tf.Tensor:
        values = tf.range(256)
        darkest = tf.reduce_min(tf.where(counts > 0, values, 255), 1, keepdims=True)
        spread = _brightest(counts) - darkest
        return tf.where(spread > 0, (values - darkest) * 255 // tf.maximum(spread, 1), values)

    return _looked_up(images, table)


def equalize(images: tf.Tensor, levels: tf.Tensor) -> tf.Tensor:
    """Flattens the histogram of each channel that has 255 pixels below its brightest value."""

    def table(counts: tf.Tensor) -> tf.Tensor:
        darker = tf.cumsum(counts, 1, exclusive=True)
        step = tf.gather(darker, _brightest(counts), batch_dims=1) // 255
        return tf.where(step > 0, (darker + step // 2) // tf.maximum(step, 1), tf.range(256))

    return _looked_up(images, table)


RECOLOURINGS = (
    brightness,
    colour,
    contrast,
    sharpness,
    posterize,
    solarize,
    auto_contrast,
    equalize,
)


def _levels() -> np.ndarray:
    return np.arange(-_TOP_LEVEL, _TOP_LEVEL + 1)


def _by_level(values: np.ndarray, levels: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    """Each image's entry of `values`, which has one for each of `_levels()`."""
    return tf.gather(tf.constant(values.reshape(-1, 1, 1, 1), dtype), levels + _TOP_LEVEL)


def _enhanced(pixels: tf.Tensor, plain: tf.Tensor | float, levels: tf.Tensor) -> tf.Tensor:
    """Multiplies the distance from `plain` by 0.01 to 1.99."""
    factors = _by_level(1 + 0.99 * _levels() / _TOP_LEVEL, levels, tf.float32)
    return tf.cast(tf.clip_by_value(plain + factors * (pixels - plain), 0, 255), tf.uint8)


def _grey(pixels: tf.Tensor) -> tf.Tensor:
    if pixels.shape[-1] == 1:
        return pixels
    return tf.floor(tf.reduce_sum(pixels * LUMA, -1, keepdims=True) / 2**16 + 0.5)


def _brightest(counts: tf.Tensor) -> tf.Tensor:
    return tf.reduce_max(tf.where(counts > 0, tf.range(256), 0), 1, keepdims=True)


def _looked_up(images: tf.Tensor, table_of: Callable[[tf.Tensor], tf.Tensor]) -> tf.Tensor:
    """Recolours each channel of each image by the table that `table_of` makes of its histogram."""
    channels = images.shape[-1]
    size = 256 * channels * tf.shape(images)[0]
    bins = tf.cast(images, tf.int32) + tf.reshape(tf.range(0, size, 256), [-1, 1, 1, channels])
    counts = tf.math.unsorted_segment_sum(tf.ones_like(bins), bins, size)
    table = tf.clip_by_value(table_of(tf.reshape(counts, [-1, 256])), 0, 255)
    return tf.gather(tf.cast(tf.reshape(table, [-1]), tf.uint8), bins)
