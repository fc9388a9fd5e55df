"""Which of Keras's dense, layer norm and attention layers our kernels can compute, and how.

Each function here takes the place of a layer's `call`. It gives None for arguments that it cannot
run, such as a mask, and the layer then computes for itself.
"""

from __future__ import annotations

import math
from functools import partial
from typing import Callable, Optional, Sequence

import tensorflow as tf

from ipu_train.compat import keras, keras_api
from ipu_train.kernels import norm_ops, token_ops, window_ops
from ipu_train.kernels.binding import NativeKernels, stored
from ipu_train.rewrites.native_layers import (
    activation_name,
    has_fixed_shape,
    onednn_multiplies_faster,
)
from ipu_train.rewrites.swapping import any_of, equals, is_off, understands, weight_entries

layers = keras.layers

Shortcut = Callable[..., Optional[tf.Tensor]]

_PRODUCT = {**weight_entries("kernel", "bias"), "quantization_config": is_off}
_DENSE = {**_PRODUCT, **any_of("units", "activation", "use_bias")}
_EINSUM = {**_PRODUCT, **any_of("equation", "output_shape", "activation", "bias_axes")}
_LAYER_NORM = {
    **any_of("axis", "epsilon", "center", "scale"),
    **weight_entries("gamma", "beta"),
    "rms_scaling": is_off,
}
_ATTENTION = {
    **any_of("seed", "dropout"),
    **dict.fromkeys(("use_scale", "causal"), is_off),
    "score_mode": equals("dot"),
}
_MULTI_HEAD = {
    **_PRODUCT,
    **any_of("num_heads", "key_dim", "value_dim", "use_bias", "output_shape", "seed", "dropout"),
    **dict.fromkeys(("use_gate", "sliding_window"), is_off),
    "attention_axes": equals((1,)),
}


def token_call(
    layer: keras.layers.Layer, kernels: NativeKernels, needs_both: bool = True
) -> Shortcut | None:
    """What runs in place of the layer's `call`, if anything. `needs_both` is as in `dense`."""
    if not _is_taken(layer, kernels):
        return None
    if is_plain_dense(layer):
        return partial(_dense, kernels, layer, needs_both)
    if _summed_axes(layer):
        return partial(_einsum, kernels, layer, needs_both)
    if understands(layer, layers.LayerNormalization, _LAYER_NORM):
        return partial(_layer_norm, kernels, layer)
    if is_plain_attention(layer):
        return partial(_attend, kernels, layer)
    if understands(layer, layers.MultiHeadAttention, _MULTI_HEAD):
        return partial(_attend_with_heads, kernels, layer)
    if understands(layer, keras_api.LAYER_SCALE, any_of("init_values", "projection_dim")):
        return partial(_scale, kernels, layer)
    return None


def is_plain_dense(layer: keras.layers.Layer) -> bool:
    """Whether it is a stock `Dense` whose product is ours to compute."""
    return understands(layer, layers.Dense, _DENSE) and not onednn_multiplies_faster(layer)


def kernel_matrix(layer: keras.layers.Layer, kernels: NativeKernels) -> tf.Tensor | None:
    """Gives the matrix by which our kernels will multiply the layer's inputs, if any."""
    if not _is_taken(layer, kernels):
        return None
    if is_plain_dense(layer):
        # A layer outside a functional model has no `input`.
        is_head = len(getattr(getattr(layer, "input", None), "shape", ())) == 2
        return None if is_head else stored(layer.kernel)[0]
    summed = _summed_axes(layer)
    if not summed:
        return None
    return tf.reshape(*stored(layer.kernel), (math.prod(layer.kernel.shape[:summed]), -1))


def is_plain_attention(layer: keras.layers.Layer) -> bool:
    return understands(layer, layers.Attention, _ATTENTION)


def _is_taken(layer: keras.layers.Layer, kernels: NativeKernels) -> bool:
    return kernels.takes(layer.compute_dtype) and layer.dtype == "float32" and layer.built


def _summed_axes(layer: keras.layers.Layer) -> int:
    """Counts them if the layer is a product of matrices, such as `abc,cde->abde`. Else gives 0."""
    if not understands(layer, keras_api.EINSUM_DENSE, _EINSUM) or onednn_multiplies_faster(layer):
        return 0
    ours, kernels_axes, result = layer.equation.replace("->", ",").split(",")
    summed = "".join(axis for axis in ours if axis in kernels_axes)
    kept = ours[: len(ours) - len(summed)]
    new = kernels_axes[len(summed) :]
    if not kept or (ours, kernels_axes, result) != (kept + summed, summed + new, kept + new):
        return 0
    if layer.bias is not None and tuple(layer.bias.shape) != layer.kernel.shape[len(summed) :]:
        return 0
    return len(summed)


def _dense(
    kernels: NativeKernels,
    layer: keras.layers.Layer,
    needs_both: bool,
    inputs: tf.Tensor,
    training: bool | None = None,
    then: str = "linear",
) -> tf.Tensor | None:
    """`then` is the activation of a later layer, for one that has none of its own."""
    # A head has too few rows to repay the packing of its kernel.
    if not has_fixed_shape(inputs, layer) or inputs.shape.rank < 3:
        return None
    name = activation_name(layer.activation)
    outputs = token_ops.dense(kernels, inputs, layer.kernel, layer.bias, name or then, needs_both)
    return outputs if name else layer.activation(outputs)


def _einsum(
    kernels: NativeKernels,
    layer: keras.layers.Layer,
    needs_both: bool,
    inputs: tf.Tensor,
    training: bool | None = None,
) -> tf.Tensor | None:
    if not has_fixed_shape(inputs, layer):
        return None
    summed = _summed_axes(layer)
    rows = tf.reshape(inputs, (-1, math.prod(layer.kernel.shape[:summed])))
    outputs = token_ops.dense(kernels, rows, layer.kernel, layer.bias, needs_both=needs_both)
    shape = (-1, *inputs.shape[1:-summed], *layer.kernel.shape[summed:])
    return layer.activation(tf.reshape(outputs, shape))


def _layer_norm(
    kernels: NativeKernels, layer: keras.layers.Layer, inputs: tf.Tensor
) -> tf.Tensor | None:
    if not has_fixed_shape(inputs, layer):
        return None
    if tf.nest.flatten(layer.axis) not in ([-1], [inputs.shape.rank - 1]):
        return None
    gamma, beta = norm_ops.gamma_and_beta(layer, inputs.shape[-1])
    return token_ops.layer_norm(kernels, inputs, gamma, beta, layer.epsilon)


def _scale(kernels: NativeKernels, layer: keras.layers.Layer, x: tf.Tensor) -> tf.Tensor | None:
    if not has_fixed_shape(x, layer, rank=4) or x.shape[-1] != layer.projection_dim:
        return None
    kernel = tf.reshape(*stored(layer.gamma), (1, 1, -1, 1))
    window = window_ops.Window((1, 1), (1, 1))
    return window_ops.convolve_groups(kernels, x, kernel, None, window, x.shape[-1])


def _attend(
    kernels: NativeKernels,
    layer: keras.layers.Layer,
    inputs: Sequence[tf.Tensor],
    *others: object,
    **options: object,
) -> tf.Tensor | None:
    """Each of the leading axes' entries is a head."""
    query, value, key = (*inputs, inputs[-1])[:3]
    if not _is_plain_use(layer, inputs, others, **options) or query.shape.rank < 3:
        return None
    if len({tuple(x.shape[:-2]) for x in inputs}) > 1:
        return None
    heads = [tf.reshape(x, (-1, x.shape[-2], 1, x.shape[-1])) for x in (query, key, value)]
    outputs = token_ops.attend(kernels, heads, scale=1.0)
    return tf.reshape(outputs, (-1, *query.shape[1:-1], value.shape[-1]))


def _attend_with_heads(
    kernels: NativeKernels,
    layer: keras.layers.Layer,
    query: tf.Tensor,
    value: tf.Tensor,
    key: tf.Tensor | None = None,
    *others: object,
    **options: object,
) -> tf.Tensor | None:
    inputs = (query, value if key is None else key, value)
    if not _is_plain_use(layer, inputs, others, **options):
        return None
    if {(x.shape[0], x.shape.rank) for x in inputs} != {(query.shape[0], 3)}:
        return None
    projections = (layer.query_dense, layer.key_dense, layer.value_dense)
    heads = [project(x) for project, x in zip(projections, inputs)]
    return layer.output_dense(token_ops.attend(kernels, heads, scale=layer.key_dim**-0.5))


def _is_plain_use(
    layer: keras.layers.Layer,
    inputs: Sequence[tf.Tensor],
    others: Sequence[object],
    training: object = None,
    **options: object,
) -> bool:
    """Whether a call of an attention layer has no mask and no dropout, and wants no scores."""
    asked = [*others, options, training if layer.dropout else None]
    asks_nothing = all(x is None or x is False for x in tf.nest.flatten(asked))
    return asks_nothing and all(has_fixed_shape(x, layer) for x in inputs)
