"""Measuring a model's statistics afresh, with its weights fixed (PreciseBN)."""

from __future__ import annotations

import contextlib
from typing import Iterable

import numpy as np

from ipu_train.compat import all_layers, backend, keras, ops
from ipu_train.normalization import in_place, pooling
from ipu_train.normalization.batch_norm import BatchNormIPU
from ipu_train.normalization.pooling import Moments


def recalibrate(model: keras.Model, batches: Iterable[object]) -> None:
    """Sets a model's moving statistics to the mean and variance over some batches, in place.

    Its other weights stay as they are, and frozen layers keep their statistics.

    Args:
        model: A model with stock or deferred batch norms.
        batches: A list, a finite `tf.data.Dataset` or a `DataLoader`. Each batch is an input of
            the model, or a tuple that starts with one, as in `fit`. Batches may differ in size.

    Example:
        ipu_train.recalibrate(model, tf.data.Dataset.from_tensor_slices(x).batch(32).take(100))
    """
    if backend.length(batches) is not None:
        raise ValueError("batches is one array. Pass a list of batches or a batched data set.")
    norms = [x for x in all_layers(model) if in_place.is_batch_norm(x) and x.trainable]
    for layer in norms:
        if not in_place.can_defer(layer):
            raise ValueError(f"Layer {layer.name!r} has renorm=True, which cannot be recalibrated.")
    _recalibrate(model, norms, batches)


class _Pool:
    """Running moments, in float64."""

    def __init__(self) -> None:
        self.moments = Moments(0.0, 0.0, 0.0)

    def add(self, moments: Moments) -> None:
        moments = Moments(*(np.asarray(ops.convert_to_numpy(x), np.float64) for x in moments))
        if moments.count:
            self.moments = pooling.merged(self.moments, moments)


def _recalibrate(
    model: keras.Model, norms: list[keras.layers.Layer], batches: Iterable[object]
) -> None:
    pools = [(layer, _Pool()) for layer in norms]
    # PyTorch's DataLoader turns tuples into lists.
    with_targets = (tuple, list) if hasattr(batches, "collate_fn") else tuple
    seen = 0
    with contextlib.ExitStack() as stack:
        for layer, pool in pools:
            stack.enter_context(in_place.observing(layer, pool.add))
            if isinstance(layer, BatchNormIPU):
                # The fused kernel's last bits depend on how many threads the process has.
                stack.callback(setattr, layer, "fused", layer.fused)
                layer.fused = False
        for seen, batch in enumerate(batches, 1):  # noqa: B007 (read after the loop)
            # A traced function inside the model would hide its layers from the observers.
            with backend.running_eagerly(), np.errstate(invalid="ignore"):
                model(batch[0] if isinstance(batch, with_targets) else batch, training=True)
    if not seen:
        raise ValueError("recalibrate needs at least one batch, but got none.")
    found = [(layer, pool.moments) for layer, pool in pools if pool.moments.count]
    for layer, moments in found:
        if not np.isfinite(moments.mean + moments.variance).all():
            raise ValueError(f"The inputs of layer {layer.name!r} are not finite; nothing changed.")
    for layer, moments in found:
        pooled = Moments(*(ops.convert_to_tensor(x, layer.moving_mean.dtype) for x in moments))
        old = pooling.read_statistics(layer)
        pooling.write_statistics(layer, pooling.moved(layer, old, pooled, momentum=0.0))
