"""The arithmetic of pooling moments, and of moving statistics towards them."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import tensorflow as tf

from ipu_train.compat import keras_api

# Keeps a real second moment above zero, so that zeros can mean "this layer did not run".
_PRESENT = 1e-30
# A larger share of the initial statistics, left at the end of training, spoils inference.
_TOLERATED_REMAINDER = 0.01


class Moments(NamedTuple):
    """The mean and biased variance of `count` values per channel."""

    mean: tf.Tensor
    variance: tf.Tensor
    count: tf.Tensor


class Shifted(NamedTuple):
    """Moments about the moving mean. Unlike variances, these pool by plain averaging."""

    first: tf.Tensor
    second: tf.Tensor
    count: tf.Tensor


def shift(moments: Moments, moving_mean: tf.Tensor) -> Shifted:
    first = moments.mean - moving_mean
    second = moments.variance + tf.square(first) + _PRESENT
    if not tf.get_static_value(moments.count):
        # A replica's share of a short last batch may be empty.
        first, second = (tf.where(moments.count > 0, x, tf.zeros_like(x)) for x in (first, second))
    return Shifted(first, second, moments.count)


def to_sums(shifted: Shifted) -> Shifted:
    """Weights the moments by their count, so that micro-batches and replicas simply add."""
    present = tf.reduce_any(tf.not_equal(shifted.second, 0))
    count = tf.cast(shifted.count, shifted.first.dtype) * tf.cast(present, shifted.first.dtype)
    return Shifted(shifted.first * count, shifted.second * count, count)


def from_sums(sums: Shifted, moving_mean: tf.Tensor) -> Moments:
    """The moments of all the summed values, the spread between their groups included."""
    first, second = (total / tf.maximum(sums.count, 1) for total in sums[:2])
    return Moments(moving_mean + first, tf.maximum(second - tf.square(first), 0), sums.count)


def move_statistics(layer: Any, pooled: Moments, momentum: Any) -> None:
    """One momentum step of a batch norm's moving statistics, unless it has seen no values."""
    variance = pooled.variance
    if stores_unbiased(layer):
        variance = unbiased(variance, pooled.count)
    for statistic, target in ((layer.moving_mean, pooled.mean), (layer.moving_variance, variance)):
        variable = keras_api.tf_variable(statistic)
        old = tf.convert_to_tensor(variable)
        moved = old * momentum + tf.cast(target, old.dtype) * (1 - momentum)
        variable.assign(tf.where(pooled.count > 0, moved, old))


def stores_unbiased(layer: Any) -> bool:
    """A stock layer applies Bessel's correction only with Keras 2.6's fused kernel."""
    return bool(getattr(layer, "stores_unbiased", getattr(layer, "fused", False)))


def biased(variance: tf.Tensor, count: tf.Tensor) -> tf.Tensor:
    return variance * ((count - 1) / tf.maximum(count, 1))


def unbiased(variance: tf.Tensor, count: tf.Tensor) -> tf.Tensor:
    return variance * (count / tf.maximum(count - 1, 1))


def stale_statistics_notice(momentum: float, updates: int) -> str | None:
    """Says how much of the initial statistics a run leaves in place, if it is too much."""
    remainder = momentum**updates
    if remainder <= _TOLERATED_REMAINDER:
        return None
    return (
        f"After {updates} weight updates at batch-norm momentum {momentum:.4g}, "
        f"{math.floor(100 * remainder)}% of the initial statistics remain."
    )
