"""Deferring the statistics of a stock batch norm, or of a subclass, without replacing the layer."""

from __future__ import annotations

import contextlib
import functools
import warnings
from typing import Any, Callable, Iterator

import tensorflow as tf

from ipu_train.compat import keras, keras_api, override, view_as
from ipu_train.normalization import kernels, pooling
from ipu_train.normalization.batch_norm import BatchNormIPU
from ipu_train.normalization.pooling import Moments
from ipu_train.normalization.recording import Recorder, recorder_of

Observer = Callable[[Moments], None]


def is_batch_norm(layer: Any) -> bool:
    return isinstance(layer, keras_api.BATCH_NORM_BASE)


def can_defer(layer: Any) -> bool:
    """Renormalization trains on further statistics, which each call has to move."""
    return is_batch_norm(layer) and not layer.renorm


def start_recording(layer: Any) -> Recorder:
    """From now on, the layer's training calls record their moments and move no statistics."""
    recorder = recorder_of(layer)
    if recorder is None:
        recorder = Recorder(layer)
        if not isinstance(layer, BatchNormIPU):
            override(layer, "call", _call)
    return recorder


@contextlib.contextmanager
def observing(layer: Any, observer: Observer) -> Iterator[None]:
    """Meanwhile, the moments of the layer's training calls go to `observer` and nowhere else."""
    with contextlib.ExitStack() as stack:
        if not (isinstance(layer, BatchNormIPU) or recorder_of(layer)):
            stack.callback(override(layer, "call", _call))
        vars(layer)["moments_observer"] = observer
        stack.callback(vars(layer).update, moments_observer=None)
        yield


def _call(layer: Any, call: Any, args: Any, kwargs: Any) -> Any:
    if keras_api.calls_leave_no_trace():
        return call(*args, **kwargs)
    vars(layer)["_reached_stock_call"] = False
    outputs = view_as(_deferring(type(layer)), vars(layer))._own_call(*args, **kwargs)
    if kwargs.get("training") is True and layer.trainable and not layer._reached_stock_call:
        warn_unpooled(layer, "has a call method that does not use super().call")
    return outputs


def warn_unpooled(layer: Any, reason: str) -> None:
    warnings.warn(
        f"Layer {layer.name!r} {reason}, so it keeps its statistics itself. They are not pooled "
        "over micro-batches and replicas, and a skipped update does not restore them.",
        stacklevel=2,
    )


@tf.autograph.experimental.do_not_convert
@functools.lru_cache(maxsize=None)
def _deferring(kind: Any) -> type:
    """The class with `_stock_call` in place of Keras's `call`, also behind a `super().call`."""
    base = keras_api.BATCH_NORM_BASE
    deferring = type(kind.__name__, (base,), {"call": _stock_call})
    if kind is not base:
        deferring = type(kind.__name__, (kind, deferring), {})
    # The layer's own attribute `call` hides the class's.
    deferring._own_call = deferring.call  # type: ignore[attr-defined]
    deferring._is_plain = kind is keras.layers.BatchNormalization  # type: ignore[attr-defined]
    return deferring


@tf.autograph.experimental.do_not_convert
def _stock_call(self: Any, inputs: tf.Tensor, training: Any = None, mask: Any = None) -> tf.Tensor:
    vars(self)["_reached_stock_call"] = True
    masks = {} if mask is None else {"mask": mask}

    def infer() -> tf.Tensor:
        return keras_api.BATCH_NORM_BASE.call(self, inputs, training=False, **masks)

    def train() -> tf.Tensor:
        normalize = _by_fused_kernel if _can_fuse(self, inputs) and not masks else _by_keras
        outputs, moments = normalize(self, inputs, **masks)
        (vars(self).get("moments_observer") or start_recording(self).record)(moments)
        return outputs

    training = self.trainable and keras_api.resolve_training(training)
    if tf.is_tensor(training):
        return tf.cond(tf.cast(training, tf.bool), train, infer)
    return train() if training else infer()


def _by_keras(layer: Any, inputs: tf.Tensor, **masks: Any) -> tuple[tf.Tensor, Moments]:
    """Keras's own code, which at momentum 0 leaves the moments in the statistics for us to read."""
    statistics = [keras_api.tf_variable(x) for x in (layer.moving_mean, layer.moving_variance)]
    before = [tf.identity(x) for x in statistics]
    values = tf.size(inputs, tf.int64)
    if masks:
        inputs = kernels.with_finite_padding(inputs, masks["mask"])
        values = tf.math.count_nonzero(kernels.spread_mask(masks["mask"], inputs))
    forgetful = view_as(type(layer), {**vars(layer), "momentum": 0.0})
    outputs = keras_api.BATCH_NORM_BASE.call(forgetful, inputs, training=True, **masks)
    mean, variance = (tf.cast(tf.identity(x), tf.float64) for x in statistics)
    for statistic, value in zip(statistics, before):
        statistic.assign(value)
    count = tf.cast(values, tf.float64) / mean.shape.num_elements()
    if pooling.stores_unbiased(layer):
        variance = pooling.biased(variance, count)
    return outputs, Moments(mean, variance, count)


def _can_fuse(layer: Any, inputs: tf.Tensor) -> bool:
    """The kernel is faster but rounds differently, so a single micro-batch keeps Keras's code."""
    recorder = recorder_of(layer)
    return (
        recorder is not None
        and recorder.pools
        and layer._is_plain
        and layer.axis in (-1, 3)  # Keras 2.6 has a list here, and uses the kernel by itself.
        and not layer.synchronized
        and inputs.shape.rank == 4
        and inputs.dtype == layer.compute_dtype
        and inputs.dtype.name in keras_api.FUSED_DTYPES
        and layer.moving_mean.dtype == "float32"
        and keras_api.fused_batch_norm_is_stable()
    )


def _by_fused_kernel(layer: Any, inputs: tf.Tensor) -> tuple[tf.Tensor, Moments]:
    shape = layer.moving_mean.shape
    gamma = tf.convert_to_tensor(layer.gamma) if layer.scale else tf.ones(shape)
    beta = tf.convert_to_tensor(layer.beta) if layer.center else tf.zeros(shape)
    return kernels.fused_training(inputs, gamma, beta, layer.epsilon)
