"""The arithmetic of pooling moments, and of moving statistics towards them."""

from __future__ import annotations

import math
from typing import NamedTuple, Protocol, Sequence, Union

from ipu_train.compat import Array, backend, keras, ops

# A larger share of the initial statistics, left at the end of training, spoils inference.
_TOLERATED_REMAINDER = 0.01

#: The moments of any number of calls, in their source's own form. Zeros stand for no call.
Pool = Union[Array, Sequence[Array]]


class Statistics(NamedTuple):
    """A batch norm's moving mean and variance."""

    mean: Array
    variance: Array


class Moments(NamedTuple):
    """The mean and biased variance of `count` values per channel."""

    mean: Array
    variance: Array
    count: Array


class Shifted(NamedTuple):
    """The first two moments about a fixed origin. Times their count, they pool by adding."""

    first: Array
    second: Array
    count: Array


class MomentSource(Protocol):
    """How one batch norm's moments reach the update. Only `take` has a side effect.

    They wait beside the layer (`recording.Recorder`), or travel among the gradients
    (`carriers.CarriedMoments`).
    """

    layer: keras.layers.Layer

    def take(self) -> Pool:
        """Returns the moments of this replica's calls since the last time, and forgets them."""

    def merge(self, first: Pool, second: Pool) -> Pool: ...

    def commit(self, statistics: Statistics, pool: Pool, momentum: float) -> Statistics:
        """Returns the statistics after an update that is applied."""

    def drop(self, statistics: Statistics, pool: Pool) -> Statistics:
        """Returns the statistics after an update that is skipped."""


def merged(first: Moments, second: Moments) -> Moments:
    """Returns the moments of two groups of values, not both empty (Chan et al., 1979)."""
    count = first.count + second.count
    share, gap = second.count / count, second.mean - first.mean
    variance = (1 - share) * (first.variance + share * gap**2) + share * second.variance
    return Moments(first.mean + share * gap, variance, count)


def from_sums(sums: Shifted, origin: Array) -> Moments:
    """Returns the moments of all the summed values, the spread between their groups included."""
    first, second = (total / ops.maximum(sums.count, 1) for total in sums[:2])
    return Moments(origin + first, ops.maximum(second - ops.square(first), 0), sums.count)


def moved(
    layer: keras.layers.Layer, statistics: Statistics, pooled: Moments, momentum: float
) -> Statistics:
    """Returns the statistics one momentum step nearer the pooled moments, if there are any."""

    def step(old: Array, target: Array) -> Array:
        new = old * momentum + ops.cast(target, old.dtype) * (1 - momentum)
        return ops.where(pooled.count > 0, new, old)

    variance = pooled.variance
    if stores_unbiased(layer):
        variance = variance * (pooled.count / ops.maximum(pooled.count - 1, 1))
    return Statistics(step(statistics.mean, pooled.mean), step(statistics.variance, variance))


def biased(variance: Array, count: Array) -> Array:
    return variance * ((count - 1) / ops.maximum(count, 1))


def stores_unbiased(layer: keras.layers.Layer) -> bool:
    """Whether it applies Bessel's correction. A stock layer does only if fused, on Keras 2.6."""
    return bool(getattr(layer, "stores_unbiased", getattr(layer, "fused", False)))


def variables_of(layer: keras.layers.Layer) -> Statistics:
    return Statistics(backend.variable(layer.moving_mean), backend.variable(layer.moving_variance))


def read_statistics(layer: keras.layers.Layer) -> Statistics:
    return Statistics(*map(backend.read, variables_of(layer)))


def write_statistics(layer: keras.layers.Layer, statistics: Sequence[Array]) -> None:
    for variable, value in zip(variables_of(layer), statistics):
        backend.assign(variable, value)


def stale_statistics_notice(momentum: float, updates: int) -> str | None:
    """Says how much of the initial statistics a run leaves in place, if it is too much."""
    remainder = momentum**updates
    if remainder <= _TOLERATED_REMAINDER:
        return None
    return (
        f"After {updates} weight updates at batch-norm momentum {momentum:.4g}, "
        f"{math.floor(100 * remainder)}% of the initial statistics remain."
    )
