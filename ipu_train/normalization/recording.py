"""Keeps a layer's moments beside the layer, where nothing done to the gradients can reach them."""

from __future__ import annotations

import contextlib
from typing import Any, Callable, Iterable, Iterator

import tensorflow as tf

from ipu_train.compat import in_recomputation, keras, keras_api, replica_variable
from ipu_train.normalization import pooling
from ipu_train.normalization.pooling import Moments, Shifted

_ATTRIBUTE = "_moment_recorder"


class Recorder:
    """Sums the moments of a batch norm's training calls, on each replica, until they are taken.

    The sums are in float64 and about zero, so they stay valid if the statistics change meanwhile.
    If an update is a single micro-batch, nothing is pooled: each call moves the statistics as in
    stock Keras, and a skipped update takes that back.
    """

    def __init__(self, layer: Any) -> None:
        self.layer = layer
        #: Set for good by any model that holds the layer and has several micro-batches an update.
        self.pools = False
        #: In place of the layer's own, while it does not pool.
        self.momentum: float | None = None
        self._sums: tf.Variable | None = None
        self._undo: Any = None
        self._is_taken_care_of = False
        vars(layer)[_ATTRIBUTE] = self

    def build(self) -> tf.Variable:
        if self._sums is None:
            shape = (len(Shifted._fields), *self.layer.moving_mean.shape)
            self._sums = replica_variable("recorded_moments", shape, tf.float64)
            self._undo = _Undo(self.layer)
            weight = self.layer.beta if self.layer.center else self.layer.gamma
            if weight is not None:
                keras_api.set_constraint(weight, _UpdateSignal(self, weight.constraint))
        return self._sums

    @tf.autograph.experimental.do_not_convert
    def record(self, moments: Moments) -> None:
        if in_recomputation():
            return
        total = self.build()
        mean, variance, count = (tf.cast(tf.stop_gradient(x), tf.float64) for x in moments)
        sums = tf.stack([mean, variance + tf.square(mean), tf.ones_like(mean)]) * count
        if not self.pools:
            momentum = self.layer.momentum if self.momentum is None else self.momentum
            with self._undo.noting_changes(is_first=~_has_values(total)):
                moments = Moments(mean, variance, _if_finite(sums, count))
                pooling.move_statistics(self.layer, moments, momentum)
        # A replica's share of a short last batch may be empty, and its moments NaN.
        total.assign_add(tf.where(count > 0, sums, tf.zeros_like(sums)))

    def take(self) -> tf.Tensor:
        """This replica's sums, which start afresh. Those of any calls and replicas simply add."""
        total = self.build()
        sums = tf.identity(total)
        total.assign(tf.zeros_like(sums))
        return sums

    def is_waiting(self) -> bool:
        """Whether there are moments that the statistics have yet to move by."""
        return self.pools and self._sums is not None and bool(self._sums.numpy().any())

    def commit(self, sums: tf.Tensor, momentum: Any) -> None:
        if self.pools:
            pooled = pooling.from_sums(Shifted(*tf.unstack(sums)), tf.zeros((), sums.dtype))
            pooling.move_statistics(self.layer, pooled, momentum)

    def drop(self, sums: tf.Tensor) -> None:
        if not self.pools:
            self._undo.restore_if(_has_values(sums))

    def on_weight_update(self) -> None:
        """Under an optimizer that takes no moments, the statistics move with the weights."""
        if not self._is_taken_care_of:
            sums = self.take()
            self.commit(_if_finite(sums, sums), self.layer.momentum)


class _Undo:
    """Remembers the statistics from before an update's calls, unless others set them meanwhile."""

    def __init__(self, layer: Any) -> None:
        self._statistics = [
            keras_api.tf_variable(x) for x in (layer.moving_mean, layer.moving_variance)
        ]
        shape, dtype = (2, *layer.moving_mean.shape), self._statistics[0].dtype
        self._before = replica_variable("statistics_before", shape, dtype)
        self._after = replica_variable("statistics_after", shape, dtype)

    @contextlib.contextmanager
    def noting_changes(self, is_first: tf.Tensor) -> Iterator[None]:
        self._before.assign(self._original_if(~is_first))
        yield
        self._after.assign(tf.stack(self._statistics))

    def restore_if(self, condition: tf.Tensor) -> None:
        for statistic, value in zip(self._statistics, tf.unstack(self._original_if(condition))):
            statistic.assign(value)

    def _original_if(self, condition: tf.Tensor) -> tf.Tensor:
        now = tf.stack(self._statistics)
        return tf.where(condition & tf.reduce_all(now == self._after), self._before, now)


class _UpdateSignal(keras.constraints.Constraint):
    """Tags a weight with its layer's recorder. Every optimizer calls it after an update."""

    def __init__(self, recorder: Recorder, constraint: Callable[[Any], Any] | None) -> None:
        self.recorder = recorder
        self._constraint = constraint

    def __call__(self, weight: Any) -> Any:
        self.recorder.on_weight_update()
        return weight if self._constraint is None else self._constraint(weight)


def recorder_of(layer: Any) -> Recorder | None:
    return vars(layer).get(_ATTRIBUTE)


def recorder_behind(variable: Any) -> Recorder | None:
    constraint = getattr(variable, "constraint", None)
    return constraint.recorder if isinstance(constraint, _UpdateSignal) else None


@contextlib.contextmanager
def taking_care_of(recorders: Iterable[Recorder]) -> Iterator[None]:
    """Around the update of an optimizer that moves these layers' statistics itself."""
    recorders = list(recorders)
    for recorder in recorders:
        recorder._is_taken_care_of = True
    try:
        yield
    finally:
        for recorder in recorders:
            recorder._is_taken_care_of = False


def _has_values(sums: Any) -> tf.Tensor:
    return tf.reduce_any(Shifted(*tf.unstack(sums)).count > 0)


def _if_finite(sums: tf.Tensor, value: tf.Tensor) -> tf.Tensor:
    return tf.where(tf.reduce_all(tf.math.is_finite(sums)), value, tf.zeros_like(value))
