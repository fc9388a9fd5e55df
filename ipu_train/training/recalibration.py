"""Measuring a model's statistics afresh, with its weights fixed (PreciseBN)."""

from __future__ import annotations

import contextlib
from typing import Any, Iterable

import numpy as np
import tensorflow as tf

from ipu_train.compat import all_layers, keras
from ipu_train.normalization import in_place
from ipu_train.normalization.batch_norm import BatchNormIPU
from ipu_train.normalization.pooling import Moments, move_statistics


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
    norms = [x for x in all_layers(model) if in_place.is_batch_norm(x) and x.trainable]
    for layer in norms:
        if not in_place.can_defer(layer):
            raise ValueError(f"Layer {layer.name!r} has renorm=True, which cannot be recalibrated.")
    _recalibrate(model, norms, batches)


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


def _recalibrate(model: keras.Model, norms: list[Any], batches: Iterable[Any]) -> None:
    pools = [(layer, _Pool()) for layer in norms]
    was_eager = tf.config.functions_run_eagerly()
    seen = 0
    with contextlib.ExitStack() as stack:
        stack.callback(tf.config.run_functions_eagerly, was_eager)
        for layer, pool in pools:
            stack.enter_context(in_place.observing(layer, pool.add))
            if isinstance(layer, BatchNormIPU):
                # The fused kernel's last bits depend on how many threads the process has.
                stack.callback(setattr, layer, "fused", layer.fused)
                layer.fused = False
        for seen, batch in enumerate(batches, 1):  # noqa: B007 (read after the loop)
            # A traced function inside the model would hide its layers from the observers.
            tf.config.run_functions_eagerly(True)
            with np.errstate(invalid="ignore"):
                model(batch[0] if isinstance(batch, tuple) else batch, training=True)
            tf.config.run_functions_eagerly(was_eager)
    if not seen:
        raise ValueError("recalibrate needs at least one batch, but got none.")
    pools = [(layer, pool) for layer, pool in pools if pool.count]
    for layer, pool in pools:
        if not np.isfinite(pool.mean + pool.variance).all():
            raise ValueError(f"The inputs of layer {layer.name!r} are not finite; nothing changed.")
    for layer, pool in pools:
        dtype = layer.moving_mean.dtype
        pooled = (tf.constant(x, dtype) for x in (pool.mean, pool.variance, pool.count))
        move_statistics(layer, Moments(*pooled), momentum=0.0)
