"""Laying out a model's weights for our kernels, which all batches then share."""

from __future__ import annotations

from typing import Iterator

import tensorflow as tf

from ipu_train.compat import all_layers, keras
from ipu_train.kernels import token_ops, window_ops
from ipu_train.kernels.binding import Filters, Key, NativeKernels, filter_key
from ipu_train.rewrites.native_layers import is_plain_convolution, native_call
from ipu_train.rewrites.native_tokens import kernel_matrix

# In a narrower layer, scaling the rows costs about what int8 or pairs save.
_NARROWEST_SCALED = 256


def prepared_filters(model: keras.Model, kernels: NativeKernels | None, backward: bool) -> Filters:
    """Lays out the weights as they are now, for the forward pass and perhaps the `backward` one."""
    if kernels is None:
        return {}
    filters = {}
    for layer in all_layers(model):
        for direction in (False, True)[: 1 + backward]:
            matrix = kernel_matrix(layer, kernels)
            if matrix is not None:
                key = filter_key(layer.kernel, direction)
                filters[key] = token_ops.prepare_kernel(
                    kernels, layer.compute_dtype, matrix, direction
                )
            elif is_plain_convolution(layer) and native_call(layer, kernels):
                key = filter_key(layer.kernel, direction, layer.strides)
                filters[key] = window_ops.prepare_filter(
                    kernels, layer.compute_dtype, layer.kernel, layer.strides, direction
                )
    return filters


def quantized_filters(model: keras.Model, kernels: NativeKernels) -> Filters:
    """Gives the kernels of the wide dense layers in int8, for the forward pass alone."""
    return {
        key: token_ops.quantize_kernel(kernels, dtype, matrix)
        for key, dtype, matrix in _wide_kernels(model, kernels)
    }


def paired_filters(model: keras.Model, kernels: NativeKernels) -> Iterator[tuple[Key, tf.Tensor]]:
    """Yields the kernels of the wide dense layers in float32 as pairs, for the forward pass."""
    for key, dtype, matrix in _wide_kernels(model, kernels):
        if dtype == "float32":
            yield key, token_ops.pair_kernel(kernels, matrix)


def _wide_kernels(
    model: keras.Model, kernels: NativeKernels
) -> Iterator[tuple[Key, str, tf.Tensor]]:
    """Yields each one's key, the type of its inputs, and its matrix."""
    for layer in all_layers(model):
        matrix = kernel_matrix(layer, kernels)
        if matrix is None or matrix.shape[0] > token_ops.DEEPEST_SCALED:
            continue
        if min(matrix.shape) >= _NARROWEST_SCALED:
            yield filter_key(layer.kernel, backward=False), layer.compute_dtype, matrix
