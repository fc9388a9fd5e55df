"""Bringing the training loss and metrics from every replica to the host.

The SDK's own logs are those of a pipeline's last replica, and with `accumulate_outfeed` a mean of
running means. So ours travel as the batch-norm moments do: as the gradient of a variable, which
the SDK averages over micro-batches and the optimizer over replicas.
"""

from __future__ import annotations

from typing import Callable

import numpy as np
import tensorflow as tf

from ipu_train.compat import GradientPairs, keras


class MetricChannel:
    """Carries metrics through a trainable variable that it adds to `model`, in its scope."""

    def __init__(self, model: keras.Model, count: int) -> None:
        self._carrier = model.metric_carrier = tf.Variable(tf.zeros(count), name="metric_carrier")
        # The sums of the metrics over updates and replicas, and then the number of their terms.
        self._totals = tf.Variable(tf.zeros(count + 1), trainable=False, name="metric_totals")

    def send(self, losses: tf.Tensor, metrics: tf.Tensor) -> tf.Tensor:
        """Returns `losses`, such that differentiating them gives the carrier `metrics`."""

        @tf.custom_gradient
        def identity(values: tf.Tensor, _: tf.Tensor) -> tuple[tf.Tensor, Callable[..., object]]:
            return values, lambda upstream: (upstream, metrics)

        return identity(losses, tf.convert_to_tensor(self._carrier))

    def receiving(self, optimizer_class: type) -> type:
        """A subclass that takes the carrier's gradient aside, and adds it to the totals."""
        carrier, totals = self._carrier, self._totals

        class Receiving(optimizer_class):
            def apply_gradients(self, grads_and_vars: GradientPairs, *args: object) -> tf.Operation:
                pairs = list(grads_and_vars)
                (metrics,) = (gradient for gradient, variable in pairs if variable is carrier)
                replica = tf.distribute.get_replica_context()
                sums = replica.all_reduce("sum", tf.concat([metrics, [1.0]], 0))
                added = replica.merge_call(lambda _: totals.assign_add(sums, read_value=False))
                others = [pair for pair in pairs if pair[1] is not carrier]
                return tf.group(added, super().apply_gradients(others, *args))

        return Receiving

    def take_means(self) -> list[float]:
        """The means since the last call."""
        totals = self._totals.numpy()
        self._totals.assign(np.zeros_like(totals))
        return list(map(float, totals[:-1] / totals[-1]))
