"""Rounding float32 values to those that float16 can hold."""

from __future__ import annotations

import tensorflow as tf

LARGEST = 65504.0
_SMALLEST_NORMAL = 2.0**-14
_EXPONENT_BITS = 0x7F800000


def round_to_nearest(values: tf.Tensor, saturate: bool) -> tf.Tensor:
    """Rounds with ties to even. Overflow gives the largest value if `saturate`, else NaN.

    Written without a cast to float16 and back, which XLA may drop as redundant.
    """
    spacing = _spacing(values)
    return _limited(tf.math.rint(values / spacing) * spacing, values, saturate)


def round_stochastically(values: tf.Tensor, seed: tf.Tensor, saturate: bool) -> tf.Tensor:
    """Rounds up or down with the chances that make the expected result equal the input."""
    spacing = _spacing(values)
    steps = values / spacing
    below = tf.floor(steps)
    up = tf.random.stateless_uniform(tf.shape(values), seed) < steps - below
    return _limited((below + tf.where(up, 1.0, 0.0)) * spacing, values, saturate)


def _spacing(values: tf.Tensor) -> tf.Tensor:
    """Returns the gap between the two float16 values around each value."""
    exponent = tf.bitwise.bitwise_and(tf.bitcast(values, tf.int32), _EXPONENT_BITS)
    power_of_two = tf.clip_by_value(tf.bitcast(exponent, tf.float32), _SMALLEST_NORMAL, 2.0**16)
    return power_of_two * 2.0**-10


def _limited(rounded: tf.Tensor, values: tf.Tensor, saturate: bool) -> tf.Tensor:
    overflowed = tf.sign(values) * LARGEST if saturate else float("nan")
    return tf.where(tf.abs(rounded) > LARGEST, overflowed, rounded)
