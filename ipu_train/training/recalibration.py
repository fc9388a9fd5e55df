"""Measuring a model's statistics afresh, with its weights fixed (PreciseBN)."""

from __future__ import annotations

from typing import Any, Iterable

import numpy as np
import tensorflow as tf

from ipu_train.compat import all_layers, keras
from ipu_train.normalization.batch_norm import BatchNormIPU
from ipu_train.normalization.pooling import Moments
from ipu_train.rewrites.copying import StockBatchNorm
from ipu_train.rewrites.deferred import defer_batch_norm


def recalibrate(model: keras.Model, batches: Iterable[Any]) -> None:
    """Sets a model's moving statistics to the mean and variance over some batches, in place.

    Its other weights stay as they are, and frozen layers keep their statistics.

    Args:
        model: A model with stock or deferred batch norms.
        batches: A list or a finite `tf.data.Dataset`. Each batch is an input of the model, or a
            tuple that starts with one, as in `fit`. Batches may differ in size.

    Example:
        ipu_train.recalibrate(model, tf.data.Dataset.from_tensor_slices(x).batch(32).take(100))
    """
    if isinstance(batches, np.ndarray) or tf.is_tensor(batches):
        raise ValueError(
            "batches is one array. Pass a list of batches or a batched tf.data.Dataset."
        )
    if not any(
        isinstance(layer, StockBatchNorm) and layer.trainable for layer in all_layers(model)
    ):
        _recalibrate_deferred(model, batches)
        return
    deferred = defer_batch_norm(model)
    _recalibrate_deferred(deferred, batches)
    for source, target in zip(_batch_norms(deferred), _batch_norms(model)):
        target.set_weights(source.get_weights())


def _batch_norms(model: keras.Model) -> list[keras.layers.Layer]:
    return [x for x in all_layers(model) if isinstance(x, (BatchNormIPU, StockBatchNorm))]


class _Pool:
    """Running moments in float64, merged as in Chan et al. (1979)."""

    def __init__(self) -> None:
        self.count = 0.0
        self.mean: Any = 0.0
        self.variance: Any = 0.0

    def add(self, moments: Moments) -> None:
        mean, variance, count = (np.asarray(x, np.float64) for x in moments)
        if count:
            self.count += float(count)
            share, gap = count / self.count, mean - self.mean
            self.mean = self.mean + share * gap
            self.variance = (1 - share) * (self.variance + share * gap**2) + share * variance


def _recalibrate_deferred(model: keras.Model, batches: Iterable[Any]) -> None:
    pools = [(layer, _Pool()) for layer in all_layers(model) if isinstance(layer, BatchNormIPU)]
    was_eager = tf.config.functions_run_eagerly()
    seen = 0
    try:
        for layer, pool in pools:
            layer.moments_observer = pool.add
        for seen, batch in enumerate(batches, 1):  # noqa: B007 (read after the loop)
            # A traced function inside the model would hide its layers from the observers.
            tf.config.run_functions_eagerly(True)
            with np.errstate(invalid="ignore"):
                model(batch[0] if isinstance(batch, tuple) else batch, training=True)
            tf.config.run_functions_eagerly(was_eager)
    finally:
        tf.config.run_functions_eagerly(was_eager)
        for layer, _ in pools:
            layer.moments_observer = None
    if not seen:
        raise ValueError("recalibrate needs at least one batch, but got none.")
    pools = [(layer, pool) for layer, pool in pools if pool.count]
    for layer, pool in pools:
        if not np.isfinite(pool.mean + pool.variance).all():
            raise ValueError(f"The inputs of layer {layer.name!r} are not finite; nothing changed.")
    for layer, pool in pools:
        dtype = layer.moving_mean.dtype
        pooled = (tf.constant(x, dtype) for x in (pool.mean, pool.variance, pool.count))
        layer.move_statistics(Moments(*pooled), momentum=0.0)
