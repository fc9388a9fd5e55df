"""Running a model's layers on our CPU kernels, wherever they apply."""

from __future__ import annotations

from functools import partial
from typing import Callable, Sequence

import tensorflow as tf

from ipu_train.compat import all_layers, keras, keras_api
from ipu_train.kernels import norm_ops, window_ops
from ipu_train.kernels.binding import Filters, NativeKernels
from ipu_train.normalization.batch_norm import BatchNormIPU
from ipu_train.rewrites.fusion import fused
from ipu_train.rewrites.native_layers import NativeCall, is_plain_convolution, native_call
from ipu_train.rewrites.swapping import (
    BATCH_NORM,
    is_off,
    normalizes_last_axis,
    override_call,
    understands,
)

_LOCAL_NORM = {**BATCH_NORM, "synchronized": is_off}
_AVX2_CHANNELS = 8


def accelerated(
    model: keras.Model, kernels: NativeKernels | None, training: bool, fuse: bool = True
) -> keras.Model:
    """Changes the model's layers, and returns a model with some of them fused if `fuse`.

    For `training`, it takes deferred batch norms. Otherwise it takes stock ones, whose weights get
    no gradients. Without `kernels`, it only steers clear of a fault in oneDNN.
    """
    trained = set(map(id, model.trainable_weights if training else ()))

    def takes_norm(layer: keras.layers.Layer) -> bool:
        if not _takes_norm(kernels, training, layer):
            return False
        # The kernel for a frozen norm has no gradient for a weight that was thawed on its own.
        return layer.trainable or trained.isdisjoint(map(id, layer.weights))

    def normalize(
        layer: keras.layers.Layer,
        mode: bool | None,
        images: tf.Tensor,
        shortcuts: Sequence[tf.Tensor],
        activation: str,
    ) -> tf.Tensor | None:
        assert kernels is not None
        if layer.trainable and (tf.is_tensor(mode) or bool(mode) != training):
            return None
        by_batch = training and layer.trainable
        run = norm_ops.normalize_by_batch if by_batch else norm_ops.normalize_by_statistics
        return run(kernels, layer, images, shortcuts, activation)

    def call_of(layer: keras.layers.Layer) -> NativeCall | None:
        return native_call(layer, kernels, first) if kernels else None

    result, first = model, _first_trained(model)
    if fuse and kernels:
        result = fused(model, takes_norm, normalize, call_of)
    for layer in all_layers(model):
        native = call_of(layer)
        if takes_norm(layer):
            override_call(layer, partial(_normalize_alone, partial(normalize, layer)))
        elif native:
            override_call(layer, partial(_run_natively, layer.compute_dtype, native))
        elif is_plain_convolution(layer) and _is_narrow_projection(layer):
            override_call(layer, partial(_project_without_stride, layer))
    return result


def uses_kernels(model: keras.Model, kernels: NativeKernels) -> bool:
    return any(native_call(x, kernels) or _takes_norm(kernels, True, x) for x in all_layers(model))


def prepared_filters(model: keras.Model, kernels: NativeKernels | None, backward: bool) -> Filters:
    """Those of the model's weights as they are now: forwards, and if `backward` backwards too."""
    return {
        window_ops.filter_key(layer.kernel, layer.strides, direction): window_ops.prepare_filter(
            kernels, layer.kernel, layer.strides, direction
        )
        for layer in all_layers(model)
        if kernels and is_plain_convolution(layer) and native_call(layer, kernels)
        for direction in (False, True)[: 1 + backward]
    }


def _first_trained(model: keras.Model) -> set[int]:
    """The ids of the trained layers whose inputs need no gradient."""
    layers: set[int] = set()
    downstream: set[int] = set()
    for node in keras_api.graph_nodes(model):
        if downstream.isdisjoint(map(id, node.inputs)):
            if not getattr(node.operation, "trainable_weights", None):
                continue
            layers.add(id(node.operation))
        downstream.update(map(id, node.outputs))
    return layers


def _takes_norm(kernels: NativeKernels | None, training: bool, layer: keras.layers.Layer) -> bool:
    kind = BatchNormIPU if training else keras.layers.BatchNormalization
    return (
        kernels is not None
        and understands(layer, kind, _LOCAL_NORM)
        and layer.built
        and layer.input_spec.ndim == 4
        and normalizes_last_axis(layer)
        and kernels.takes(layer.compute_dtype)
    )


def _run_natively(
    dtype: str, native: NativeCall, call: Callable[..., tf.Tensor], inputs: tf.Tensor
) -> tf.Tensor:
    is_images = tf.is_tensor(inputs) and inputs.dtype == dtype and inputs.shape.rank == 4
    if is_images and inputs.shape[1:].is_fully_defined():
        return native(inputs, None)
    return call(inputs)


def _normalize_alone(
    normalize: Callable[..., tf.Tensor],
    call: Callable[..., tf.Tensor],
    inputs: tf.Tensor,
    training: bool | None = None,
    mask: tf.Tensor | None = None,
) -> tf.Tensor:
    outputs = normalize(training, inputs, (), "linear") if mask is None else None
    if outputs is not None:
        return outputs
    return call(inputs, training=training, **({} if mask is None else {"mask": mask}))


def _is_narrow_projection(layer: keras.layers.Layer) -> bool:
    height, width, channels, _ = layer.kernel.shape
    return height == width == 1 and max(layer.strides) > 1 and channels < _AVX2_CHANNELS


def _project_without_stride(
    layer: keras.layers.Layer, call: Callable[..., tf.Tensor], inputs: tf.Tensor
) -> tf.Tensor:
    """With the stride, oneDNN's AVX2 kernel gets this filter's gradient wrong."""
    if inputs.shape.rank != 4:
        return call(inputs)
    rows, columns = layer.strides
    kernel = tf.cast(layer.kernel, inputs.dtype)
    outputs = tf.nn.conv2d(inputs[:, ::rows, ::columns], kernel, 1, "VALID")
    if layer.use_bias:
        outputs += tf.cast(layer.bias, outputs.dtype)
    return layer.activation(outputs)
