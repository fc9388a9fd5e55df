"""Sums of gradients and moments over the micro-batches of one weight update."""

from __future__ import annotations

from typing import Any, Callable, Sequence

import tensorflow as tf

from ipu_train.compat import keras_api
from ipu_train.normalization.carriers import carrier_of
from ipu_train.normalization.pooling import Shifted


class Accumulator:
    """Holds sums that are already reduced over replicas, so a file saved midway has them all."""

    def __init__(self, steps: int, add_state: Callable[..., tf.Variable]) -> None:
        self._steps = steps
        self._add_state = add_state
        self._taken = add_state("accumulated_micro_batches", (), "int64", 0)
        self._sums: dict[str, tf.Variable] = {}
        self._counts: dict[str, tf.Variable] = {}
        self._pending: set[str] = set()

    def build(self, variables: Sequence[Any]) -> None:
        for variable in variables:
            key, index = keras_api.variable_key(variable), len(self._sums)
            if key in self._sums:
                continue
            dtype = "float64" if tf.as_dtype(variable.dtype) == tf.float64 else "float32"
            self._sums[key] = self._add_state(f"accumulated_{index}", variable.shape, dtype, 0)
            carrier = carrier_of(variable)
            if carrier and carrier.is_mean:
                self._counts[key] = self._add_state(f"accumulated_count_{index}", (), dtype, 0)

    def fill_gaps(self, pairs: Sequence[tuple[Any, Any]]) -> list[tuple[Any, Any]]:
        """Gives zeros to a variable that only earlier micro-batches of this update reached."""
        filled = []
        for gradient, variable in pairs:
            key = keras_api.variable_key(variable)
            if gradient is not None:
                self._pending.add(key)
            elif key in self._pending and variable.trainable:
                gradient = tf.zeros(variable.shape, variable.dtype)
            filled.append((gradient, variable))
        return filled

    def add(
        self,
        weights: Sequence[Any],
        layers: Sequence[Any],
        gradients: list[tf.Tensor],
        sums: list[Shifted],
        when_full: Callable[[list[tf.Tensor], list[Shifted]], tf.Tensor],
    ) -> tf.Tensor:
        """Adds a micro-batch. After an update's last, hands the totals on and starts afresh."""
        key = keras_api.variable_key
        totals = (
            [self._sums[key(weight)] for weight in weights],
            [
                Shifted(
                    self._sums[key(layer.moving_mean)],
                    self._sums[key(layer.moving_variance)],
                    self._counts[key(layer.moving_mean)],
                )
                for layer in layers
            ],
        )
        for total, value in zip(tf.nest.flatten(totals), tf.nest.flatten((gradients, sums))):
            total.assign_add(value)
        self._taken.assign_add(1)

        def flush() -> tf.Tensor:
            applied = when_full(*tf.nest.map_structure(tf.convert_to_tensor, totals))
            for total in (self._taken, *self._sums.values(), *self._counts.values()):
                total.assign(tf.zeros(total.shape, total.dtype))
            if tf.executing_eagerly():
                self._pending.clear()
            return applied

        return tf.cond(self._taken >= self._steps, flush, lambda: tf.constant(False))
