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
    """

    def __init__(self, layer: Any) -> None:
        self.layer = layer
        self.pools_micro_batches = False
        self._sums: tf.Variable | None = None
        self._is_taken_care_of = False
        vars(layer)[_ATTRIBUTE] = self

    def build(self) -> tf.Variable:
        if self._sums is None:
            shape = (len(Shifted._fields), *self.layer.moving_mean.shape)
            self._sums = replica_variable("recorded_moments", shape, tf.float64)
            weight = self.layer.beta if self.layer.center else self.layer.gamma
            if weight is not None:
                keras_api.set_constraint(weight, _UpdateSignal(self, weight.constraint))
        return self._sums

    def record(self, moments: Moments) -> None:
        if in_recomputation():
            return
        mean, variance, count = (tf.cast(tf.stop_gradient(x), tf.float64) for x in moments)
        count = tf.broadcast_to(count, mean.shape)
        sums = tf.stack([mean * count, (variance + tf.square(mean)) * count, count])
        # A replica's share of a short last batch may be empty, and its moments NaN.
        self.build().assign_add(tf.where(count > 0, sums, tf.zeros_like(sums)))

    def take(self) -> tf.Tensor:
        """This replica's sums, which start afresh. Those of any calls and replicas simply add."""
        variable = self.build()
        sums = tf.identity(variable)
        variable.assign(tf.zeros_like(sums))
        return sums

    def is_empty(self) -> bool:
        return self._sums is None or not self._sums.numpy().any()

    def pooled(self, sums: tf.Tensor) -> Moments:
        return pooling.from_sums(Shifted(*tf.unstack(sums)), tf.zeros((), sums.dtype))

    def on_weight_update(self) -> None:
        """Under an optimizer that takes no moments, the statistics move with the weights."""
        if not self._is_taken_care_of:
            sums = self.take()
            finite = tf.reduce_all(tf.math.is_finite(sums))
            pooled = self.pooled(tf.where(finite, sums, tf.zeros_like(sums)))
            pooling.move_statistics(self.layer, pooled, self.layer.momentum)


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
