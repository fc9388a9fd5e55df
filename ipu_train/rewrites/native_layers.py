"""Which of Keras's convolutions, pools and activations our kernels can compute, and how."""

from __future__ import annotations

from functools import partial
from typing import Callable, Optional, Sequence

import tensorflow as tf

from ipu_train.compat import keras, keras_api
from ipu_train.cpu import has_bfloat16, has_fast_bfloat16_vectors
from ipu_train.kernels import norm_ops, window_ops
from ipu_train.kernels.binding import NativeKernels
from ipu_train.kernels.window_ops import Window
from ipu_train.rewrites.swapping import (
    any_of,
    anything,
    equals,
    is_off,
    understands,
    weight_entries,
)

layers = keras.layers

# Takes a layer's images, and the zeros to put above, below, left and right of them, if any.
NativeCall = Callable[[tf.Tensor, Optional[Sequence[int]]], tf.Tensor]

_CHANNELS_LAST = {"data_format": equals("channels_last")}
_WINDOW = {**_CHANNELS_LAST, "strides": anything, "padding": equals("same", "valid")}
_POOL = {**_WINDOW, "pool_size": anything}
_CONVOLUTION = {
    **_WINDOW,
    **any_of("filters", "kernel_size", "use_bias", "activation"),
    **weight_entries("kernel", "bias"),
    "dilation_rate": equals((1, 1)),
    "groups": equals(1),
    "quantization_config": is_off,
}
_GROUPED = {**_CONVOLUTION, "groups": anything}
_DEPTHWISE = {
    **_CONVOLUTION,
    **weight_entries("depthwise", "pointwise"),
    "depth_multiplier": anything,
}
_SCALE = {
    **_DEPTHWISE,
    **dict.fromkeys(("kernel_size", "strides"), equals((1, 1))),
    "depth_multiplier": equals(1),
    "use_bias": is_off,
    "activation": equals("linear"),
}
_CONVOLUTIONS = {
    layers.Conv2D: _GROUPED,
    layers.DepthwiseConv2D: _DEPTHWISE,
    layers.SeparableConv2D: _DEPTHWISE,
}
_RELU = {"max_value": equals(None, 6), "negative_slope": is_off, "threshold": is_off}
_FUNCTIONS = {
    "relu": ("relu",),
    "relu6": ("relu6",),
    "hard_swish": ("hard_silu",),
    "silu": ("silu", "swish"),
    "gelu": ("gelu",),
}
# TensorFlow runs these in one pass too.
_AS_FAST_ALONE = ("relu", "relu6")
# Where we multiply in float32, oneDNN's bfloat16 has more to offer in wider layers.
_WIDEST_AGAINST_BFLOAT16 = 64


def activation_of(layer: keras.layers.Layer) -> str | None:
    """Its name in `norm_ops.ACTIVATIONS`, if the layer is one of those."""
    if understands(layer, layers.ReLU, _RELU):
        return "relu" if layer.max_value is None else "relu6"
    if understands(layer, layers.Activation, {"activation": anything}):
        return activation_name(layer.activation)
    return None


def is_plain_convolution(layer: keras.layers.Layer) -> bool:
    return understands(layer, layers.Conv2D, _CONVOLUTION) and layer.built


def is_layer_scale(layer: keras.layers.Layer, kernels: NativeKernels) -> bool:
    """Whether it is a depthwise layer that only multiplies each channel by a weight."""
    return understands(layer, layers.DepthwiseConv2D, _SCALE) and bool(native_call(layer, kernels))


def native_call(
    layer: keras.layers.Layer, kernels: NativeKernels, needs_both: bool = True
) -> NativeCall | None:
    """What computes the layer, if anything. `needs_both` is as in `convolve`."""
    if not kernels.takes(layer.compute_dtype) or layer.dtype != "float32":
        return None
    if is_plain_convolution(layer) and _is_better_in_bfloat16(layer):
        return None
    if layer.built and any(understands(layer, *x) for x in _CONVOLUTIONS.items()):
        return partial(_convolve, kernels, layer, needs_both)
    if understands(layer, layers.MaxPooling2D, _POOL):
        is_small = layer.pool_size[0] * layer.pool_size[1] <= window_ops.MOST_POOLED_TAPS
        return partial(_max_pool, kernels, layer) if is_small else None
    if understands(layer, layers.AveragePooling2D, _POOL):
        return lambda x, _: window_ops.average_pool(kernels, x, _window(layer, layer.pool_size, x))
    if understands(layer, layers.GlobalAveragePooling2D, {**_CHANNELS_LAST, "keepdims": anything}):
        return lambda x, _: _global_average(kernels, x, layer.keepdims)
    if understands(layer, layers.Cropping2D, {**_CHANNELS_LAST, "cropping": anything}):
        return lambda x, _: _crop(x, layer.cropping)
    activation = activation_of(layer)
    if activation is not None and activation not in _AS_FAST_ALONE:
        return lambda x, _: norm_ops.activate(kernels, x, activation)
    return None


def absorbs_padding(layer: keras.layers.Layer) -> bool:
    """Whether its `native_call`, if it has one, can do the work of a `ZeroPadding2D` before it."""
    return type(layer) in (*_CONVOLUTIONS, layers.MaxPooling2D) and layer.padding == "valid"


def has_fixed_shape(inputs: tf.Tensor, layer: keras.layers.Layer, rank: int | None = None) -> bool:
    """Whether this is a tensor of the layer's type, of which only the batch may be unknown."""
    if not tf.is_tensor(inputs) or inputs.dtype != layer.compute_dtype:
        return False
    return inputs.shape[1:].is_fully_defined() and rank in (None, inputs.shape.rank)


def activation_name(function: object) -> str | None:
    """The function's name in `norm_ops.ACTIVATIONS`, unless it is linear or none of those."""
    # By identity, since anybody's function may have one of these names.
    for name, aliases in _FUNCTIONS.items():
        if any(
            function is getattr(x, y, None) for x in (keras.activations, tf.nn) for y in aliases
        ):
            return name
    return None


def onednn_multiplies_faster(layer: keras.layers.Layer) -> bool:
    """Whether oneDNN has bfloat16 instructions for the layer that our kernels lack, as with AMX."""
    return layer.compute_dtype == "bfloat16" and has_bfloat16() and not has_fast_bfloat16_vectors()


def _is_better_in_bfloat16(layer: keras.layers.Layer) -> bool:
    if not onednn_multiplies_faster(layer):
        return False
    # Winograd's method saves more than oneDNN gains from bfloat16, even with AMX.
    if (tuple(layer.kernel_size), tuple(layer.strides)) == ((3, 3), (1, 1)):
        return False
    return min(layer.kernel.shape[2:]) > _WIDEST_AGAINST_BFLOAT16


def _window(
    layer: keras.layers.Layer,
    size: Sequence[int],
    images: tf.Tensor,
    zeros: Sequence[int] | None = None,
) -> Window:
    window = Window(size, layer.strides, zeros or (0, 0, 0, 0))
    return window.padded_the_same(images) if layer.padding == "same" else window


def _convolve(
    kernels: NativeKernels,
    layer: keras.layers.Layer,
    needs_both: bool,
    images: tf.Tensor,
    zeros: Sequence[int] | None,
) -> tf.Tensor:
    # The weights are looked up only now, since float16 emulation swaps them during a call.
    window = _window(layer, layer.kernel_size, images, zeros)
    bias = layer.bias if layer.use_bias else None
    channels = images.shape[-1]
    if type(layer) is layers.SeparableConv2D:
        x = window_ops.convolve_groups(
            kernels, images, layer.depthwise_kernel, None, window, channels
        )
        pixel = Window((1, 1), (1, 1))
        outputs = window_ops.convolve(kernels, x, layer.pointwise_kernel, bias, pixel)
    elif type(layer) is layers.DepthwiseConv2D:
        kernel = getattr(layer, keras_api.DEPTHWISE_KERNEL)
        outputs = window_ops.convolve_groups(kernels, images, kernel, bias, window, channels)
    elif layer.groups > 1:
        outputs = window_ops.convolve_groups(
            kernels, images, layer.kernel, bias, window, layer.groups
        )
    else:
        outputs = window_ops.convolve(kernels, images, layer.kernel, bias, window, needs_both)
    activation = activation_name(layer.activation)
    if activation is not None and activation not in _AS_FAST_ALONE:
        return norm_ops.activate(kernels, outputs, activation)
    return outputs if layer.activation is None else layer.activation(outputs)


def _max_pool(
    kernels: NativeKernels,
    layer: keras.layers.Layer,
    images: tf.Tensor,
    zeros: Sequence[int] | None,
) -> tf.Tensor:
    window = _window(layer, layer.pool_size, images, zeros)
    return window_ops.max_pool(kernels, images, window, pads_with_zeros=zeros is not None)


def _global_average(kernels: NativeKernels, images: tf.Tensor, keepdims: bool) -> tf.Tensor:
    means = window_ops.average_pool(kernels, images, Window(images.shape[1:3], (1, 1)))
    return means if keepdims else tf.squeeze(means, [1, 2])


def _crop(images: tf.Tensor, cropping: Sequence[Sequence[int]]) -> tf.Tensor:
    """Crops by splitting, whose gradient copies whole runs. A slice's goes value by value."""
    for axis, (before, after) in enumerate(cropping, 1):
        if before or after:
            images = tf.split(images, [before, images.shape[axis] - before - after, after], axis)[1]
    return images
