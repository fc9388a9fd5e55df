"""The weight update, as one function without side effects, for every backend.

`weight_update.py` keeps its state in variables, and `normalization/pooling.py` has the arithmetic
of the moments.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple, Sequence

from ipu_train.compat import Array, backend, ops, tree
from ipu_train.normalization.pooling import MomentSource, Pool, Statistics

_SMALLEST_SCALE = 1.0
_LARGEST_SCALE = 2.0**24
_UPDATES_BEFORE_DOUBLING = 2000


class MicroBatch(NamedTuple):
    #: For each trained weight, the gradient of the scaled loss.
    gradients: list[Array]
    #: For each batch norm, the moments of its calls.
    moments: list[Pool]
    #: Its examples, as a share of a whole micro-batch's.
    weight: Array = 1.0


class Accumulation(NamedTuple):
    """The sums over the micro-batches that wait for an update."""

    gradients: list[Array]
    moments: list[Pool]
    micro_batches: Array
    #: The sum of their weights, less their number.
    excess_weight: Array


class LossScale(NamedTuple):
    scale: Array
    skipped_updates: Array
    consecutive_skips: Array
    #: Since the scale last changed.
    good_updates: Array


class UpdateState(NamedTuple):
    loss_scale: LossScale
    #: For each batch norm, its moving mean and variance.
    statistics: list[Statistics]
    #: None if an update is a single micro-batch.
    accumulation: Accumulation | None


class UpdateResult(NamedTuple):
    """Whether to apply an update now, and the gradients for the optimizer's rule."""

    should_apply: Array
    gradients: list[Array]


@dataclass(frozen=True)
class UpdateSettings:
    micro_batches: int
    sources: Sequence[MomentSource]
    #: In place of each layer's own.
    momentum: float | None
    #: For each weight, whether Keras sets it to its largest gradient, as it does float8's scales.
    overwritten: Sequence[bool]
    is_scaled: bool
    scale_is_dynamic: bool
    #: Whether the loss is a sum over examples, so that micro-batches add instead of averaging.
    loss_is_summed: bool
    #: Makes up for what replicas, or the Poplar SDK, have done to the gradients already.
    correction: Array = 1.0


def update(
    settings: UpdateSettings, state: UpdateState, micro_batch: MicroBatch
) -> tuple[UpdateState, UpdateResult]:
    """Takes one micro-batch, already `weighted`, and concludes the update if it is the last."""
    if state.accumulation is None:
        return _conclude(settings, state, micro_batch, 1.0)
    sums = _accumulate(settings, state.accumulation, micro_batch)
    state = state._replace(accumulation=sums)
    is_full = sums.micro_batches >= settings.micro_batches
    return ops.cond(
        is_full,
        lambda: flush(settings, state),
        lambda: (state, UpdateResult(is_full, sums.gradients)),
    )


def flush(settings: UpdateSettings, state: UpdateState) -> tuple[UpdateState, UpdateResult]:
    """Concludes an update from the micro-batches that are waiting, and starts the next."""
    sums = state.accumulation
    assert sums is not None
    count = ops.cast(sums.micro_batches, sums.excess_weight.dtype)
    mean_weight = ops.cast(1 + sums.excess_weight / count, "float32")
    total = MicroBatch(sums.gradients, sums.moments, mean_weight)
    state, result = _conclude(settings, state, total, ops.cast(count, "float32"))
    return state._replace(accumulation=tree.map_structure(ops.zeros_like, sums)), result


def weighted(settings: UpdateSettings, micro_batch: MicroBatch) -> MicroBatch:
    """Makes a short micro-batch count for less. This comes ahead of any sum over replicas."""
    if _is_one(micro_batch.weight):
        return micro_batch
    gradients = [
        gradient if is_overwritten else backend.weighted(gradient, micro_batch.weight)
        for gradient, is_overwritten in zip(micro_batch.gradients, settings.overwritten)
    ]
    return micro_batch._replace(gradients=gradients)


def _accumulate(settings: UpdateSettings, sums: Accumulation, new: MicroBatch) -> Accumulation:
    gradients = zip(sums.gradients, new.gradients, settings.overwritten)
    return Accumulation(
        [ops.maximum(a, b) if is_overwritten else a + b for a, b, is_overwritten in gradients],
        [source.merge(a, b) for source, a, b in zip(settings.sources, sums.moments, new.moments)],
        sums.micro_batches + 1,
        sums.excess_weight + (ops.cast(new.weight, sums.excess_weight.dtype) - 1),
    )


def _conclude(
    settings: UpdateSettings, state: UpdateState, total: MicroBatch, count: Array
) -> tuple[UpdateState, UpdateResult]:
    """Makes an update of the sum of `count` micro-batches, or skips it if that is not finite."""
    gradients = _unscaled_mean(settings, state.loss_scale.scale, total, count)
    is_finite = backend.all_finite(tree.flatten([gradients, total.moments]))
    statistics = []
    for source, old, pool in zip(settings.sources, state.statistics, total.moments):
        momentum = source.layer.momentum if settings.momentum is None else settings.momentum
        choices = zip(source.commit(old, pool, momentum), source.drop(old, pool))
        statistics.append(Statistics(*(ops.where(is_finite, *pair) for pair in choices)))
    loss_scale = _next_scale(state.loss_scale, is_finite, settings.scale_is_dynamic)
    return UpdateState(loss_scale, statistics, state.accumulation), UpdateResult(
        is_finite, gradients
    )


def _unscaled_mean(
    settings: UpdateSettings, scale: Array, total: MicroBatch, count: Array
) -> list[Array]:
    factor = (1 / scale if settings.is_scaled else 1.0) * settings.correction
    if not settings.loss_is_summed:
        factor = factor / count
    if not _is_one(total.weight):
        factor = ops.divide_no_nan(factor, total.weight)
    return [
        gradient if is_overwritten or _is_one(factor) else backend.scaled(gradient, factor)
        for gradient, is_overwritten in zip(total.gradients, settings.overwritten)
    ]


def _next_scale(old: LossScale, is_finite: Array, is_dynamic: bool) -> LossScale:
    """Counts skips. A dynamic scale halves on one, and doubles after a long run without any."""
    zero = ops.zeros_like(old.skipped_updates)
    new = old._replace(
        skipped_updates=ops.where(is_finite, old.skipped_updates, old.skipped_updates + 1),
        consecutive_skips=ops.where(is_finite, zero, old.consecutive_skips + 1),
    )
    if not is_dynamic:
        return new
    good_updates = ops.where(is_finite, old.good_updates + 1, zero)
    grows = good_updates >= _UPDATES_BEFORE_DOUBLING
    scale = old.scale * ops.where(is_finite, ops.where(grows, 2.0, 1.0), 0.5)
    return new._replace(
        scale=ops.clip(scale, _SMALLEST_SCALE, _LARGEST_SCALE),
        good_updates=ops.where(grows, zero, good_updates),
    )


def _is_one(factor: Array) -> bool:
    return isinstance(factor, float) and factor == 1
