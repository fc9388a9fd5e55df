"""Keeps a layer's moments beside the layer, where nothing done to the gradients can reach them."""

from __future__ import annotations

import contextlib
from typing import Callable, Iterable, Iterator

import numpy as np

from ipu_train.compat import Array, Variable, backend, keras, keras_api, ops
from ipu_train.normalization import pooling
from ipu_train.normalization.pooling import Moments, Pool, Shifted, Statistics

_ATTRIBUTE = "_moment_recorder"
# Sums about zero pool over replicas by adding, but only float64 keeps a small variance in them.
# Without it, the rows are the `Moments` themselves.
_KEEPS_SUMS = backend.widest_float == "float64"


class Recorder:
    """A `MomentSource` that pools a batch norm's training calls in a variable of three rows.

    If an update is a single micro-batch, each call moves the statistics at once, as in stock Keras.
    The pool then also has the statistics from before, for a skipped update to go back to.
    """

    def __init__(self, layer: keras.layers.Layer) -> None:
        self.layer = layer
        #: Set for good by any model that holds the layer and has several micro-batches an update.
        self.pools = False
        #: In place of the layer's own, while it does not pool.
        self.momentum: float | None = None
        #: How many replicas' micro-batches each call gets.
        self.replicas = 1
        self._rows: Variable = None
        #: The statistics before the first of an update's calls, and after the latest.
        self._undo: Variable = None
        self._is_taken_care_of = False
        vars(layer)[_ATTRIBUTE] = self

    def build(self) -> Variable:
        if self._rows is None:
            layer, mean = self.layer, self.layer.moving_mean
            dtype = "float64" if mean.dtype == "float64" else backend.widest_float
            self._rows = backend.hidden_variable(layer, "moments", (3, *mean.shape), dtype, 0)
            self._undo = backend.hidden_variable(layer, "undo", (2, 2, *mean.shape), mean.dtype, 0)
            weight = layer.beta if layer.center else layer.gamma
            if weight is not None:
                keras_api.set_constraint(weight, _UpdateSignal(self, weight.constraint))
                if self.pools:
                    backend.refuse_other_optimizers(weight)
        return self._rows

    @backend.untraced
    def record(self, moments: Moments) -> None:
        if backend.is_recomputing():
            return
        total = backend.read(self.build())
        mean, variance, count = (ops.cast(ops.stop_gradient(x), total.dtype) for x in moments)
        if _KEEPS_SUMS:
            rows = ops.stack([mean, variance + ops.square(mean), ops.ones_like(mean)]) * count
        else:
            rows = ops.stack([mean, variance, ops.ones_like(mean) * count])
        if not self.pools:
            self._move_at_once(Moments(mean, variance, _if_finite(rows, count)), total)
        # A replica's share of a short last batch may be empty, and its moments NaN.
        backend.assign(self._rows, ops.where(count > 0, self.merge(total, rows), total))

    def take(self) -> Pool:
        if not backend.is_in_reach(self.build()):
            raise ValueError(
                f"JAX would drop this step's change to the statistics of layer {self.layer.name!r}."
                " Prepare the model that is compiled. In a loop of your own, call trainable, "
                "optimizer_variables, non_trainable = optimizer.stateless_apply("
                "optimizer_variables, gradients, trainable, non_trainable) on the optimizer that "
                "ipu_train.prepare returns, with all its model's non_trainable_variables."
            )
        rows = ops.copy(backend.read(self._rows))
        backend.assign(self._rows, ops.zeros_like(rows))
        return rows if self.pools else (rows, self._statistics_before(rows))

    def merge(self, first: Array, second: Array) -> Array:
        if _KEEPS_SUMS:
            return first + second
        both = pooling.merged(Moments(*first), Moments(*second))
        return ops.where(second[2] > 0, ops.stack(list(both)), first)

    def commit(self, statistics: Statistics, pool: Pool, momentum: float) -> Statistics:
        if not self.pools:
            return statistics
        rows = ops.unstack(pool)
        pooled = pooling.from_sums(Shifted(*rows), 0) if _KEEPS_SUMS else Moments(*rows)
        return pooling.moved(self.layer, statistics, pooled, momentum)

    def drop(self, statistics: Statistics, pool: Pool) -> Statistics:
        return statistics if self.pools else Statistics(*ops.unstack(pool[1]))

    def is_waiting(self) -> bool:
        """Whether there are moments that the statistics have yet to move by."""
        return self.pools and self._rows is not None and bool(self._rows.numpy().any())

    def on_weight_update(self) -> None:
        """Moves the statistics along with the weights, if the optimizer takes no moments."""
        if not self._is_taken_care_of:
            pool, layer = self.take(), self.layer
            if self.pools:
                old = pooling.read_statistics(layer)
                new = self.commit(old, _if_finite(pool, pool), layer.momentum)
                pooling.write_statistics(layer, new)

    def _move_at_once(self, moments: Moments, earlier_calls: Array) -> None:
        layer, before = self.layer, self._statistics_before(earlier_calls)
        momentum = layer.momentum if self.momentum is None else self.momentum
        after = pooling.moved(layer, pooling.read_statistics(layer), moments, momentum)
        pooling.write_statistics(layer, after)
        backend.assign(self._undo, ops.stack([before, ops.stack(list(after))]))

    def _statistics_before(self, calls: Array) -> Array:
        """Returns the statistics from before these calls, unless they have been set since."""
        now = ops.stack(list(pooling.read_statistics(self.layer)))
        before, after = ops.unstack(backend.read(self._undo))
        return ops.where(ops.any(calls[2] > 0) & ops.all(now == after), before, now)


class _UpdateSignal(keras.constraints.Constraint):
    """Tags a weight with its layer's recorder. Every optimizer calls it after an update."""

    def __init__(self, recorder: Recorder, constraint: Callable[[Array], Array] | None) -> None:
        self.recorder = recorder
        self._constraint = constraint

    def __call__(self, weight: Array) -> Array:
        self.recorder.on_weight_update()
        return weight if self._constraint is None else self._constraint(weight)


def recorder_of(layer: keras.layers.Layer) -> Recorder | None:
    return vars(layer).get(_ATTRIBUTE)


def recorder_behind(variable: Variable) -> Recorder | None:
    constraint = getattr(variable, "constraint", None)
    return constraint.recorder if isinstance(constraint, _UpdateSignal) else None


@contextlib.contextmanager
def taking_care_of(recorders: Iterable[Recorder]) -> Iterator[None]:
    """Turns `on_weight_update` off while an optimizer that moves the statistics itself runs."""
    with contextlib.ExitStack() as stack:
        for recorder in recorders:
            stack.callback(setattr, recorder, "_is_taken_care_of", recorder._is_taken_care_of)
            recorder._is_taken_care_of = True
        yield


def to_file(rows: np.ndarray) -> np.ndarray:
    """Returns a pool as the float64 sums that a file holds, whichever backend writes it."""
    if _KEEPS_SUMS:
        return rows
    mean, variance, count = rows.astype(np.float64)
    return np.stack([mean * count, (variance + mean**2) * count, count])


def from_file(sums: np.ndarray) -> np.ndarray:
    if _KEEPS_SUMS:
        return sums
    mean, square = sums[:2] / np.maximum(sums[2], 1)
    return np.stack([mean, np.maximum(square - mean**2, 0), sums[2]])


def _if_finite(rows: Array, value: Array) -> Array:
    return ops.where(backend.all_finite([rows]), value, ops.zeros_like(value))
