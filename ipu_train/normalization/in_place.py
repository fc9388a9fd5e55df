"""Deferring the statistics of a stock batch norm, or of a subclass, without replacing the layer."""

from __future__ import annotations

import contextlib
import functools
import math
import warnings
from typing import Callable, Iterator

from ipu_train.compat import Array, backend, keras, keras_api, ops, override, view_as
from ipu_train.compat.overriding import Args, Kwargs, Method
from ipu_train.normalization import kernels, pooling
from ipu_train.normalization.batch_norm import BatchNormIPU
from ipu_train.normalization.pooling import Moments
from ipu_train.normalization.recording import Recorder, recorder_of

Observer = Callable[[Moments], None]


def is_batch_norm(layer: keras.layers.Layer) -> bool:
    return isinstance(layer, keras_api.BATCH_NORM_BASE)


def can_defer(layer: keras.layers.Layer) -> bool:
    """Whether it is a batch norm without renorm, whose statistics each call has to move."""
    return is_batch_norm(layer) and not layer.renorm


def start_recording(layer: keras.layers.Layer) -> Recorder:
    """Makes the layer's training calls record their moments, and returns its recorder."""
    recorder = recorder_of(layer)
    if recorder is None:
        recorder = Recorder(layer)
        if not isinstance(layer, BatchNormIPU):
            override(layer, "call", _call)
    return recorder


@contextlib.contextmanager
def observing(layer: keras.layers.Layer, observer: Observer) -> Iterator[None]:
    """Sends the moments of the layer's training calls to `observer` alone, for a while."""
    with contextlib.ExitStack() as stack:
        if not (isinstance(layer, BatchNormIPU) or recorder_of(layer)):
            stack.callback(override(layer, "call", _call))
        vars(layer)["moments_observer"] = observer
        stack.callback(vars(layer).update, moments_observer=None)
        yield


@backend.untraced
def _call(layer: keras.layers.Layer, call: Method, args: Args, kwargs: Kwargs) -> object:
    if keras_api.calls_leave_no_trace():
        return call(*args, **kwargs)
    vars(layer)["_reached_stock_call"] = False
    kind: type = type(layer)
    view: keras.layers.Layer = view_as(_deferring(kind), vars(layer))
    outputs = view._own_call(*args, **kwargs)
    if kwargs.get("training") is True and layer.trainable and not layer._reached_stock_call:
        warn_unpooled(layer, "has a call method that does not use super().call")
    return outputs


def warn_unpooled(layer: keras.layers.Layer, reason: str) -> None:
    warnings.warn(
        f"Layer {layer.name!r} {reason}, so it keeps its statistics itself. They are not pooled "
        "over micro-batches and replicas, and a skipped update does not restore them.",
        stacklevel=2,
    )


@backend.untraced
@functools.lru_cache(maxsize=None)
def _deferring(kind: type) -> type:
    """Returns a subclass with `_stock_call` for Keras's `call`, also behind a `super().call`."""
    base = keras_api.BATCH_NORM_BASE
    deferring = type(kind.__name__, (base,), {"call": _stock_call})
    if kind is not base:
        deferring = type(kind.__name__, (kind, deferring), {})
    # The layer's own attribute `call` hides the class's.
    deferring._own_call = deferring.call  # type: ignore[attr-defined]
    deferring._is_plain = kind is keras.layers.BatchNormalization  # type: ignore[attr-defined]
    return deferring


@backend.untraced
def _stock_call(
    self: keras.layers.Layer, inputs: Array, training: bool | Array = None, mask: Array = None
) -> Array:
    vars(self)["_reached_stock_call"] = True
    arrays = [inputs] if mask is None else [inputs, mask]

    def infer() -> Array:
        return _keras_call(self, False, *arrays)

    def train() -> Array:
        observer = vars(self).get("moments_observer")
        if observer:
            outputs, moments = _by_keras(self, *arrays)
            observer(moments)
            return outputs
        recorder = start_recording(self)
        if recorder.replicas > 1 and inputs.shape[0] % recorder.replicas == 0:
            outputs, moments = _by_replica(self, recorder.replicas, *arrays)
        else:
            fused = self._is_plain and mask is None and _by_kernel(self, inputs, recorder.pools)
            outputs, moments = fused or _by_keras(self, *arrays)
        recorder.record(moments)
        return outputs

    training = self.trainable and keras_api.resolve_training(training)
    if hasattr(training, "dtype"):
        return ops.cond(ops.cast(training, "bool"), train, infer)
    return train() if training else infer()


def _keras_call(
    layer: keras.layers.Layer, training: bool, inputs: Array, mask: Array = None
) -> Array:
    masks = {} if mask is None else {"mask": mask}
    return keras_api.BATCH_NORM_BASE.call(layer, inputs, training=training, **masks)


def _by_keras(
    layer: keras.layers.Layer, inputs: Array, mask: Array = None
) -> tuple[Array, Moments]:
    """Normalizes by Keras's own code, which at momentum 0 leaves the moments in the statistics."""
    before = [ops.copy(x) for x in pooling.read_statistics(layer)]
    dtype = "float64" if layer.moving_mean.dtype == "float64" else backend.widest_float
    values = backend.size(inputs)
    if mask is not None:
        inputs = kernels.with_finite_padding(inputs, mask)
        values = ops.sum(ops.cast(kernels.spread_mask(mask, inputs), dtype))
    forgetful = view_as(type(layer), {**vars(layer), "momentum": 0.0})
    try:
        outputs = _keras_call(forgetful, True, inputs, mask)
        mean, variance = (ops.cast(ops.copy(x), dtype) for x in pooling.read_statistics(layer))
    finally:  # PyTorch ends a recomputation early, with an exception.
        pooling.write_statistics(layer, before)
    count = ops.cast(values, dtype) / math.prod(mean.shape)
    if pooling.stores_unbiased(layer):
        variance = pooling.biased(variance, count)
    return outputs, Moments(mean, variance, count)


def _by_replica(layer: keras.layers.Layer, replicas: int, *arrays: Array) -> tuple[Array, Moments]:
    """Normalizes each replica's micro-batch by itself, as on JAX one call gets them all."""
    outputs, each = backend.map_over_replicas(
        functools.partial(_by_keras, layer), replicas, *arrays
    )
    count = each.count.sum()
    shares = each.count[:, None] / ops.maximum(count, 1)
    mean = (shares * each.mean).sum(0)
    variance = (shares * (each.variance + ops.square(each.mean - mean))).sum(0)
    return outputs.reshape(arrays[0].shape), Moments(mean, variance, count)


def _by_kernel(
    layer: keras.layers.Layer, inputs: Array, pools: bool
) -> tuple[Array, Moments] | None:
    """Normalizes by the backend's fused kernel, where it has one for these inputs."""
    if layer.moving_mean.dtype != "float32":
        return None
    gamma = backend.read(layer.gamma) if layer.scale else ops.ones(layer.moving_mean.shape)
    beta = backend.read(layer.beta) if layer.center else ops.zeros(layer.moving_mean.shape)
    if keras.backend.backend() == "tensorflow":
        fits = (
            pools  # The kernel rounds differently, so a single micro-batch keeps Keras's code.
            and layer.axis in (-1, 3)  # Keras 2.6 has a list here, and uses the kernel by itself.
            and not layer.synchronized
            and inputs.shape.rank == 4
            and inputs.dtype == layer.compute_dtype
            and inputs.dtype.name in keras_api.FUSED_DTYPES
            and keras_api.fused_batch_norm_is_stable()
        )
        return kernels.fused_training(inputs, gamma, beta, layer.epsilon) if fits else None
    found = backend.fused_batch_norm(layer, inputs, gamma, beta)
    return found and (found[0], Moments(*found[1:]))
