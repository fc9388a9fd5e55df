"""Sums of gradients and moments over the micro-batches of one weight update."""

from __future__ import annotations

from typing import Any, Callable, NamedTuple, Sequence

import tensorflow as tf

from ipu_train.compat import keras_api
from ipu_train.normalization.carriers import carrier_of
from ipu_train.normalization.pooling import Shifted
from ipu_train.normalization.recording import Recorder


class Contribution(NamedTuple):
    """What one micro-batch, or several, bring to an update."""

    gradients: list[Any]
    sums: list[Any]
    #: The factor that the gradients have for their number of examples, or the mean of several.
    weight: Any


def is_overwritten(variable: Any) -> bool:
    """Keras sets such a variable, as float8's scales, to the largest of its gradients."""
    return getattr(variable, "overwrite_with_gradient", False)


class Accumulator:
    """Holds sums that are already reduced over replicas, so a file saved midway has them all."""

    def __init__(self, steps: int, add_state: Callable[..., tf.Variable]) -> None:
        self.taken = add_state("accumulated_micro_batches", (), "int64", 0)
        self._steps = steps
        self._add_state = add_state
        self._sums: dict[str, tf.Variable] = {}
        self._counts: dict[str, tf.Variable] = {}
        self._recorded: dict[Recorder, tf.Variable] = {}
        self._excess_weight: Any = None
        self._pending: dict[str, Any] = {}

    def build(self, variables: Sequence[Any], recorders: Sequence[Recorder]) -> None:
        for variable in variables:
            key, index = keras_api.variable_key(variable), len(self._sums)
            if key in self._sums:
                continue
            dtype = "float64" if tf.as_dtype(variable.dtype) == tf.float64 else "float32"
            self._sums[key] = self._add_state(f"accumulated_{index}", variable.shape, dtype, 0)
            carrier = carrier_of(variable)
            if carrier and carrier.is_mean:
                self._counts[key] = self._add_state(f"accumulated_count_{index}", (), dtype, 0)
        if self._excess_weight is None:
            self._excess_weight = self._add_state("accumulated_excess_weight", (), "float64", 0)
        for recorder in recorders:
            self._totals_of(recorder)

    def fill_gaps(self, pairs: Sequence[tuple[Any, Any]]) -> list[tuple[Any, Any]]:
        """Gives zeros to a variable that only earlier micro-batches of this update reached."""
        filled = {keras_api.variable_key(variable): (g, variable) for g, variable in pairs}
        self._pending.update({key: v for key, (g, v) in filled.items() if g is not None})
        for key, variable in self._pending.items():
            if variable.trainable and filled.get(key, [None])[0] is None:
                filled[key] = (tf.zeros(variable.shape, variable.dtype), variable)
        return list(filled.values())

    def add(
        self,
        variables: Sequence[Any],
        sources: Sequence[Any],
        own: Contribution,
        when_full: Callable[[Contribution], tf.Tensor],
    ) -> tf.Tensor:
        """Adds a micro-batch. After an update's last, hands the totals on and starts afresh."""
        gradients = [self._sums[keras_api.variable_key(variable)] for variable in variables]
        for total, gradient, variable in zip(gradients, own.gradients, variables):
            if is_overwritten(variable):
                total.assign(tf.maximum(total, gradient))
            else:
                total.assign_add(gradient)
        sums = [self._totals_of(source) for source in sources]
        for total, value in zip(tf.nest.flatten(sums), tf.nest.flatten(own.sums)):
            total.assign_add(value)
        self._excess_weight.assign_add(tf.cast(own.weight, tf.float64) - 1)
        self.taken.assign_add(1)

        def flush() -> tf.Tensor:
            weight = tf.cast(1 + self._excess_weight / self._steps, tf.float32)
            totals = Contribution(gradients, sums, weight)
            applied = when_full(tf.nest.map_structure(tf.convert_to_tensor, totals))
            kept = (self._sums, self._counts, self._recorded)
            for total in (self.taken, self._excess_weight, *(x for y in kept for x in y.values())):
                total.assign(tf.zeros(total.shape, total.dtype))
            if tf.executing_eagerly():
                self._pending.clear()
            return applied

        return tf.cond(self.taken >= self._steps, flush, lambda: tf.constant(False))

    def _totals_of(self, source: Any) -> Any:
        if not isinstance(source, Recorder):
            mean, variance = map(
                keras_api.variable_key, (source.moving_mean, source.moving_variance)
            )
            return Shifted(self._sums[mean], self._sums[variance], self._counts[mean])
        if source not in self._recorded:
            name = f"accumulated_moments_{len(self._recorded)}"
            self._recorded[source] = self._add_state(name, source.build().shape, "float64", 0)
        return self._recorded[source]
