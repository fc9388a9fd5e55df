"""Running a model's convolutions and batch norms on our CPU kernels, wherever they apply."""

from __future__ import annotations

from functools import partial
from typing import Any, Callable, Sequence

import tensorflow as tf

from ipu_train.compat import all_layers, keras
from ipu_train.kernels.binding import NativeKernels
from ipu_train.normalization.batch_norm import BatchNormIPU
from ipu_train.rewrites.fusion import fused
from ipu_train.rewrites.swapping import (
    BATCH_NORM,
    anything,
    equals,
    is_off,
    normalizes_last_axis,
    override_call,
    understands,
    weight_entries,
)

_CONVOLUTION = {
    **dict.fromkeys(("filters", "kernel_size", "strides", "use_bias", "activation"), anything),
    **weight_entries("kernel", "bias"),
    "padding": equals("same", "valid"),
    "data_format": equals("channels_last"),
    "dilation_rate": equals((1, 1)),
    "groups": equals(1),
    "quantization_config": is_off,
}
_LOCAL_NORM = {**BATCH_NORM, "synchronized": is_off}
_AVX2_CHANNELS = 8


def accelerated(
    model: keras.Model, kernels: NativeKernels | None, training: bool, fuse: bool = True
) -> keras.Model:
    """Changes the model's layers, and returns a model with its norms fused if `fuse`.

    For `training`, it takes deferred batch norms. Otherwise it takes stock ones, whose weights get
    no gradients. Without `kernels`, it only steers clear of a fault in oneDNN.
    """

    def takes_norm(layer: Any) -> bool:
        kind = BatchNormIPU if training else keras.layers.BatchNormalization
        return (
            kernels is not None
            and understands(layer, kind, _LOCAL_NORM)
            and layer.built
            and layer.input_spec.ndim == 4
            and normalizes_last_axis(layer)
            and kernels.normalizes(layer.moving_mean.shape[0], layer.compute_dtype)
        )

    def normalize(
        layer: Any, mode: Any, images: tf.Tensor, shortcuts: Sequence[tf.Tensor], relu: bool
    ) -> tf.Tensor | None:
        assert kernels is not None
        if not layer.trainable:
            return kernels.normalize_by_statistics(layer, images, shortcuts, relu)
        if tf.is_tensor(mode) or bool(mode) != training:
            return None
        run = kernels.normalize_by_batch if training else kernels.normalize_by_statistics
        return run(layer, images, shortcuts, relu)

    result = fused(model, takes_norm, normalize) if fuse and kernels else model
    for layer in all_layers(model):
        if takes_norm(layer):
            override_call(layer, partial(_normalize_alone, partial(normalize, layer)))
        elif understands(layer, keras.layers.Conv2D, _CONVOLUTION) and layer.built:
            convolution = _convolution_for(layer, kernels)
            if convolution:
                override_call(layer, partial(_convolve, layer, convolution))
    return result


def uses_kernels(model: keras.Model, kernels: NativeKernels) -> bool:
    return any(
        understands(layer, keras.layers.Conv2D, _CONVOLUTION) and _fits(layer, kernels)
        for layer in all_layers(model)
    )


def _fits(layer: Any, kernels: NativeKernels) -> bool:
    is_square = len(set(layer.kernel_size)) == len(set(layer.strides)) == 1
    return is_square and kernels.convolves(layer.filters, layer.compute_dtype)


def _convolution_for(layer: Any, kernels: NativeKernels | None) -> Callable[..., Any] | None:
    rows, columns = layer.strides
    if kernels and _fits(layer, kernels):
        return partial(kernels.convolve, stride=rows, padding=layer.padding.upper())
    height, width, channels, _ = layer.kernel.shape
    if height == width == 1 and max(rows, columns) > 1 and channels < _AVX2_CHANNELS:
        # With the stride, oneDNN's AVX2 kernel gets this filter's gradient wrong.
        return lambda x, kernel: tf.nn.conv2d(
            x[:, ::rows, ::columns], tf.cast(kernel, x.dtype), 1, "VALID"
        )
    return None


def _convolve(layer: Any, convolution: Any, call: Any, inputs: tf.Tensor) -> tf.Tensor:
    if inputs.shape.rank != 4 or not inputs.shape[1:].is_fully_defined():
        return call(inputs)
    outputs = convolution(inputs, layer.kernel)
    if layer.use_bias:
        outputs += tf.cast(layer.bias, outputs.dtype)
    return layer.activation(outputs)


def _normalize_alone(
    normalize: Any, call: Any, inputs: tf.Tensor, training: Any = None, mask: Any = None
) -> tf.Tensor:
    outputs = normalize(training, inputs, (), False) if mask is None else None
    if outputs is not None:
        return outputs
    return call(inputs, training=training, **({} if mask is None else {"mask": mask}))
