"""Running a model's layers on our CPU kernels, wherever they apply."""

from __future__ import annotations

from functools import partial
from typing import Callable, Sequence

import tensorflow as tf

from ipu_train.compat import all_layers, keras, keras_api
from ipu_train.kernels import norm_ops
from ipu_train.kernels.binding import NativeKernels
from ipu_train.normalization.batch_norm import BatchNormIPU
from ipu_train.rewrites import chains
from ipu_train.rewrites.fusion import fused
from ipu_train.rewrites.native_layers import (
    NativeCall,
    has_fixed_shape,
    is_plain_convolution,
    native_call,
)
from ipu_train.rewrites.native_tokens import Shortcut, is_plain_dense, token_call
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
    """Puts the model's layers on our kernels, and returns a model with chains fused if `fuse`.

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

    def needs_both(layer: keras.layers.Layer) -> bool:
        return training and layer.trainable and id(layer) not in first

    def call_of(layer: keras.layers.Layer) -> NativeCall | None:
        return native_call(layer, kernels, needs_both(layer)) if kernels else None

    def shortcut_of(layer: keras.layers.Layer) -> Shortcut | None:
        if takes_norm(layer):
            return partial(_normalize_alone, partial(normalize, layer))
        native = call_of(layer)
        if native:
            return partial(_on_images, layer, native)
        if is_plain_convolution(layer) and _is_narrow_projection(layer):
            return partial(_project_without_stride, layer)
        return token_call(layer, kernels, needs_both(layer)) if kernels else None

    result = model
    first = _first_trained(model)
    if fuse and kernels:
        patterns = (
            partial(chains.norm_with_sum_and_activation, takes_norm, normalize),
            partial(chains.padding_with_window, call_of),
            partial(chains.dense_with_activation, shortcut_of),
            partial(chains.attention_by_head, kernels),
            partial(chains.scale_with_sum, kernels),
        )
        result = fused(model, patterns)
    for layer in all_layers(model):
        shortcut = shortcut_of(layer)
        if shortcut:
            override_call(layer, partial(_try_first, shortcut))
    return result


def uses_kernels(model: keras.Model, kernels: NativeKernels) -> bool:
    """Whether the kernels take any of the model's layers, other than a head."""
    return any(
        native_call(x, kernels) or token_call(x, kernels) or _takes_norm(kernels, True, x)
        for x in all_layers(model)
        if not is_plain_dense(x)
    )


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


def _try_first(
    shortcut: Shortcut, call: Callable[..., tf.Tensor], *args: object, **kwargs: object
) -> tf.Tensor:
    outputs = shortcut(*args, **kwargs)
    return call(*args, **kwargs) if outputs is None else outputs


def _on_images(
    layer: keras.layers.Layer, native: NativeCall, inputs: tf.Tensor
) -> tf.Tensor | None:
    return native(inputs, None) if has_fixed_shape(inputs, layer, rank=4) else None


def _normalize_alone(
    normalize: Shortcut,
    inputs: tf.Tensor,
    training: bool | None = None,
    mask: tf.Tensor | None = None,
) -> tf.Tensor | None:
    return normalize(training, inputs, (), "linear") if mask is None else None


def _is_narrow_projection(layer: keras.layers.Layer) -> bool:
    height, width, channels, _ = layer.kernel.shape
    return height == width == 1 and max(layer.strides) > 1 and channels < _AVX2_CHANNELS


def _project_without_stride(layer: keras.layers.Layer, inputs: tf.Tensor) -> tf.Tensor | None:
    """With the stride, oneDNN's AVX2 kernel gets this filter's gradient wrong."""
    if inputs.shape.rank != 4:
        return None
    rows, columns = layer.strides
    kernel = tf.cast(layer.kernel, inputs.dtype)
    outputs = tf.nn.conv2d(inputs[:, ::rows, ::columns], kernel, 1, "VALID")
    if layer.use_bias:
        outputs += tf.cast(layer.bias, outputs.dtype)
    return layer.activation(outputs)
